"""Checks of the engine on this machine, with small random models."""

import math
import os
import socket
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM

from ..callbacks import Callback
from ..forward.fast_path import check_kernels
from ..forward.trial import TrialResult
from ..sample import Sample
from ..trainer import Trainer
from .machine import CheckFailed, Machine, Mismatch, Skip, relative_error
from .random_runs import (
    PLAIN_SGD,
    random_chats,
    random_model,
    store_of,
    trainer_for,
    weights_of,
)
from .workers import new_processes

_CHATS = random_chats([150, 23, 64, 201, 37, 90, 131, 18], shared=12)
_FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {"sliding_window": 32, "tie_word_embeddings": False},
    "gemma2": {"sliding_window": 32, "attn_implementation": "eager"},  # with soft-capped scores
}


def kernels(machine: Machine) -> str:
    """Each attention kernel that the device offers, against plain transformers."""
    checks = [
        (family, check)
        for family, config in _FAMILIES.items()
        for check in check_kernels(
            random_model(family, **config).to(machine.device), _CHATS[:4], machine.precision
        )
        if not _declines(family, check)
    ]
    if unsupported := _FAMILIES.keys() - dict(checks):
        raise CheckFailed(f"no kernel takes {', '.join(unsupported)}")
    worst: dict[str, float] = {}
    for family, check in sorted(checks, key=lambda each: not math.isnan(each[1].loss_gap)):
        if check.fault:  # one that did not even run has no gap, and comes first
            kind = CheckFailed if math.isnan(check.loss_gap) else Mismatch
            raise kind(f"{check.name} on {family}: {check.fault}")
        worst[check.name] = max(worst.get(check.name, 0), check.loss_gap, check.gradient_gap)
    return "; ".join(f"{name} differs by {error:.1e}" for name, error in worst.items())


def whole_step(machine: Machine) -> str:
    """A step in several micro-batches, compiled where a run would be, against one in fp64."""
    model, plain = random_model(), random_model().double()
    loss = plain_loss(plain, _CHATS)
    loss.backward()
    hardware = {"micro_batch_tokens": 256, "compile": "auto"}
    trainer = _trainer(model, _CHATS, machine.scratch, lr=1, hardware=hardware, **PLAIN_SGD)
    found = torch.tensor(trainer.train().final_loss, dtype=torch.float64)
    gradients = torch.cat([weight.grad.flatten() for weight in plain.parameters()])
    moved = weights_of(plain) - weights_of(model)
    losses = machine.close("the loss differs", found, loss.detach())
    return f"{losses}, and {machine.close('the gradients', moved, gradients)}"


def packing(machine: Machine) -> str:
    """Change one sample of a pack: the hidden states of the others must not change."""
    chats = random_chats([140, 40, 70])
    before = _hidden_states(chats, machine)
    for place, other in enumerate(random_chats([140, 40, 70], seed=1)):
        other.ids[0] = chats[place].ids[0]  # a pack is in the order of its samples' ids
        after = _hidden_states([*chats[:place], other, *chats[place + 1 :]], machine)
        changed = int((after != before).any(-1).sum())
        if changed > len(other.ids):
            raise Mismatch(f"a change to {len(other.ids)} tokens reached {changed} in their pack")
    return "a change to one sample leaves the others the same, bit for bit"


def resume(machine: Machine) -> str:
    """Interrupt a run, and resume with a new model from its checkpoint."""
    runs = Path(tempfile.mkdtemp(dir=machine.scratch))  # an earlier call's runs would be resumed

    def weight_change(folder: str, *callbacks: Callback) -> Tensor:
        model, saving = random_model(), {"folder": runs / folder}
        run = {"steps": 6, "batch_size": 3, "lr": 1e-3, "checkpoint": {"every": 3}} | saving
        with suppress(KeyboardInterrupt):
            _trainer(model, _CHATS, machine.scratch, callbacks=callbacks, **run).train()
        return weights_of(model) - weights_of(random_model())

    unbroken, steps = weight_change("unbroken"), _Steps()
    weight_change("resumed", _Steps(interrupt_at=5))
    error = relative_error(weight_change("resumed", steps), unbroken)
    if steps.taken != [4, 5, 6]:
        raise CheckFailed(f"after a checkpoint at step 3, it took steps {steps.taken}")
    # A GPU may add in any order, so there even two unbroken runs can differ.
    noise = relative_error(weight_change("again"), unbroken) if machine.has_gpu else 0.0
    if not error <= 4 * noise:
        raise Mismatch(f"the weights differ by {error:.1e}, and two unbroken runs' by {noise:.1e}")
    return f"as near as two unbroken runs ({error:.1e})" if error else "the same, bit for bit"


