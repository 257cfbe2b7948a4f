"""The export stage with a format that it has never heard of."""

import shutil
from contextlib import contextmanager
from dataclasses import dataclass

import pytest
import torch
from transformers import AutoTokenizer

from fournee.training.data.store import TokenStore, write_store
from fournee.training.models.loading import open_model
from fournee.training.sample import Sample
from fournee.training.sampling.sampler import generate
from tests.finished import ANSWER, finished_workspace, run_stages
from tests.hub_server import hub_in_use

SETTINGS = ["export.gguf=f16", "export.tokens=64", "push.repo=baker/loaf"]


class Archives:
    engine = "an unpacker"

    def write(self, source, folder):
        return {"f16": folder / shutil.make_archive(folder / "model", "zip", source.folder)}

    def faults(self, file, source):
        return []

    @contextmanager
    def serving(self, file, source, context):
        folder = file.parents[3] / "unpacked"
        shutil.unpack_archive(file, folder)
        yield Unpacked(open_model(folder, "cpu"), AutoTokenizer.from_pretrained(folder))


@dataclass
class Unpacked:
    model: torch.nn.Module
    tokenizer: AutoTokenizer
    tokens_per_second = None

    @property
    def stop_token(self):
        return self.tokenizer.eos_token

    def prompt_ids(self, exchange):
        chat = self.tokenizer.apply_chat_template(exchange.messages, add_generation_prompt=True)
        return chat["input_ids"]

    def loss(self, context, token):
        return -self.model(torch.tensor([context])).logits[0, -1].log_softmax(0)[token].item()

    def answer(self, exchange, tokens, seed):
        prompts = [self.prompt_ids(exchange)]
        return generate(self.model, self.tokenizer, prompts, tokens, 0, seed, 1)[0]


@pytest.mark.parametrize("data_has_answers", [True, False])
def test_a_new_format_is_tested_reported_and_published_with_no_change_to_the_stages(
    tmp_path_factory, monkeypatch, data_has_answers
):
    workspace = finished_workspace(tmp_path_factory)
    monkeypatch.setattr("fournee.tasks.stages.export.exporters", lambda _: [Archives()])
    for split in [] if data_has_answers else ["test", "validation", "train"]:
        store = TokenStore(workspace.layout().tokens / split)
        prompts = [Sample(ids, mask & False) for ids, mask in store]
        write_store(store.folder, prompts, store.kind, store.max_length)
    with hub_in_use(monkeypatch) as hub:
        run_stages(workspace, ["export", "report", "push"], SETTINGS)
    checks, sent = workspace.read("outputs/tiny/export/checks.json"), hub.repos["baker/loaf"].files
    (file,) = checks["files"]
    assert file["loss"] == pytest.approx(checks["loss"], rel=1e-3)
    assert {answer["text"] for answer in file["answers"]} == {ANSWER}
    assert "model.zip, in an unpacker" in workspace.layout().report.read_text("utf-8")
    assert "model.zip" in sent and "Modelfile" not in sent
    assert b"llama-server" not in sent["README.md"]
