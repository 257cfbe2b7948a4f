"""A model that is trained on tool calls, under a template that knows no tools."""

import json
import shutil

import pytest
from transformers import AutoTokenizer, GenerationConfig

from fournee.training.data.templates.template import without_adapter
from fournee.training.errors import GateError
from fournee.training.evaluation.generation.results import Generations
from fournee.training.exporting.gates import export_gates
from fournee.training.exporting.results import CheckedFile, Exports
from tests.finished import TRAINING, run_stages
from tests.tiny import save_tiny_model
from tests.training.data.samples import assistant, user, write
from tests.workspaces import Workspace, make_workspace

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("export tools")]

REPO = "baker/loaf"
TOOLS = [{"type": "function", "function": {"name": "f", "description": "", "parameters": {}}}]
CALL = {"type": "function", "function": {"name": "f", "arguments": {}}}
LATER = ["evaluate", "generate", "export", "report", "push"]
OPEN = [f"push.repo={REPO}", "gates.min_tests=0", "gates.beats_base=false"]
SETTINGS = {
    "data": {"max_length": 256, "test_size": 4, "validation_size": 0},
    "train": {"steps": 2},
    "checkpoint": {"every": "never"},
    "evaluate": {"metrics": []},
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    inputs = tmp_path_factory.mktemp("tools")
    rest = [assistant("", tool_calls=[CALL]), {"role": "tool", "content": "3"}, assistant("Trois")]
    rows = [{"messages": [user(f"pain {n}"), *rest], "tools": TOOLS} for n in range(20)]
    model = save_tiny_model(inputs / "model")
    GenerationConfig(do_sample=True, top_p=0.8, repetition_penalty=1.3).save_pretrained(model)
    data = write(inputs / "chats.jsonl", rows)
    workspace = make_workspace(inputs / "workspace", model, data, tiny=SETTINGS)
    run_stages(workspace, [*TRAINING, "evaluate", "generate"])
    return workspace


@pytest.fixture
def workspace(trained, tmp_path):
    return Workspace(shutil.copytree(trained.root, tmp_path / "workspace"))


def remove_adapter(folder):
    template = folder / "chat_template.jinja"
    text = without_adapter(template.read_text("utf-8"))
    template.unlink()
    template.write_text(text, "utf-8")


def test_tool_data_gets_tests_of_its_calls_and_of_its_answers_to_results(trained):
    tests = Generations.read(trained.layout().generations).tests
    problems = [
        check.problem for t in tests for check in t.tuned.checks if check.name == "tool_calls"
    ]
    assert problems == 3 * ["does not call just f()", ""]
    assert all(test.prompt.endswith("tool: 3") for test in tests[1::2])


def test_the_export_decodes_as_it_was_tested_and_not_as_its_base(workspace, hub):
    exported = GenerationConfig.from_pretrained(workspace.layout().model)
    assert exported.temperature < 1e-4 and not (exported.top_p or exported.repetition_penalty)
    exported.save_pretrained(workspace.root / "again")
    run_stages(workspace, LATER[2:], [*OPEN, "generate.temperature=0.6"])
    assert json.loads(hub.repos[REPO].files["generation_config.json"])["temperature"] == 0.6


def test_a_template_with_its_tools_removed_stops_the_push(workspace, hub):
    remove_adapter(workspace.layout().model)
    with pytest.raises(GateError, match=r"export\.model: .*with its tools into other ids"):
        run_stages(workspace, LATER, OPEN)
    assert hub.requests == []


def test_an_earlier_releases_export_is_published_with_the_tools_that_it_learnt(workspace, hub):
    layout, published = workspace.layout(), workspace.root / "published"
    remove_adapter(layout.model)
    remove_adapter(layout.tokenizer)
    run_stages(workspace, LATER, OPEN)
    published.mkdir()
    for name, content in hub.repos[REPO].files.items():
        (published / name).write_bytes(content)
    tokenizer = AutoTokenizer.from_pretrained(published)
    assert json.dumps(TOOLS[0]) in tokenizer.apply_chat_template([user("?")], TOOLS, tokenize=False)


def test_no_file_passes_on_zero_tests(workspace):
    settings = run_stages(workspace, [], ["export.gguf=f16"]).settings
    file = CheckedFile(name="model-f16.gguf", variant="f16", engine="llama-server", size=1, loss=1)
    gates = export_gates(settings, Exports(loss=1, files=[file]), Generations())
    assert {gate.name: gate.passed for gate in gates} == {
        "export.f16": True,
        "min_tests.f16": False,
    }
