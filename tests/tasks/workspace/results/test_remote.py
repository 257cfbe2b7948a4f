"""Results in a real MinIO, and machines that take them up."""

import shutil

import pytest
from dvc.repo import Repo

from fournee.tasks.runs import storage as results
from fournee.tasks.workspace.removal import remove_from_storage
from fournee.tasks.workspace.results.dvc_repo import object_path
from fournee.tasks.workspace.results.outputs import Outputs
from fournee.training.errors import TransientError, UserError
from fournee.training.network.bucket import Bucket
from tests.in_process import QUICK, WITNESS, run, steps_trained
from tests.training.checkpoints.test_mirror import save
from tests.workspaces import make_workspace, merged

pytestmark = pytest.mark.slow


@pytest.fixture
def storage(s3):
    s3.start()
    return s3.new_bucket()


@pytest.fixture
def old(trained, storage):
    """Its results are in the bucket, and no checkpoint is."""
    shutil.rmtree(trained.layout().checkpoints)
    trained.write_params(tiny=QUICK | {"storage": storage})
    assert run(trained) == []
    return trained


@pytest.fixture
def machine(tmp_path, tiny_model_folder, chats_file, storage):
    def make(name="new", **settings):
        tiny = merged(QUICK | {"storage": storage}, settings)
        workspace = make_workspace(tmp_path / name, tiny_model_folder, chats_file, tiny=tiny)
        (workspace.root / "witness.py").write_text(WITNESS)
        return workspace

    return make


def test_a_new_machine_repeats_nothing_with_a_read_only_key(old, machine, s3_proxy):
    s3_proxy.refuse_writes()
    new = machine()
    assert run(new) == ["push"]
    assert new.weights() == old.weights()
    with pytest.raises(UserError, match=r"refuses these credentials \(AccessDenied\)"):
        run(machine("other", train={"steps": 2}))


def test_dvc_itself_can_pull_from_it(old):
    weights = old.weights()
    for folder in (".dvc/cache", ".fournee/store", "outputs/tiny/model"):
        shutil.rmtree(old.root / folder)
    with Repo(str(old.root)) as repo:
        repo.pull()
    assert old.weights() == weights


def test_a_machine_that_is_lost_half_way_hides_no_later_stage(old, machine):
    run(machine("second"), until="download")
    assert run(machine("third"), until="report") == []


def test_a_damaged_object_is_rebuilt_and_uploaded_again(old, machine, storage, caplog):
    objects = Bucket.at(storage) / "dvc"
    name = object_path(Outputs(old.layout()).manifest("download").files["rows/rows.jsonl"])
    intact = objects.read(name)
    objects.write(name, intact.upper())
    assert run(machine(), until="train") == ["download"]
    assert "which is damaged" in caplog.text
    assert objects.read(name) == intact


def test_a_damaged_model_is_fetched_again(old):
    weights, path = old.weights(), old.layout().model / "model.safetensors"
    path.chmod(0o644)
    path.write_bytes(b"damage")
    assert (run(old), old.weights(), steps_trained(old)) == ([], weights, [])


@pytest.mark.parametrize(
    "content", ["{", '{"results": {"a": {"key": "a", "files": {"../../params.yaml": "%s"}}}}']
)
def test_an_unreadable_index_is_ignored(machine, storage, caplog, content):
    Bucket.at(storage).write("results/tiny.json", content.replace("%s", "0" * 32).encode())
    results.pull_index(machine().layout(), storage)
    assert "which is unreadable" in caplog.text


def test_an_outage_stops_only_a_machine_that_has_trained_nothing(
    trained, machine, storage, s3, caplog
):
    from fournee.tasks.stages.settings import prepare

    trained.write_params(tiny=QUICK | {"storage": storage})
    s3.stop()
    with pytest.raises(TransientError, match="does not start over"):
        run(machine())
    prepare(trained.layout())
    results.try_upload(trained.layout(), storage)
    assert "Continuing with what this machine has" in caplog.text
    assert "uploads the rest before it ends" in caplog.text
    s3.start()
    results.try_upload(trained.layout(), storage)
    names = Bucket.at(storage).names()
    assert "results/tiny.json" in names
    assert any(name.endswith("step-3/checkpoint.json") for name in names)


def test_a_missing_bucket_is_refused_before_any_work(machine):
    with pytest.raises(UserError, match="does not exist"):
        run(machine(storage="s3://misspelt/lab"), before=pytest.fail)


def test_removing_one_experiment_spares_another_machines_and_what_they_share(old, machine, storage):
    bucket, alone, second = Bucket.at(storage), Bucket.at(f"{storage}-alone"), machine("second")
    second.write_params(tiny=QUICK, other={"storage": storage})
    run(second, "other", until="tokenize")
    for layout in (second.layout("other"), old.layout()):
        save(layout.checkpoints / "abc", 7)
        results.upload(layout, storage)
    results.upload(second.layout("other"), alone.url)

    bucket.write("results/third.json", b"{")
    before = bucket.sizes()
    with pytest.raises(UserError, match=r"third\.json is unreadable.*Delete that object"):
        remove_from_storage("tiny", storage)
    assert bucket.sizes() == before
    bucket.delete("results/third.json")
    assert remove_from_storage("tiny", storage) > 0
    assert bucket.sizes() == alone.sizes()


def test_the_users_own_default_remote_stays(machine, storage):
    new = machine()
    with (new.root / ".dvc" / "config").open("a") as config:
        config.write("['remote \"nas\"']\n    url = ../nas\n")
    with Repo(str(new.root)) as repo, repo.config.edit() as config:
        config["core"]["remote"] = "nas"
    results.pull_index(new.layout(), storage)
    with Repo(str(new.root)) as repo:
        assert repo.config["core"]["remote"] == "nas"
        assert repo.config["remote"]["storage"]["url"] == f"{storage}/dvc"
