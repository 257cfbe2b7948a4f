"""Nothing private gets into what is pushed, or into a page that may be sent on."""

import json
from dataclasses import replace
from typing import Any, get_args, get_origin

import pytest
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from fournee.tasks.config.validation import is_section, kinds_of
from fournee.tasks.preflight.publishable import refuse_unpublishable
from fournee.tasks.runs.past_runs import read_run
from fournee.tasks.stages import push, report
from fournee.training.errors import UserError
from fournee.training.publishing.files import public_files
from fournee.training.records import Event, History
from fournee.training.reporting.comparison import comparison_page
from fournee.training.reporting.public_settings import public_settings
from fournee.training.settings.experiment import Experiment
from tests.finished import RESULTS, TRAINING, run_stages
from tests.hub_server import WRITER

pytestmark = pytest.mark.slow

REPO = "baker/loaf"
# No pattern could know this secret, nor this folder.
SECRET, FOLDER = "crumpet", "/srv/undisclosed"
PLANTS = (f"{FOLDER}/{SECRET}/name", f"run --key={SECRET} {FOLDER}", SECRET)
# The user writes these for the Hub to show, and the last is an error unless it is a commit.
FOR_THE_HUB = ("push.repo", "push.license", "push.description", "model.revision")
# These name what was found to exist, so the last part of the name is shown.
NAMES = {
    *("model.name", "model.experiment", "model.family", "model.config", "model.lora.targets"),
    *("tokenizer.name", "tokenizer.revision", "data.template", "data.template_options"),
    *(
        f"data.{source}{key}"
        for source in ("", "mix.", "validation_source.", "test_source.")
        for key in ("source", "revision")
    ),
    *("train.objective", "train.rewards", "train.teacher", "train.teacher_revision"),
    *("train.best_by", "train.after.run", "validation.every", "checkpoint.every"),
    *("evaluate.metrics", "evaluate.harness", "evaluate.benchmarks.file", "rounds.scorer"),
    *("gates.min_scores", "gates.max_scores", "gates.min_gains", "hardware.device"),
}


def planted(section, text, planted_keys, path=""):
    """`section` with `text` in every setting that is declared to take any, with no validation."""

    def value_of(annotation, key, present):
        for kind in kinds_of(annotation):
            if kind in (str, Any):
                planted_keys.append(key)
                return text(key)
            if is_section(kind):
                required = {name: 8 for name, f in kind.model_fields.items() if f.is_required()}
                inner = present if isinstance(present, kind) else kind.model_construct(**required)
                return planted(inner, text, planted_keys, f"{key}.")
            if get_origin(kind) is list and (item := value_of(get_args(kind)[0], key, None)):
                return [item]
            if get_origin(kind) is dict:
                planted_keys.append(key)
                return {text(key): value_of(get_args(kind)[1], key, None) or 0}
        return None

    values = {
        name: value_of(field.annotation, path + name, getattr(section, name))
        for name, field in type(section).model_fields.items()
        if path + name not in FOR_THE_HUB
    }
    return section.model_copy(update={name: value for name, value in values.items() if value})


def assert_private(contents, *words):
    for name, content in contents.items():
        assert [word for word in words if word.encode() in content] == [], name


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
@pytest.mark.parametrize("plant", PLANTS)
def test_no_setting_that_takes_text_reaches_the_hub_or_a_page(workspace, hub, plant):
    job, keys = workspace.job(overrides=[f"push.repo={REPO}"]), []
    settings = planted(job.settings, lambda key: PLANTS[0] if key in NAMES else plant, keys)
    assert {"finish.command", "evaluate.judge.url", "hardware.slurm.setup", "storage"} < set(keys)
    # The planted gates hold the model back, so it is published without them.
    report.run(replace(job, settings=settings))
    pages = {"held back": job.layout.report.read_bytes()}
    passing = settings.model_copy(update={"gates": job.settings.gates, "rounds": None})
    report.run(replace(job, settings=passing))
    push.run(replace(job, settings=passing))
    run = read_run(workspace.root, "tiny")
    pages["report"] = job.layout.report.read_bytes()
    pages["comparison"] = comparison_page(
        [run, replace(run, name="b", settings=settings)], []
    ).encode()
    assert_private(hub.repos[REPO].files | pages, SECRET, FOLDER, str(workspace.root))
    assert all(b"evaluate.judge.url" in page for page in pages.values())


