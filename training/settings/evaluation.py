"""How a trained model is measured and tested, and what it must reach to be published."""

import re
from collections.abc import Iterable
from pathlib import PurePath
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, field_validator, model_validator

from ..errors import did_you_mean
from ..user_code import user_file
from .section import Section, setting

METRICS = (
    "exact_match",
    "token_f1",
    "final_number",
    "multiple_choice",
    "valid_json",
    "json_fields",
    "tool_call",
    "chrf",
    "accuracy",
)


class BenchmarkSettings(Section):
    """A task in a local JSONL file."""

    file: str = setting(
        ..., "Rows of `query`, `choices` and `gold`, or of `context` and `continuation`."
    )
    name: str | None = setting(None, "Its name in metrics and gates. By default, the file's.")
    shots: int = setting(0, "Solved rows of the same file to show before each question.", ge=0)
    delimiter: str = setting(" ", "The text between a question and its answer.")
    rule: Literal["mean", "sum"] = setting(
        "mean", "A choice task takes the option whose tokens have the lowest mean, or summed, loss."
    )
    chance: float | None = setting(
        None, "The accuracy of guessing. By default 1 / options, or 0 for completion.", ge=0, lt=1
    )

    @property
    def label(self) -> str:
        return self.name or PurePath(self.file).stem


def _known_metric(name: str) -> str:
    if name not in METRICS and not re.fullmatch(r".+\.py:\w+", name):
        raise ValueError(
            f"there is no metric {name}.{did_you_mean(name, METRICS)} Name one of "
            f"{', '.join(METRICS)}, or your own as file.py:function"
        )
    return name


MetricName = Annotated[str, AfterValidator(_known_metric)]


def _file_shorthand(value: object) -> object:
    return {"file": value} if isinstance(value, str) else value


def _as_list(value: object) -> object:
    return value if isinstance(value, list) else [value]


def _as_list_or_none(value: object) -> object:
    return None if value is None else _as_list(value)


class JudgeSettings(Section):
    """A model that compares the two answers to each held-out row, which are sent to it."""

    url: str = setting(
        ...,
        "An OpenAI-compatible endpoint, such as `http://127.0.0.1:8000/v1`. Its key, if it needs "
        "one, goes in `FOURNEE_JUDGE_KEY`.",
        pattern=r"^https?://[^@/\s?#]+(/[^\s?#]*)?$",
    )
    model: str = setting(..., "The model's name at that endpoint.")
    criteria: str = setting("It is correct, and does what was asked.", "What makes an answer good.")


class EvaluateSettings(Section):
    """Task metrics, loss, drift and benchmarks, for the trained model and for its base."""

    affects = ("evaluate",)

    metrics: Annotated[list[MetricName] | None, BeforeValidator(_as_list_or_none)] = setting(
        None,
        f"Scores of generated answers to the held-out rows: {', '.join(METRICS)}, or your own as "
        "`file.py:function`. By default, one that suits the data; `[]` for none.",
    )
    judge: JudgeSettings | None = setting(None, "Let another model compare the answers.")
    rows: int | None = setting(
        None,
        "Answer at most this many held-out rows. By default 500, or as few as 30 for a metric "
        "that you did not name.",
        ge=1,
    )
    max_new_tokens: int | None = setting(
        None, "The longest answer to a held-out row. By default, twice the data's long ones.", ge=1
    )
    metric_seconds: float = setting(
        30.0, "How long your own metric may take over one answer.", gt=0, le=86_400, affects=()
    )
    tokens: int = setting(
        10_000_000, "Use at most this many tokens of the held-out data, and of each task.", ge=1
    )
    benchmarks: list[Annotated[BenchmarkSettings, BeforeValidator(_file_shorthand)]] = setting(
        [], "Multiple-choice and completion tasks, each a file name or a group of settings."
    )
    core: str | None = setting(None, "A folder in the layout of the CORE bundle; runs its tasks.")
    harness: list[str] = setting([], "Names of lm-evaluation-harness tasks (extra `harness`).")
    harness_folder: str | None = setting(None, "A folder of your own harness task files.")
    items: int | None = setting(None, "Score at most this many items of each task.", ge=1)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        labels = [benchmark.label for benchmark in self.benchmarks] + self.harness
        if repeated := [label for label in labels if labels.count(label) > 1]:
            raise ValueError(f"two benchmarks are called {repeated[0]}: give one another name")
        if self.harness_folder and not self.harness:
            raise ValueError("harness_folder needs harness, the names of the tasks to run")
        if self.items and not (labels or self.core):
            raise ValueError("items needs benchmarks, core or harness")
        return self

    def local_files(self) -> dict[str, list[str]]:
        paths = [*(benchmark.file for benchmark in self.benchmarks), self.core, self.harness_folder]
        paths += map(user_file, self.metrics or [])
        return {"evaluate": [path for path in paths if path]}


