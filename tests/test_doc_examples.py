"""Every Python example of the docs runs as it is written, on a tiny model.

A page's examples run in order and share their variables. Those that call `fournee serve` are run
by test_guides.py, which has a server.
"""

import ast
import math
from pathlib import Path

import pytest
import torch

from fournee.training import Objective, OnPolicy, Trainer, load, load_tokens, save
from fournee.training.scoring.metric import load_metric
from tests.doc_pages import DEFAULT_URL, blocks, pages
from tests.tiny import tiny_model, tiny_tokenizer, write_chats, write_pairs

EXAMPLES = {
    page: examples
    for page in pages()
    if (examples := [code for code in blocks(page, "python") if DEFAULT_URL not in code])
}
# The examples' models: a local folder takes priority over a Hub id of the same name.
BASE, EXPORT = "HuggingFaceTB/SmolLM2-135M-Instruct", "outputs/demo/model"
# It has every column that an example's reward reads.
ROW = {"completion": "54", "answer": "54", "sum": 54, "target": 54, "Correct Answers": "LIV; 54"}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for name in (BASE, EXPORT):
        save(tiny_model(max_position_embeddings=1024), tiny_tokenizer(), name)
    write_chats(tmp_path / "chats.jsonl", 40)


def run_examples(page):
    """Returns the page's variables. It starts with those that the text leaves to the reader."""
    variables = {
        "__name__": "example",
        "pairs": torch.arange(64).view(8, 8),
        "held_out": torch.arange(16).view(2, 8),
        "loss": lambda model, batch: model(input_ids=batch, labels=batch).loss,
    }
    for code in EXAMPLES[page]:
        exec(compile(code, page, "exec"), variables)
    return variables


def functions_of(code):
    return [node.name for node in ast.parse(code).body if isinstance(node, ast.FunctionDef)]


def check_reward(code, name):
    Path(f"{name}_example.py").write_text(code, "utf-8")
    reward = load_metric(f"{name}_example.py:{name}", "train.rewards")
    right, wrong = (reward.score(answer, ROW, "the row") for answer in ("54", "63"))
    assert right > wrong, name


def check_objective(objective):
    model, tokenizer = load(BASE)
    on_pairs = objective.learns_from == "pairs"
    source = write_pairs(Path("pairs.jsonl"))["source"] if on_pairs else "chats.jsonl"
    data, train = {}, {}
    if isinstance(objective, OnPolicy):
        data = {"learn_from": "prompts"}
        train = {"rewards": ["token_f1"], "batch_size": 2, "sampling": {"max_new_tokens": 4}}
    tokens = load_tokens(source, tokenizer, **data)
    trainer = Trainer(model, tokens.train, objective=objective, steps=1, **train)
    assert math.isfinite(trainer.train().final_loss)
    assert trainer.history.steps[0].grad_norm > 0


@pytest.mark.parametrize("page", EXAMPLES)
def test_a_page_s_examples_run_and_its_rewards_and_objectives_work(page, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())  # so that loading a reward leaves sys.path as it was
    variables = run_examples(page)
    for code in EXAMPLES[page]:
        for name in functions_of(code):
            check_reward(code, name)
    for value in variables.values():
        if (
            isinstance(value, type)
            and value.__module__ == "example"
            and issubclass(value, Objective | OnPolicy)
        ):
            check_objective(value())
    if "trainer" in variables:
        assert variables["trainer"].history.steps and load("tuned")
