"""Rows with images, in the forms that people have them."""

import base64
import io
import json
from http.server import BaseHTTPRequestHandler, HTTPServer

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from fournee.training.batching.examples import Chats
from fournee.training.batching.order import SampleOrder
from fournee.training.data.image_files import image_files
from fournee.training.data.library import load_tokens
from fournee.training.data.preview import Preview
from fournee.training.data.sources.images import ImageReader
from fournee.training.data.sources.locations import DataFile
from fournee.training.data.sources.records import RowError
from fournee.training.data.splits.classes import read_labels
from fournee.training.data.splits.download import gather_rows
from fournee.training.data.splits.rows import read_rows
from fournee.training.data.summary import SPLITS
from fournee.training.data.tokens.tokenizer import load_tokenizer
from fournee.training.disk.digests import text_digest
from fournee.training.errors import UserError
from fournee.training.images.markers import KEY_DIGITS, marker
from fournee.training.images.store import decode
from fournee.training.settings.data import DataSettings, Source
from tests.loopback import serving
from tests.tiny_vision import COLOURS, picture, save_tiny_vision_model, write_questions
from tests.training.data.samples import outcomes, rows

NO_SPLIT = {"validation_size": 0, "test_size": 0}


def encoded(image, format="PNG", **options):
    image.save(content := io.BytesIO(), format, **options)
    return content.getvalue()


PNG = encoded(picture(0))
KEY = text_digest(PNG, KEY_DIGITS)
BASE64 = base64.b64encode(PNG).decode()
URL = f"data:image/png;base64,{BASE64}"
ASKED = [{"role": "user", "content": f"{marker(KEY)}Q"}, {"role": "assistant", "content": "A"}]


def chat(*parts):
    content = [*parts, {"type": "text", "text": "Q"}]
    return {"messages": [{"role": "user", "content": content}, ASKED[1]]}


