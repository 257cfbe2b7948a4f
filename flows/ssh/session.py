"""The home end of `fournee run --on`: check, send, start, follow and fetch."""

import logging
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ...tasks.config.params import check_name
from ...tasks.runs.reuse import begin_run
from ...tasks.workspace.inputs.hashing import Hasher
from ...tasks.workspace.layout import Layout
from ...tasks.workspace.request import RunRequest, read_request
from ...tasks.workspace.resolved import Resolved
from ...tasks.workspace.results.outputs import Outputs
from ...tasks.workspace.root import enter_workspace
from ...tasks.workspace.table import DATA_STAGES, stages_until
from ...training.errors import FourneeError, KilledError, Stopped, TransientError, UserError
from ...training.network.retries import stage_waits
from ..finish import reserve_for_hosts
from ..stages import Execute, experiment_lock, in_subprocess, is_up_to_date, launching, run_stages
from .connection import Connection, Display, NotInstalled
from .fetching import Fetcher
from .host import Host
from .installation import Installation
from .protocol import ConnectionLost, Exit, JobRequest
from .secrets import needed_variables, variables_named
from .shipment import Shipment
from .whereabouts import RemoteJob, refuse_second_job

log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0
_FINISH_SECONDS = 30  # for the output of `finish.command`


@dataclass(frozen=True)
class RemoteOptions:
    host: Host
    detach: bool = False
    stop: bool = False
    python: str = ""
    variables: Sequence[str] = ()
    selftest: bool = True


def run_on_host(
    name: str,
    options: RemoteOptions,
    overrides: Sequence[str] = (),
    until: str | None = None,
    as_name: str | None = None,
    execute: Execute = in_subprocess,
) -> str | None:
    """The experiment's name once it is up to date at home, or None if its job was left to run."""
    root, stages = enter_workspace(), stages_until(until)
    check_name(name)
    # A job can be attached to and stopped while params.yaml is broken.
    is_changed = overrides or as_name
    layout = (
        read_request(root, name, overrides, as_name).layout if is_changed else Layout(root, name)
    )
    earlier = RemoteJob.of(layout)
    if earlier and options.host.is_same(earlier.host):
        python = options.python or earlier.installation.python
        options = replace(options, host=earlier.host, python=python)
        try:
            if _rejoin(layout, earlier, options):
                return None if options.detach else _fetched(layout, name, overrides, as_name)
        except Stopped as stopped:
            if not options.stop or RemoteJob.of(layout):
                raise
            log.info("%s Leave --stop out for that.", stopped)
            return None
    elif earlier and not options.stop:
        refuse_second_job(layout)
    if options.stop:
        where = f" It was last started on {earlier.host}." if earlier else ""
        raise UserError(f"{layout.name} is not running on {options.host}.{where}")
    if not (shipment := _prepare(name, overrides, stages, as_name, execute)):
        return layout.name
    _start(shipment, options, until)
    return None if options.detach else layout.name


def _prepare(
    name: str, overrides: Sequence[str], stages: list[str], as_name: str | None, execute: Execute
) -> Shipment | None:
    """Check the settings and prepare the data, where time is free. None if nothing is left."""
    from ...training.publishing.access import check_push_access

    last = [stage for stage in stages if stage in DATA_STAGES][-1]
    with launching(name, overrides, last, as_name=as_name) as launch:
        request, lineage = launch.request, _lineage(launch.request)
        if not is_up_to_date(request, stages):
            run_stages(launch, execute)
        if is_up_to_date(request, stages):
            log.info("%s is up to date.", request.layout.name)
            return None
        check_push_access(request.resolution.settings.push)
        with experiment_lock(request.layout):
            begin_run(request.layout)
    return Shipment(lineage)


def _lineage(request: RunRequest) -> list[RunRequest]:
    if not request.resolution.parent:
        return [request]
    parent = read_request(request.layout.root, request.resolution.parent)
    if not is_up_to_date(parent, stages_until("train")):
        raise UserError(
            f"{request.layout.name} starts from {parent.layout.name}, which is not trained yet. "
            f"Run {parent.layout.name} first, here or with --on."
        )
    return [request, *_lineage(parent)]


