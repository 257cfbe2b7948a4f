"""A YAML tree whose values are still text, each with its line number."""

import codecs
import re
from dataclasses import dataclass
from pathlib import Path

import yaml

from ...training.errors import UserError

_MAX_DEPTH = 32
_MAX_VALUES = 200_000  # anchors multiply: a few lines can expand to billions of values
_DATE = re.compile(r"\d{4}-\d\d-\d\d|\d{4}-\d\d?-\d\d?([Tt]|\s+)\d\d?:\d\d:\d\d\S*(\s+\S+)?")
_ODD_NUMBER = re.compile(r"(?=.*_)[-+.\d_][-+.\w]*|[-+]?\.[eE][-+]?\d+|[-+]?\d{4000,}")
_COMMON_ERRORS = {  # what a line that does not parse looks like, and why it does not
    r"^ *\t": "is indented with a tab. Use spaces.",
    r"^```": "is a Markdown fence. Remove it, and the one at the end.",
    r"^(<{7}|={7}|>{7})": "is left from a merge conflict. Resolve it.",
    r"^---": "starts a second YAML document. Remove the line.",
}
_NO_BREAK_SPACE = re.compile(r"^ *([\w.-]+:)?\xa0", re.MULTILINE)
Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass(frozen=True)
class Node:
    value: "str | list[Node] | dict[str, Node]"
    where: str  # "params.yaml line 12", or the --set that gave it
    quoted: bool = False

    @property
    def is_null(self) -> bool:
        return not self.quoted and self.value in ("", "~", "null", "Null", "NULL")

    def entries(self, what: str) -> "dict[str, Node]":
        """The node's entries. Raises UserError unless it is a mapping."""
        if isinstance(self.value, dict):
            return self.value
        if self.is_null:
            return {}
        raise UserError(f"{self.where}: {what} must hold `key: value` pairs.")