def write(folder, *records):
    (folder / "a.png").write_bytes(PNG)
    (path := folder / "rows.jsonl").write_text("".join(json.dumps(one) + "\n" for one in records))
    return path


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_vision_model(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize(
    "record",
    [
        {"image": "a.png", "question": "Q", "answer": "A"},
        {"Image Path": ".\\a.png", "question": "Q", "answer": "A"},
        {"file_name": "a.png", "question": "Q", "answer": "A"},
        {"photos": ["a.png"], "question": "Q", "answer": "A"},
        {"img": URL, "instruction": "Q", "output": "A"},
        {"images": ["a.png"], "messages": [{"role": "user", "content": "<image>Q"}, ASKED[1]]},
        {
            "image": "a.png",
            "conversations": [
                {"from": "human", "value": "<image>\nQ"},
                {"from": "gpt", "value": "A"},
            ],
        },
        chat({"type": "image"}) | {"images": ["a.png"]},
        chat({"type": "image", "image": "a.png"}),
        chat({"type": "image", "path": "a.png"}) | {"images": ["a.png"]},
        chat({"type": "image_url", "image_url": {"url": URL}}),
        chat({"type": "input_image", "image_url": URL}),
        chat({"type": "image", "source": {"type": "base64", "data": BASE64}}),
    ],
)
def test_every_form_gives_the_same_row_and_lists_its_file(tmp_path, record):
    path = write(tmp_path, record)
    assert [row.messages for row in rows(path)] == [ASKED]
    named = image_files(DataFile(path.name, str(path)), Source(source=str(path)))
    assert named == [tmp_path / "a.png"] * (BASE64 not in json.dumps(record))


def test_a_table_of_paths_and_parquet_of_bytes(tmp_path):
    write(tmp_path)
    (tmp_path / "a.csv").write_text("photo;question;answer\na.png;Q;A\n")
    assert rows(tmp_path / "a.csv", columns={"image": "photo"})[0].messages == ASKED
    table = {"image": [{"bytes": PNG, "path": "gone.png"}, None], "q": ["Q", "R"], "a": ["A", "B"]}
    pq.write_table(pa.table(table), tmp_path / "a.parquet")
    with_image, without = rows(tmp_path / "a.parquet")
    assert (with_image.messages, without.prompt) == (ASKED, "R")


@pytest.mark.parametrize("header", ["file_name,label", "filename,breed", "image,breed"])
def test_paths_beside_labels_are_never_learnt_as_text(tmp_path, header):
    for number in range(12):
        picture(number).save(tmp_path / f"{number}.jpg")
    lines = [f"{number}.jpg,{COLOURS[number % 3]}" for number in range(12)]
    (tmp_path / "metadata.csv").write_text("\n".join([header, *lines]))
    found = rows(tmp_path)
    assert [row.answer for row in found] == [*COLOURS] * 4
    assert all(row.images and row.prompt.endswith("Classify this image.") for row in found)


@pytest.mark.parametrize(
    "record",
    [
        {"question": "Q", "answer": "a.png"},
        {"question": "Q", "answer": "A", "avatar": "http://127.0.0.1:9/a.png"},
    ],
)
def test_a_file_name_as_the_answer_and_a_url_beside_it_stay_text(tmp_path, record):
    (row,) = rows(write(tmp_path, record))
    assert (row.prompt, row.answer) == ("Q", record["answer"])


def test_two_columns_of_images_are_asked_about(tmp_path):
    path = write(tmp_path, {"before": "a.png", "after": "a.png", "question": "Q", "answer": "A"})
    with pytest.raises(UserError, match="'before', 'after' each name images"):
        rows(path)
    assert rows(path, columns={"image": "before"})[0].messages == ASKED


def test_a_name_is_found_as_macos_stores_it(tmp_path):
    (tmp_path / "dore\u0301.png").write_bytes(PNG)
    path = write(tmp_path, {"image": "dor\u00e9.png", "question": "Q", "answer": "A"})
    assert rows(path)[0].messages == ASKED


def test_no_photo_of_a_folder_is_left_out_unnoticed(tmp_path):
    (folder := tmp_path / "red").mkdir()
    for name, content in {"a.png": PNG, "b.HEIC": b"ftypheic", "Thumbs.db": b"\0"}.items():
        (folder / name).write_bytes(content)
    kept, bad = outcomes(tmp_path)
    assert kept.row.answer == "red" and "'b.HEIC' is damaged, or is none of" in bad.reason
    (folder / "a.txt").write_text("A square.")
    with pytest.raises(UserError, match="holds 2 images, and text such as red/a"):
        outcomes(tmp_path)
    assert rows(f"{tmp_path}/**/*.png")[0].answer == "red"


@pytest.mark.parametrize("asked", [{"image": [{"bytes": PNG}] * 2}, {"text": ["x", "y"]}])
def test_a_hub_data_sets_classes_are_learnt_by_name(tmp_path, asked):
    from datasets import ClassLabel, Dataset

    data = Dataset.from_dict(asked | {"label": [2, 0]})
    data.cast_column("label", ClassLabel(names=[*COLOURS])).to_parquet(tmp_path / "a.parquet")
    assert [row.answer for row in rows(tmp_path / "a.parquet")] == [COLOURS[2], COLOURS[0]]


def test_an_object_is_learnt_as_json_once_its_column_is_named(tmp_path):
    path = write(tmp_path, {"image": "a.png", "question": "Q", "answer": {"shop": "Zoé"}})
    assert "data.columns.completion teaches it as JSON" in outcomes(path)[0].reason
    assert rows(path, columns={"completion": "answer"})[0].answer == '{"shop": "Zoé"}'


def test_an_image_after_many_rows_of_text_is_found(tmp_path):
    text = [{"question": f"Q{number}", "answer": "A"} for number in range(1100)]
    path = write(tmp_path, *text, {"image": "a.png", "question": "Q", "answer": "A"})
    assert rows(path)[-1].messages == ASKED
    assert image_files(DataFile(path.name, str(path)), Source(source="-")) == [tmp_path / "a.png"]


def test_a_folder_for_each_label_is_a_classifier(tmp_path):
    for number in range(12):
        (folder := tmp_path / "photos" / COLOURS[number % 3]).mkdir(parents=True, exist_ok=True)
        picture(number).save(folder / f"test {number}.JPG", "JPEG")
    settings = DataSettings(source=str(tmp_path / "photos"))
    assert sum(gather_rows(settings, tmp_path / "rows").rows.values()) == 12
    assert read_labels(tmp_path / "rows", settings) == tuple(sorted(COLOURS))


def test_an_image_beside_a_caption_is_described(tmp_path):
    (row,) = rows(write(tmp_path, {"image": "a.png", "text": "A square."}))
    assert (row.prompt, row.answer) == (f"{marker(KEY)}Describe this image.", "A square.")


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        ({"image": "gone.png"}, "'gone.png' does not exist"),
        ({"image": "cut.png"}, "'cut.png' is damaged"),
        ({"image": "rows.jsonl"}, "'rows.jsonl' is damaged, or is none of PNG"),
        ({"image": "huge.png"}, "'huge.png' has more than 64,000,000 pixels"),
        ({"image": "http://127.0.0.1:9/a.png?key=1"}, "a.png' is a URL, which is fetched only"),
        ({"image": 7}, "not a path"),
        (
            {"image": "a.png", "question": "<image><image>"},
            "places for 2 image(s), and the row has 1",
        ),
        ({"image": None, "question": "<image>Q"}, "places for 1 image(s), and the row has 0"),
    ],
)
def test_a_bad_image_is_a_bad_row_that_names_it(tmp_path, record, reason):
    (tmp_path / "cut.png").write_bytes(PNG[:200])
    if record["image"] == "huge.png":
        Image.new("1", (9000, 9000)).save(tmp_path / "huge.png")
    (bad,) = outcomes(write(tmp_path, {"question": "Q", "answer": "A"} | record))
    assert (bad.where, reason in bad.reason) == ("rows.jsonl line 1", True)


