import pytest

from fournee.training.errors import UserError
from fournee.training.evaluation import rejection
from fournee.training.evaluation.rejection import Candidate, Sampling, draw_prompts, keep_best
from fournee.training.scoring.metric import Reward, load_metric
from fournee.training.scoring.reader import read_response
from fournee.training.settings.rounds import RoundSettings
from tests.tiny import tiny_model, tiny_tokenizer


def scorer(folder, body):
    (folder / "score.py").write_text(f"calls = []\ndef reward(answer, row):\n    {body}\n")
    return load_metric(f"{folder}/score.py:reward", "rounds.scorer")


def test_each_draw_keeps_its_best_answer_that_is_not_taken():
    table = [(0, "p", "a", 3), (0, "p", "b", 1), (1, "p", "a", 3), (1, "p", "c", 2)]
    table += [(2, "q", "a", 2.5), (3, "r", "d", 0.5)]
    valid = [Candidate(d, p, text, Reward(value=v, identity=text)) for d, p, text, v in table]
    assert [(c.draw, c.text) for c in keep_best(valid, 1)] == [(0, "a"), (2, "a"), (1, "c")]


def test_each_round_draws_other_prompts_and_a_chat_model_needs_some(tmp_path):
    (tmp_path / "p.jsonl").write_text("".join(f'{{"prompt": "{n}"}}\n' for n in range(50)))
    settings = RoundSettings(scorer="a.py:f", prompts=str(tmp_path / "p.jsonl"), draws=5)
    assert draw_prompts(settings, 0, "chat") == draw_prompts(settings, 0, "chat")
    assert draw_prompts(settings, 0, "chat") != draw_prompts(settings, 1, "chat")
    with pytest.raises(UserError, match=r"set rounds\.prompts"):
        draw_prompts(RoundSettings(scorer="a.py:f"), 0, "chat")


def test_sampling_goes_on_after_a_failure_and_a_new_scorer_samples_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(rejection, "_CHUNK", 10)
    model, tokenizer, passes = tiny_model(), tiny_tokenizer(), []
    model.generation_config.eos_token_id = list(range(100))  # so that random answers end
    model.register_forward_hook(lambda *_: passes.append(1))
    settings = RoundSettings(scorer="a.py:f", candidates=10, max_new_tokens=6)
    rows = [{"prompt": word} for word in ("pain", "four", "mie")]

    def sample(body, folder="cache", weights="w"):
        passes.clear()
        judge = scorer(tmp_path, body)
        arguments = (weights, tokenizer.encode, judge, settings, 0, tmp_path / folder)
        return Sampling(model, tokenizer, *arguments).valid_candidates(rows), len(passes)

    sample("return 1", folder="warm")  # the sampler tries a new model out first
    unbroken, all_passes = sample("return len(answer)", folder="other")
    with pytest.raises(UserError):
        sample("return 1 / (row['prompt'] != 'four')")
    resumed, last_passes = sample("return len(answer)")
    assert resumed == unbroken != []
    assert 0 < last_passes < all_passes / 2
    rescored, no_passes = sample("return -len(answer)")
    assert no_passes == 0
    assert [c.reward.value for c in rescored] == [-c.reward.value for c in unbroken]
    assert sample("return 1", weights="retrained")[1] == all_passes
    assert len(list((tmp_path / "cache").iterdir())) == 3


def test_a_kept_answer_is_learnt_with_its_reasoning_in_its_place():
    read = read_response("Rye is dark.</think>rye")
    row = Candidate(0, "Which?", read.raw, Reward(value=1, identity=""), read).as_row("chat")
    said = {"role": "assistant", "content": "rye", "reasoning_content": "Rye is dark."}
    assert row["messages"][-1] == said
