import codecs
import json
from textwrap import dedent, indent

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fournee.tasks.config.params import Params, from_overrides, load_experiment
from fournee.training.errors import UserError

BASE = """\
presets:
  base:
    model: {name: org/model, revision: v1}
    data: {source: org/data, subset: fr}
    train: {steps: 10, batch_size: 4, lr: 1e-3}
experiments:
  mine:
    extends: base
"""
NEEDED = ["model.name=org/model", "data.source=chats.jsonl"]


@pytest.fixture
def load(tmp_path):
    """Loads `mine`, whose own lines start at line 9."""

    def load(lines="", overrides=(), name="mine"):
        text = BASE + indent(dedent(lines), "    ") + "\n"
        (tmp_path / "params.yaml").write_text(text, encoding="utf-8")
        return load_experiment(tmp_path, name, overrides)

    return load


@pytest.mark.parametrize("text", ["2e-5", "2E-5", "2.0e-05", "0.00002", ".00002", "'2e-5'"])
def test_a_rate_is_a_number_however_it_is_spelt(load, text):
    assert load(f"train: {{lr: {text}}}").train.lr == 2e-5
    assert load(overrides=[f"train.lr={text}"]).train.lr == 2e-5


@pytest.mark.parametrize("text", ["no", "off", "007", "1.10", "2e-5", "true", "1_000", "12:30"])
def test_an_expected_answer_stays_as_typed(load, text):
    tests = f"[{{prompt: {text}, exact: {text}, contains: {text}}}]"
    for loaded in (load(f"generate: {{tests: {tests}}}"), load("", [f"generate.tests={tests}"])):
        test = loaded.generate.tests[0]
        assert (test.prompt, test.exact, test.contains) == (text, text, [text])


def test_no_is_what_its_field_needs(load):
    loaded = load("""\
        checkpoint: {every: no, background: no}
        hardware: {fast_path: no, compile: off, zero: 2}
        data: {keep_if: {lang: no}, template_options: {enable_thinking: no, style: "no"}}
        generate: {tests: [{prompt: hei, language: no}]}
    """)
    assert (loaded.checkpoint.every, loaded.checkpoint.background) == ("never", "off")
    assert (loaded.hardware.fast_path, loaded.hardware.compile) == (False, "off")
    assert loaded.hardware.zero == 2
    assert loaded.data.keep_if == {"lang": "no"}
    assert loaded.data.template_options == {"enable_thinking": False, "style": "no"}
    assert loaded.generate.tests[0].language == "no"


def test_zero_is_honoured_and_null_gives_the_default(load):
    loaded = load("train: {weight_decay: 0, clip: null, lr: null, tokens: 1e6}")
    assert (loaded.train.weight_decay, loaded.train.clip, loaded.train.lr) == (0, 1.0, None)
    assert loaded.train.tokens == 1_000_000


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.text(st.characters(max_codepoint=0xD7FF), min_size=1))
def test_any_text_survives_an_override(text):
    loaded = from_overrides([*NEEDED, f"data.system_prompt={json.dumps(text)}"])
    assert loaded.data.system_prompt == text


@pytest.mark.parametrize("text", ["Rule #1: be brief", "{name} says ${HOME}", "[x] a=b", " it's "])
def test_an_override_of_text_needs_no_yaml_quotes(text):
    assert from_overrides([*NEEDED, f"data.system_prompt={text}"]).data.system_prompt == text


@pytest.mark.parametrize("text", ["{smiles}", "[START]{smiles}[END]", "{name}: {smiles}"])
def test_a_format_string_is_not_taken_for_yaml(text):
    assert from_overrides([*NEEDED, f"data.format={text}"]).data.format == text


def test_a_format_can_be_a_group_too():
    group = "data.format={prompt: '{q}', completion: '{a}'}"
    assert from_overrides([*NEEDED, group]).data.format.prompt == "{q}"