class Turn(Section):
    """One message of a conversation."""

    role: Literal["system", "user", "assistant", "tool"] = setting(..., "Who speaks.")
    content: str = setting("", "What they say, or a tool's result.")
    reasoning_content: str = setting("", "The assistant's reasoning.")
    tool_calls: list[dict[str, Any]] = setting([], "The assistant's calls: name and arguments.")
    tool_call_id: str | None = setting(None, "The id of the call that a result answers.")

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if not (self.tool_calls or "content" in self.model_fields_set):
            raise ValueError("a turn needs content or tool_calls")
        return self


class ExpectedCall(Section):
    """A tool call that an answer must make."""

    name: str = setting(..., "The tool's name.")
    arguments: dict[str, Any] | None = setting(
        None, "All of its arguments. By default, any will do."
    )


def _as_objects(value: object) -> object:
    return [value] if isinstance(value, dict) else value


class GenerationTest(Section):
    """A prompt, and what its answer must be like. The built-in checks apply as well."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    prompt: str | list[Turn] = setting(
        ..., "A user's message, a conversation, or text to continue."
    )
    image: Annotated[list[str], BeforeValidator(_as_list)] = setting(
        [], "An image's path, or several. They go where `<image>` stands, or before the prompt."
    )
    tools: Annotated[list[dict[str, Any]], BeforeValidator(_as_objects)] = setting(
        [], "The tools that the model is offered, as in the data."
    )
    tool_calls: Annotated[list[ExpectedCall] | None, BeforeValidator(_as_objects)] = setting(
        None, "The calls that the answer must make, in any order. An empty list allows none."
    )
    contains: Annotated[list[str], BeforeValidator(_as_list)] = setting(
        [], "Text, or a list of texts, that the answer must hold."
    )
    not_contains: Annotated[list[str], BeforeValidator(_as_list)] = setting(
        [], "Text, or a list of texts, that the answer must not hold."
    )
    exact: str | None = setting(None, "The whole answer, apart from space at its ends.")
    regex: str | None = setting(None, "A Python regular expression to find in the answer.")
    valid_json: bool = setting(False, "The whole answer must be JSON.")
    language: str | None = setting(
        None, "The answer's language, as a code such as `fr`.", pattern=r"^[a-z]{2,3}$"
    )

    @field_validator("regex")
    @classmethod
    def _compiles(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"not a regular expression: {error}") from None
        return pattern

    @field_validator("prompt")
    @classmethod
    def _awaits_an_answer(cls, prompt: str | list[Turn]) -> str | list[Turn]:
        if isinstance(prompt, list) and (not prompt or prompt[-1].role not in ("user", "tool")):
            raise ValueError("a conversation must end with the user's turn or a tool's result")
        return prompt

    @model_validator(mode="after")
    def _offers_what_it_expects(self) -> Self:
        if self.tool_calls and not self.tools:
            raise ValueError("tool_calls needs tools, since a server returns no call without them")
        return self


def _prompt_shorthand(value: object) -> object:
    return {"prompt": value} if isinstance(value, str) else value


class GenerateSettings(Section):
    """Generation tests. With none, a few held-out prompts get the built-in checks."""

    affects = ("generate",)

    tests: list[Annotated[GenerationTest, BeforeValidator(_prompt_shorthand)]] = setting(
        [], "Each a prompt, or a prompt with its checks."
    )
    file: str | None = setting(None, "More tests: a JSONL file with the same keys.")
    max_new_tokens: int | None = setting(
        None,
        "The longest answer to your tests. By default, and at least for held-out prompts, twice "
        "the data's long answers.",
        ge=1,
    )
    temperature: float | None = setting(
        None, "0 is greedy. By default, 0 for chats and 0.8 for plain text.", ge=0
    )
    seed: int = setting(0, "Seeds sampling when the temperature is above 0.", ge=0, lt=2**63)
    batch_size: int | None = setting(
        None,
        "The most prompts that are decoded together. By default 256 on a GPU, and 64 on a CPU.",
        ge=1,
        affects=(),
    )

    @property
    def has_tests(self) -> bool:
        return bool(self.tests or self.file)

    def local_files(self) -> dict[str, list[str]]:
        images = (path for test in self.tests for path in test.image if "://" not in path)
        paths = [self.file, *(path for path in images if not path.startswith("data:"))]
        return {"generate": [path for path in paths if path]}


class GateSettings(Section):
    """A model that misses a gate is held back. That fails the run if you set the gate yourself,
    or named `push.repo`."""

    affects = ("report", "push")

    beats_base: bool | None = setting(
        None,
        "No task metric may be clearly worse than the starting model's, and held-out loss no "
        "higher (after preferences, rewards or `rounds`, the scores no lower). On by default.",
    )
    beats_commonest: bool | None = setting(
        None,
        "A task metric must beat always giving the data's commonest answer. On by default.",
    )
    writes_labels: bool | None = setting(
        None,
        "A classifier must write its labels unaided, as in a server, about as well as when they "
        "are scored. On by default.",
    )
    min_tests: float | None = setting(
        None,
        "The share of generation tests that must pass. By default, all of yours, or half of the "
        "held-out prompts.",
        ge=0,
        le=1,
    )
    max_loss: float | None = setting(None, "The highest held-out loss.", ge=0)
    max_perplexity: float | None = setting(None, "The highest held-out perplexity.", ge=1)
    max_bits_per_byte: float | None = setting(None, "The most held-out bits per byte.", ge=0)
    min_core: float | None = setting(
        None, "The lowest CORE score or, with no bundle, mean centred score.", le=1
    )
    min_scores: dict[str, float] = setting(
        {},
        "By name, the lowest score of a metric, a benchmark, `judge` or `preference_accuracy`.",
    )
    max_scores: dict[str, float] = setting(
        {}, "By name, the highest score of a harness task on which lower is better."
    )
    min_gains: dict[str, float] = setting(
        {},
        "By the same names, or `loss`: the minimum gain over the base, at the lower bound of its "
        "95% interval. 0 asks for a clear gain, and -0.02 allows a small loss.",
    )
    max_drift: float | None = setting(
        None,
        "The most drift from the base on general prompts. By default 0.2, or no limit for a "
        "specialist or a model of under 10 million parameters.",
        ge=0,
    )

    def refuse_unmeasured(self, evaluate: EvaluateSettings, rewards: Iterable[str] = ()) -> None:
        """Raise ValueError for a gate on something that `evaluate` will never measure."""
        if self.min_core is not None and not (evaluate.benchmarks or evaluate.core):
            raise ValueError("gates.min_core needs evaluate.benchmarks or evaluate.core")
        if unknown := [name for name in self.max_scores if name not in evaluate.harness]:
            raise ValueError(
                f"gates.max_scores names {unknown[0]}, which is not in evaluate.harness. On any "
                "other score higher is better: use gates.min_scores"
            )
        if evaluate.core:
            return  # its tasks are known only once the folder is read
        known = [benchmark.label for benchmark in evaluate.benchmarks] + evaluate.harness
        known += [
            *(rewards if evaluate.metrics is None else evaluate.metrics),
            "preference_accuracy",
        ]
        known += ["accuracy"] * (evaluate.metrics is None)  # a classifier's; checked on its data
        known += ["judge"] * bool(evaluate.judge)
        for key, allowed in (("min_scores", known), ("min_gains", [*known, "loss"])):
            for name in getattr(self, key):
                if name not in allowed:
                    raise ValueError(
                        f"gates.{key} names {name}, which is not in evaluate.metrics, "
                        f"evaluate.benchmarks or evaluate.harness.{did_you_mean(name, allowed)}"
                    )
