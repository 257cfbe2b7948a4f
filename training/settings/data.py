"""What a model learns from, and how that text becomes tokens."""

import datetime
import re
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import ConfigDict, field_validator, model_validator

from .credentials import refuse_credentials_in
from .section import Section, setting

SHORTCUTS = {"fineweb-edu": ("HuggingFaceFW/fineweb-edu", "sample-100BT")}
"""Names that stand for a Hub data set and its subset."""
BUILT_IN_TEMPLATES = ("chatml", "plain")
LARGEST_DEFAULT_VOCABULARY = 32_768
USUAL_LENGTH = 2048

_TOKENIZE = ("tokenize",)
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_NAME = re.compile(r".*\.(jsonl?|ndjson|[ct]sv|parquet|arrow|xlsx?|txt|md|gz|zstd?)", re.I)
_NUMBERS_ARE_TEXT = ConfigDict(coerce_numbers_to_str=True)


class Columns(Section):
    """Which column holds what. A file with no header has the columns 1, 2, 3 and so on.

    An empty name says that no column holds that part.
    """

    model_config = _NUMBERS_ARE_TEXT

    messages: str | None = setting(None, "A list of turns, in OpenAI's or ShareGPT's form.")
    prompt: str | None = setting(None, "The user's turn.")
    context: str | None = setting(None, "Added to the prompt after a blank line.")
    completion: str | None = setting(None, "The assistant's answer.")
    reasoning: str | None = setting(None, "The assistant's reasoning before that answer.")
    system: str | None = setting(None, "The row's system prompt.")
    tools: str | None = setting(None, "The tools that the assistant may call.")
    text: str | None = setting(None, "A plain document, learnt whole.")
    chosen: str | None = setting(None, "The better answer of a pair, or its whole chat.")
    rejected: str | None = setting(None, "The worse one.")
    label: str | None = setting(None, "Whether the answer is good. With no answer, the class.")
    image: str | None = setting(None, "An image or a list of them: paths, bytes or data URLs.")

    @model_validator(mode="after")
    def _one_shape(self) -> Self:
        starts = self.messages, self.text, self.prompt
        if sum(map(bool, starts)) > 1 or (self.text and self.completion):
            raise ValueError("name one of messages, text, and prompt with completion")
        return self


class LabelValues(Section):
    """The values of the label column, where they are not the default ones."""

    model_config = _NUMBERS_ARE_TEXT

    good: list[str | bool] = setting(..., "Those that mark a good answer.", min_length=1)
    bad: list[str | bool] = setting(..., "Those that mark a bad one.", min_length=1)

    @model_validator(mode="after")
    def _apart(self) -> Self:
        if {str(word).casefold() for word in self.good} & {str(w).casefold() for w in self.bad}:
            raise ValueError("a value cannot be both good and bad")
        return self


class ChatFormat(Section):
    """Format strings that build one exchange from a record."""

    prompt: str = setting(..., "The user's turn, such as `{question} {options}`.")
    completion: str = setting(..., "The assistant's answer.")
    system: str | None = setting(None, "The system prompt.")


class Limit(Section):
    """Stop reading at the first of these that is reached."""

    rows: int | None = setting(None, "Rows kept, held-out ones included.", ge=1)
    tokens: int | None = setting(None, "Training tokens.", ge=1)
    shards: int | None = setting(None, "Files of the source, in the order of their names.", ge=1)


class StatedSize(Section):
    """What `fournee plan` assumes where the data cannot be reached."""

    rows: int = setting(..., "Rows in the data.", ge=1)
    tokens_per_row: float = setting(..., "Their mean length, template included.", gt=0)