def _start(shipment: Shipment, options: RemoteOptions, until: str | None) -> None:
    layout, host = shipment.layout, options.host
    host = host.model_copy(update={"folder": host.folder or f"fournee/{layout.root.name}"})
    installation = Installation.current(shipment.extras(), options.python)
    remote = RemoteJob(id=secrets.token_hex(8), host=host, installation=installation)
    resolved = Resolved.read(layout.settings)
    request = JobRequest(
        id=remote.id,
        fingerprint=resolved.run.fingerprint,
        identities={stage: identity.digest for stage, identity in resolved.identities.items()},
        until=until,
        overrides=shipment.private_overrides(),
        variables=needed_variables(shipment.resolutions, options.variables),
        selftest=options.selftest,
        command=remote.command(layout),
    )
    reserve_for_hosts(layout.root, shipment.resolutions[0].settings.finish.command)
    shipment.link_external_base()
    inputs, attachment = shipment.input_files(), _Attachment(layout, remote)
    with attachment.stopping_at_ctrl_c(), attachment.connect(install=True) as connection:
        if (state := connection.state()).job and state.is_working:
            log.info(
                "%s is running on %s already, with the settings of its start.", layout.name, host
            )
            attachment.adopt(remote.model_copy(update={"id": state.job.id}))
        else:
            _send(shipment, inputs, connection, request)
            attachment.adopt(remote)
            connection.call("start", request=request)
            attachment.display.offset = 0
        if options.detach:
            _say_how_to_attach(layout, remote)
        else:
            attachment.follow(connection)


def _send(
    shipment: Shipment, inputs: dict[str, Path], connection: Connection, request: JobRequest
) -> None:
    files = inputs | shipment.earlier_work(connection.inventory(request.fingerprint))
    size = connection.upload(files, Hasher(shipment.layout.root / ".fournee" / "md5.json", "md5"))
    connection.call(
        "configure",
        experiments=shipment.experiments(),
        pins=shipment.pins(),
        inputs=shipment.inputs_on_host(),
        sent=list(inputs),
    )
    names = ", ".join(sorted(request.variables))
    variables = f" For this run only, it also gets {names}." if names else ""
    log.info("Sent %.1f MB to %s.%s", size / 1e6, connection.host, variables)
    named = variables_named([shipment.resolutions[0].settings.finish.command or ""])
    for name in connection.call("unset", names=sorted(named - request.variables.keys())):
        log.warning(
            "finish.command names $%s, which is set neither here nor for commands over ssh on %s, "
            "so it may leave the machine on. Export it here.",
            *(name, connection.host),
        )


def _rejoin(layout: Layout, remote: RemoteJob, options: RemoteOptions) -> bool:
    """Follow the recorded job to its end. False if the host no longer has it."""
    installation = Installation.current(remote.installation.extras, options.python)
    attachment = _Attachment(layout, remote.model_copy(update={"installation": installation}))
    with attachment.stopping_at_ctrl_c(), attachment.connect(install=True) as connection:
        if not remote.is_in(state := connection.state()):
            log.warning("%s no longer runs %s.", remote.host, layout.name)
            remote.forget(layout)
            return False
        attachment.adopt(attachment.remote)
        if options.detach:
            _say_how_to_attach(layout, remote, state.is_working)
        else:
            log.info("Attached to %s on %s.", layout.name, remote.host)
            attachment.wants_stop = options.stop
            attachment.follow(connection)
    return True


def _fetched(
    layout: Layout, name: str, overrides: Sequence[str], as_name: str | None
) -> str | None:
    """No second job follows by itself: `finish.command` may have ended the machine."""
    with suppress(FourneeError):
        if read_request(layout.root, name, overrides, as_name).resolution.changed_stages(layout):
            log.warning(
                "%s ran with the settings and files of its start, which differ from the present "
                "ones. The same command now runs it with these.",
                layout.name,
            )
    return layout.name if "report" in Outputs(layout).done() else None


def _say_how_to_attach(layout: Layout, remote: RemoteJob, is_working: bool = True) -> None:
    state = "is running" if is_working else "has ended"
    log.info(
        "%s %s on %s. `%s` attaches and fetches its work.",
        *(layout.name, state, remote.host, remote.command(layout)),
    )


