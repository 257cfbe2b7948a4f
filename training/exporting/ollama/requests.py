"""What Ollama makes of a request before a template sees it, and how much of that can be undone.

It reads tools into fixed structs and arguments into Go maps, which forget the order of their keys.
The Go template puts the keys back in the order that the training data has them.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from typing import Any, Self

from ...data.shapes.turns import Message
from ..exchanges import Exchange, Tools

# The keys of a JSON schema that Ollama keeps, and the Go field of each.
PARAMETER_FIELDS = {
    "type": "Type",
    "properties": "Properties",
    "required": "Required",
    "items": "Items",
    "$defs": "Defs",
}
PROPERTY_FIELDS = {
    "anyOf": "AnyOf",
    "type": "Type",
    "items": "Items",
    "description": "Description",
    "enum": "Enum",
    "properties": "Properties",
    "required": "Required",
}
_MAX_NAMES = 64  # the template's time for a tool grows with their square


@dataclass(frozen=True)
class KeyOrder:
    parameter_keys: Sequence[str]
    property_keys: Sequence[str]
    properties: Sequence[str]
    arguments: Sequence[str]
    """Names that these two lack follow in alphabetical order."""

    @classmethod
    def of(cls, exchanges: Sequence[Exchange]) -> Self:
        tools = [tool.get("function", {}) for one in exchanges for tool in one.tools or []]
        schemas = [_mapping(tool.get("parameters")) for tool in tools]
        properties = [_mapping(schema.get("properties")) for schema in schemas]
        described = [_mapping(one) for named in properties for one in named.values()]
        turns = [turn for one in exchanges for turn in one.messages]
        calls = [call["function"] for turn in turns for call in turn.get("tool_calls", [])]
        return cls(
            _key_order(schemas, PARAMETER_FIELDS),
            _key_order(described, PROPERTY_FIELDS),
            _name_order(properties),
            _name_order([_mapping(call["arguments"]) for call in calls]),
        )

    def messages(self, messages: list[Message]) -> list[Message]:
        """Ollama also joins consecutive turns of one role, but for the results of tools."""
        received: list[Message] = []
        for turn in messages:
            if received and received[-1]["role"] == turn["role"] != "tool":
                received[-1]["content"] += f"\n\n{turn['content']}"
            else:
                calls = [self._call(call["function"]) for call in turn.get("tool_calls", [])]
                received.append(turn | {"tool_calls": calls})
        return received

    def tools(self, tools: Tools) -> Tools:
        return [self._tool(tool.get("function", {})) for tool in tools] if tools else None

    def _call(self, function: dict[str, Any]) -> dict[str, Any]:
        arguments = _ranked(_decoded(_mapping(function["arguments"])), self.arguments)
        return {"function": {"name": function["name"], "arguments": arguments}}

    def _tool(self, function: dict[str, Any]) -> dict[str, Any]:
        given = _mapping(function.get("parameters"))
        schema = {
            key: _decoded(given[key]) for key in self.parameter_keys if _is_set(given.get(key))
        }
        if "properties" in schema:
            named = _ranked(_mapping(given["properties"]), self.properties).items()
            schema["properties"] = {name: _property(one, self.property_keys) for name, one in named}
        described = {key: function.get(key) or "" for key in ("name", "description")}
        return {"type": "function", "function": described | {"parameters": schema}}


def _property(given: Any, keys: Iterable[str] = PROPERTY_FIELDS) -> dict[str, Any]:
    given = _mapping(given)
    kept = {key: _decoded(given[key]) for key in keys if _is_set(given.get(key))}
    if "anyOf" in kept:
        kept["anyOf"] = list(map(_property, given["anyOf"]))
    if "properties" in kept:
        kept["properties"] = {k: _property(v) for k, v in _mapping(given["properties"]).items()}
    return kept


def _decoded(value: Any) -> Any:
    """A JSON value after a round trip through Go, which has one kind of number."""
    if isinstance(value, dict):
        return {key: _decoded(value[key]) for key in sorted(value)}
    if isinstance(value, list):
        return list(map(_decoded, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _ranked(values: dict[str, Any], order: Sequence[str]) -> dict[str, Any]:
    names = [*(name for name in order if name in values), *sorted(values)]
    return {name: values[name] for name in names}


def _key_order(mappings: list[dict[str, Any]], known: Iterable[str]) -> list[str]:
    seen = _merged([[key for key in one if key in known] for one in mappings])
    return list(dict.fromkeys([*seen, *known]))


def _name_order(mappings: list[dict[str, Any]]) -> list[str]:
    if all(list(one) == sorted(one) for one in mappings):
        return []
    names = _merged([list(one) for one in mappings if len(one) > 1])
    return names if len(names) <= _MAX_NAMES else []


def _merged(orders: list[list[str]]) -> list[str]:
    """One order that agrees with all of `orders`, or an empty one if there is none."""
    sorter = TopologicalSorter[str]({key: () for order in orders for key in order})
    for first, second in (pair for order in orders for pair in pairwise(order)):
        sorter.add(second, first)
    try:
        return list(sorter.static_order())
    except CycleError:
        return []


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _is_set(value: Any) -> bool:
    return value not in (None, "")