def test_a_child_keeps_what_it_does_not_change(load):
    train = load("train: {lr: 5e-4}").train
    assert (train.steps, train.batch_size, train.lr) == (10, 4, 5e-4)


def test_a_length_batch_or_origin_replaces_the_inherited_one(load):
    written = load("train: {hours: 1, batch_tokens: 512}\nmodel: {depth: 2}")
    assert written == load("", ["train.hours=1", "train.batch_tokens=512", "model.depth=2"])
    assert (written.train.steps, written.train.batch_size, written.train.hours) == (None, None, 1)
    assert (written.model.name, written.model.revision) == (None, None)


def test_another_source_leaves_behind_what_described_the_old_one(load):
    assert load("data: {source: mine.jsonl}").data.subset is None
    assert load("", ["data.subset=de", "data.source=org/other"]).data.subset == "de"
    assert load("data: {source: org/data}").data.subset == "fr"
    assert load("data: {mix: [a.jsonl, b.jsonl]}").data.source is None


def test_an_override_of_a_section_replaces_all_of_it(load):
    train = load("", ["train={passes: 2}"]).train
    assert (train.passes, train.batch_size, train.lr) == (2, None, None)


def test_anchors_are_merged(tmp_path):
    text = "x-quick: &quick {steps: 3, lr: 1}\n" + BASE + "    train: {<<: *quick, lr: 2}\n"
    (tmp_path / "params.yaml").write_text(text)
    train = load_experiment(tmp_path, "mine").train
    assert (train.steps, train.lr) == (3, 2)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("trian: {lr: 1}", "line 9: trian is not a setting. Did you mean train?"),
        ("train:\n  warmpu: 1", "line 10: train.warmpu is not a setting. Did you mean warmup?"),
        ("train: {learning_rate: 1}", "Did you mean train.lr?"),
        ("max_length: 9", "Did you mean data.max_length?"),
        ("train: {lr:1}", "Put a space after the colon"),
        ("train: {lr: 0,5}", "Inside braces a comma ends a value"),
        ("train.lr: 1", "write train: {lr: ...}"),
        ("train: {warmup: 10%}", "Write the share as 0.1."),
        ("train: {betas: [0.9]}", "it should be a pair"),
        ("hardware: {devices: auto}", "For the default, leave it out"),
        ("storage: gs://bucket", "An s3:// location"),
        ('generate: {tests: [{prompt: a, regex: "\\d"}]}', "Use single quotes"),
        ("train:\n  lr:\xa01\n  steps: 2", "line 10 has a no-break space"),
        ("train: {schedule: cosin}", "Did you mean cosine?"),
        ("train: {lr: fast}", "line 9: train.lr is 'fast': it should be a valid number."),
        ("train: {steps: yes}", "train.steps is 'yes': it should be a valid integer."),
        ("train: {steps: 1.5}", "train.steps is '1.5'"),
        ("train: {lr: .nan}", "train.lr is '.nan'"),
        ("train: {steps: 1, passes: 1}", "train: give one length, not steps and passes."),
        ("model: org/model", "should be a group of settings, such as {name: ...}"),
        ("checkpoint: {every: weekly}", "checkpoint.every is 'weekly': write a number of steps"),
        ("generate:\n  tests:\n  - exact: a", "line 11: generate.tests.0.prompt is missing"),
        ("generate: {tests: [{prompt: [{role: usr, content: a}]}]}", "Did you mean user?"),
        ("train: {}\ntrain: {}", "line 10: train is given twice (first in params.yaml line 9)"),
        ("data: {date: 2025-08-01}", 'line 9: DVC cannot read this unquoted. Write "2025-08-01"'),
        ("data: {system_prompt: -_}", 'line 9: DVC cannot read this unquoted. Write "-_"'),
        ("data: {system_prompt: 0x_}", 'Write "0x_"'),
        ("data: {template_args: {._: 1}}", 'Write "._"'),
        ("train: {lr: 1\ndata: {}", "line 10 is not valid YAML"),
        ("train: !!python/object:os.system {}", "YAML tags"),
        ("train: &a {muon: *a}", "an anchor holds itself"),
        ("train: " + "[" * 100 + "]" * 100, "nests deeper than 32"),
    ],
    ids=lambda text: text[:30],
)
def test_a_mistake_is_named_with_its_line(load, lines, message):
    with pytest.raises(UserError) as caught:
        load(lines)
    assert message in str(caught.value)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.lr", "write KEY=VALUE"),
        ("train.lrr=1", "--set train.lrr=1: train.lrr is not a setting. Did you mean lr?"),
        ("train.steps=0", "--set train.steps=0: train.steps is '0'"),
        ("train.betas=[0.9", "is not valid YAML"),
        ("train.lr.peak=1", "train.lr: it should be a valid number"),
    ],
)
def test_a_mistake_in_an_override_names_it(load, override, message):
    with pytest.raises(UserError) as caught:
        load("", [override])
    assert message in str(caught.value)


