"""The run on the host: `python -m fournee.flows.ssh.job NAME`, with its request on standard input.

It is `fournee run` without Prefect, since nobody would see that server's UI.
"""

import logging
import platform
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

from ...tasks.logs import log_to_console
from ...tasks.warm import warm_process
from ...tasks.workspace.layout import Layout
from ...tasks.workspace.request import RunRequest
from ...tasks.workspace.resolved import PRIVATE
from ...training.disk.digests import digest_of
from ...training.disk.files import write_atomically
from ...training.errors import FourneeError, UserError
from ...training.network.proxies import prepare_proxies
from ...training.network.telemetry import turn_telemetry_off
from ..finish import finishing
from ..stages import launching, run_stages
from .job_files import JobFiles
from .protocol import Exit, JobRequest

log = logging.getLogger(f"{__package__}.job")

SELFTEST_PARTS = ("kernels", "whole_step", "packing", "resume", "out_of_memory", "several_devices")
"""The engine's checks. The dry run times the run itself."""


class Job:
    def __init__(self, layout: Layout, request: JobRequest) -> None:
        self._layout, self._request, self._files = layout, request, JobFiles(layout)
        self.command = request.command

    def run(self) -> None:
        layout, request, failure = self._layout, self._request, None
        try:
            prepare_proxies()
            with (
                finishing(handover=self),
                launching(layout.name, request.overrides, request.until) as launch,
            ):
                self._check(launch.request)
                if request.selftest:
                    _selftest_once()
                with warm_process():
                    run_stages(launch)
        except Exception as error:
            if not isinstance(failure := error, FourneeError):
                log.exception("The run failed in a way that Fournée did not expect.")
        self._record_exit(failure)

    def hand_over(self, failure: BaseException | None, is_only_copy: bool) -> bool:
        """Before `finish.command`: wait for a fetch that is under way, or of the only copy."""
        self._record_exit(failure)
        files = self._files
        while not files.fetched.exists() and (is_only_copy or files.is_attached()):
            time.sleep(0.5)
        return files.fetched.exists()

    def _record_exit(self, failure: BaseException | None) -> None:
        (self._layout.state / PRIVATE).unlink(missing_ok=True)
        if record := self._files.read():
            record.model_copy(update={"exit": Exit.after(failure)}).write(self._files.record)

    def _check(self, found: RunRequest) -> None:
        """Otherwise the results would not count as done at home."""
        resolution, expected = found.resolution, self._request.identities
        others = [s for s, own in resolution.identities.items() if own.digest != expected.get(s)]
        if others or resolution.run.fingerprint != self._request.fingerprint:
            raise UserError(
                f"The {(others or ['train'])[0]} stage would not read the same files or code on "
                "this machine as at home. Keep your own modules in the workspace, where they can "
                "be imported from its top, or name a new folder after the host."
            )


def _selftest_once() -> None:
    machine = digest_of([platform.node(), sys.prefix, version("fournee")])
    passed = Path.home() / ".local/share/fournee/selftests" / machine
    if passed.exists():
        return
    log.info("This machine is new, so the self-test runs first.")
    command = [sys.executable, "-P", "-m", "fournee.cli", "selftest"]
    if subprocess.run([*command, *(f"--only={p}" for p in SELFTEST_PARTS)], check=False).returncode:
        raise UserError(
            "The self-test found a fault on this machine, so nothing was trained. Use another, or "
            "add --skip-selftest if the fault does not concern this run."
        )
    write_atomically(passed, "")


if __name__ == "__main__":
    turn_telemetry_off()
    log_to_console()
    Job(Layout(Path.cwd(), sys.argv[1]), JobRequest.model_validate_json(sys.stdin.read())).run()
