"""Checkpoints, and going on from them to the very same weights."""

import errno
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from fournee.training import Callback, FourneeError, Trainer
from fournee.training.checkpoints import folder as disk
from fournee.training.checkpoints import tensors
from fournee.training.distributed import shards
from fournee.training.errors import TransientError
from fournee.training.loop.journal import read_journal
from fournee.training.models.lora import add_adapter
from fournee.training.settings.model import LoraSettings
from tests.engines import Crash, same_weights
from tests.tiny import tiny_model

pytestmark = pytest.mark.slow


FILES = ["checkpoint.json", "state.json", "weights-0.safetensors", "optimizer-0.safetensors"]
PLATEAU = {"max_batch_size": 8, "patience": 2, "on_plateau": True, "window": 1, "lookback": 1}


def train(data, folder=None, *, model=None, held_out=None, resume=None, **settings):
    model = model or tiny_model()
    usual = {"steps": 9, "batch_size": 2, "lr": 1e-2, "hardware": {"device": "cpu"}}
    usual |= {"checkpoint": {"every": 2}} if folder else {}
    trainer = Trainer(model, data, held_out, folder=folder, **usual | settings)
    trainer.summary, trainer.model = trainer.train(resume), model
    return trainer


def crash(data, folder, step, **settings):
    with pytest.raises(KeyboardInterrupt):
        train(data, folder, callbacks=[Crash(step)], **settings)


def saved_steps(folder):
    return [disk.step_of(path) for path in disk.list_checkpoints(folder)]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"optimizer": "muon"},
        {"optimizer": "sgd"},
        {"optimizer": torch.optim.RMSprop},
        {"optimizer": "adamw-8bit"},
        {"neftune": 5},
        {"precision": "fp16"},
        {"schedule": "plateau", "patience": 1, "lr": 0.3, "validation": {"every": 1}},
        {"growth": {"max_batch_size": 8, "patience": 3}},
        {"growth": PLATEAU | {"min_gain": 0.5}},
    ],
    ids=str,
)
def test_a_run_that_crashed_twice_ends_as_an_unbroken_one(settings, store, held_out, tmp_path):
    if settings.get("optimizer") == "adamw-8bit":
        pytest.importorskip("bitsandbytes")

    def given():
        return {"model": tiny_model(attention_dropout=0.1), "held_out": held_out, **settings}

    unbroken = train(store, **given())
    crash(store, tmp_path / "run", 5, **given())
    crash(store, tmp_path / "run", 8, **given())
    resumed = train(store, tmp_path / "run", **given())

    assert same_weights(unbroken.model, resumed.model)
    course = [
        [(s.step, s.lr, s.loss, s.samples) for s in t.history.steps] for t in (unbroken, resumed)
    ]
    assert course[0] == course[1]
    assert [step.step for step in read_journal(tmp_path / "run").steps] == list(range(1, 10))
    assert resumed.history.steps[-1].samples == (8 if "growth" in settings else 2)


