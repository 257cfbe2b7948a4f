"""`fournee up`: a server, the workspace's deployments and a worker, until a signal comes."""

import asyncio
import logging
import os
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from contextvars import copy_context
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from ..tasks.stopping import deferring_stop, stopping_at_once
from ..training.errors import FourneeError, Stopped, UserError
from ..training.network.proxies import LOOPBACK
from .server import is_embedded, prefect_server, server_folder
from .sign_in import signing_in

log = logging.getLogger(__name__)

POOL = "fournee"  # as prefect.yaml names it
_DEFAULT_PORT = 4200


def serve(root: Path, port: int | None) -> None:
    with suppress(Stopped), stopping_at_once(), ExitStack() as stack:
        url = stack.enter_context(prefect_server(port or _usual_port()))
        if port and urlsplit(url).port != port:
            log.warning("--port is not used, since a server is already running at %s.", url)
        if is_embedded(url):
            stack.enter_context(signing_in(root, server_folder()))
        _register(root)
        # Prefect keeps the server's address in a context variable, which a new thread lacks.
        worker = threading.Thread(target=copy_context().run, args=[_work], daemon=True)
        with deferring_stop() as stop:
            worker.start()
            log.info("Ctrl-C stops everything. Start a run from the UI, or in this workspace with")
            log.info("  prefect deployment run fournee/demo")
            while worker.is_alive() and not stop.requested:
                time.sleep(0.2)
            _end_runs()
        if not stop.requested:
            raise FourneeError("The Prefect worker failed. Start `fournee up` again.")


def _usual_port() -> int:
    """Where the user's other terminals will look for the server."""
    address = urlsplit(os.environ.get("PREFECT_API_URL", ""))
    return (address.hostname in LOOPBACK and address.port) or _DEFAULT_PORT


def _register(root: Path) -> None:
    from prefect.client.orchestration import get_client
    from prefect.client.schemas.actions import WorkPoolCreate
    from prefect.exceptions import ObjectAlreadyExists
    from prefect.workers.process import ProcessWorker

    template = ProcessWorker.get_default_base_job_template()
    with get_client(sync_client=True) as client, suppress(ObjectAlreadyExists):
        client.create_work_pool(
            WorkPoolCreate(name=POOL, type="process", base_job_template=template)
        )
    log.info("Registering the deployments of prefect.yaml.")
    command = [sys.executable, "-P", "-m", "prefect", "--no-prompt", "deploy", "--all"]
    result = subprocess.run(command, cwd=root, capture_output=True, text=True, check=False)
    if result.returncode:
        output = "\n".join((result.stdout + result.stderr).strip().splitlines()[-5:])
        raise UserError(f"`prefect deploy --all` failed. Check prefect.yaml.\n{output}")


def _work() -> None:
    """In this process, so that the worker can never be left behind."""
    from prefect.workers.process import ProcessWorker

    try:
        asyncio.run(ProcessWorker(work_pool_name=POOL).start(printer=log.debug))
    except Exception as error:
        log.error("%s", error)


def _end_runs() -> None:
    """Each run saves and stops. That takes as long as it takes."""
    told: set[psutil.Process] = set()
    while runs := _runs():
        if not told:
            log.info("Waiting for the runs to save and stop.")
        for run in runs - told:
            with suppress(psutil.Error):
                run.terminate()
        told |= runs
        time.sleep(0.2)


def _runs() -> set[psutil.Process]:
    found = set()
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if "PREFECT__FLOW_RUN_ID" in child.environ():
                found.add(child)
    return found