class _Attachment:
    """Follows one job over as many connections as it takes."""

    def __init__(self, layout: Layout, remote: RemoteJob) -> None:
        self.layout, self.remote, self.display = layout, remote, Display()
        self.wants_stop = False
        self._is_adopted = False
        self._fetcher: Fetcher | None = None

    def connect(self, install: bool = False) -> AbstractContextManager[Connection]:
        host, installation = self.remote.host, self.remote.installation
        return Connection.open(host, installation, self.layout.name, self.display, install)

    def adopt(self, remote: RemoteJob) -> None:
        remote.record(self.layout)
        self.remote, self._is_adopted = remote, True

    @contextmanager
    def stopping_at_ctrl_c(self) -> Iterator[None]:
        """As at home, Ctrl-C saves and stops. Any other signal only detaches."""
        command = self.remote.command(self.layout)
        try:
            try:
                yield
            except ConnectionLost as error:
                if not self._is_adopted:
                    raise
                self._reconnect(error)
        except KeyboardInterrupt:
            if not self._is_adopted:
                raise Stopped(f"Stopped before anything began on {self.remote.host}.") from None
            log.info("Saving and stopping. Another Ctrl-C leaves without waiting for that.")
            self.wants_stop = True
            try:
                self._reconnect(None)
            except KeyboardInterrupt:
                raise Stopped(
                    f"Detached. `{command} --stop` stops it, and fetches its work."
                ) from None

    def follow(self, connection: Connection) -> None:
        """Raises what ended the job, once its work is at home."""
        connection.call("follow", offset=self.display.offset)
        if self.wants_stop:
            connection.call("stop")
        while (state := connection.state()).job and self.remote.is_in(state):
            fetcher = self._fetcher = self._fetcher or self._new_fetcher(state.job.fingerprint)
            if state.job.exit:
                self._conclude(connection, fetcher, state.job.exit)
                return
            fetcher.fetch(connection)
            time.sleep(_POLL_SECONDS)
        raise self._lost_job()

    def _reconnect(self, loss: ConnectionLost | None) -> None:
        waits = iter(stage_waits())
        while True:
            if loss:
                if (seconds := next(waits, None)) is None:
                    raise TransientError(
                        f"{loss} {self.layout.name} continues on {self.remote.host}, and the same "
                        "command attaches again. If that machine is gone, name another: the run "
                        "resumes from its last checkpoint."
                    )
                log.warning("%s Trying again in %g s.", loss, seconds)
                time.sleep(seconds)
            try:
                with self.connect() as connection:
                    waits = iter(stage_waits())
                    return self.follow(connection)
            except NotInstalled:
                raise self._lost_job() from None
            except ConnectionLost as error:
                loss = error

    def _new_fetcher(self, fingerprint: str) -> Fetcher:
        settings = Resolved.read(self.layout.settings).experiment
        return Fetcher(
            self.layout, fingerprint, 0 if settings.storage else settings.checkpoint.keep
        )

    def _conclude(self, connection: Connection, fetcher: Fetcher, exit: Exit) -> None:
        there = fetcher.fetch(connection, is_final=True)
        fetcher.fetch_log(connection)
        if not fetcher.damaged:
            self._release(connection)
        fetcher.link_outputs(there)
        self.remote.forget(self.layout)
        if fetcher.damaged:
            raise TransientError(
                f"{fetcher.damaged[0]} is damaged on {self.remote.host}, so that machine stays on. "
                "The same command makes it again."
            )
        if error := exit.error():
            raise error

    def _release(self, connection: Connection) -> None:
        """Let `finish.command` run, which may well end the connection."""
        with suppress(ConnectionLost):
            connection.call("acknowledge")
            deadline = time.monotonic() + _FINISH_SECONDS
            while connection.state().is_alive and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS / 4)

    def _lost_job(self) -> KilledError:
        self.remote.forget(self.layout)
        return KilledError(
            f"{self.remote.host} no longer runs {self.layout.name}: it was killed, or the machine "
            "was reset. The same command resumes from the last checkpoint, on any host."
        )
