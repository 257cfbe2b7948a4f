"""One run on a GPU at a time, across all workspaces and users of a machine."""

import logging
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from ...training.display.progress import waiting_status
from ...training.errors import UserError
from ...training.system.locks import file_lock, is_locked, try_file_lock

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0


def matching_gpus(device: str) -> dict[str, int]:
    """The GPUs that `device` (cuda or cuda:N) may mean: their index here, by their UUID."""
    import torch

    cards = [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]
    _, _, chosen = device.partition(":")
    if chosen and int(chosen) >= len(cards):
        raise UserError(f"hardware.device is {device}, but this machine has {len(cards)} GPU(s).")
    # The placement was made for the first card, so only the same model can replace it.
    same_model = [index for index, card in enumerate(cards) if card.name == cards[0].name]
    return {
        f"GPU-{cards[index].uuid}": index for index in ([int(chosen)] if chosen else same_model)
    }


@contextmanager
def claim(gpus: Sequence[str], count: int) -> Iterator[list[str]]:
    """Lock the first `count` free `gpus`, and block until that many are free."""
    with ExitStack() as held:
        if not (taken := _try_claim(gpus, count, held)) and count:
            reason = f"Waiting for {count} free GPU(s): another run is using them."
            log.warning("%s", reason)
            with waiting_status(reason):
                while not (taken := _try_claim(gpus, count, held)):
                    time.sleep(POLL_SECONDS)
        yield taken


def _try_claim(gpus: Sequence[str], count: int, held: ExitStack) -> list[str]:
    """Lock all or none, so that two waiting runs never deadlock."""
    taken: list[str] = []
    for gpu in gpus:
        if len(taken) < count and held.enter_context(try_file_lock(_lock_file(gpu))):
            taken.append(gpu)
    if len(taken) < count:
        held.close()
        return []
    return taken


@contextmanager
def one_device(device: str) -> Iterator[str]:
    """Hold one GPU for `device` (auto, cpu, cuda or cuda:N), and yield cpu or cuda:N."""
    import torch

    if device == "cpu" or not torch.cuda.is_available():
        if device.startswith("cuda"):
            log.warning(
                "hardware.device is %s, but this machine has no GPU. Using the CPU.", device
            )
        yield "cpu"
        return
    gpus = matching_gpus(device)
    with claim(list(gpus), 1) as taken, torch.cuda.device(gpus[taken[0]]):
        yield f"cuda:{gpus[taken[0]]}"


def machine_in_use() -> AbstractContextManager[object]:
    """A shared lock that every run holds, so that no other run shuts the machine down."""
    return file_lock(_lock_file("runs"), shared=True)


def is_machine_in_use() -> bool:
    with try_file_lock(runs := _lock_file("runs")) as free:
        return not free or any(map(is_locked, runs.parent.glob("GPU-*.lock")))


def _lock_file(name: str) -> Path:
    # Not $TMPDIR, which differs between users and jobs.
    path = Path(os.environ.get("FOURNEE_GPU_LOCKS", "/tmp/fournee-gpus"), f"{name}.lock")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    for shared, mode in ((path, 0o666), (path.parent, 0o777)):
        with suppress(PermissionError):  # another user made it
            shared.chmod(mode)
    return path
