import pytest

from fournee.training.data.shapes.cleaning import clean_rows
from fournee.training.data.sources.locations import DataFile
from fournee.training.errors import UserError
from fournee.training.settings.data import Source
from tests.training.data.samples import advice_in, pairs, rows, write


def table(path, header, line, count=12):
    return write(path / "a.csv", "\n".join([header, *map(line, range(count))]))


def ticket(number):
    return f"my card number {number} is lost"


@pytest.mark.parametrize(
    ("header", "line"),
    [
        ("Nachricht,Abteilung", lambda n: f"{ticket(n)},{n % 3}"),
        ("queue;what they wrote", lambda n: f"{n % 3};{ticket(n)}"),
        ("text,queue", lambda n: f"{ticket(n)},{n % 3}"),
        ("review,stars", lambda n: f"{ticket(n)},{n % 3}"),
        ("tweet,target", lambda n: f"{ticket(n)},{n % 3}"),
        ("id,opened,body,category_id", lambda n: f"{n},2024-03-{n + 1},{ticket(n)},{n % 3}"),
        ("msg,priority,intent", lambda n: f"{ticket(n)},P{n % 2},{n % 3}"),
    ],
)
def test_a_text_beside_few_values_is_a_classifier_under_any_names(tmp_path, header, line):
    assert pairs(table(tmp_path, header, line)) == [(ticket(n), str(n % 3)) for n in range(12)]


@pytest.mark.parametrize(
    ("odd", "count"), [("[Bug] UI", 12), ("[1] Billing", 12), ("Prod. abîmé ou manquant.", 30)]
)
def test_one_oddly_written_label_is_still_a_label(tmp_path, odd, count):
    labels = [odd, "Livraison", "Casse"]
    file = table(tmp_path, "Message;Service", lambda n: f"{ticket(n)};{labels[n % 3]}", count)
    assert pairs(file) == [(ticket(n), labels[n % 3]) for n in range(count)]


@pytest.mark.parametrize(
    "line", ["Bonjour, voici le pain {}", "2024-03-01 12:00:00,{} INFO ok", "\tx = {};", "a = {};"]
)
def test_regular_prose_logs_and_code_are_no_table(tmp_path, line):
    text = "\n".join(map(line.format, range(20)))
    assert [row.text for row in rows(write(tmp_path / "a.txt", text))] == [text]


@pytest.mark.parametrize(("encoding", "gap"), [("utf-16", "\t"), ("cp1252", ";"), ("utf-8", ",")])
def test_a_sheet_that_was_saved_as_text_is_a_table(tmp_path, encoding, gap):
    lines = [f"Problème{gap}Service", *(f"{ticket(n)}{gap}{n % 3}" for n in range(12))]
    (file := tmp_path / "a.txt").write_text("\n".join(lines), encoding=encoding)
    assert pairs(file) == [(ticket(n), str(n % 3)) for n in range(12)]
    assert [row.text for row in rows(file, documents="line")] == lines
    assert [row.text for row in rows(file, columns={"text": "text"})] == ["\n".join(lines)]


@pytest.mark.parametrize(
    ("header", "reference"),
    [
        ("Ticket #,What they wrote,Dept. (code)", "{:05}"),
        ("Ticket #,Description,Label", "{:05}"),
        ("Ticket,Description,Label", "INC-10{}"),
        ("Email,Message,Category", "client{}@example.com"),
        ("Review,text,label", "#{}"),
        ("Question #,Question,Answer", "{}"),
    ],
)
def test_a_number_or_address_is_not_the_text_whatever_its_name(tmp_path, header, reference):
    path = table(tmp_path, header, lambda n: f"{reference.format(n)},{ticket(n)},k{n % 3}")
    assert pairs(path) == [(ticket(n), f"k{n % 3}") for n in range(12)]


def test_codes_are_the_text_where_there_is_no_other(tmp_path):
    path = table(tmp_path, "ticket,label", lambda n: f"AB-{n},kind{n % 3}")
    assert pairs(path)[1] == ("AB-1", "kind1")


def test_a_review_of_few_numbers_is_a_label(tmp_path):
    path = table(tmp_path, "text,review", lambda n: f"{ticket(n)},{n % 3}")
    assert pairs(path)[1] == (ticket(1), "1")


@pytest.mark.parametrize(
    ("label", "count"),
    [(lambda n: n % 150, 600), (lambda n: n // 2500, 2600)],
    ids=["many", "sorted"],
)
def test_labels_need_not_repeat_or_vary_in_the_first_rows(tmp_path, label, count):
    path = table(tmp_path, "text,kind", lambda n: f"{ticket(n)},k{label(n)}", count)
    assert pairs(path) == [(ticket(n), f"k{label(n)}") for n in range(count)]


def test_two_columns_of_labels_are_asked_about_and_either_answer_works(tmp_path):
    path = table(tmp_path, "text,queue,urgency", lambda n: f"{ticket(n)},q{n % 3},u{n % 2}")
    with pytest.raises(UserError, match="'queue', 'urgency'") as caught:
        rows(path)
    labels, text = advice_in(caught.value)
    assert (pairs(path, **labels)[1], rows(path, **text)[1].text) == ((ticket(1), "q1"), ticket(1))


@pytest.mark.parametrize(
    ("header", "line"),
    [
        ("Frage,Antwort,Stufe", lambda n: f"{ticket(n)},call desk {n},{n % 2}"),
        ("spam,Win a prize", lambda n: f"{'spam' if n % 2 else 'ham'},{ticket(n)}"),
    ],
    ids=["a second text", "no header"],
)
def test_nothing_is_guessed_where_a_part_of_the_task_would_be_lost(tmp_path, header, line):
    with pytest.raises(UserError, match=r"data\.columns"):
        rows(table(tmp_path, header, line))


def test_a_corpus_stays_plain_text_unless_it_is_declared(tmp_path):
    path = table(tmp_path, "text,language", lambda n: f"{ticket(n)},{'en' if n % 2 else 'fr'}")
    assert rows(path)[0].text == ticket(0)
    assert pairs(path, classification=True)[0] == (ticket(0), "fr")


def test_a_run_of_an_earlier_edition_keeps_its_reading(tmp_path):
    path = table(tmp_path, "text,kind", lambda n: f"{ticket(n)},k{n % 40}", 200)
    with path.open("rb") as file:
        first = next(
            clean_rows(file, DataFile("a.csv", str(path)), Source(source=str(path)).under(3))
        )
    assert (first.row.text, pairs(path)[0]) == (ticket(0), (ticket(0), "k0"))
