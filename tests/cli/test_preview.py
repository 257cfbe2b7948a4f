import json

import pytest
from typer.testing import CliRunner

from fournee.cli.app import app
from fournee.tasks.workspace.root import create_workspace
from fournee.training import load_tokens
from fournee.training.errors import UserError
from tests.tiny import tiny_tokenizer
from tests.training.data.samples import WHOLE, assistant, numbered, user, write


@pytest.fixture
def preview(tmp_path, monkeypatch):
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fournee.tasks.logs.log_to_console", lambda: None)

    def preview(content, *options, name="a.jsonl"):
        write(tmp_path / name, content)
        return CliRunner().invoke(app, ["preview", name, "--model", "model", *options])

    return preview


def lines(result):
    assert result.exception is None
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_json_gives_each_kept_row_as_seen_and_as_learnt(preview):
    chat = {"messages": [user("Pain ?"), assistant("Oui 🥖"), user("Sel ?"), assistant("Non")]}
    result = preview([chat, chat, *numbered(1)], "--json", name='l\'été "1", [2].jsonl')
    first, second = lines(result)
    assert first == {
        "text": tiny_tokenizer().apply_chat_template(chat["messages"], tokenize=False),
        "supervised": ["Oui 🥖<|im_end|>", "Non<|im_end|>"],
    }
    assert second["supervised"] == ["answer 0<|im_end|>"]
    assert "duplicate: 1" in result.stderr


def test_it_shows_both_sides_of_a_pair_and_a_rows_label(preview):
    pair = [{"prompt": "Q", "chosen": "oui", "rejected": "non"}]
    (line,) = lines(preview(pair, "--json"))
    assert line["supervised"] == ["oui<|im_end|>"]
    assert line["rejected"] == {
        "text": line["text"].replace("oui", "non"),
        "supervised": ["non<|im_end|>"],
    }
    assert "line 1, rejected" in preview(pair).stdout
    labelled = [{"prompt": "Q", "completion": "A", "label": label} for label in (True, False)]
    assert [line["label"] for line in lines(preview(labelled, "--json"))] == [True, False]


def test_it_shows_what_tokenizing_stores(preview, tmp_path):
    records = [{"q": "pain " * (n % 7 * 9) + "?", "a": "sel " * n} for n in range(1, 60)]
    shown = lines(
        preview(records, "--json", "--set", "data.max_length=48", "--set", "data.too_long=truncate")
    )
    tokenizer, cutting = tiny_tokenizer(), {"max_length": 48, "too_long": "truncate"}
    stored = load_tokens("a.jsonl", tokenizer, cache=tmp_path, **cutting, **WHOLE).train
    assert 0 < len(shown) < len(records)
    assert [(row["text"], *row["supervised"]) for row in shown] == [
        (tokenizer.decode(ids), tokenizer.decode(ids[mask])) for ids, mask in stored
    ]


def test_the_account_names_shape_lengths_overhead_and_losses(preview):
    records = [{"Question": "[bold]\x1b[2J", "Answer": "sel"}, {"q": "pain " * 99, "a": "b"}]
    text = preview(records, "--set", "data.max_length=64").stdout
    for part in (
        "prompt and completion (Question, Answer)",
        r"[bold]\x1b[2J",
        "⟦sel<|im_end|>⟧",
        "1 kept of 2",
        "no answer within data.max_length: 1",
        "the template adds",
        "median",
    ):
        assert part in text


def test_it_counts_a_classifiers_labels_in_the_training_source(preview, tmp_path):
    write(tmp_path / "test.jsonl", [{"text": "Lot 0 de sel", "label": "only held out"}])
    rows = [{"text": f"Lot {n} du matin", "label": "rye" if n % 4 else "[red]"} for n in range(40)]
    text = preview(rows, "--set", "data.test_source=test.jsonl", "--rows", "0").stdout
    assert "2, so this is a classifier 30 rye 10 [red] Tokens" in " ".join(text.split())
    assert "Labels" not in preview(rows, "--set", "data.classification=false").stdout
    assert "Labels" not in preview(numbered(40)).stdout


def test_of_many_labels_it_shows_the_commonest_and_the_rarest(preview):
    rows = [{"text": f"Lot {n} {k}", "label": f"bin {k}"} for k in range(2, 22) for n in range(k)]
    text = " ".join(preview(rows, "--rows", "0").stdout.split())
    assert "20, so this is a classifier 21 bin 21 20 bin 20" in text
    assert "16 bin 16 ... 8 more 7 bin 7" in text
    assert "2 bin 2 Tokens" in text


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_it_names_the_columns_that_are_left_out(preview, options):
    result = preview([{"id": 1, "prompt": "Q", "completion": "A", "notes": "n"}], *options)
    assert "the columns 'id', 'notes' of a.jsonl" in result.output


def test_a_length_that_would_cut_most_answers_fails_a_preview_too(preview):
    records = [{"prompt": "Q", "completion": "sel " * 99}]
    assert "cut the answers of 1 of 1" in str(
        preview(records, "--set", "data.max_length=64").exception
    )


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_a_bad_row_fails_a_preview_as_it_would_a_run(preview, options):
    records = [*numbered(1), {"prompt": "alone"}]
    failure = preview(records, *options).exception
    assert isinstance(failure, UserError)
    assert "a.jsonl line 2: an empty answer" in str(failure)
    skipping = preview(records, *options, "--set", "data.on_bad_row=skip")
    assert skipping.exception is None
    assert "a.jsonl line 2: an empty answer" in skipping.output


def test_it_takes_an_experiments_settings(preview, tmp_path):
    create_workspace(tmp_path)
    data = {"source": "other.csv", "format": "[S]{smiles}"}
    experiments = {"molecules": {"model": {"depth": 2}, "data": data}}
    (tmp_path / "params.yaml").write_text(json.dumps({"experiments": experiments}))
    result = preview("id,smiles\n1,CCO\n", "--json", "--experiment", "molecules", name="m.csv")
    assert lines(result) == [{"text": "[S]CCO<|im_end|>", "supervised": ["[S]CCO<|im_end|>"]}]