def test_a_url_is_fetched_only_if_that_is_allowed(tmp_path):
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(PNG)

    with serving(server := HTTPServer(("127.0.0.1", 0), Handler)):
        url = f"http://127.0.0.1:{server.server_port}/a.png"
        path = write(tmp_path, {"image": url, "question": "Q", "answer": "A"})
        outcomes(path)
        assert not asked
        assert rows(path, fetch_images=True)[0].messages == ASKED


def test_a_remote_row_names_only_the_files_of_its_source(tmp_path):
    local, bucket = write(tmp_path).with_name("a.png"), fsspec.filesystem("memory")
    bucket.pipe({"b/set/a.png": PNG, "b/other.png": PNG})
    file = DataFile("rows.jsonl", "b/set/rows.jsonl", bucket)
    read = ImageReader(file, Source(source="s3://b/set"))
    assert read("a.png") == KEY
    for name in (str(local), local.as_uri(), "../other.png", "~/a.png", {"path": str(local)}):
        with pytest.raises(RowError, match="is outside s3://b/set"):
            read(name)
    with pytest.raises(RowError, match="Name the folder"):  # its revision would not cover them
        ImageReader(file, Source(source="s3://b/set/rows.jsonl"))("a.png")


def test_a_photo_is_turned_upright_and_transparency_is_white():
    (exif := Image.Exif())[0x0112] = 6
    assert decode(encoded(picture(0, (32, 16)), "JPEG", exif=exif)).size == (16, 32)
    assert decode(encoded(Image.new("RGBA", (2, 2)))).getpixel((0, 0)) == (255, 255, 255)
    assert decode(encoded(Image.new("I;16", (2, 2), 257 * 100))).getpixel((0, 0)) == (100,) * 3


def test_the_rows_of_an_image_stay_in_one_split_also_through_other_images(tmp_path):
    path = write_questions(tmp_path, pictures=30)
    with path.open("a") as file:
        for first in range(0, 30, 3):
            for pair in ([first + 1, first + 2], [first, first + 1]):
                images = [f"images/{number}.png" for number in pair]
                print(json.dumps({"image": images, "question": "same?", "answer": "no"}), file=file)
    gather_rows(DataSettings(source=str(path)), folder := tmp_path / "rows")
    images = [{key for row in read_rows(folder, split) for key in row.images} for split in SPLITS]
    assert all(images) and sum(map(len, images)) == len(set().union(*images)) == 30


