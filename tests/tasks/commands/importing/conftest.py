from textwrap import dedent
from typing import NamedTuple

import pytest

from fournee.tasks.commands.importing.recipe import import_recipe
from fournee.tasks.config.params import load_experiment
from fournee.training.settings.experiment import Experiment


class Result(NamedTuple):
    experiment: Experiment
    text: str
    lost: list[str]


@pytest.fixture
def imports(tmp_path, monkeypatch):
    """Imports a file, appends the output to params.yaml, and loads it from there."""
    monkeypatch.chdir(tmp_path)

    def imports(*parts, encoding="utf-8", **options):
        file = tmp_path / "mine.yml"
        file.write_text("\n".join(map(dedent, parts)), encoding)
        imported = import_recipe(file, **options)
        (tmp_path / "params.yaml").write_text(f"experiments:{imported.text}", "utf-8")
        return Result(load_experiment(tmp_path, "mine"), imported.text, imported.lost)

    return imports
