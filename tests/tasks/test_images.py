"""A whole run on images, with a tiny model."""

import csv
import json
import shutil
import time
from contextlib import chdir
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from safetensors.torch import load_file

from fournee.tasks.commands.chat import open_conversation
from fournee.tasks.commands.other_data import evaluate_export, with_test_rows
from fournee.tasks.commands.predict import predict
from fournee.tasks.workspace.resolved import load_job
from fournee.training.data.sources.images import ImageReader
from fournee.training.data.splits.rows import read_rows
from fournee.training.errors import UserError
from fournee.training.evaluation.results.answers import Answers, cluster_of
from fournee.training.evaluation.results.conclusion import conclude
from fournee.training.evaluation.results.intervals import paired
from fournee.training.evaluation.results.metrics import WITHOUT_IMAGES, Metrics
from fournee.training.evaluation.results.mistakes import write_mistakes
from fournee.training.forward import image_features
from fournee.training.loop.run import Run
from fournee.training.planning.plan import Plan
from tests.in_process import run
from tests.tiny_vision import COLOURS, picture, save_tiny_vision_model, write_questions
from tests.workspaces import make_workspace

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("images")]
PICTURES = 60
TINY = {
    "data": {"source": "data/questions.jsonl"},
    "train": {"steps": 80, "batch_size": 16, "lr": 5e-3},
    "checkpoint": {"every": 40, "background": "off"},
    "generate": {"tests": [{"prompt": "name the colour", "image": "new.png", "exact": "green"}]},
}
SHORT = {"train": {"steps": 4}, "checkpoint": {"every": 1}, "validation": {"every": "never"}}
EXPERIMENTS = {
    "short": SHORT,
    "killed": SHORT | {"train": {"steps": 4, "callbacks": []}},
    "tower": SHORT | {"model": {"train_tower": True}},
    "lora": SHORT | {"model": {"lora": {}}, "data": {"source": "photos"}},
    "long": {"train": {"steps": 40, "batch_size": 16}, "validation": {"every": "never"}},
    "gguf": SHORT | {"export": {"gguf": ["q8_0"]}},
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory, chats_file):
    """The workspace, and how many images the tower encoded in all of its stages."""
    folder = tmp_path_factory.mktemp("images")
    model = save_tiny_vision_model(folder / "model")
    workspace = make_workspace(folder / "work", model, chats_file, tiny=TINY, **EXPERIMENTS)
    write_questions(workspace.root / "data", PICTURES)
    picture(100).save(workspace.root / "new.png")
    for number in range(18):
        (labelled := workspace.root / "photos" / COLOURS[number % 3]).mkdir(
            parents=True, exist_ok=True
        )
        picture(201 + number).save(labelled / f"{number}.png")
    with patch.object(image_features, "_encode", wraps=image_features._encode) as encode:
        run(workspace)
    return workspace, encode.call_count


def test_each_image_is_encoded_once_across_the_stages(trained):
    assert trained[1] <= PICTURES + 2  # and the test's image, and the blank one


def test_the_verdict_compares_with_the_images_withheld(trained):
    workspace, _ = trained
    metrics, settings = (
        Metrics.read(workspace.layout().metrics),
        load_job(workspace.root, "tiny").settings,
    )
    task = metrics.tasks["accuracy"]
    assert task.value > 0.9 > task.baselines[WITHOUT_IMAGES]
    assert task.near_copies is None
    assert conclude(metrics, settings).outcome == "better"

    blind = task.over_baselines[WITHOUT_IMAGES].model_copy(update={"base": task.value, "low": -0.1})
    task = task.model_copy(update={"over_baselines": task.over_baselines | {WITHOUT_IMAGES: blind}})
    ignoring = metrics.model_copy(update={"tasks": {"accuracy": task}})
    assert conclude(ignoring, settings).headline == "No clear gain from seeing the images"


def test_intervals_count_the_held_out_images(trained):
    answers = Answers.read(trained[0].layout().answers)
    images = {cluster_of(row.key) for row in answers.rows}
    assert len(images) == len(answers.tuned.losses) == PICTURES // 5 < len(answers.rows)
    scores = [[*side.tasks["accuracy"].values()] for side in (answers.tuned, answers.base)]
    by_image = paired(*scores, [cluster_of(row.key) for row in answers.rows])
    assert answers.metrics().tasks["accuracy"].low == by_image.low != paired(*scores).low


def test_a_mistake_names_its_picture(trained, tmp_path):
    answers = Answers.read(trained[0].layout().answers)
    write_mistakes(
        answers.model_copy(update={"tuned": answers.base}), tmp_path / "mistakes.csv", "plain"
    )
    first = next(csv.DictReader((tmp_path / "mistakes.csv").read_text().splitlines()))
    assert first["prompt"].startswith(f"[images/{(int(first['line']) - 1) // 4}.png] ")


