import json
import shlex
import shutil
import subprocess
import sys

import pytest
from openai import OpenAI

from fournee.tasks.commands.serve import serving
from fournee.training.errors import GateError, TransientError, UserError
from fournee.training.exporting import llama_cpp
from fournee.training.exporting.ollama import modelfile
from tests.finished import ANSWER, TRAINING, finished_workspace, run_stages
from tests.servable import needs_llama_cpp, needs_ollama, piece_tokenizer, servable_workspace
from tests.tiny import write_chats
from tests.training.models.bases import tiny
from tests.workspaces import Workspace, make_workspace

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("export")]

REPO = "baker/loaf"
ALL = ["export.gguf=[q8_0, f16, q4_k_m]", f"push.repo={REPO}"]
ONE = ["export.gguf=q8_0", f"push.repo={REPO}"]
QUESTION = [{"role": "user", "content": "Répète 3: sel"}]


@pytest.fixture(scope="module")
def exported_once(tmp_path_factory):
    workspace = servable_workspace(tmp_path_factory)
    run_stages(workspace, ["export", "report"], ALL)
    return workspace


@pytest.fixture
def exported(exported_once, tmp_path):
    return Workspace(shutil.copytree(exported_once.root, tmp_path / "workspace"))


@needs_llama_cpp
def test_each_file_matches_the_model_and_is_published_with_the_way_to_run_it(exported, hub):
    run_stages(exported, ["push"], ALL)
    checks, sent = exported.read("outputs/tiny/export/checks.json"), hub.repos[REPO].files
    q8, f16, q4 = checks["files"]
    assert f16["size"] > q8["size"] > q4["size"]
    assert f16["loss"] == pytest.approx(checks["loss"], rel=0.02)
    report = exported.layout().report.read_text(encoding="utf-8")
    for file in checks["files"]:
        assert file["faults"] == [] and file["answers"][0]["text"] == ANSWER
        assert file["tokens_per_second"] > 0 and file["name"] in report
        assert sent[file["name"]] == (exported.layout().export / file["name"]).read_bytes()
        assert str(exported.root.parent.parent).encode() not in sent[file["name"]]
    assert sent["Modelfile"].startswith(b"FROM ./model-q8_0.gguf\n")
    assert f"--hf-repo {REPO} --hf-file model-q8_0.gguf" in sent["README.md"].decode()
    assert "ollama create loaf" in sent["README.md"].decode()


def changed(*options):
    script = [sys.executable, "-m", "gguf.scripts.gguf_new_metadata", *options]
    return lambda sound, file: subprocess.run([*script, sound, file], check=True)


def quantized(kind, **metadata):
    return lambda sound, file, quantize=llama_cpp.quantize: quantize(sound, file, kind, metadata)


@needs_llama_cpp
@pytest.mark.parametrize(
    ("plant", "finding"),
    [
        (quantized("q8_0", **{"llama.rope.freq_base": "float:1e4"}), "RoPE base is 10,000"),
        (changed("--force", "--remove-metadata", "tokenizer.chat_template"), "no chat .*other ids"),
        (changed("--special-token-by-id", "eos", "0"), "stop token is '<unk>'"),
        (quantized("tq1_0"), r"held-out loss is .* within 0\.02"),
    ],
    ids=["wrong RoPE base", "lost template", "wrong stop token", "ruinous quantization"],
)
def test_a_planted_fault_fails_the_gate_and_stops_the_push(
    exported, hub, monkeypatch, plant, finding
):
    sound = exported.layout().export / "model-f16.gguf"
    (exported.layout().export / "model-q8_0.gguf").unlink()
    monkeypatch.setattr(llama_cpp, "convert", lambda *_: None)
    monkeypatch.setattr(llama_cpp, "quantize", lambda _, file, *__: plant(sound, file))
    with pytest.raises(GateError, match=rf"export\.q8_0: .*{finding}"):
        run_stages(
            exported,
            ["export", "report", "push"],
            [*ONE, "export.modelfile=false", "export.margin=0.02"],
        )
    assert hub.requests == []
    assert "Held back" in exported.layout().report.read_text(encoding="utf-8")


@needs_llama_cpp
def test_a_file_that_changed_after_its_test_is_not_published(exported, hub):
    with (exported.layout().export / "model-f16.gguf").open("ab") as file:
        file.write(b"\0")
    with pytest.raises(GateError, match=r"model-f16\.gguf of tiny has changed"):
        run_stages(exported, ["push"], ALL)
    assert hub.requests == []


@needs_llama_cpp
def test_an_upload_goes_on_after_a_break(exported, hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda seconds: None)
    checksums = exported.read("outputs/tiny/export/checks.json")["sha256"]
    broken = f"PUT /blobs/{checksums['model-q4_k_m.gguf']}"
    hub.outages[broken] = 1000
    with pytest.raises(TransientError):
        run_stages(exported, ["push"], ALL)
    assert not hub.repos[REPO].files
    hub.outages.clear()
    hub.requests.clear()
    run_stages(exported, ["push"], ALL)
    assert [request for request in hub.requests if request.startswith("PUT")] == [broken]