@pytest.mark.parametrize("harm", ["remove", "truncate", "flip"])
@pytest.mark.parametrize("name", FILES)
def test_a_damaged_checkpoint_is_named_and_passed_over(name, harm, store, tmp_path):
    crash(store, tmp_path / "run", 7)
    file = tmp_path / "run/step-6" / name
    assert sorted(path.name for path in file.parent.iterdir()) == sorted(FILES)
    content = bytearray(file.read_bytes())
    content[-20] ^= 1
    file.write_bytes(content[: len(content) // 2] if harm == "truncate" else content)
    if harm == "remove":
        file.unlink()

    resumed = train(store, tmp_path / "run")

    damaged, went_on = resumed.history.events
    assert "step-6 is damaged" in damaged.message
    assert str(tmp_path / "run/set-aside/step-6") in damaged.message
    assert saved_steps(tmp_path / "run/set-aside") == [6]
    assert (went_on.kind, went_on.step) == ("resumed", 4)
    assert same_weights(resumed.model, train(store).model)


def test_the_best_and_the_newest_are_kept_and_the_best_is_exported(store, held_out, tmp_path):
    overfitting = {"held_out": held_out, "steps": 40, "validation": {"every": 4}, "batch_size": 12}
    trained = train(store, tmp_path / "run", checkpoint={"every": 5, "keep": 1}, **overfitting)
    best = min(trained.history.validations, key=lambda validation: validation.loss).step
    assert saved_steps(tmp_path / "run") == [best, 40]
    assert trained.summary.exported_step == best
    at_best = tiny_model()
    tensors.load_weights(tmp_path / f"run/step-{best}", at_best)
    assert same_weights(at_best, trained.model)
    assert train(store, export="last", **overfitting).summary.exported_step == 40

    (tmp_path / f"run/step-{best}/weights-0.safetensors").unlink()
    again = train(store, tmp_path / "run", **overfitting)
    assert again.summary.exported_step == 40
    assert "best checkpoint" in again.history.events[-1].message


def test_a_named_checkpoint_is_taken_from_anywhere(store, tmp_path):
    whole = train(store, tmp_path / "first", checkpoint={"every": 2, "keep": 9})
    copy = shutil.copytree(tmp_path / "first/step-4", tmp_path / "kept aside")
    resumed = train(store, tmp_path / "second", resume=copy)
    assert resumed.history.events[0].step == 4
    assert same_weights(whole.model, resumed.model)
    with pytest.raises(FourneeError, match="not a usable checkpoint"):
        train(store, tmp_path / "second", resume=tmp_path / "nowhere")
    assert saved_steps(tmp_path / "second") == [8, 9]


def test_a_changed_setting_is_refused_by_name_and_a_harmless_one_applied(store, tmp_path):
    crash(store, tmp_path / "run", 5)
    with pytest.raises(FourneeError, match="batch_size was 2, and is now 3"):
        train(store, tmp_path / "run", batch_size=3)
    train(store, tmp_path / "run", checkpoint={"every": 1, "keep": 3})
    assert saved_steps(tmp_path / "run") == [7, 8, 9]


@pytest.mark.parametrize("background", ["on", "off"])
def test_a_full_disk_leaves_the_previous_checkpoint_usable(
    background, store, tmp_path, monkeypatch
):
    def fill_up(contents, path, notes):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    crash(store, tmp_path / "run", 5)
    with monkeypatch.context() as patched, pytest.raises(FourneeError, match="Free some disk"):
        patched.setattr(tensors, "save_file", fill_up)
        train(store, tmp_path / "run", checkpoint={"every": 2, "background": background})

    assert saved_steps(tmp_path / "run") == [2, 4]
    assert not list((tmp_path / "run").glob(".draft*"))
    resumed = train(store, tmp_path / "run")
    assert "save_failed" in {event.kind for event in resumed.history.events}
    assert same_weights(resumed.model, train(store).model)


def test_a_checkpoint_of_a_later_format_is_refused_and_left_alone(store, tmp_path):
    crash(store, tmp_path / "run", 5)
    newest = tmp_path / "run/step-4"
    later = disk.Manifest.read(newest / disk.MANIFEST).model_copy(update={"format": 2})
    newest.rename(disk.temporary_path(newest.parent, 4))
    disk.commit(newest.parent, later)
    with pytest.raises(FourneeError, match="Upgrade"):
        train(store, tmp_path / "run")
    assert saved_steps(tmp_path / "run") == [2, 4]


def test_a_lora_checkpoint_holds_only_the_adapter(store, tmp_path):
    from safetensors.torch import load_file

    train(store, tmp_path / "run", model=add_adapter(tiny_model(), LoraSettings(rank=2)))
    names = load_file(tmp_path / "run/step-9/weights-0.safetensors")
    assert names
    assert all("lora_" in name for name in names)


def test_callbacks_see_passes_and_steps_and_cannot_stop_training(store):
    moments = []

    class Watcher(Callback):
        def on_pass_start(self, number):
            moments.append(f"pass {number}")

        def on_step_end(self, record):
            moments.append(record.step)
            raise ValueError("a bug in a callback")

        def on_pass_end(self, number):
            moments.append("end")

    train(store, steps=None, passes=2, batch_size=6, callbacks=[Watcher()])
    assert moments == ["pass 1", 1, 2, "end", "pass 2", 3, 4, "end"]


def test_going_on_from_an_earlier_step_sets_the_later_ones_aside(store, tmp_path):
    run, saving = tmp_path / "run", {"every": 2, "keep": 9}
    whole = train(store, run, checkpoint=saving)
    with pytest.raises(KeyboardInterrupt):
        train(store, run, resume=run / "step-4", checkpoint=saving, callbacks=[Crash(6)])
    assert (saved_steps(run), saved_steps(run / "set-aside")) == ([2, 4], [6, 8, 9])
    assert str(run / "set-aside") in read_journal(run).events[0].message

    back = train(store, run, resume=run / "set-aside/step-9")
    assert same_weights(back.model, whole.model)


@pytest.mark.parametrize("name", ["checkpoint.json", "weights-0.safetensors"])
def test_a_disk_that_fails_to_answer_is_not_taken_for_damage(name, store, tmp_path, monkeypatch):
    crash(store, tmp_path / "run", 5)
    with monkeypatch.context() as patched, pytest.raises(TransientError, match="step-4 cannot"):
        fail_to_read(patched, tmp_path / "run/step-4" / name)
        train(store, tmp_path / "run")
    assert train(store, tmp_path / "run").history.events[0].step == 4


def test_nothing_is_pruned_while_the_best_step_cannot_be_read(store, tmp_path, monkeypatch):
    train(store, tmp_path / "run", checkpoint={"every": 4, "keep": 3})
    fail_to_read(monkeypatch, tmp_path / "run/step-9/checkpoint.json")
    disk.prune(tmp_path / "run", keep=1)
    assert saved_steps(tmp_path / "run") == [4, 8, 9]


def fail_to_read(monkeypatch, failing):
    def opened(path, *arguments, real=Path.open, **options):
        if path == failing:
            raise OSError(errno.EIO, "Input/output error")
        return real(path, *arguments, **options)

    monkeypatch.setattr(Path, "open", opened)


@pytest.mark.parametrize("lora", [False, True])
def test_a_folder_that_was_made_from_another_base_model_is_refused(lora, store, tmp_path):
    def loaded(name):
        model = AutoModelForCausalLM.from_pretrained(tmp_path / name)
        return add_adapter(model, LoraSettings(rank=2)) if lora else model

    base = tiny_model()
    base.save_pretrained(tmp_path / "base")
    base.save_pretrained(tmp_path / "moved")
    train(store, model=base, steps=1).model.save_pretrained(tmp_path / "other")
    crash(store, tmp_path / "run", 5, model=loaded("base"))
    with pytest.raises(FourneeError, match="another base model"):
        train(store, tmp_path / "run", model=loaded("other"))
    went_on = train(store, tmp_path / "run", model=loaded("moved"))
    assert [event.kind for event in went_on.history.events] == ["resumed"]


def test_a_half_trained_model_goes_on_and_new_random_weights_do_with_a_warning(store, tmp_path):
    tiny_model().save_pretrained(tmp_path / "base")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    crash(store, tmp_path / "run", 5, model=model)
    crash(store, tmp_path / "run", 7, model=model.eval())
    resumed = train(store, tmp_path / "run", model=type(model)(tiny_model().config))
    assert [e.kind for e in resumed.history.events] == ["resumed", "other_weights", "resumed"]


def test_spelling_out_a_default_is_no_change(store, tmp_path):
    crash(store, tmp_path / "run", 5)
    resumed = train(store, tmp_path / "run", optimizer="adamw", schedule="cosine", clip=1)
    assert resumed.history.events[0].step == 4


def test_a_save_brings_one_part_to_the_host_at_a_time(store, tmp_path, monkeypatch):
    taken, held = [], []

    def take(tensor, real=shards.first_row):
        taken.append(tensor.nbytes)
        return real(tensor)

    def write(contents, path, notes, real=tensors.save_file):
        held.append(sum(taken))
        taken.clear()
        real(contents, path, notes)

    largest = max(parameter.nbytes for parameter in tiny_model().parameters())
    with monkeypatch.context() as patched:
        patched.setattr(tensors, "PART_BYTES", largest)
        patched.setattr(tensors, "save_file", write)
        patched.setattr(shards, "first_row", take)
        crash(store, tmp_path / "run", 3, checkpoint={"every": 2, "background": "off"})
    assert len(held) > 4
    assert max(held) <= largest
    assert same_weights(train(store, tmp_path / "run").model, train(store).model)
