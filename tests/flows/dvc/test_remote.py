"""Real DVC and a real MinIO. A two-line pipeline stands for ours, so that no stage needs torch."""

import shutil
import stat
from contextlib import chdir

import pytest
from dvc.repo import Repo

from fournee.flows.dvc import remote
from fournee.flows.dvc.remote_removal import remove_from_storage
from fournee.training.errors import TransientError, UserError
from fournee.training.network.bucket import Bucket
from tests.loopback import serving
from tests.s3_server import FlakyProxy, running_s3
from tests.training.checkpoints.test_mirror import save

pytestmark = pytest.mark.slow

PIPELINE = """\
stages:
  bake:
    foreach: [mine, other]
    do:
      cmd: mkdir ${item} && cp dough ${item}/loaf && echo ${item} >> ${item}/loaf && echo >> ran
        && cp dough ${item}/crumb && true '${item}'
      deps: [dough]
      outs: ["${item}"]
  slice:
    foreach: [mine]
    do:
      cmd: head -c 2 ${item}/loaf > slice && echo >> ran && true '${item}'
      deps: ["${item}"]
      outs: [slice]
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with running_s3(tmp_path_factory.mktemp("s3")) as running:
        yield running


@pytest.fixture
def storage(server):
    server.start()
    return server.new_bucket()


@pytest.fixture
def machine(tmp_path):
    def make(name):
        root = tmp_path / name
        root.mkdir()
        Repo.init(str(root), no_scm=True).close()
        (root / "dvc.yaml").write_text(PIPELINE)
        (root / "dough").write_text("rye\n")
        return root

    return make


def reproduce(root, *stages):
    """How many stages really ran."""
    (root / "ran").write_text("")
    with chdir(root), Repo() as repo:
        repo.reproduce(list(stages))
    return len((root / "ran").read_text())


@pytest.fixture
def old(machine, storage):
    root = machine("old")
    reproduce(root, "slice@mine", "bake@other")
    remote.push(root, "mine", storage)
    return root


def test_a_new_machine_repeats_nothing_and_fetches_only_its_experiment(old, machine, storage):
    remote.push(old, "other", storage)
    new = machine("new")
    remote.pull(new, "mine", storage)
    fetched = [path for path in new.glob(".dvc/cache/files/**/*") if path.is_file()]
    assert not any(path.stat().st_mode & stat.S_IWUSR for path in fetched)
    assert reproduce(new, "slice@mine") == 0
    assert (new / "mine" / "loaf").read_text() == "rye\nmine\n"
    assert reproduce(new, "bake@other") == 1


def test_dvc_itself_can_pull_from_it(old):
    for path in (old / ".dvc" / "cache", old / "mine"):
        shutil.rmtree(path)
    with chdir(old), Repo() as repo:
        repo.pull(["bake@mine"])
    assert (old / "mine" / "loaf").read_text() == "rye\nmine\n"


def test_a_machine_that_is_lost_half_way_hides_no_later_stage(old, machine, storage):
    second, third = machine("second"), machine("third")
    reproduce(second, "bake@mine")
    remote.push(second, "mine", storage)
    remote.pull(third, "mine", storage)
    assert reproduce(third, "slice@mine") == 0


def test_a_damaged_object_is_rebuilt_and_uploaded_again(old, machine, storage, caplog):
    objects = Bucket.at(storage) / "dvc"
    (name,) = (name for name in objects.names() if objects.read(name) == b"ry")
    objects.write(name, b"RY")
    new = machine("new")
    remote.pull(new, "mine", storage)
    assert "which is damaged" in caplog.text
    assert reproduce(new, "slice@mine") == 1
    remote.push(new, "mine", storage)
    assert objects.read(name) == b"ry"


@pytest.mark.parametrize("content", [b"{", b'{"stages": {"bake": ["../../params.yaml"]}}'])
def test_an_unreadable_inventory_is_passed_over(machine, storage, caplog, content):
    Bucket.at(storage).write("experiments/mine.json", content)
    remote.pull(machine("new"), "mine", storage)
    assert "which is unreadable" in caplog.text


def test_an_outage_only_warns_and_the_next_push_catches_up(machine, storage, server, caplog):
    root = machine("old")
    reproduce(root, "slice@mine")
    save(root / "checkpoints" / "mine" / "abc", 7)
    server.stop()
    remote.pull(root, "mine", storage)
    remote.push(root, "mine", storage)
    assert "Going on from what this machine has" in caplog.text
    assert "uploads the rest before it ends" in caplog.text
    server.start()
    remote.push(root, "mine", storage)
    names = Bucket.at(storage).names()
    assert {"experiments/mine.json", "checkpoints/mine/abc/step-7/checkpoint.json"} <= names


def test_an_outage_stops_a_machine_that_has_trained_nothing(machine, storage, server):
    server.stop()
    with pytest.raises(TransientError, match="does not start over"):
        remote.pull(machine("new"), "mine", storage)


def test_a_missing_bucket_is_refused_before_any_work(machine, storage):
    with pytest.raises(UserError, match="does not exist"):
        remote.pull(machine("new"), "mine", "s3://misspelt/lab")


@pytest.fixture
def read_only(server, storage, monkeypatch):
    with serving(FlakyProxy(server, None)) as proxy:
        proxy.refuse_writes()
        yield lambda: monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)


def test_a_read_only_key_is_refused_before_any_work_but_may_fetch_a_model(
    old, machine, storage, read_only
):
    bucket = Bucket.at(storage)
    inventory = bucket.read("experiments/mine.json")
    read_only()
    new = machine("new")
    with pytest.raises(UserError, match=r"refuses these credentials \(AccessDenied\)"):
        remote.pull(new, "mine", storage)
    bucket.write("experiments/mine.json", inventory.replace(b'"bake"', b'"train"'))
    remote.pull(new, "mine", storage)
    assert reproduce(new, "slice@mine") == 0


def test_outputs_are_stored_even_if_dvc_has_lost_its_run_cache(machine, storage):
    root = machine("old")
    reproduce(root, "bake@mine")
    shutil.rmtree(root / ".dvc/cache/runs")
    remote.store(root, "mine", storage)
    objects = Bucket.at(storage) / "dvc"
    assert b"rye\nmine\n" in map(objects.read, objects.names())


def test_removing_one_experiment_spares_another_machines_and_what_they_share(old, machine, storage):
    bucket, second = Bucket.at(storage), machine("second")
    bucket_of_other = Bucket.at(f"{storage}-alone")
    reproduce(second, "bake@other")
    for root, name in ((second, "other"), (old, "mine")):
        save(root / "checkpoints" / name / "abc", 7)
        remote.store(root, name, storage)
    remote.store(second, "other", bucket_of_other.url)
    (old / "dough").write_text("spelt\n")  # the first result is now an earlier one
    reproduce(old, "slice@mine")
    remote.store(old, "mine", storage)

    bucket.write("experiments/third.json", b"{")
    before = bucket.sizes()
    with pytest.raises(UserError, match=r"third\.json is unreadable.*Delete that object"):
        remove_from_storage("mine", storage)
    assert bucket.sizes() == before
    bucket.delete("experiments/third.json")
    assert remove_from_storage("mine", storage) > 0
    assert bucket.sizes() == bucket_of_other.sizes()


def test_the_users_own_default_remote_stays(machine, storage):
    root = machine("new")
    with (root / ".dvc" / "config").open("a") as config:
        config.write("    remote = nas\n['remote \"nas\"']\n    url = ../nas\n")
    remote.pull(root, "mine", storage)
    with Repo(str(root)) as repo:
        assert repo.config["core"]["remote"] == "nas"
        assert repo.config["remote"]["storage"]["url"] == f"{storage}/dvc"