def test_what_others_need_to_repeat_a_run_is_shown():
    given = {
        "model": {"name": "org/base", "revision": "a" * 40, "lora": {"targets": ["q_proj"]}},
        "data": {"source": "clients/acme/chats.jsonl", "template_options": {"think": False}},
        "train": {"rewards": {"lab/reward.py:score": 2}, "schedule": "linear", "lr": 0.1},
    }
    shown = public_settings(Experiment.model_validate(given))
    assert shown["model"] == given["model"]
    assert shown["data"]["source"] == "chats.jsonl"
    assert shown["data"]["template_options"] == {"think": False}
    assert shown["train"] == given["train"] | {"rewards": {"reward.py:score": 2}}


@pytest.mark.parametrize("export", ["merged", "adapter"])
def test_a_lora_run_on_files_outside_the_workspace_names_no_folder(
    workspace, hub, tmp_path, export
):
    private = tmp_path / "undisclosed"
    private.mkdir()
    for name in ("model", "chats.jsonl"):
        (workspace.root / name).rename(private / name)
    (private / "mine.py").write_text("size = lambda answer, row: 1")
    workspace.write_params(
        tiny={
            "model": {"name": str(private / "model"), "lora": {"rank": 2, "export": export}},
            "data": {"source": str(private / "chats.jsonl")},
            "train": {"steps": 2},
            "evaluate": {"metrics": [f"{private}/mine.py:size"]},
            "gates": {"min_tests": 0, "min_scores": {f"{private}/mine.py:size": 1}},
            "push": {"repo": REPO, "description": f"From {workspace.root}/notes with {WRITER}"},
        }
    )
    layout = run_stages(workspace, [*TRAINING, *RESULTS, "push"]).layout
    sent = hub.repos[REPO].files
    contents = sent | {"report": layout.report.read_bytes()}
    assert_private(contents, "undisclosed", str(workspace.root), WRITER)

    for name, content in sent.items():
        (tmp_path / "sent" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "sent" / name).write_bytes(content)
    assert "PeftModel.from_pretrained(base" in sent["README.md"].decode()
    base = AutoModelForCausalLM.from_pretrained(private / "model")
    subfolder = {"subfolder": "adapter"} if export == "merged" else {}
    assert PeftModel.from_pretrained(base, str(tmp_path / "sent"), **subfolder).peft_config
    assert AutoTokenizer.from_pretrained(tmp_path / "sent").chat_template


def test_an_earlier_export_s_paths_and_files_that_are_no_part_of_a_model_stay_at_home(tmp_path):
    written = {
        "adapter_config.json": {"base_model_name_or_path": f"{FOLDER}/snapshots/abc", "r": 2},
        "config.json": {"text_config": {"_name_or_path": FOLDER, "width": 1}},
        "tokenizer_config.json": {"vocab_file": f"{FOLDER}/vocab.json", "sep_token": "/"},
        "notes.json": {},
    }
    for name, content in written.items():
        (tmp_path / name).write_text(json.dumps(content))
    files = public_files({name: tmp_path / name for name in written}, tmp_path, {}, "org/base")
    assert {name: json.loads(content) for name, content in files.items()} == {
        "adapter_config.json": {"base_model_name_or_path": "org/base", "r": 2},
        "config.json": {"text_config": {"width": 1}},
        "tokenizer_config.json": {"sep_token": "/"},
    }


@pytest.mark.parametrize(
    "setting", ["data.system_prompt=Use {}", "data.template_options.key={}", "data.separator={}"]
)
def test_a_secret_that_would_be_a_part_of_the_model_is_refused_before_training(
    workspace, hub, setting
):
    for private in (WRITER, f"{workspace.root}/notes"):
        refuse_unpublishable(workspace.job(overrides=[setting.format(private)]))
        job = workspace.job(overrides=[setting.format(private), f"push.repo={REPO}"])
        with pytest.raises(UserError, match="would publish it") as refusal:
            refuse_unpublishable(job)
        assert private not in str(refusal.value)


def test_an_event_that_quotes_an_exception_is_only_named(workspace):
    history = History.read(workspace.layout().history)
    history.events.append(Event(step=3, kind="save_failed", message=f"s3://{SECRET} is full"))
    history.write(workspace.layout().history)
    page = run_stages(workspace, ["report"]).layout.report.read_text(encoding="utf-8")
    assert "Save failed" in page and SECRET not in page
