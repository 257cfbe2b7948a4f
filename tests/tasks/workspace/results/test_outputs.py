"""Outputs count by their content, and nothing of the user's is deleted as a side effect."""

import os
import shutil

import pytest

from fournee.tasks.workspace.layout import Layout
from fournee.tasks.workspace.results.dvc_repo import listings, object_path
from fournee.tasks.workspace.results.outputs import Outputs, link_adapter
from tests.in_process import QUICK, run, steps_trained
from tests.workspaces import merged

pytestmark = pytest.mark.slow


def write_over(path):
    """In place, and leaving the size, the mode and the mtime as they were."""
    before = path.stat()
    path.chmod(0o644)
    with path.open("r+b") as file:
        file.seek(-6, os.SEEK_END)
        file.write(b"damage")
    path.chmod(before.st_mode)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def cached(workspace, digest):
    return workspace.root / ".dvc/cache" / object_path(digest)


def test_weights_that_are_changed_in_place_are_not_taken_for_the_cached_ones(trained):
    weights = trained.weights()
    write_over(trained.layout().model / "model.safetensors")
    assert run(trained, until="train") == ["train"]
    assert (trained.weights(), steps_trained(trained)) == (weights, [])
    assert (trained.layout().aside / "model/model.safetensors").read_bytes().endswith(b"damage")
    digest = Outputs(trained.layout()).manifest("train").files["model/model.safetensors"]
    assert cached(trained, digest).read_bytes() == weights


def test_an_earlier_result_that_is_damaged_in_the_cache_is_not_restored(trained):
    weights, layout = trained.weights(), trained.layout()
    digest = Outputs(layout).manifest("train").files["model/model.safetensors"]
    trained.write_params(tiny=merged(QUICK, {"train": {"steps": 1}}))
    run(trained, until="train")
    write_over(cached(trained, digest))
    trained.write_params(tiny=QUICK)
    run(trained, until="train")
    assert (trained.weights(), steps_trained(trained)) == (weights, [1])


def test_another_experiment_is_not_handed_damaged_rows_or_their_damaged_listing(trained):
    def files(name):
        return {path.name: path.read_bytes() for path in trained.layout(name).rows.iterdir()}

    rows = Outputs(trained.layout()).manifest("download").files
    intact, ((digest, listing),) = files("tiny"), listings(rows).items()
    write_over(trained.layout().rows / "summary.json")
    write_over(cached(trained, digest))
    trained.write_params(tiny=QUICK, twin={})
    run(trained, "twin", until="download")
    assert files("twin") == intact
    assert cached(trained, digest).read_bytes() == listing


def test_training_again_for_want_of_any_intact_copy_is_announced(trained, caplog):
    weights = trained.weights()
    write_over(trained.layout().model / "model.safetensors")
    shutil.rmtree(trained.layout().checkpoints)
    run(trained, until="train")
    assert "tiny has finished training before" in caplog.text
    assert trained.weights() == weights


def test_a_users_file_among_the_outputs_is_set_aside_and_costs_no_work(trained, caplog):
    (trained.layout().model / "notes.txt").write_text("mine")
    (trained.layout().model / "data").symlink_to(trained.root / "examples")
    assert run(trained) == []
    assert (trained.layout().aside / "model/notes.txt").read_text() == "mine"
    assert (trained.layout().aside / "model/data/demo").is_dir()
    assert "is now set-aside/tiny/model/data, with 1 more" in caplog.text


def test_dvcignore_keeps_no_file_out_of_dvcs_cache(trained):
    for folder in (".dvc/cache", "outputs", "prepared"):
        shutil.rmtree(trained.root / folder)
    (trained.root / "dvc.lock").unlink()
    with (trained.root / ".dvcignore").open("a") as rules:
        rules.write("*.safetensors\n*.bin\n*.json\ntokenizer/\n")
    assert run(trained, until="train") == []
    for stage in ("tokenize", "train"):
        files = Outputs(trained.layout()).manifest(stage).files
        assert all(cached(trained, md5).exists() for md5 in (*files.values(), *listings(files)))


def test_with_saves_turned_off_the_store_keeps_the_model(trained):
    trained.write_params(tiny=merged(QUICK, {"train": {"steps": 2}, "checkpoint": {"every": 0}}))
    run(trained, until="train")
    weights = trained.weights()
    assert steps_trained(trained) == [1, 2]
    for folder in (".dvc/cache", "outputs", "checkpoints"):
        shutil.rmtree(trained.root / folder)
    assert (run(trained, until="train"), trained.weights()) == ([], weights)


def test_resume_trains_on_from_the_named_checkpoint(trained):
    weights = trained.weights()
    assert run(trained, resume="step-2", until="train") == ["train"]
    assert (trained.weights(), steps_trained(trained)) == (weights, [3])


def test_what_a_failed_stage_left_is_not_set_aside(trained, monkeypatch):
    from fournee.tasks.stages import generate

    def fail(job):
        job.layout.generations.write_text("half")
        raise RuntimeError

    trained.write_params(tiny=merged(QUICK, {"generate": {"max_new_tokens": 3}}))
    with monkeypatch.context() as patched, pytest.raises(RuntimeError):
        patched.setattr(generate, "run", fail)
        run(trained)
    assert run(trained, until="generate") == ["generate"]
    assert not trained.layout().aside.exists()


@pytest.mark.parametrize("place", ["model/adapter", "model"])
def test_the_adapter_is_shown_for_as_long_as_the_model_has_one(tmp_path, place):
    layout = Layout(tmp_path, "tiny")
    (layout.outputs / place).mkdir(parents=True)
    (layout.outputs / place / "adapter_config.json").write_text("{}")
    link_adapter(layout)
    assert (layout.adapter / "adapter_config.json").exists()
    shutil.rmtree(layout.model)
    link_adapter(layout)
    assert not layout.adapter.is_symlink()