class Reading(Section):
    """How the records of one source become rows."""

    model_config = _NUMBERS_ARE_TEXT

    source: str | None = setting(
        None, "A file, folder, glob, Hub data set, s3:// URL or `fineweb-edu`.", min_length=1
    )
    subset: str | None = setting(None, "A Hub data set's subset.")
    split: str | None = setting(None, "The split of a Hub data set or folder. By default, train.")
    revision: str | None = setting(
        None, "A Hub branch, tag or commit. By default, main as of the first run."
    )
    limit: Limit = setting(Limit(), "Read only this much of the source.")
    columns: Columns = setting(Columns(), "Which column holds what. By default, recognised.")
    ignore_columns: list[str] = setting(
        [], "Columns to leave out, though they look like part of the task."
    )
    label_values: LabelValues | None = setting(
        None,
        "Which labels are good and which bad. By default, common words such as `good` and `bad`.",
    )
    roles: dict[str, Literal["system", "user", "assistant", "tool"]] = setting(
        {}, "The role that each unusual speaker name stands for."
    )
    format: str | ChatFormat | None = setting(
        None, "Builds a document from any record, as in `[SMILES]{smiles}`, or else an exchange."
    )
    keep_if: dict[str, str | bool | list[str | bool]] = setting(
        {}, "Keep a row only if each of these columns has this value, or one of these values."
    )
    drop_if: list[str] | None = setting(
        None, "Drop a row if any of these columns is true. By default, the data set's own flags."
    )
    learn_from: Literal["answers", "pairs", "labels", "prompts"] | None = setting(
        None,
        "`answers` keeps only chosen sides and good rows, and `prompts` needs no answers. "
        "By default, what the objective needs, or else what the columns hold.",
    )
    classification: bool | None = setting(
        None,
        "Whether the answers are a closed set of labels. By default, inferred from their values.",
    )
    min_characters: int = setting(0, "Drop rows with less text than this.", ge=0)
    max_characters: int | None = setting(None, "Drop rows with more text than this.", ge=1)
    first_option: int | None = setting(
        None,
        "The number that a quiz's answers give its first option. By default, inferred.",
        ge=0,
        le=1,
    )
    encoding: str | None = setting(None, "The files' encoding. By default, recognised.")
    delimiter: str | None = setting(
        None, "What separates a table's cells. By default, recognised.", min_length=1, max_length=1
    )
    header: bool | None = setting(None, "Whether a table has a header. By default, recognised.")
    sheet: str | None = setting(None, "The sheet of a workbook that has several.")
    documents: Literal["file", "paragraph", "line"] = setting(
        "file", "What counts as one document in a text file."
    )
    fetch_images: bool = setting(False, "Fetch the images that rows give as http or https URLs.")

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        refuse_credentials_in(self.source or "", "data.source")
        if self.format is not None and self.columns != Columns(
            label=self.columns.label, image=self.columns.image
        ):
            raise ValueError("give columns or format, not both")
        if self.max_characters is not None and self.max_characters < self.min_characters:
            raise ValueError("max_characters is below min_characters")
        return self


