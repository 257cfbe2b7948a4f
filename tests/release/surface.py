"""What users' programs, scripts and params.yaml files lean on, as plain data."""

import dataclasses
import inspect
import json

import typer.main
import yaml

import fournee.training as library

METHODS = {
    "Trainer": ["train", "save"],
    "ModelShape": ["of", "flops_per_token"],
    "Objective": ["loss", "weight"],
    "Scores": ["by_sequence", "sums"],
}


def arguments_of(function):
    """Each public argument in order, as [name, kind, default]."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
        if not p.name.startswith("_")
    ]


def functions():
    named = {name: getattr(library, name) for name in library.__all__}
    found = {name: value for name, value in named.items() if inspect.isfunction(value)}
    found |= {"Trainer": library.Trainer, "Loss": library.Loss}
    hooks = [name for name in dir(library.Callback) if name.startswith("on_")]
    for owner, methods in (METHODS | {"Callback": hooks}).items():
        found |= {f"{owner}.{name}": getattr(named[owner], name) for name in methods}
    return {name: arguments_of(function) for name, function in found.items()}


def attributes_of(value):
    """The fields and properties of a record that the library hands out."""
    kind = type(value)
    fields = getattr(kind, "model_fields", None) or getattr(kind, "_fields", ())
    if dataclasses.is_dataclass(value):
        fields = [field.name for field in dataclasses.fields(value)]
    properties = [name for name, of in vars(kind).items() if isinstance(of, property)]
    return sorted(name for name in {*fields, *properties} if not name.startswith("_"))


def commands():
    from fournee.cli.app import app

    def described(parameter):
        return {"required": parameter.required, "default": repr(parameter.default)} | {
            "many": parameter.multiple or parameter.nargs == -1,
            "switch": getattr(parameter, "is_flag", False),
        }

    def of(command):
        options = [p for p in command.params if p.param_type_name == "option"]
        return {
            "arguments": [described(p) for p in command.params if p not in options],
            "flags": {flag: described(p) for p in options for flag in p.opts + p.secondary_opts},
        }

    return {name: of(command) for name, command in typer.main.get_command(app).commands.items()}


def settings(workspace):
    """From the workspace's params.schema.json: each setting's default, and what it accepts."""
    sections = json.loads((workspace / "params.schema.json").read_bytes())["$defs"]
    found = {}

    def accepted(schema, path):
        if "anyOf" in schema:
            return {form for member in schema["anyOf"] for form in accepted(member, path)}
        if "$ref" in schema:
            for key, entry in sections[schema["$ref"].split("/")[-1]]["properties"].items():
                forms = sorted(accepted(entry, f"{path}{key}."))
                default = {"default": entry["default"]} if "default" in entry else {}
                found[path + key] = default | {"accepts": forms}
            return {"section"}
        if choices := schema.get("enum") or [schema[key] for key in ["const"] if key in schema]:
            return set(map(json.dumps, choices))
        if isinstance(schema.get("items"), dict):
            return {f"list of {form}" for form in accepted(schema["items"], path)} | {"array"}
        kinds = schema.get("type", "anything")
        return {kinds} if isinstance(kinds, str) else set(kinds)

    accepted({"$ref": "Experiment"}, "")
    return found


def deployments(workspace):
    listed = yaml.safe_load((workspace / "prefect.yaml").read_bytes())["deployments"]
    return {
        one["name"]: {
            "entrypoint": one["entrypoint"],
            "work_pool": one["work_pool"]["name"],
            "parameters": one.get("parameters") or {},
            "schedules": one.get("schedules") or [],
        }
        for one in listed
    }


def flow():
    from fournee.flows.experiment import fournee

    return {"name": fournee.name, "arguments": arguments_of(fournee.fn)}


def presets(workspace):
    return sorted(yaml.safe_load((workspace / "params.yaml").read_bytes())["presets"])
