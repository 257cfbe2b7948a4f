import pytest
import torch

from benchmarks.chat_templates import byte_tokenizer, templates
from fournee.training.evaluation.generation import conversation
from fournee.training.evaluation.generation.conversation import Conversation
from fournee.training.records import Answer
from tests.tiny import tiny_model


@pytest.mark.parametrize(
    ("template", "written"),
    [
        ("qwen3", "<think>\nIt is dark.\n</think>\n\nRye, if 1 < 2"),
        ("qwen3_6", "It is dark.\n</think>\n\nRye, if 1 < 2"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>It is dark.<|end|><|start|>assistant<|channel|>final"
            "<|message|>Rye, if 1 < 2",
        ),
    ],
)
def test_reasoning_is_shown_and_remembered_apart_from_the_answer(template, written, monkeypatch):
    tokenizer = byte_tokenizer(templates()[template])
    ids = tokenizer.encode(written, add_special_tokens=False)

    def dictate(model, tokenizer, prompts, *how, streamer):
        for tokens in (prompts, *([token] for token in ids)):
            streamer.put(torch.tensor(tokens))
        streamer.end()
        return [Answer(text=written, ids=ids, stopped=True)]

    def encode(turns):
        return tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)

    monkeypatch.setattr(conversation, "generate", dictate)
    talk, said, thought = Conversation(tiny_model(), tokenizer, encode, "chat", 9, 0, 0), [], []
    talk.say("Which?", said.append, thought.append)
    assert ("".join(thought), "".join(said)) == ("It is dark.", "Rye, if 1 < 2") and len(said) > 1
    turn = {"role": "assistant", "content": "Rye, if 1 < 2", "reasoning_content": "It is dark."}
    assert talk.turns[-1] == turn