@pytest.mark.parametrize("gguf", [pytest.param(True, marks=needs_llama_cpp), False])
def test_the_endpoint_streams_to_openais_client_and_takes_the_curl_line(
    request, tmp_path_factory, gguf
):
    workspace = (
        request.getfixturevalue("exported") if gguf else servable_workspace(tmp_path_factory)
    )
    with serving(run_stages(workspace, []), 0, None) as (server, curl):
        assert any("llama-server" in str(part) for part in server.process.args) is gguf
        client = OpenAI(base_url=f"{server.url}/v1", api_key="unused")
        chunks = client.chat.completions.create(model="tiny", messages=QUESTION, stream=True)
        pieces = [chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices]
        answered = subprocess.run(shlex.split(curl), capture_output=True, check=True)
    assert "".join(pieces) == ANSWER and len(pieces) > 2
    assert json.loads(answered.stdout)["choices"][0]["message"]["content"] == ANSWER
    assert server.process.poll() is not None


@needs_llama_cpp
@needs_ollama
def test_the_modelfile_is_tested_in_ollama_as_a_gate(exported, hub, monkeypatch):
    checked = exported.read("outputs/tiny/export/checks.json")["modelfile"]
    assert checked["faults"] == [] and checked["answers"][0]["text"] == ANSWER
    sound = exported.layout().export / "model-f16.gguf"
    (exported.layout().export / "model-q8_0.gguf").unlink()
    monkeypatch.setattr(llama_cpp, "convert", lambda *_: None)
    monkeypatch.setattr(llama_cpp, "quantize", lambda _, file, *__: shutil.copy(sound, file))
    monkeypatch.setattr(modelfile, "go_template", lambda _: "{{ .Prompt }}")
    with pytest.raises(GateError, match=r"export\.ollama: Modelfile is not the model"):
        run_stages(exported, ["export", "report", "push"], ONE)
    assert hub.requests == []


@pytest.mark.parametrize("stage", ["dry_run", "train"])
def test_without_llama_cpp_gguf_is_refused_before_training_with_the_command(
    tmp_path_factory, monkeypatch, stage
):
    workspace = finished_workspace(tmp_path_factory)
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("HOME", str(workspace.root))
    with pytest.raises(UserError, match=r"micromamba create .* llama\.cpp=\d+"):
        run_stages(workspace, [stage], ["export.gguf=q8_0"])
    run_stages(workspace, ["export"])
    assert not (workspace.layout().export / "Modelfile").exists()


@needs_llama_cpp
def test_a_tokenizer_that_llama_cpp_does_not_know_is_refused_at_the_dry_run(tmp_path_factory):
    with pytest.raises(UserError, match=r"cannot convert .*pre-tokenizer was not recognized"):
        run_stages(finished_workspace(tmp_path_factory), ["dry_run"], ["export.gguf=q8_0"])


@needs_llama_cpp
def test_a_template_that_llama_cpp_cannot_run_is_refused_at_the_dry_run(exported):
    template = exported.layout().tokenizer / "chat_template.jinja"
    text = template.read_text("utf-8")
    template.unlink()
    template.write_text(text + "{% set _ = range(*[1, 2]) %}", "utf-8")
    with pytest.raises(UserError, match=r"cannot run this model's chat template .*Spread"):
        run_stages(exported, ["dry_run"], ["export.gguf=q8_0"])


def test_a_file_that_was_asked_for_and_never_tested_stops_the_push(tmp_path_factory, hub):
    with pytest.raises(GateError, match="no q8_0 file was made and tested"):
        run_stages(finished_workspace(tmp_path_factory), ["report", "push"], ONE)


@needs_llama_cpp
@pytest.mark.drill
def test_the_text_model_of_a_multimodal_family_becomes_a_gguf_file(tmp_path):
    tiny("mistral3").save_pretrained(tmp_path / "base")
    piece_tokenizer().save_pretrained(tmp_path / "base")
    settings = {
        "train": {"steps": 2},
        "data": {"max_length": 128, "test_size": 2, "validation_size": 0},
        "checkpoint": {"every": "never"},
        "evaluate": {"metrics": []},
        "generate": {"max_new_tokens": 2, "tests": ["sel"]},
    }
    data = write_chats(tmp_path / "chats.jsonl", 12)
    workspace = make_workspace(tmp_path / "workspace", tmp_path / "base", data, tiny=settings)
    gguf = ["export.gguf=f16", "export.tokens=64", "export.modelfile=false"]
    run_stages(workspace, TRAINING[:-1], gguf)
    run_stages(workspace, ["train", "evaluate", "generate"])
    run_stages(workspace, ["export"], gguf)
    checks = workspace.read("outputs/tiny/export/checks.json")
    (file,) = checks["files"]
    assert file["faults"] == [] and file["loss"] == pytest.approx(checks["loss"], rel=1e-3)
