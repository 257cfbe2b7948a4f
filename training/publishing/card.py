"""The model card: results, data, settings and lineage."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml

from ..diagnosis.verdict import Verdict
from ..display.units import count, duration, number, size
from ..reporting.results import Results
from ..reporting.secrets import without_secrets
from .usage import snippets

_RECIPE = ("model", "data", "tokenizer", "train", "validation", "evaluate", "rounds", "gates")
_WEIGHTS = (".safetensors", ".gguf")


def model_card(
    run: Results, verdict: Verdict, files: Mapping[str, Path | bytes], sha256: Mapping[str, str]
) -> str:
    """`files` are those that are published, and `sha256` has the checksums of their weights."""
    repo = run.settings.push.repo or run.name
    parts = (
        f"---\n{_yaml(_metadata(run, files))}---",
        f"# {_plain(repo.rpartition('/')[2])}",
        run.settings.push.description,
        f"{count(run.summary.method.parameters)} parameters, trained from {_plain(run.origin)} on "
        f"{count(run.summary.tokens)} tokens with Fournée.",
        "## Use",
        *_uses(run, repo, files),
        f"## Results\n\n{_results(run, verdict)}",
        f"## Data\n\n{_data(run)}",
        f"## Settings\n\nAll others are Fournée's defaults.\n\n{_fenced('yaml', _settings(run))}",
        f"## Lineage\n\n{_lineage(run, {n: sha256[n] for n in files if n.endswith(_WEIGHTS)})}",
    )
    return without_secrets("\n\n".join(part for part in parts if part)) + "\n"


def _metadata(run: Results, files: Collection[str]) -> dict[str, Any]:
    fields = {
        "library_name": "peft" if "adapter_config.json" in files else "transformers",
        "pipeline_tag": "text-generation",
        "license": run.settings.push.license,
        "base_model": run.hub_base,
        "datasets": sorted({s.source for s in run.data.sources if s.place == "hub"}),
        "tags": ["fournee", "gguf"] if run.exports.gguf else ["fournee"],
    }
    return {key: value for key, value in fields.items() if value}


def _uses(run: Results, repo: str, files: Mapping[str, Path | bytes]) -> Iterator[str]:
    for introduction, language, code in snippets(run, repo, files):
        yield f"{introduction}\n\n{_fenced(language, code)}"
    if run.exports.files:
        yield f"Each file was tested in its engine. The model's loss is {number(run.exports.loss)}."
        yield _table(
            ("File", "Engine", "Size", "Loss", f"Tests passed, of {run.generations.total}"),
            (
                (file.name, file.engine, size(file.size), number(file.loss), str(file.passed))
                for file in run.exports.checked
            ),
        )


def _results(run: Results, verdict: Verdict) -> str:
    tests = run.generations
    rows = [(what, number(old), number(new)) for what, old, new in run.metrics.side_by_side()]
    rows.append(
        (f"Generation tests passed, of {tests.total}", f"{tests.base_passed}", f"{tests.passed}")
    )
    parts = (
        f"**{_plain(verdict.headline)}**",
        _bullets(verdict.reasons),
        _table(("", "Base", "This model"), rows),
        "Its gates found:" if verdict.gates else "",
        _bullets(gate.finding for gate in verdict.gates),
    )
    return "\n\n".join(filter(None, parts))


def _bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {_plain(line)}" for line in lines)


def _data(run: Results) -> str:
    sources = [(s.source, s.revision or "", s.feeds, count(s.rows)) for s in run.sources]
    splits = [(name, count(s.rows), count(s.tokens)) for name, s in run.data.splits.items()]
    return (
        f"{_table(('Source', 'Revision', 'Use', 'Rows'), sources)}\n\n"
        f"{_table(('Split', 'Rows', 'Tokens'), splits)}\n\n"
        f"Of {count(run.data.records)} rows read, {count(sum(run.data.dropped.values()))} were "
        f"dropped and {count(run.data.truncated)} were cut short."
    )


def _settings(run: Results) -> str:
    chosen = run.chosen_settings().items()
    return _yaml({key: value for key, value in chosen if key.partition(".")[0] in _RECIPE})


def _lineage(run: Results, sha256: Mapping[str, str]) -> str:
    summary, revision = run.summary, run.chosen_settings().get("model.revision")
    placement = summary.method.placement
    rows = [
        ("Started from", f"{run.origin} at {revision}" if revision else run.origin),
        *(
            (f"Rejection sampling, round {r.number}", f"mean reward {number(r.mean_reward)}")
            for r in run.generations.rounds
        ),
        ("Weights", f"step {summary.exported_step} of {summary.steps}"),
        ("Hardware", f"{placement.devices} × {placement.device_name}, {duration(summary.seconds)}"),
        ("Software", ", ".join(f"{p} {version(p)}" for p in ("fournee", "torch", "transformers"))),
        *((f"SHA-256 of {name}", checksum) for name, checksum in sha256.items()),
    ]
    return _table(("Experiment", run.name), rows)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    head, *body = (f"| {' | '.join(map(_plain, row))} |" for row in (header, *rows))
    return "\n".join([head, "|" + "---|" * len(header), *body])


def _plain(text: str) -> str:
    """`text` on one line, with nothing left that Markdown or HTML would act on."""
    text = without_secrets(text)  # once escaped, a secret would not be found
    return re.sub(r"([\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(text.split()))


def _fenced(language: str, code: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{code}{fence}"


def _yaml(values: dict[str, Any]) -> str:
    return yaml.safe_dump(values, allow_unicode=True, sort_keys=False)