def read_document(path: Path) -> Node:
    """Read a file that DVC reads too, and so refuse what DVC would fail on."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UserError(f"{path.name} cannot be read: {error.strerror}.") from None
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in content:
        raise UserError(f"{path.name} is UTF-16 or not text, and DVC reads UTF-8. Save it as that.")
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path.name} line {line} is not UTF-8. Save the file as UTF-8.") from None
    return parse_file(text, path.name)


def parse_file(text: str, name: str, foreign: bool = False) -> Node:
    """DVC never reads a `foreign` file, and in one the last of two equal keys counts."""
    try:
        return _YamlParser(name, in_file=True, foreign=foreign).parse(text)
    except UserError:
        if not (found := _NO_BREAK_SPACE.search(text)):
            raise
        line = text.count("\n", 0, found.start()) + 1
        raise UserError(
            f"{name} line {line} has a no-break space, as text copied from a web page does. "
            "Type a plain space there."
        ) from None


def parse_document(text: str, source: str) -> Node:
    return _YamlParser(source, in_file=True).parse(text)


def parse_value(text: str, where: str) -> Node:
    return _YamlParser(where, in_file=False).parse(text)


class _YamlParser:
    def __init__(self, source: str, in_file: bool, foreign: bool = False) -> None:
        self._source, self._in_file, self._foreign = source, in_file, foreign
        self._for_dvc = in_file and not foreign
        self._values = 0

    def parse(self, text: str) -> Node:
        try:
            self._refuse_depth(text)
            top = yaml.compose(text, Loader=Loader)
        except yaml.MarkedYAMLError as error:
            raise self._explain(error, text) from None
        except yaml.YAMLError:
            raise UserError(f"{self._source} holds a control character. Remove it.") from None
        return Node("", self._source) if top is None else self._convert(top, self._at(top), 0)

    def _refuse_depth(self, text: str) -> None:
        """Composing recurses in C, where too deep a document is a crash and not an error."""
        depth = 0
        for event in yaml.parse(text, Loader=Loader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > _MAX_DEPTH:
                raise UserError(f"{self._source} nests deeper than {_MAX_DEPTH} levels.")

    def _line(self, index: int) -> str:
        return f"{self._source} line {index + 1}" if self._in_file else self._source

    def _at(self, node: yaml.Node) -> str:
        return self._line(node.start_mark.line)

    def _explain(self, error: yaml.MarkedYAMLError, text: str) -> UserError:
        mark = error.problem_mark or error.context_mark
        index = mark.line if mark else 0
        line = "".join(text.split("\n")[index : index + 1])
        for symptom, cause in _COMMON_ERRORS.items():
            if re.search(symptom, line):
                return UserError(f"{self._line(index)} {cause}")
        if "escape" in str(error.problem):
            return UserError(
                f"{self._line(index)} has a backslash inside double quotes. Use single quotes."
            )
        context = f" {error.context}" if error.context else ""
        if self._in_file and error.context_mark and error.context_mark.line != index:
            context += f" from line {error.context_mark.line + 1}"
        return UserError(
            f"{self._line(index)} is not valid YAML: {error.problem}{context}. "
            "Check the indentation and the brackets, and quote text that holds `: ` or `{`."
        )

    def _convert(self, node: yaml.Node, where: str, depth: int) -> Node:
        self._values += 1
        if depth > _MAX_DEPTH or self._values > _MAX_VALUES:
            raise UserError(f"{where}: an anchor holds itself, or is repeated too often.")
        if not node.tag.endswith((":str", ":map", ":seq")) and not _is_implicit(node):
            raise UserError(f"{where}: YAML tags such as {node.tag} are not read. Quote the text.")
        if isinstance(node, yaml.MappingNode):
            return Node(self._entries(node, depth + 1), where)
        if isinstance(node, yaml.SequenceNode):
            items = [self._convert(item, self._at(item), depth + 1) for item in node.value]
            return Node(items, where)
        quoted = bool(getattr(node, "style", None))
        if self._for_dvc and not quoted:
            _refuse_unreadable(node.value, where)
        return Node(node.value, where, quoted)

    def _entries(self, node: yaml.MappingNode, depth: int) -> dict[str, Node]:
        merged: dict[str, Node] = {}
        own: dict[str, Node] = {}
        for key, value in node.value:
            where = self._at(key)
            if not isinstance(key, yaml.ScalarNode):
                raise UserError(f"{where}: a key must be a word. Quote text that starts with `{{`.")
            if key.value.startswith("\xa0"):
                raise UserError(f"{where} is indented with no-break spaces. Use plain ones.")
            if self._for_dvc and not key.style:
                _refuse_unreadable(key.value, where)
            if key.value in own and not self._foreign:
                raise UserError(
                    f"{where}: {key.value} is given twice (first in {own[key.value].where}). "
                    "Keep one of them."
                )
            entry = self._convert(value, where, depth)
            if key.tag.endswith(":merge"):
                for part in entry.value if isinstance(entry.value, list) else [entry]:
                    merged = part.entries("<<") | merged
            else:
                own[key.value] = entry
        return merged | own


def _refuse_unreadable(text: str, where: str) -> None:
    """DVC's reader takes some text for a date or a number, and then fails to make one of it."""
    if _DATE.fullmatch(text) or text == "=" or not _is_readable_number(text):
        raise UserError(f'{where}: DVC cannot read this unquoted. Write "{text}".')


def _is_readable_number(text: str) -> bool:
    if not _ODD_NUMBER.fullmatch(text):
        return True
    from ruamel.yaml import YAML, YAMLError

    try:
        for kind in ("safe", "rt"):  # DVC uses both
            YAML(typ=kind).load(f"key: {text}")
    except (ValueError, IndexError, YAMLError):
        return False
    return True


def _is_implicit(node: yaml.Node) -> bool:
    """Whether YAML guessed the node's tag. Here the setting's type decides, so it is ignored."""
    return node.tag.endswith((":int", ":float", ":bool", ":null", ":timestamp", ":value"))
