"""The library's examples run as they are, and learn."""

import re
import runpy
import sys
from pathlib import Path

import pytest

from fournee.training import load

LIBRARY = Path(__file__).parents[1] / "examples/library"


@pytest.fixture
def figures_of(monkeypatch, capsys, tmp_path):
    def run(name, *arguments):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(LIBRARY / name), run_name="__main__")
        return [float(figure) for figure in re.findall(r"\d+\.\d+", capsys.readouterr().out)]

    return run


def test_the_language_model_learns_and_is_saved(
    figures_of, tiny_model_folder, chats_file, tmp_path
):
    before, after = figures_of("language_model.py", tiny_model_folder, chats_file, tmp_path / "out")
    assert after < before - 0.05
    model, tokenizer = load(tmp_path / "out")
    assert model.generation_config.eos_token_id == tokenizer.eos_token_id


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gru_reversal.py", "cnn_stripes.py"])
def test_any_module_learns(name, figures_of):
    assert figures_of(name)[0] > 0.85
