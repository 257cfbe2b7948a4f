"""docs/guides/migrate.md, typed as it stands."""

import json

import pytest

from tests.test_manual import User, blocks, commands, hub  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.drill]
PAGE = "docs/guides/migrate.md"


def test_an_axolotl_file_leads_to_a_model(tmp_path, hub):  # noqa: F811
    user = User(tmp_path, hub)
    user.types("fournee init runs && cd runs")
    axolotl, unsloth = blocks(PAGE, "yaml")
    (user.folder / "orders.yml").write_text(axolotl, "utf-8")
    (user.folder / "notebook.yml").write_text(unsloth, "utf-8")
    assert "Lost" not in user.types("fournee import notebook.yml >> params.yaml")
    for command in commands(blocks(PAGE, "sh")[0]):
        user.types(command)
    outputs = user.folder / "outputs/orders"
    assert (outputs / "report.html").exists()
    assert json.loads((outputs / "model/config.json").read_text())["model_type"] == "llama"
