import logging
import os
import shutil
import signal
import time

import pytest

from fournee.tasks.runs.mirror import mirror_of, mirrored, restore
from fournee.tasks.stopping import stopping_at_once
from fournee.training.checkpoints import folder as disk
from fournee.training.checkpoints import mirror as mirror_module
from fournee.training.checkpoints import uploader as uploader_module
from fournee.training.checkpoints.mirror import Mirror
from fournee.training.checkpoints.reference_mirror import ReferenceMirror
from fournee.training.checkpoints.uploader import Uploader
from fournee.training.disk.files import set_aside
from fournee.training.errors import TransientError, UserError
from fournee.training.network import bucket as bucket_module
from fournee.training.network.bucket import Bucket
from fournee.training.system.locks import file_lock
from tests.s3_server import one_in_ten
from tests.workspaces import make_workspace

pytestmark = pytest.mark.slow


@pytest.fixture
def bucket(s3, monkeypatch):
    monkeypatch.setattr(uploader_module, "RETRY_SECONDS", 0.1)
    monkeypatch.setattr(bucket_module, "PROBE_SECONDS", 1)
    s3.start()
    return Bucket.at(s3.new_bucket())


@pytest.fixture
def proxy(bucket, s3_proxy):
    """`bucket` is opened first, and so does not go through it."""
    return s3_proxy


def save(run, step, content=b"weights", best=None):
    temporary = disk.temporary_path(run, step)
    temporary.mkdir(parents=True)
    (temporary / "weights.safetensors").write_bytes(content * step)
    (temporary / "state.json").write_text(f'{{"step": {step}}}')
    files = {path.name: disk.FileEntry.of(path) for path in temporary.iterdir()}
    return disk.commit(run, disk.Manifest(step=step, best_step=best, files=files))


def mirrored_steps(bucket):
    manifests = (name for name in bucket.names() if name.endswith(disk.MANIFEST))
    return {int(name.split("/")[0][5:]) for name in manifests if name.startswith("step-")}


