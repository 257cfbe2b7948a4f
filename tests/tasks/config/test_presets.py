import re

import pytest
from typer.testing import CliRunner

from fournee.cli.app import app
from fournee.tasks.config.ancestry import link_parents
from fournee.tasks.config.launched import Variant, editing_launched, read_launched
from fournee.tasks.config.params import Params
from fournee.tasks.config.presets import built_in_presets
from fournee.tasks.workspace.root import create_workspace


@pytest.fixture
def root(tmp_path, monkeypatch):
    create_workspace(tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def with_lines(root, text):
    with (root / "params.yaml").open("a") as file:
        file.write(text)
    return Params.read(root)


def record(root, **variants):
    with editing_launched(root) as launched:
        launched.launched |= variants
        link_parents(root, launched)


def test_the_starter_is_short_and_works_once_uncommented(root):
    text = (root / "params.yaml").read_text()
    assert len(text.splitlines()) <= 22
    (root / "params.yaml").write_text(re.sub(r"(?m)^  # (?=mine:| )", "  ", text))
    params = Params.read(root)
    assert params.names == ["demo", "mine"]
    assert params.load("mine").data.source == "my-data.csv"
    assert params.load("demo").data.system_prompt == "Boulangerie"


def test_a_users_own_entry_wins_over_a_built_in_preset(root):
    own = "{model: {name: own}, data: {source: own.csv}}"
    params = with_lines(
        root,
        f"  lora: {own}\n  a: {{extends: lora}}\npresets:\n  d10: {own}\n  b: {{extends: lora}}\n",
    )
    assert {params.load(name).model.name for name in ("lora", "a", "b", "d10")} == {"own"}
    record(root, d10=Variant(extends="d10"))
    assert list(read_launched(root).pinned_presets) == ["demo"]


def test_a_later_release_changes_no_experiment_that_was_launched(root, monkeypatch):
    with_lines(root, "  mine: {extends: multi-pass}\n")
    record(root, **{"lora-dpo": Variant(extends="lora-dpo")})
    names = ("mine", "lora-dpo", "lora", "demo")
    before = [Params.read(root).load(name) for name in names]

    for name in ("large-batch", "lora", "demo", "d10"):
        monkeypatch.setitem(built_in_presets(), name, "model: {name: new}\ndata: {source: a.csv}\n")
    monkeypatch.delitem(built_in_presets(), "lora-dpo")
    record(root)
    assert [Params.read(root).load(name) for name in names] == before
    assert Params.read(root).load("d10").model.name == "new"
    assert "another version" in CliRunner().invoke(app, ["presets", "lora"]).stderr

    with editing_launched(root) as launched:
        del launched.pinned_presets["lora"]
    assert Params.read(root).load("lora").model.name == "new"


def test_every_listed_preset_prints_yaml_that_gives_its_settings(root):
    listed = [line.split()[0] for line in CliRunner().invoke(app, ["presets"]).stdout.splitlines()]
    assert sorted(listed) == sorted(built_in_presets())
    for name in listed:
        shown = CliRunner().invoke(app, ["presets", name]).stdout
        params = with_lines(root, shown.replace(f"  {name}:", f"  my-{name}:", 1))
        assert params.load(f"my-{name}") == params.load(name)


@pytest.mark.parametrize(("name", "steps"), [("large-batch", 1000), ("multi-pass", 2000)])
def test_the_warmup_shrinks_with_the_run(root, name, steps):
    train = Params.read(root).load(name).train
    assert train.warmup < 1
    assert round(train.warmup * train.steps) == steps