@pytest.mark.parametrize(
    ("record", "settings"),
    [
        ({"chosen": "A", "rejected": "B"}, {}),
        ({"answer": "A", "label": False}, {}),
        ({"answer": "A"}, {"learn_from": "prompts"}),
    ],
)
def test_preferences_and_rewards_are_refused(tmp_path, record, settings):
    path = write(tmp_path, {"image": "a.png", "prompt": "Q"} | record)
    with pytest.raises(UserError, match="with images, only answers can be learnt"):
        gather_rows(DataSettings(source=str(path), **settings), tmp_path / "rows")


def test_a_model_that_cannot_see_is_refused(tmp_path, tiny_model_folder):
    with pytest.raises(UserError, match="reads only text"):
        load_tokens(write_questions(tmp_path), load_tokenizer(tiny_model_folder), cache=tmp_path)


def test_an_unknown_family_is_refused(tmp_path):
    folder = save_tiny_vision_model(tmp_path / "model", "llava")
    tokenizer, config = load_tokenizer(folder), folder / "config.json"
    config.write_text(config.read_text().replace('"llava"', '"llava_next"'))
    with pytest.raises(UserError, match="is a llava_next model, whose images are not supported"):
        load_tokens(write_questions(tmp_path), tokenizer, cache=tmp_path)


@pytest.mark.parametrize(("side", "bound", "tiles"), [(16, None, 1), (32, None, 5), (32, 16, 1)])
def test_the_resolution_follows_the_images_up_to_its_bound(tmp_path, model, side, bound, tiles):
    path = write(tmp_path, {"image": "a.png", "question": "Q <image_> <global-img>", "answer": "A"})
    picture(0, (side, side)).save(tmp_path / "a.png")
    preview = Preview(DataSettings(source=str(path), max_image_size=bound), load_tokenizer(model))
    (shown,) = preview.rows()
    assert list(preview.images.values()) == [4 * tiles]
    assert preview.pieces(shown.samples[0])[0].text.count("[4 image tokens]") == tiles


def test_no_length_cuts_an_image_and_none_is_a_target(tmp_path, model):
    turns = [{"role": "user", "content": "<image>Q"}, ASKED[1]] * 2
    path = write(tmp_path, {"images": ["a.png"] * 2, "messages": turns})
    picture(0, (32, 32)).save(tmp_path / "a.png")
    options = {"cache": tmp_path, "loss_on": "all", "too_long": "truncate", **NO_SPLIT}
    found = set()
    for length in (8, 20, 45, 60, 200):
        (sample,) = load_tokens(path, load_tokenizer(model), max_length=length, **options).train
        assert not sample.mask[sample.ids < 0].any()
        found.add(np.count_nonzero(sample.ids < 0))
    assert found == {0, 20, 40}


def test_another_image_under_the_same_name_gives_other_tokens(tmp_path, model):
    path, digests = write(tmp_path, {"image": "a.png", "question": "Q", "answer": "A"}), []
    for number in (0, 1, 0):
        picture(number).save(tmp_path / "a.png")
        digests.append(load_tokens(path, load_tokenizer(model), cache=tmp_path).train.digest)
    assert digests[0] == digests[2] != digests[1]


def test_a_step_takes_several_questions_on_each_of_several_images(tmp_path, model):
    tokens = load_tokens(
        write_questions(tmp_path), load_tokenizer(model), cache=tmp_path, **NO_SPLIT
    )
    groups = Chats(tokens.train).by_image
    order = SampleOrder(48, 16, seed=0, by_image=groups)
    steps = [order.draws(step)[1] for step in range(1, 7)]
    assert [len(set(groups.of_example[step])) for step in steps] == [4] * 6
    assert sorted(np.concatenate(steps[:3])) == sorted(np.concatenate(steps[3:])) == [*range(48)]
    assert set(steps[0]) != set(steps[3])
