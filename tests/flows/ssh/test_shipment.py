import json
import shutil

import pytest
from PIL import Image

from fournee.flows.ssh.shipment import Shipment
from fournee.tasks.workspace.request import read_request
from fournee.tasks.workspace.root import create_workspace
from fournee.training.errors import UserError
from tests.workspaces import make_workspace


@pytest.fixture
def workspace(tmp_path, tiny_model_folder, chats_file, monkeypatch):
    workspace = make_workspace(tmp_path / "home", tiny_model_folder, chats_file)
    monkeypatch.chdir(workspace.root)
    return workspace


def name_image(workspace, path):
    row = {"image": str(path), "question": "What is it?", "answer": "A loaf."}
    (workspace.root / "chats.jsonl").write_text(json.dumps(row) + "\n")
    return Shipment([read_request(workspace.root, "tiny")])


def test_the_images_that_rows_name_travel(workspace, tmp_path, monkeypatch):
    for name in ("loaf.png", "holiday.png"):
        Image.new("RGB", (8, 8)).save(workspace.root / name)
    shipment = name_image(workspace, "loaf.png")
    files = shipment.input_files()
    assert {name for name in files if name.endswith(".png")} == {"loaf.png"}
    create_workspace(there := tmp_path / "there")
    for place, path in files.items():
        (there / place).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, there / place)
    (there / "params.yaml").write_text(json.dumps({"experiments": shipment.experiments()}))
    with pytest.raises(UserError, match="relative to their data file"):
        name_image(workspace, workspace.root / "loaf.png").input_files()
    monkeypatch.chdir(there)
    assert read_request(there, "tiny").resolution.identities == shipment.resolutions[0].identities


@pytest.mark.parametrize(
    ("overrides", "extras"),
    [
        ([], []),
        (["train.optimizer=adamw-8bit"], ["quantize"]),
        (["model.lora.quantize=true", "tracking.wandb=offline"], ["quantize", "wandb"]),
        (["export.gguf=[q8_0]", "evaluate.harness=[piqa]"], ["harness", "serve"]),
    ],
)
def test_the_host_gets_the_extras_that_the_experiment_needs(workspace, overrides, extras):
    assert Shipment([read_request(workspace.root, "tiny", overrides)]).extras() == extras


def test_an_adapters_base_is_at_home_where_the_host_has_it(workspace, tmp_path):
    base = (workspace.root / "model").rename(tmp_path / "my model")
    workspace.write_params(tiny={"model": {"name": "../my model", "lora": {}}})
    shipment = Shipment([read_request(workspace.root, "tiny")])
    shipment.link_external_base()
    assert (workspace.root / shipment.experiments()["tiny"]["model"]["name"]).samefile(base)