def test_a_generation_test_takes_an_image_and_the_report_shows_it(trained):
    workspace, _ = trained
    assert workspace.read("outputs/tiny/generations.json")["passed"] == 1
    assert '<img alt="image ' in workspace.layout().report.read_text()


def test_predict_chat_and_evaluate_see_new_images(trained):
    workspace, _ = trained
    lines = [f"photos/{COLOURS[n % 3]}/{n}.png,name the colour" for n in range(3)]
    (workspace.root / "new.csv").write_text("\n".join(["image,question", *lines, ",is it red?"]))
    with chdir(workspace.root):
        job = load_job(workspace.root, "tiny")
        predict(job, "new.csv", out := workspace.root / "out.csv")
        conversation, answer = open_conversation(job, None, 4, None, 0), []
        conversation.images = [ImageReader.beside("new.csv")("photos/blue/2.png")]
        conversation.say("name the colour", answer.append)
        asked = {"question": "name the colour"}
        rows = (
            asked | {"image": f"photos/{c}/{n}.png", "answer": c} for n, c in enumerate(COLOURS)
        )
        (workspace.root / "more.jsonl").write_text("\n".join(map(json.dumps, rows)))
        with with_test_rows(job, "more.jsonl") as on_new_rows:
            assert evaluate_export(on_new_rows).tasks["accuracy"].value == 1
    *found, last = csv.DictReader(out.read_text().splitlines())
    assert tuple(row["prediction"] for row in found) == COLOURS
    assert not last["prediction"] and "line 5: no image" in last["error"]
    assert "".join(answer) == "blue"


def test_a_killed_run_ends_with_the_weights_of_an_unbroken_one(trained):
    workspace, step = trained[0], Run._step
    run(workspace, "short", "train")

    def killed_at_the_last(self, *args, **options):
        if self.state.step == 3:
            raise KeyboardInterrupt
        return step(self, *args, **options)

    with patch.object(Run, "_step", killed_at_the_last), pytest.raises(KeyboardInterrupt):
        run(workspace, "killed", "train")
    shutil.rmtree(workspace.layout().image_features)
    assert "train" in run(workspace, "killed", "train")
    assert workspace.weights("killed") == workspace.weights("short")


def test_the_forecast_counts_each_images_encoding_once(trained, monkeypatch):
    workspace, encode, hours = trained[0], image_features._encode, [0]

    def taking_an_hour(*arguments):
        hours[0] += 1
        return encode(*arguments)

    clock = SimpleNamespace(
        perf_counter=lambda: time.perf_counter() + 3600 * hours[0], monotonic=time.monotonic
    )
    for module in ("forward.image_features", "loop.run"):
        monkeypatch.setattr(f"fournee.training.{module}.time", clock)
    monkeypatch.setattr(image_features, "_encode", taking_an_hour)
    monkeypatch.setattr("fournee.tasks.stages.dry_run.timing_seconds", lambda settings: 0)
    shutil.rmtree(workspace.layout().image_features)
    run(workspace, "long", "dry_run")
    images = {
        key for row in read_rows(workspace.layout("long").rows, "train") for key in row.images
    }
    assert Plan.read(workspace.layout("long").plan).seconds / 3600 == pytest.approx(
        len(images), 0.1
    )


def test_the_tower_changes_only_if_it_is_trained(trained):
    workspace, _ = trained
    run(workspace, "tower", "train")
    base = load_file(workspace.root / "model/model.safetensors")
    name = next(name for name in base if "patch_embedding.weight" in name)
    for experiment, is_frozen in (("tiny", True), ("tower", False)):
        weights = load_file(workspace.layout(experiment).model / "model.safetensors")
        assert weights[name].equal(base[name]) == is_frozen


def test_lora_on_a_folder_for_each_label_predicts_a_folder(trained):
    workspace, _ = trained
    run(workspace, "lora", "train")
    with chdir(workspace.root):
        predict(load_job(workspace.root, "lora"), "photos/red", out := workspace.root / "out.jsonl")
    found = list(map(json.loads, out.read_text().splitlines()))
    assert len(found) == 6 and all(row["prediction"] in COLOURS for row in found)


def test_gguf_is_refused_before_training(trained):
    with pytest.raises(UserError, match="cannot be exported as GGUF"):
        run(trained[0], "gguf", "dry_run")


def test_an_image_counts_by_its_content(trained):
    workspace, _ = trained
    image = workspace.root / "data/images/0.png"
    image.write_bytes(content := image.read_bytes())
    assert run(workspace, until="tokenize") == []
    picture(999).save(image)
    assert {"download", "tokenize"} <= {*run(workspace, until="tokenize")}
    image.write_bytes(content)
