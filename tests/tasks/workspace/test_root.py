import json
from pathlib import Path

import jsonschema
import pytest

from fournee.tasks.config.document import read_document
from fournee.tasks.config.reference import reference_text
from fournee.tasks.config.schema import schema_text
from fournee.tasks.config.validation import guess
from fournee.tasks.workspace.root import create_workspace, enter_workspace
from fournee.training.errors import UserError

CHECKOUT = Path(__file__).parents[3]
REMAKE = "delete dvc.yaml, and run `fournee init`"
REGENERATE = "run `python -m fournee.tasks.config.reference`"


def test_a_new_workspace_has_the_checkouts_own_files(tmp_path):
    create_workspace(tmp_path)
    demo = [path.relative_to(CHECKOUT) for path in (CHECKOUT / "examples/demo").glob("*.*")]
    for name in ("params.yaml", "dvc.yaml", "prefect.yaml", ".dvc/config", ".dvc/stage.sh", *demo):
        assert (tmp_path / name).read_bytes() == (CHECKOUT / name).read_bytes(), REMAKE
        assert not (tmp_path / name).is_symlink()


def test_init_keeps_what_is_there_and_can_be_repeated(tmp_path):
    (tmp_path / "params.yaml").write_text("mine")
    (tmp_path / ".gitignore").write_text("secret.txt")
    assert create_workspace(tmp_path)[1] == ["params.yaml"]
    assert create_workspace(tmp_path)[0] == []
    assert (tmp_path / "params.yaml").read_text() == "mine"
    ignored = (tmp_path / ".gitignore").read_text().split()
    assert ignored[0] == "secret.txt"
    assert ignored.count("/checkpoints/") == 1


def test_init_leaves_another_dvc_pipeline_alone(tmp_path):
    (tmp_path / "dvc.yaml").write_text("stages: {}")
    with pytest.raises(UserError, match="a DVC pipeline of its own"):
        create_workspace(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["dvc.yaml"]


def test_dvc_is_told_to_do_without_git_only_where_there_is_none(tmp_path):
    (tmp_path / "tracked/.git").mkdir(parents=True)
    create_workspace(tmp_path / "tracked/inner")
    create_workspace(tmp_path / "plain")
    assert not (tmp_path / "tracked/inner/.dvc/config.local").exists()
    assert "no_scm = true" in (tmp_path / "plain/.dvc/config.local").read_text()


def test_commands_find_the_workspace_from_a_folder_inside_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="fournee init"):
        enter_workspace()
    create_workspace(tmp_path)
    monkeypatch.chdir(tmp_path / "examples/demo")
    assert enter_workspace() == Path.cwd() == tmp_path


def test_the_settings_reference_and_the_schema_are_current():
    assert (CHECKOUT / "docs/settings.md").read_text("utf-8") == reference_text(), REGENERATE
    assert (CHECKOUT / "params.schema.json").read_text("utf-8") == schema_text(), REGENERATE


def as_an_editor_reads(node):
    if isinstance(node.value, dict):
        return {key: as_an_editor_reads(entry) for key, entry in node.value.items()}
    if isinstance(node.value, list):
        return [as_an_editor_reads(item) for item in node.value]
    return None if node.is_null else node.value if node.quoted else guess(node.value)


def test_the_schema_takes_the_shipped_params_and_flags_mistakes():
    validator = jsonschema.Draft202012Validator(json.loads(schema_text()))
    validator.validate(as_an_editor_reads(read_document(CHECKOUT / "params.yaml")))
    short = {"generate": {"tests": ["Salut", {"prompt": "2+2", "contains": 4}]}, "extends": "a"}
    validator.validate({"experiments": {"mine": short}})
    for wrong in ({"trian": {}}, {"train": {"steps": 0}}, {"train": {"schedule": "cosin"}}):
        assert not validator.is_valid({"experiments": {"mine": wrong}})
