"""The JSON Schema of params.yaml, for editors."""

import json
from typing import Any

from ...training.settings.experiment import Experiment

SCHEMA_FILE = "params.schema.json"
_WORDS_FOR_BOOLEANS = {"enum": ["yes", "no", "on", "off"]}
_NAMED_BY_TEXT = (
    "/Source",
    "/BenchmarkSettings",
    "/GenerationTest",
)  # a file or prompt alone will do


def schema_text() -> str:
    experiment = Experiment.model_json_schema()
    sections = experiment.pop("$defs")
    experiment["properties"] = {
        "extends": {"type": "string", "description": "The experiment or preset to start from."},
        **experiment["properties"],
    }
    recipes = {"type": "object", "additionalProperties": {"$ref": "#/$defs/Experiment"}}
    schema = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "Fournée's params.yaml",
        "type": "object",
        "properties": {
            "presets": recipes | {"description": "Named recipes, built only when launched."},
            "experiments": recipes | {"description": "What a bare `dvc repro` builds."},
        },
        "patternProperties": {"^x-": {"description": "Room for YAML anchors."}},
        "additionalProperties": False,
        "$defs": {
            name: _section(section)
            for name, section in (sections | {"Experiment": experiment}).items()
        },
    }
    return json.dumps(schema, indent=1, ensure_ascii=False) + "\n"


def _section(schema: dict[str, Any]) -> dict[str, Any]:
    """Nothing is required, since anything can be inherited."""
    kept = {key: value for key, value in schema.items() if key not in ("required", "title")}
    return kept | {"properties": {key: _setting(of) for key, of in schema["properties"].items()}}


def _setting(schema: dict[str, Any]) -> dict[str, Any]:
    notes = {key: schema[key] for key in ("description", "default") if key in schema}
    if "$ref" in schema:
        notes.pop("default", None)
    forms = _spellings(schema)
    return notes | (forms[0] if len(forms) == 1 else {"anyOf": forms})


def _spellings(schema: dict[str, Any]) -> list[dict[str, Any]]:
    """The ways to write a value of this type, short ones included."""
    if "anyOf" in schema:
        return [form for member in schema["anyOf"] for form in _spellings(member)]
    form = {
        k: v for k, v in schema.items() if k not in ("description", "default", "title", "affects")
    }
    if form.get("$ref", "").endswith(_NAMED_BY_TEXT):
        return [form, {"type": "string"}]
    if form.get("type") == "array" and "items" in form:
        items = _spellings(form["items"])
        return [form | {"items": {"anyOf": items}}, *items]
    if form.get("type") == "boolean":
        return [form, _WORDS_FOR_BOOLEANS]
    if "off" in form.get("enum", ()):
        return [form, {"type": "boolean"}, _WORDS_FOR_BOOLEANS]
    if form == {"type": "string"}:
        return [{"type": ["string", "number", "boolean"]}]
    return [form]
