"""Imports every YAML file under some folders, such as Axolotl's and LLaMA-Factory's `examples`.

    python -m benchmarks.import_examples axolotl/examples LLaMA-Factory/examples

Each output is appended to a params.yaml and loaded, and its comments are searched for every key
that PyYAML finds in the file. A crash or a key that is not accounted for fails the run.
"""

import re
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import yaml

from fournee.tasks.commands.importing.recipe import import_recipe
from fournee.tasks.config.params import load_experiment
from fournee.training.errors import UserError


def unaccounted(value: Any, named: set[str], path: str = "") -> Iterator[str]:
    """A key counts if it is named, or if all the keys inside it are."""
    if path in named:
        return
    if not (value and isinstance(value, dict | list)):
        yield path
        return
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        yield from unaccounted(inner, named, f"{path}.{key}".lstrip("."))


def measure(folder: Path, workspace: Path) -> int:
    imported, missed = 0, 0
    refusals: Counter[str] = Counter()
    losses: Counter[str] = Counter()
    for file in sorted(path for path in folder.rglob("*") if path.suffix in (".yml", ".yaml")):
        try:
            recipe = import_recipe(file)
        except UserError as error:
            refusals[re.sub(rf"{re.escape(file.name)}( line \d+)?", "FILE", str(error))] += 1
            continue
        (workspace / "params.yaml").write_text(f"experiments:{recipe.text}", "utf-8")
        load_experiment(workspace, recipe.name)
        comments = " ".join(re.findall(r"^  #(.*)", recipe.text, re.MULTILINE))
        named = {word.rstrip(",:") for word in comments.split()}
        for key in unaccounted(yaml.safe_load(file.read_bytes()), named):
            print(f"{file}: {key} is not accounted for")
            missed += 1
        imported += 1
        losses.update(recipe.lost)
    print(f"{folder}: {imported} imported, {refusals.total()} refused, {missed} keys unaccounted")
    for message, count in refusals.most_common():
        print(f"  {count:3} {message}")
    print("  Most often lost:", ", ".join(f"{key} ({n})" for key, n in losses.most_common(15)))
    return missed


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        missing = sum(measure(Path(folder), Path(scratch)) for folder in sys.argv[1:])
    sys.exit(missing > 0)
