import csv
import json
import re

import pytest
from typer.testing import CliRunner

from fournee.cli.app import app
from fournee.tasks.commands import predict as command
from fournee.tasks.commands.chat import open_conversation
from fournee.training.data.splits.rows import SUMMARY
from fournee.training.data.summary import RowsSummary
from fournee.training.errors import UserError
from fournee.training.evaluation.results.answers import Answers
from fournee.training.prediction import predictor
from tests.finished import ANSWER, TRAINING, finished_workspace, run_stages

pytestmark = pytest.mark.slow


@pytest.fixture
def workspace(tmp_path_factory, monkeypatch):
    workspace = finished_workspace(tmp_path_factory)
    monkeypatch.chdir(workspace.root)
    return workspace


def fournee(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def table(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def test_every_row_keeps_its_place_and_its_columns(workspace, monkeypatch):
    monkeypatch.chdir(folder := workspace.root / "examples")
    long = "pain " * 300
    (folder / "new.csv").write_text(
        f"\ufeffid,prompt,prediction\n007,Répète 1: mie,=1+1\n2,,x\n007,Répète 1: mie,-3\n"
        f"4,a,b,c\n5,{long},\n"
    )
    fournee("predict", "tiny", "new.csv", "--out", "out.csv")
    header, *rows = table(folder / "out.csv")
    assert (folder / "out.csv").read_text().startswith("\ufeff")
    assert header == ["id", "prompt", "prediction", "prediction_2", "error", "unparsed"]
    assert rows[0] == ["007", "Répète 1: mie", "'=1+1", ANSWER, "", ""]
    assert rows[1] == ["2", "", "x", "", "new.csv line 3: an empty prompt", ""]
    assert rows[2] == ["007", "Répète 1: mie", "-3", ANSWER, "", ""]
    assert "4 cells in a table of 3" in rows[3][4]
    assert json.loads(rows[3][5]) == ["4", "a", "b", "c"]
    assert "the model reads at most 255" in rows[4][4]
    assert len(rows) == 5


@pytest.mark.parametrize(("given", "written"), [(";", ";"), ("\t", ",")])
def test_a_table_comes_back_as_its_spreadsheet_will_open_it(workspace, given, written):
    text = "price;prompt\n1,50;Répète 1: mie\n".replace(";", given)
    (workspace.root / "new.csv").write_text(text)
    printed = fournee("predict", "tiny", "new.csv")
    assert printed.startswith("\ufeff") == (written == ";")
    found = csv.reader(printed.removeprefix("\ufeff").splitlines(), delimiter=written)
    assert list(found) == [["price", "prompt", "prediction"], ["1,50", "Répète 1: mie", ANSWER]]


@pytest.mark.parametrize(("encoding", "mark"), [("cp1252", "\ufeff"), ("utf-8", "")])
def test_excel_can_read_the_accents_of_its_own_csv_again(workspace, encoding, mark):
    (workspace.root / "new.csv").write_text("prompt\nRépète 1: mie\n", encoding=encoding)
    fournee("predict", "tiny", "new.csv", "--out", "out.csv")
    assert (workspace.root / "out.csv").read_text().startswith(f"{mark}prompt,prediction\nRépète")


def test_a_single_column_comes_back_as_the_training_data_was_saved(workspace):
    summary = workspace.layout().rows / SUMMARY
    RowsSummary.read(summary).model_copy(update={"dialect": "excel-semicolon"}).write(summary)
    (workspace.root / "new.csv").write_text("prompt\nRépète 1: mie\n")
    assert fournee("predict", "tiny", "new.csv").startswith("\ufeffprompt;prediction")
    commas = fournee("predict", "tiny", "new.csv", "--set", "data.delimiter=','")
    assert commas.startswith("prompt,prediction")


def test_json_values_come_back_as_they_were_typed(workspace):
    line = '{"prompt": "Répète 2: sel", "price": 1.50, "tags": [null, {"a": "=b"}]'
    (workspace.root / "new.jsonl").write_text(line + "}\n")
    assert fournee("predict", "tiny", "new.jsonl") == f'{line}, "prediction": "{ANSWER}"}}\n'
    cut = json.loads(fournee("predict", "tiny", "new.jsonl", "--max-new-tokens", 2))
    assert ANSWER.startswith(cut["prediction"])
    assert "cut off at 2 tokens" in cut["error"]


def test_an_interrupted_run_resumes_and_never_mixes_results(workspace, monkeypatch):
    root, real, calls = workspace.root, predictor.generate, []

    def generate(model, tokenizer, prompts, *how, **options):
        if len(calls) == limit:
            raise MemoryError
        calls.append(len(prompts))
        return real(model, tokenizer, prompts, *how, **options)

    def attempt(chunks, word="mie"):
        nonlocal limit
        calls.clear()
        limit = chunks
        (root / "new.txt").write_text("".join(f"Répète {n}: {word}\n" for n in range(5)))
        options = "--out", "out.jsonl", "--temperature", 3, "--max-new-tokens", 6
        fournee("predict", "tiny", "new.txt", *options)
        return (root / "out.jsonl").read_text()

    limit = None
    monkeypatch.setattr(predictor, "generate", generate)
    monkeypatch.setitem(command.CHUNK_ROWS, "cpu", 2)
    unbroken = attempt(None)
    with pytest.raises(MemoryError):
        attempt(2)
    assert (root / "out.jsonl").read_text() == unbroken
    attempt(None, word="sel")
    assert calls == [2, 2, 1]
    assert (attempt(None), calls) == (unbroken, [1])
    assert not any((workspace.layout().state / "predictions").iterdir())

    with pytest.raises(MemoryError):
        attempt(2)
    run_stages(workspace, TRAINING[3:], ["train.steps=2"])
    assert (attempt(None) != unbroken, calls) == (True, [2, 2, 1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--out", "link.jsonl"], "would overwrite input data"),
        (["--out", "chats.jsonl"], "would overwrite input data"),
        (["--out", "out.xlsx"], r"ends in \.csv or \.jsonl"),
        (["--set", "train.lr=1"], "how the file is read"),
    ],
)
def test_what_cannot_work_is_refused_and_nothing_is_lost(workspace, options, message):
    (new := workspace.root / "new.jsonl").write_text('{"prompt": "mie"}\n')
    (workspace.root / "link.jsonl").symlink_to(new)
    with pytest.raises(UserError, match=message):
        fournee("predict", "tiny", new, *options)
    assert new.read_text() == '{"prompt": "mie"}\n'


@pytest.mark.drill
def test_an_adapter_only_export_predicts_what_it_says_in_a_chat(workspace):
    job = run_stages(workspace, TRAINING, ["model.lora={export: adapter}", "train.steps=4"])
    assert (job.layout.model / "adapter_config.json").exists()
    open_conversation(job, None, 8, None, 0).say("Répète 3: eau", (said := []).append)
    (workspace.root / "new.txt").write_text("Répète 3: eau\n")
    row = json.loads(fournee("predict", "tiny", "new.txt", "--max-new-tokens", 8))
    assert row["prediction"] == "".join(said).strip()


def test_other_rows_are_scored_and_the_experiments_results_stay(workspace):
    layout = workspace.layout()
    kept = {
        p: p.read_bytes() for top in (layout.outputs, layout.prepared) for p in top.rglob("*.*")
    }
    rows = [f"Dis {n} fois sel,{ANSWER if n % 4 else 'Non.'}" for n in range(40)]
    (workspace.root / "new.csv").write_text("\n".join(["question,answer", *rows]))
    (workspace.root / "chats.jsonl").unlink()
    metrics = json.loads(fournee("evaluate", "tiny", "--data", "new.csv", "--json"))

    (folder,) = (layout.outputs / "evaluations").iterdir()
    answers = Answers.read(folder / "answers.json")
    assert {row.where for row in answers.rows} == {f"new.csv line {n}" for n in range(2, 42)}
    right = sum(
        r.reference == a.text for r, a in zip(answers.rows, answers.tuned.replies, strict=True)
    )
    (task,) = metrics["tasks"].values()
    assert task["value"] == pytest.approx(right / 40)
    assert 20 < right <= 30
    assert len(table(folder / "mistakes.csv")) == 1 + 40 - right
    assert {path: path.read_bytes() for path in kept} == kept

    (workspace.root / "texts.csv").write_text("text\nsel\neau\n")
    with pytest.raises(UserError, match=r"holds plain text.*fournee predict"):
        fournee("evaluate", "tiny", "--data", "texts.csv")


def test_a_classifier_gives_one_of_its_labels_and_a_confidence(workspace):
    root, labels = workspace.root, {"mie": "soft", "sel": "salty"}
    rows = [f"Lot {n} de {word} du matin,{labels[word]}" for n in range(60) for word in labels]
    (root / "lots.csv").write_text("\n".join(["Description,Bin", *rows]))
    run_stages(workspace, TRAINING, ["data.source=lots.csv", "train.steps=80"])

    (root / "new.csv").write_text("Description\nLot 7 de sel du soir\nLot 77 de mie du matin\n")
    fournee("predict", "tiny", "new.csv", "--out", "out.csv")
    header, *found = table(root / "out.csv")
    assert header == ["Description", "prediction", "confidence"]
    assert [row[1] for row in found] == ["salty", "soft"]
    assert all(0.5 < float(row[2]) <= 1 for row in found)
    (root / "eu.csv").write_text("N;Description\n1;Lot 7 de sel du soir\n")
    *_, confidence = fournee("predict", "tiny", "eu.csv").split(";")
    assert re.fullmatch(r"[01],\d+\s*", confidence)
    with pytest.raises(UserError, match="is a classifier"):
        fournee("predict", "tiny", "new.csv", "--temperature", 1)

    (root / "few.csv").write_text("Bin,Description\nstale,Lot 7 de sel du soir\n")
    metrics = json.loads(fournee("evaluate", "tiny", "--data", "few.csv", "--json"))
    assert metrics["tasks"]["accuracy"]["value"] == 0
    scored = metrics["classification"]  # a label that only this file has is not the model's
    assert scored["labels"] == ["salty", "soft"]
    assert scored["mean_confidence"] == pytest.approx(float(found[0][2]), abs=1e-3)

    (root / "eu.csv").write_text("Bin;Description\nséché;Lot 7 de sel du soir\n", "cp1252")
    fournee("evaluate", "tiny", "--data", "eu.csv")
    (mistakes,) = workspace.layout().outputs.glob("evaluations/eu-*/mistakes.csv")
    assert re.fullmatch(
        r"\ufefffile;line;.*\neu.csv;2;Lot 7 de sel du soir;séché;salty;[01],\d+;.*\n",
        mistakes.read_text(),
    )


@pytest.mark.drill
def test_a_plain_text_model_continues_each_line(workspace):
    lines = (f"{n} pain, four, farine." for n in range(200))
    (workspace.root / "plain.txt").write_text("\n".join(lines))
    run_stages(workspace, TRAINING, ["data.source=plain.txt", "data.documents=line"])
    (workspace.root / "new.txt").write_text("7 pain, four,\n")
    row = json.loads(fournee("predict", "tiny", "new.txt"))
    assert row == {"text": "7 pain, four,", "prediction": " farine."}


@pytest.mark.drill
def test_reasoning_and_tool_calls_are_read_as_the_template_writes_them(workspace):
    call = {"name": "bake", "arguments": {"n": 2}}
    answer = {"role": "assistant", "reasoning_content": "sel", "tool_calls": [{"function": call}]}
    chats = ([{"role": "user", "content": f"Lot {n}"}, answer] for n in range(40))
    lines = [json.dumps({"messages": chat}) for chat in chats]
    (workspace.root / "calls.jsonl").write_text("\n".join(lines))
    overrides = ["data.source=calls.jsonl", "data.max_length=200", "train.steps=120"]
    run_stages(workspace, TRAINING, overrides)
    (workspace.root / "new.jsonl").write_text(lines[0])
    row = json.loads(fournee("predict", "tiny", "new.jsonl"))
    assert (json.loads(row["prediction"]), row["reasoning"]) == (call, "sel")
