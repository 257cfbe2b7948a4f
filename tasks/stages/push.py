"""The push stage: follow the verdict, and publish the model if a repository is named."""

import logging
from pathlib import Path

from ...training.diagnosis.verdict import Verdict
from ...training.disk.digests import digest_of, file_digest
from ...training.errors import GateError
from ...training.network.retries import with_retries
from ...training.publishing.access import check_license
from ...training.publishing.card import model_card
from ...training.publishing.files import public_files, refuse_secrets_in_model
from ...training.publishing.upload import Receipt, publish
from ...training.reporting.results import Results
from ..evaluation.results import read_results, read_verdict
from ..workspace.job import Job
from ..workspace.layout import Layout

log = logging.getLogger(__name__)


def run(job: Job) -> None:
    layout, push = job.layout, job.settings.push
    verdict = read_verdict(job)
    if not verdict:
        raise GateError(
            f"The results or the gates of {layout.name} have changed since its verdict, so "
            f"nothing was published. Run `fournee run {layout.name}` to decide again."
        )
    if verdict.fails_run(publishing=bool(push.repo)):
        raise GateError(_refusal(verdict, layout))
    if not (verdict.publish and push.repo):
        reason = "only the last of `fournee rounds` is" if push.repo else "push.repo is not set"
        log.info("Nothing is published, because %s.", reason)
        Receipt(pushed=False).write(layout.receipt)
        return
    results = read_results(job)
    refuse_secrets_in_model(job.settings)
    sha256, paths = _tested_files(layout, results)
    with_retries(lambda: check_license(push))
    files = public_files(paths, layout.model, results.exports.replaced, results.hub_base)
    files["README.md"] = model_card(results, verdict, files, sha256).encode()
    message = f"Publish {layout.name}, step {results.summary.exported_step}"
    receipt = publish(files, push.repo, push.private, message)
    receipt.write(layout.receipt)
    log.info("Published to %s", receipt.url)


def _tested_files(layout: Layout, results: Results) -> tuple[dict[str, str], dict[str, Path]]:
    """The checksum and the path of each file to publish. Every byte is read: times can deceive."""
    model = {
        path.relative_to(layout.model).as_posix(): path
        for path in sorted(layout.model.rglob("[!.]*"))
        if path.is_file()
    }
    exports = results.exports
    made = {name: layout.export / name for name in exports.sha256}
    sha256 = {name: file_digest(path) for name, path in (model | made).items() if path.exists()}
    tested = {results.metrics.export, results.generations.export}
    tested |= {exports.export} - {None}
    changed = [name for name in made if sha256.get(name) != exports.sha256[name]]
    if changed or tested != {digest_of({name: sha256[name] for name in model})}:
        raise GateError(
            f"The {', '.join(changed) or 'model'} of {layout.name} has changed since it was "
            f"tested, so nothing was published. Run `fournee run {layout.name}` to test it."
        )
    return sha256, model | made


def _refusal(verdict: Verdict, layout: Layout) -> str:
    reasons = "".join(f"\n  {reason}" for reason in verdict.reasons)
    return (
        f"{layout.name} failed its gates, so nothing was published. {verdict.headline}{reasons}\n"
        f"`fournee doctor {layout.name}` says what to change, and "
        f"{layout.report.relative_to(layout.root)} has the answers."
    )