def test_a_misspelt_name_gets_the_closest(load):
    with pytest.raises(UserError, match="Did you mean mine"):
        load(name="mien")


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: f"---\n{text}...\n".encode(),
    ],
)
def test_a_bom_or_crlf_changes_nothing(load, tmp_path, encode):
    clean = load("data:\n  system_prompt: |\n    Fournée\n    à toi")
    path = tmp_path / "params.yaml"
    path.write_bytes(encode(path.read_text(encoding="utf-8")))
    assert load_experiment(tmp_path, "mine") == clean


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (BASE.encode("utf-16"), "UTF-16"),
        (f"{BASE}# Fournée\n".encode("cp1252"), "line 9 is not UTF-8"),
        (BASE.replace("    extends", "\textends").encode(), "line 8 is indented with a tab"),
        (BASE.replace("experiments", "experiment").encode(), "Did you mean experiments?"),
        (f"```yaml\n{BASE}```".encode(), "line 1 is a Markdown fence"),
        (BASE.replace("    ext", "\xa0   ext").encode(), "line 8 has a no-break space"),
        (b"- mine", "must hold `key: value` pairs"),
        (b"", "no experiment or preset called mine"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(tmp_path, content, message):
    (tmp_path / "params.yaml").write_bytes(content)
    with pytest.raises(UserError) as caught:
        load_experiment(tmp_path, "mine")
    assert message in str(caught.value)


def test_one_broken_experiment_leaves_the_others_usable(tmp_path):
    broken = "  a: {extends: b}\n  b: {extends: a}\n  c: {extends: bsae}\n  d: {trian: 1}\n"
    (tmp_path / "params.yaml").write_text(BASE + broken)
    params = Params.read(tmp_path)
    assert params.load("mine").train.steps == 10
    with pytest.raises(UserError, match="a extends b extends a, which is a cycle"):
        params.load("a")
    with pytest.raises(UserError, match=r"line 11: c extends bsae.*Did you mean base"):
        params.load("c")


def test_an_experiment_can_extend_the_preset_of_its_own_name(tmp_path):
    (tmp_path / "params.yaml").write_text(BASE + "  base: {extends: base, train: {lr: 7}}\n")
    train = load_experiment(tmp_path, "base").train
    assert (train.steps, train.lr) == (10, 7)


@pytest.mark.parametrize(
    "name", ["../up", "a b", "a;b", "it's", "a@b", "-rf", "2024", "1e5", "true"]
)
def test_a_name_that_is_unsafe_in_a_path_or_command_is_refused(tmp_path, name):
    (tmp_path / "params.yaml").write_text(BASE + f"  {json.dumps(name)}: {{extends: base}}\n")
    with pytest.raises(UserError, match="cannot name an experiment"):
        load_experiment(tmp_path, name)