def out_of_memory(machine: Machine) -> str:
    """Take away half of the memory that a step used: it must still give the same gradients."""
    if not machine.has_gpu:
        raise Skip("it needs a GPU")
    device, chats = machine.device, random_chats([512] * 256)

    def train_step() -> tuple[Tensor, list[str]]:
        model, hardware = random_model(), {"micro_batch_tokens": 512 * 256}
        trainer = _trainer(model, chats, machine.scratch, lr=1, hardware=hardware, **PLAIN_SGD)
        trainer.train()
        moved = weights_of(random_model()) - weights_of(model)
        return moved, [event.kind for event in trainer.history.events]

    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    held = torch.cuda.memory_reserved(device)
    expected, _ = train_step()
    room = (held + torch.cuda.max_memory_allocated(device)) / 2
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info(device)[1], device)
    try:
        found, events = train_step()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, device)
    if "out_of_memory" not in events:
        raise Skip("the step fitted in half of its memory")
    return machine.close("it recovered, and the gradients differ", found, expected)


def several_devices(machine: Machine) -> str:
    """Replicated and sharded, against one device. Without GPUs, two processes stand in."""
    if machine.has_gpu and machine.devices.count == 1:
        raise Skip("there is one GPU")
    count, start = max(2, machine.devices.count), weights_of(random_model())
    alone = _train_two_steps(machine.scratch, "single", 1)
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    with new_processes(count) as processes:
        ranks = [processes.submit(_as_rank, machine.scratch, n, count, port) for n in range(count)]
        together = next(iter([rank.result() for rank in ranks]))
    return f"on {count} {'GPUs' if machine.has_gpu else 'processes'}, " + ", ".join(
        machine.close(f"{strategy} differs", _saved(folder) - start, _saved(alone) - start)
        for strategy, folder in together.items()
    )


CHECKS = {
    check.__name__: check
    for check in (kernels, whole_step, packing, resume, out_of_memory, several_devices)
}


class _Steps(Callback):
    def __init__(self, interrupt_at: int | None = None) -> None:
        self.taken: list[int] = []
        self._interrupt_at = interrupt_at

    def on_step_start(self, step: int) -> None:
        if step == self._interrupt_at:
            raise KeyboardInterrupt
        self.taken.append(step)


def _declines(family: str, check: TrialResult) -> bool:
    """A kernel may say that it has no soft-cap. A run then takes the next one."""
    return family == "gemma2" and NotImplementedError.__name__ in (check.fault or "")


def _trainer(model: Any, chats: list[Sample], scratch: Path, **settings: Any) -> Trainer:
    return trainer_for(model, store_of(chats, scratch), **settings)


def plain_loss(model: Any, chats: list[Sample]) -> Tensor:
    losses = []
    for chat in chats:
        ids, learnt = torch.tensor(chat.ids), torch.tensor(chat.mask[1:])
        logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1]
        losses.append(cross_entropy(logits[learnt], ids[1:][learnt], reduction="none"))
    return torch.cat(losses).mean()


def _hidden_states(chats: list[Sample], machine: Machine) -> Tensor:
    model, seen = random_model(), []
    trainer = _trainer(model, chats, machine.scratch, hardware={"micro_batch_tokens": 512})
    model.model.norm.register_forward_hook(lambda _norm, _input, hidden: seen.append(hidden))
    method = trainer.train().method
    if not method.fast_path:
        raise CheckFailed(f"a Llama could not be packed: {method.padded_because}")
    return seen[-1].detach()


def _as_rank(scratch: Path, rank: int, count: int, port: int) -> dict[str, Path]:
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    rendezvous = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    os.environ.update({name: str(value) for name, value in (place | rendezvous).items()})
    folders = {strategy: _train_two_steps(scratch, strategy, count) for strategy in ("ddp", "full")}
    torch.distributed.destroy_process_group()
    return folders


def _train_two_steps(scratch: Path, strategy: str, devices: int) -> Path:
    hardware = {"strategy": strategy, "devices": devices, "timeout_seconds": 60}
    run = PLAIN_SGD | {"steps": 2, "lr": 0.1, "hardware": hardware}
    trainer = _trainer(random_model(), _CHATS * 2, scratch, **run)
    trainer.train()
    trainer.save(scratch / strategy)
    return scratch / strategy


def _saved(folder: Path) -> Tensor:
    return weights_of(AutoModelForCausalLM.from_pretrained(folder))
