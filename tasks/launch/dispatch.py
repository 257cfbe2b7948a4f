"""Run a stage where the settings put it: in this process, on many ranks, or on Slurm."""

import logging
import os
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from ...training.batching.examples import examples_of
from ...training.data.store import TokenStore
from ...training.data.tokens.tokenizer import load_tokenizer
from ...training.errors import TransientError
from ...training.models.shape import shape_of, teacher_shape
from ...training.network import hub
from ...training.planning.placement import Workload, place
from ...training.recipe import settle
from ...training.records import Placement
from ...training.settings.slurm import SlurmSettings
from ...training.system.locks import try_file_lock
from ..runs.mirror import restore
from ..runs.past_runs import run_folder
from ..workspace.job import Job
from . import machines
from .accelerate_config import with_accelerate
from .gpu_locks import claim, matching_gpus, one_device
from .rank import is_launched_rank, run_rank
from .spec import LaunchSpec

if TYPE_CHECKING:
    from .checkpoint_jobs import Evaluate

log = logging.getLogger(__name__)

RankMain = Callable[[Job, Placement], None]


def launch(job: Job, stage: str, work: RankMain, evaluate: "Evaluate | None" = None) -> None:
    """Call `work` on every device. With several, each rank runs the stage anew and comes here."""
    job = replace(job, settings=with_accelerate(job.settings))
    hardware = job.settings.hardware
    if "RANK" in os.environ:
        run_rank(job, lambda job: _as_rank(job, work))
    elif hardware.slurm:
        _on_slurm(job, stage, hardware.slurm, evaluate)
    elif (placement := _place(job)).devices == 1:
        _log_placement(placement)
        with one_device(placement.device) as device:
            work(job, placement.model_copy(update={"device": device}))
    else:
        processes = placement.devices // placement.nodes
        spec = LaunchSpec.new(job, stage, placement.nodes, processes, placement.device)
        machines.lead(spec, hardware.rendezvous)


def launch_on_one_device(job: Job, stage: str, work: Callable[[Job], None]) -> None:
    """Call `work` with a device of its own, which `hardware.device` then names: cpu or cuda:N.

    Under Slurm a job of one GPU runs the stage anew, and comes here.
    """
    job = replace(job, settings=with_accelerate(job.settings))
    hardware = job.settings.hardware
    if is_launched_rank():  # its launcher holds the GPU, and shows it no other
        device = "cuda:0" if hardware.slurm and hardware.slurm.gpus_per_node else "cpu"
        run_rank(job, lambda job: work(_with_hardware(job, device=device)))
    elif hardware.slurm:
        _on_slurm(_with_hardware(job, devices=1), stage, hardware.slurm.for_one_device(), None)
    else:
        with one_device(hardware.device) as device:
            work(_with_hardware(job, device=device))


def _with_hardware(job: Job, **changes: object) -> Job:
    hardware = job.settings.hardware.model_copy(update=changes)
    return replace(job, settings=job.settings.model_copy(update={"hardware": hardware}))


def _on_slurm(job: Job, stage: str, slurm: SlurmSettings, evaluate: "Evaluate | None") -> None:
    from .checkpoint_jobs import CheckpointJobs
    from .slurm import run_on_slurm

    _fetch_for_compute_nodes(job, stage)
    jobs = evaluate and slurm.evaluate_checkpoints and CheckpointJobs(job, slurm, evaluate)
    run_on_slurm(job, stage, slurm, jobs.submit_new if jobs else lambda: None)


def _fetch_for_compute_nodes(job: Job, stage: str) -> None:
    """Download ahead for compute nodes, which are often offline but share the Hub's cache."""
    model, storage, trains = job.settings.model, job.settings.storage, stage in ("dry_run", "train")
    teacher = job.settings.train.teacher_model
    try:
        if model.name and model.revision and not model.from_scratch:
            hub.download_model(model.name, model.revision)
        if trains and teacher and teacher.name and teacher.revision:
            hub.download_model(teacher.name, teacher.revision)
            load_tokenizer(teacher.name, teacher.revision)
    except TransientError as error:
        log.warning("%s The job will use what is downloaded already.", error)
    if storage and trains:
        with try_file_lock((folder := run_folder(job.layout)) / ".lock") as free:
            if free:  # otherwise a leftover job is still writing there
                restore(folder, storage, job.layout)


def _as_rank(job: Job, work: RankMain) -> None:
    placement = _place(job)
    if os.environ["RANK"] == "0":
        _log_placement(placement)
    # Our own launcher holds the GPUs. Under the user's, the first rank of each machine does.
    locking = not is_launched_rank() and os.environ.get("LOCAL_RANK", "0") == "0"
    count = placement.devices // placement.nodes
    gpus = list(matching_gpus(placement.device)) if locking and placement.device != "cpu" else []
    with claim(gpus[:count], len(gpus[:count])):
        work(job, placement)


def _place(job: Job) -> Placement:
    settings = job.settings
    store = TokenStore(job.layout.tokens / "train")
    vocabulary = len(load_tokenizer(job.layout.tokenizer))
    shape = shape_of(settings.model, vocabulary, store.max_length)
    train = settle(settings.train, settings.model, store.max_length)  # for its optimizer
    longest = examples_of(store, train.seed).longest
    return place(Workload(settings.hardware, shape, train, longest, teacher_shape(train)))


def _log_placement(placement: Placement) -> None:
    where = f"{placement.devices} x {placement.device_name}"
    if placement.nodes > 1:
        where += f" on {placement.nodes} machines"
    log.info("Strategy %s on %s: %s.", placement.strategy, where, placement.reason)
