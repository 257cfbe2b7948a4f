"""The GPU work of every stage, in a workspace."""

import gc

import pytest
import torch

from fournee.training.planning.plan import Plan
from tests.finished import run_stages
from tests.stand_in.card import Counts
from tests.workspaces import make_workspace

LORAS = {"all weights": None, "QLoRA": {"rank": 4, "quantize": True}}


@pytest.mark.parametrize("kind", LORAS)
def test_every_stage_works_on_the_card_and_off_cudnns_attention(
    kind, inputs, tmp_path, monkeypatch
):
    settings = {
        "model": {"lora": LORAS[kind]},
        "hardware": {"compile": "off"},
        "generate": {"max_new_tokens": 24},
    }
    workspace = make_workspace(tmp_path, inputs / "llama", inputs / "answers.jsonl", tiny=settings)
    attend, with_cudnn = torch.nn.functional.scaled_dot_product_attention, []

    def noting(query, *given, **more):
        with_cudnn.append(query.is_cuda and torch.backends.cuda.cudnn_sdp_enabled())
        return attend(query, *given, **more)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", noting)
    monkeypatch.setattr("fournee.tasks.stages.dry_run.timing_seconds", lambda settings: 0)
    # Neither export fits: one streams its layers from the host, and the other stays in 4 bits.
    monkeypatch.setattr("fournee.tasks.evaluation.models.INFERENCE_WEIGHT_SHARE", 0)
    run_stages(workspace, ["download", "tokenizer", "tokenize"])
    for stage in ("dry_run", "train", "evaluate", "generate"):
        before = Counts.now()
        run_stages(workspace, [stage])
        assert (Counts.now() - before).launches > 0, stage
        assert with_cudnn and not any(with_cudnn), stage


def test_the_plans_memory_is_trainings_where_no_step_fills_a_micro_batch(
    inputs, tmp_path, monkeypatch
):
    settings = {"train": {"batch_size": 2}, "hardware": {"compile": "off"}}
    workspace = make_workspace(tmp_path, inputs / "llama", inputs / "answers.jsonl", tiny=settings)
    monkeypatch.setattr("fournee.tasks.stages.dry_run.timing_seconds", lambda settings: 0)
    layout = run_stages(workspace, ["download", "tokenizer", "tokenize", "dry_run"]).layout
    gc.collect()
    torch.cuda.reset_peak_memory_stats()  # as in a stage's own process
    run_stages(workspace, ["train"])
    planned = Plan.read(layout.plan).peak_memory_bytes
    assert planned == pytest.approx(torch.cuda.max_memory_allocated(), rel=0.05)