class Source(Reading):
    """One of several sources. It takes from `data` the reading settings that it does not give."""

    weight: float | None = setting(
        None, "Its share of the training rows (of the characters, for plain text).", gt=0
    )

    @model_validator(mode="before")
    @classmethod
    def _from_a_name(cls, given: Any) -> Any:
        return {"source": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def _named(self) -> Self:
        if not self.source:
            raise ValueError("source is missing")
        return self

    @property
    def location(self) -> str:
        """The path, URL or Hub id, with a shortcut expanded."""
        name = self.source or ""
        return SHORTCUTS[name][0] if name in SHORTCUTS else name

    @property
    def place(self) -> Literal["local", "hub", "s3"]:
        name = self.location
        if name.startswith("s3://"):
            return "s3"
        is_id = _HUB_ID.fullmatch(name) and not _FILE_NAME.fullmatch(name)
        return "hub" if is_id and not Path(name).exists() else "local"


class DataSettings(Reading):
    """Only `source`, or `mix`, must be given."""

    affects = ("download",)

    mix: list[Source] = setting([], "Several sources in place of `source`, with optional weights.")
    validation_source: Source | None = setting(None, "Validation rows from a source of their own.")
    test_source: Source | None = setting(None, "Test rows from a source of their own.")
    validation_size: float | None = setting(
        None,
        "A share (below 1) or a number of rows. By default 5%, up to 1,000 chats, and a larger "
        "share of small data.",
        ge=0,
    )
    test_size: float | None = setting(None, "The same for the test split.", ge=0)
    split_seed: int = setting(0, "Chooses the held-out rows.", ge=0, lt=2**63)
    deduplicate: bool = setting(True, "Keep only the first of identical rows.")
    on_bad_row: Literal["stop", "skip"] = setting(
        "stop",
        "`skip` continues, and saves each bad row with its reason.",
        affects=("download", "tokenize"),
    )
    max_bad_rows: float = setting(
        0,
        "Bad rows that are skipped before `stop` applies: a share (below 1) or a number.",
        ge=0,
        affects=(),  # it decides whether a stage fails, and never what one that succeeds writes
    )
    max_length: int = setting(
        USUAL_LENGTH,
        "The most tokens in a chat, or in a block of plain text. If it is not given, it grows to "
        "fit the longest chat, and never exceeds the model's context.",
        ge=2,
        affects=_TOKENIZE,
    )
    too_long: Literal["truncate", "drop", "stop"] = setting(
        "truncate",
        "What becomes of a chat of more than `max_length` tokens. If it is not given, a length "
        "that would cut most answers stops the run.",
        affects=_TOKENIZE,
    )
    loss_on: Literal["assistant", "all"] = setting(
        "assistant", "The tokens of a chat that are learnt.", affects=_TOKENIZE
    )
    system_prompt: str | None = setting(
        None, "Given to every chat that has none of its own.", affects=_TOKENIZE
    )
    template: str | None = setting(
        None,
        "A Jinja file, `chatml` or `plain`. By default the model's own, or else `plain`.",
        affects=_TOKENIZE,
    )
    template_options: dict[str, Any] = setting(
        {}, "Variables for the template, such as `enable_thinking: false`.", affects=_TOKENIZE
    )
    date: datetime.date = setting(
        datetime.date(2025, 1, 1), "The date that a template sees as today.", affects=_TOKENIZE
    )
    separator: str | None = setting(
        None,
        "The token after each plain document. By default, the end-of-text token.",
        min_length=1,
        affects=_TOKENIZE,
    )
    max_image_size: int | None = setting(
        None,
        "An image gets at most the tokens of a square with this many pixels a side. By default, "
        "what the training images need, or 1,024 for Qwen's models.",
        ge=16,
        affects=_TOKENIZE,
    )
    size: StatedSize | None = setting(
        None, "For `fournee plan`, where the data cannot be reached.", affects=()
    )

    @field_validator("template_options")
    @classmethod
    def _variable_names(cls, options: dict[str, Any]) -> dict[str, Any]:
        for name in options:
            if not name.isidentifier() or name in ("messages", "add_generation_prompt"):
                raise ValueError(f"{name!r} cannot be the name of a template option")
        return options

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if bool(self.source) == bool(self.mix):
            raise ValueError("give source, or mix for several sources")
        if self.mix and (self.subset or self.split or self.revision):
            raise ValueError("with mix, give subset, split and revision for each source")
        if len({part.weight is None for part in self.mix}) > 1:
            raise ValueError("give a weight to every source of the mix, or to none")
        for _, source in self.sources():
            is_apart = "prompts" in (source.learn_from, self.learn_from)
            if is_apart and source.learn_from != self.learn_from:
                raise ValueError("learn_from: prompts holds for every source, so give it in data")
        sizes = {"validation": self.validation_size, "test": self.test_size}
        for split, size in sizes.items():
            own = getattr(self, f"{split}_source")
            if own and (size is not None or own.weight is not None):
                raise ValueError(f"{split}_source is used whole: drop its weight and {split}_size")
            if size and size > 1 and size != int(size):
                raise ValueError(f"{split}_size is a share below 1 or a whole number of rows")
        if sum(size for size in sizes.values() if size and size < 1) >= 1:
            raise ValueError("validation_size and test_size leave nothing to train on")
        return self

    @property
    def stops_at_first_bad_row(self) -> bool:
        return self.on_bad_row == "stop" and not self.max_bad_rows

    @property
    def length_follows_data(self) -> bool:
        return "max_length" not in self.model_fields_set

    def with_max_length(self, tokens: int) -> Self:
        """With the length that the data turned out to need, unless the user gave one."""
        changed = self.model_copy()
        if self.length_follows_data:
            vars(changed)["max_length"] = tokens  # it must not count as given
        return changed

    def identity(self, stage: str) -> dict[str, Any]:
        """Two settings mean something else when given, and so count even at their defaults."""
        chosen = super().identity(stage)
        if stage in _TOKENIZE:
            if self.length_follows_data:
                chosen.pop("max_length", None)
            chosen |= self.model_dump(include=self.model_fields_set & {"max_length", "too_long"})
        return {key: chosen[key] for key in type(self).model_fields if key in chosen}

    def sources(self) -> list[tuple[str, Source]]:
        """Every source with the split that it feeds, and with all of its reading settings."""
        if self.mix:
            found = [("train", self._inheriting(part)) for part in self.mix]
        else:
            found = [("train", Source(**{key: getattr(self, key) for key in Reading.model_fields}))]
        for split, own in (("validation", self.validation_source), ("test", self.test_source)):
            if own:
                found.append((split, self._inheriting(own)))
        return [(split, source.under(self.edition)) for split, source in found]

    def _inheriting(self, part: Source) -> Source:
        own = {"source", "subset", "split", "revision", *part.model_dump(exclude_defaults=True)}
        if own & {"columns", "format"}:
            own |= {"columns", "format"}
        shared = {key: getattr(self, key) for key in Reading.model_fields if key not in own}
        return part.model_copy(update=shared)

    def local_files(self) -> dict[str, list[str]]:
        data = [source.location for _, source in self.sources() if source.place == "local"]
        template = [self.template] if self.template not in (None, *BUILT_IN_TEMPLATES) else []
        return {"download": data, "tokenize": [path for path in template if path]}


class TokenizerSettings(Section):
    """By default the model's own tokenizer; a model by `depth` or `family` gets a new one."""

    affects = ("tokenizer", "tokenize")

    name: str | None = setting(None, "A Hub id or folder to take it from, for a new model.")
    revision: str | None = setting(None, "A Hub branch, tag or commit of `name`.")
    vocab_size: int | None = setting(
        None,
        "Train a BPE of this size. By default from 1,024 to 32,768, by the size of the corpus.",
        ge=257,
    )
    characters: int = setting(
        200_000_000, "The most text that the BPE is trained on.", ge=1, affects=("tokenizer",)
    )
    special_tokens: list[str] = setting(
        [], "Tokens that are never split and that rows may spell, such as `[START_SMILES]`."
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.name and self.vocab_size:
            raise ValueError("give name or vocab_size, not both")
        if self.revision and not self.name:
            raise ValueError("revision needs name")
        if not all(token.strip() for token in self.special_tokens):
            raise ValueError("a special token cannot be blank")
        return self

    def is_trained(self, model_name: str | None) -> bool:
        """Whether the tokenizer stage trains one, given the resolved `model.name`."""
        return bool(self.vocab_size) or not (self.name or model_name)

    def local_files(self) -> dict[str, list[str]]:
        return {"tokenize": [self.name] if self.name and Path(self.name).is_dir() else []}