def contents(run):
    return {path.relative_to(run): path.read_bytes() for path in run.rglob("*") if path.is_file()}


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_new_machine_gets_the_checkpoints_and_the_length(bucket, tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    save(old, 2), save(old, 10)
    (old / "length.json").write_text('{"steps": 77}')
    Mirror(old, bucket).push()
    Mirror(new, bucket).pull()
    assert contents(new) == contents(old)


def test_the_mirror_keeps_what_the_disk_keeps(bucket, tmp_path):
    mirror = Mirror(tmp_path, bucket)
    for step in (900, 1000, 1100, 1200):
        save(tmp_path, step, best=900)
        disk.prune(tmp_path, keep=1)
        mirror.push()
    assert {name.split("/")[0] for name in bucket.names()} == {"step-900", "step-1200"}


def test_an_upload_cut_at_any_file_is_not_pulled_and_costs_no_older_one(
    bucket, tmp_path, monkeypatch
):
    old = tmp_path / "old"
    save(old, 1)
    Mirror(old, bucket).push()
    save(old, 2)
    disk.prune(old, keep=1)
    upload = Bucket.upload
    for allowed in (0, 1):
        sent = []

        def cut(self, path, name, allowed=allowed, sent=sent):
            if len(sent) == allowed:
                raise TransientError("cut")
            sent.append(upload(self, path, name))

        with monkeypatch.context() as patch, pytest.raises(TransientError):
            patch.setattr(Bucket, "upload", cut)
            Mirror(old, bucket).push()
        new = tmp_path / f"new-{allowed}"
        Mirror(new, bucket).pull()
        assert [path.name for path in disk.list_checkpoints(new)] == ["step-1"]
    Mirror(old, bucket).push()
    assert mirrored_steps(bucket) == {2}


def test_an_upload_ends_though_its_checkpoint_is_pruned_meanwhile(bucket, tmp_path, monkeypatch):
    folder = save(tmp_path / "old", 1)
    upload = Bucket.upload

    def prune_first(self, path, name):
        shutil.rmtree(folder, ignore_errors=True)
        upload(self, path, name)

    monkeypatch.setattr(Bucket, "upload", prune_first)
    Mirror(tmp_path / "old", bucket).push()
    Mirror(tmp_path / "new", bucket).pull()
    assert disk.find_damage(tmp_path / "new" / "step-1") is None


def test_a_damaged_copy_is_named_passed_over_and_replaced(bucket, tmp_path, caplog):
    old, new = tmp_path / "old", tmp_path / "new"
    save(old, 1), save(old, 2)
    Mirror(old, bucket).push()
    bucket.write("step-2/weights.safetensors", b"WEIGHTSweights")
    Mirror(new, bucket).pull()
    assert [path.name for path in new.iterdir()] == ["step-1"]
    assert "step-2, which is damaged: weights.safetensors does not match" in caplog.text
    save(new, 2)
    Mirror(new, bucket).push()
    assert bucket.read("step-2/weights.safetensors") == b"weightsweights"


@pytest.mark.parametrize("which", ["best", "newest"])
def test_a_checkpoint_damaged_on_disk_is_mended_from_the_mirror(bucket, tmp_path, which):
    folder = {"best": save(tmp_path, 1), "newest": save(tmp_path, 3, best=1)}[which]
    Mirror(tmp_path, bucket).push()
    (folder / "state.json").unlink()
    Mirror(tmp_path, bucket).pull()
    assert disk.find_damage(folder) is None


def test_a_damaged_checkpoint_never_displaces_a_good_copy(bucket, tmp_path):
    save(tmp_path, 1)
    Mirror(tmp_path, bucket).push()
    (save(tmp_path, 2) / "weights.safetensors").write_bytes(b"")
    disk.prune(tmp_path, keep=1)
    Mirror(tmp_path, bucket).push()
    assert mirrored_steps(bucket) == {1}


def test_one_request_in_ten_answered_by_a_500_changes_nothing(bucket, proxy, tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    for step in range(1, 7):
        save(old, step)
    draws = one_in_ten()
    proxy.fails = lambda *_: not proxy.failed or draws()  # the first is the probe
    Mirror(old, Bucket.at(bucket.url)).push()
    Mirror(new, Bucket.at(bucket.url)).pull()
    assert {"GET", "PUT"} <= {method for method, _ in proxy.failed}
    assert contents(new) == contents(old)


@pytest.fixture
def lost(bucket, tmp_path, monkeypatch):
    """The run of a lost machine, in the bucket, and its place on a new one."""
    monkeypatch.setattr(bucket_module, "ATTEMPTS", 1)
    old = tmp_path / "old" / "mine" / "abc"
    for step in (1, 2, 3, 4):
        save(old, step, best=2)
    mirror_of(old, bucket).push()
    return tmp_path / "new" / "mine" / "abc"


@pytest.mark.parametrize("unreadable", ["", "step-4", "step-2"])  # all, the newest, the best
def test_a_run_stops_rather_than_repeat_what_the_bucket_holds(bucket, lost, proxy, unreadable):
    if unreadable:
        save(lost, 1)
    proxy.fails = lambda _, path: unreadable in path
    with pytest.raises(TransientError, match="does not start over"):
        restore(lost, bucket.url)
    proxy.fails = lambda *_: False
    restore(lost, bucket.url)
    assert len(disk.list_checkpoints(lost)) == 4


def test_the_newest_and_the_best_come_first_and_are_enough_to_go_on(bucket, lost, proxy):
    proxy.fails = lambda _, path: "step-3" in path
    restore(lost, bucket.url)
    assert [path.name for path in disk.list_checkpoints(lost)] == ["step-2", "step-4"]
    mirror_of(lost, bucket).push()
    assert mirrored_steps(bucket / "checkpoints/mine/abc") == {1, 2, 3, 4}


def test_training_does_not_go_on_if_its_checkpoints_would_be_refused(bucket, lost, proxy):
    save(lost, 4, best=2)
    proxy.refuse_writes()
    with pytest.raises(UserError, match="refuses these credentials"):
        restore(lost, bucket.url)


@pytest.mark.parametrize("first", ["push", "pull"])  # a kill may come before the next upload
def test_what_the_disk_sets_aside_the_bucket_does_too(bucket, tmp_path, first):
    mirror = Mirror(tmp_path, bucket)
    save(tmp_path, 1), save(tmp_path, 2), save(tmp_path, 3)
    mirror.push()
    for step in (2, 3):
        set_aside(tmp_path / f"step-{step}", tmp_path / "set-aside")
    save(tmp_path, 2, content=b"other")
    getattr(mirror, first)()
    mirror.push()
    assert mirrored_steps(bucket) == {1, 2}
    assert not (tmp_path / "step-3").exists()
    kept = bucket / "set-aside"
    weights = {kept.read(name) for name in kept.names() if name.endswith(".safetensors")}
    assert weights == {b"weights" * 2, b"weights" * 3}


def test_a_rollback_reaches_the_mirror(bucket, tmp_path):
    mirror = Mirror(tmp_path, bucket)
    save(tmp_path, 1), save(tmp_path, 2), save(tmp_path, 3)
    mirror.push()
    disk.discard(tmp_path / "step-3")
    save(tmp_path, 2, content=b"other")
    mirror.push()
    assert mirrored_steps(bucket) == {1, 2}
    assert bucket.read("step-2/weights.safetensors") == b"otherother"


@pytest.mark.parametrize("steps", [5000, 4800])
def test_a_machine_that_started_during_an_outage_leaves_the_lost_ones_work(bucket, tmp_path, steps):
    lost, fresh, third = tmp_path / "lost", tmp_path / "fresh", tmp_path / "third"
    save(lost, 4000), save(fresh, 10)
    (lost / "length.json").write_text('{"steps": 5000}')
    (fresh / "length.json").write_text(f'{{"steps": {steps}}}')
    Mirror(lost, bucket).push()
    Mirror(fresh, bucket).push()
    Mirror(third, bucket).pull()
    assert contents(lost).items() <= contents(third).items()
    Mirror(fresh, bucket).pull()
    assert (fresh / "step-4000").exists() == (steps == 5000)


def test_the_mirror_catches_up_after_an_outage_and_warns_once(bucket, s3, tmp_path, caplog):
    caplog.set_level(logging.INFO, "fournee")
    s3.stop()
    uploader = Uploader(Mirror(tmp_path, bucket))
    for step in (1, 2):
        uploader.on_checkpoint(step, save(tmp_path, step))
    eventually(lambda: "will catch up" in caplog.text)
    s3.start()
    eventually(lambda: "has caught up" in caplog.text)
    uploader.close()
    assert mirrored_steps(bucket) == {1, 2}
    assert caplog.text.count("will catch up") == 1


def test_a_frozen_server_does_not_hold_the_end_of_training(bucket, s3, tmp_path, caplog):
    uploader = Uploader(Mirror(tmp_path, bucket))
    s3.freeze()
    uploader.on_checkpoint(1, save(tmp_path, 1))
    uploader.close()
    assert "The mirror is behind" in caplog.text


def test_reference_scores_go_up_while_they_grow_with_no_checkpoint(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(uploader_module, "REFERENCE_SECONDS", 0.1)
    uploader = Uploader(Mirror(tmp_path / "run", bucket / "run"), ReferenceMirror(tmp_path, bucket))
    for scores in (b"12345678", b"12345678abcdefgh"):
        (tmp_path / "0a.f32").write_bytes(scores)
        eventually(lambda scores=scores: bucket.read("0a.f32") == scores)
    uploader.close()


def test_the_longer_copy_of_reference_scores_wins_unless_a_run_is_adding_to_ours(bucket, tmp_path):
    ours, mirror = tmp_path / "0a.f32", ReferenceMirror(tmp_path, bucket)
    bucket.write("0a.f32", b"12345678abcdefgh")
    bucket.write("else/where.f32", b"12345678")
    ours.write_bytes(b"12345678")
    mirror.push()
    with file_lock(ours.with_suffix(".lock")):
        mirror.pull()
    assert ours.read_bytes() == b"12345678"
    mirror.pull()
    assert [path.read_bytes() for path in tmp_path.rglob("*.f32")] == [b"12345678abcdefgh"]
    ours.write_bytes(3 * b"12345678")
    mirror.pull(), mirror.push()
    assert bucket.read("0a.f32") == 3 * b"12345678"


def test_a_wrong_bucket_or_key_is_the_users_to_mend_and_no_secret_is_shown(bucket, monkeypatch):
    with pytest.raises(UserError, match="does not exist"):
        Bucket.at("s3://no-such-bucket/lab").probe()
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    with pytest.raises(UserError, match="refuses these credentials") as refusal:
        Bucket.at(bucket.url).probe()
    assert "wrong-secret" not in str(refusal.value)
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(UserError, match="no credentials"):
        Bucket.at(bucket.url).probe()


def test_a_second_signal_does_not_cut_the_last_upload_short(
    bucket, tmp_path, tiny_model_folder, chats_file, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    stored = {"storage": bucket.url}
    job = make_workspace(tmp_path, tiny_model_folder, chats_file, tiny=stored).job()
    run, send = tmp_path / "tiny" / "run", mirror_module._send

    def slowly(*given):
        while not (run / uploader_module.LAST_UPLOAD).exists():
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.5)
        return send(*given)

    monkeypatch.setattr(mirror_module, "_send", slowly)
    with stopping_at_once(), mirrored(job, run):
        save(run, 3)
    assert "step-3/checkpoint.json" in mirror_of(run, bucket).bucket.names()
