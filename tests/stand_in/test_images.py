"""Images on the card, with the towers whose shapes do not depend on values."""

import gc

import pytest
import torch

from fournee.training.planning.plan import Plan
from fournee.training.records import RunSummary
from tests.finished import run_stages
from tests.stand_in.card import Counts
from tests.tiny_vision import FAMILIES, save_tiny_vision_model, write_questions
from tests.workspaces import make_workspace


def with_real_images(family):
    """256 tokens an image and wider layers, so that activations outweigh torch's own workspace."""
    spec, wide = FAMILIES[family], {"hidden_size": 256, "intermediate_size": 2048}
    config, square = spec["config"], {"height": 64, "width": 64}
    config = config | {
        "vision_config": config["vision_config"] | wide | {"image_size": 64},
        "text_config": config["text_config"] | wide,
    }
    if family == "llava":
        sizes = {"size": {"shortest_edge": 64}, "crop_size": square}
        return {"config": config, "images": spec["images"] | sizes}
    return {
        "config": config | {"mm_tokens_per_image": 256},
        "images": spec["images"] | {"size": square},
        "processor": spec["processor"] | {"image_seq_length": 256},
    }


@pytest.mark.parametrize(("family", "train_tower"), [("llava", True), ("gemma3", False)])
def test_every_stage_works_on_the_card_within_the_plans_memory(
    family, train_tower, chats_file, tmp_path, monkeypatch
):
    settings = {
        "model": {"train_tower": train_tower},
        "data": {"source": "questions.jsonl", "max_length": 400},
        "hardware": {"compile": "off"},
    }
    model = save_tiny_vision_model(tmp_path / "model", family, **with_real_images(family))
    workspace = make_workspace(tmp_path / "work", model, chats_file, tiny=settings)
    write_questions(workspace.root)
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)  # the stand-in cannot run it
    monkeypatch.setattr("fournee.tasks.stages.dry_run.timing_seconds", lambda settings: 0)
    layout = run_stages(workspace, ["download", "tokenizer", "tokenize"]).layout
    for stage in ("dry_run", "train", "evaluate", "generate"):
        gc.collect()
        torch.cuda.reset_peak_memory_stats()  # as in a stage's own process
        before = Counts.now()
        run_stages(workspace, [stage])
        assert (Counts.now() - before).launches > 0, stage
    planned, used = Plan.read(layout.plan), RunSummary.read(layout.summary)
    assert planned.peak_memory_bytes == pytest.approx(used.peak_memory_bytes, rel=0.1)
