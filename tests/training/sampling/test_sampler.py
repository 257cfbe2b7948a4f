from collections import Counter

import pytest
import torch

from fournee.training.errors import UserError
from fournee.training.evaluation.generation.conversation import Conversation
from fournee.training.sampling.sampler import generate
from tests.tiny import tiny_model, tiny_tokenizer

PROMPTS = [[5, 9, 200], [7] * 20 + [31], [44], list(range(50, 61))]


@pytest.fixture(scope="module")
def tokenizer():
    return tiny_tokenizer()


def lively(family="llama", **changes):
    """Weights large enough that the answer depends on every token of the prompt."""
    return tiny_model(family, initializer_range=0.5, init_std=0.5, **changes).eval()


def greedy_alone(model, prompt, length):
    ids = list(prompt)
    for _ in range(length):
        ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
    written = ids[len(prompt) :]
    return written[: written.index(2)] if 2 in written else written


@pytest.mark.parametrize("family", ["llama", "smollm3", "mistral", "gemma2", "opt", "gpt2"])
def test_a_batch_gives_the_answers_of_one_prompt_at_a_time(family, tokenizer):
    model = lively(family)
    answers = generate(model, tokenizer, PROMPTS, 8)
    assert [answer.ids for answer in answers] == [greedy_alone(model, p, 8) for p in PROMPTS]


def test_sampled_answers_depend_on_the_seed_and_not_on_the_batch(tokenizer):
    model = lively()
    together = generate(model, tokenizer, PROMPTS, 8, temperature=2, seed=1)
    assert together == generate(model, tokenizer, PROMPTS, 8, temperature=2, seed=1, batch_size=1)
    assert together != generate(model, tokenizer, PROMPTS, 8, temperature=2, seed=2)


def test_tokens_are_drawn_with_the_model_s_probabilities(tokenizer):
    model = lively()
    expected = (model(torch.tensor([[44]])).logits[0, -1] / 0.7).softmax(-1)
    answers = generate(model, tokenizer, [[44]] * 2000, 1, temperature=0.7, batch_size=2000)
    drawn = Counter(answer.ids[0] for answer in answers if answer.ids)
    for token in expected.topk(3).indices.tolist():
        assert drawn[token] / 2000 == pytest.approx(expected[token].item(), abs=0.035)


def test_the_model_s_shipped_settings_and_mode_are_set_aside_and_put_back(tokenizer):
    model = lively()
    plain = generate(model, tokenizer, PROMPTS, 8)
    model.generation_config.update(do_sample=True, temperature=3.0, repetition_penalty=5.0)
    assert generate(model.train(), tokenizer, PROMPTS, 8) == plain
    assert model.training and model.generation_config.repetition_penalty == 5.0


def test_an_answer_ends_at_any_of_the_model_s_stop_tokens(tokenizer):
    model = lively()
    (whole,) = generate(model, tokenizer, PROMPTS[:1], 8)
    model.generation_config.eos_token_id = [2, whole.ids[3]]
    (cut,) = generate(model, tokenizer, PROMPTS[:1], 8)
    assert (whole.stopped, cut.stopped) == (False, True)
    assert cut.ids == whole.ids[: whole.ids.index(whole.ids[3])]


def test_an_answer_never_runs_past_the_context(tokenizer):
    model = lively("gpt2", max_position_embeddings=24)
    short, long = generate(model, tokenizer, PROMPTS[:2], 8)
    assert (len(short.ids), len(long.ids)) == (8, 3)
    with pytest.raises(UserError, match="24 tokens leaves no room"):
        generate(model, tokenizer, [[5] * 24], 8)


def test_a_conversation_streams_remembers_and_forgets_the_oldest_turns(tokenizer):
    def encode(turns):
        return tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)

    talk = Conversation(lively(), tokenizer, encode, "chat", 6, temperature=0, seed=0)
    pieces = []
    talk.say("pain", pieces.append)
    assert [turn["content"] for turn in talk.turns] == ["pain", "".join(pieces)]
    for _ in range(12):
        talk.say("farine et levain", pieces.append)
    assert 2 < len(talk.turns) < 26
    assert talk.turns[0] == {"role": "user", "content": "farine et levain"}
