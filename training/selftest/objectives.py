"""One real step of each objective, against its formula on plain transformers in fp32.

On a GPU the step is compiled, and has more tokens than the largest micro-batch that a run takes.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from ..data.row import Row
from ..data.store import StoredRow, TokenStore, write_rows
from ..sample import Sample
from ..settings.model import LoraSettings
from .machine import CheckFailed, Machine, within
from .pretrained import model_folder, of_targets, plain_logprobs, plain_model, size_on, trainable
from .random_runs import (
    PLAIN_SGD,
    SPECIAL_TOKENS,
    chat_lengths,
    random_chats,
    store_of,
    trainer_for,
)

Terms = Callable[[Any], Iterator[Tensor]]
"""Given the plain model, the parts whose sum is the step's loss."""

_BETA, _GAMMA = 0.1, 0.5
_REWARD = """
import json

def reward(answer, row):
    score = sum(map(int, answer.split())) % 5
    with open(row["log"], "a") as log:
        print(json.dumps([row["place"], answer, score]), file=log)
    return score
"""


def sft(machine: Machine, lora: LoraSettings | None = None) -> str:
    chats = _chats(machine)

    def terms(model: Any) -> Iterator[Tensor]:
        return (-_logprobs(model, chat).sum() / _targets(chats) for chat in chats)

    return _step(machine, store_of(chats, machine.scratch), terms, lora)


def preference(machine: Machine, objective: str) -> str:
    """The reference is the model itself, so a fault in its scores shows as a margin."""
    chats = _chats(machine)
    pairs = [(chat, _reversed_answer(chat)) for chat in chats[: len(chats) * 3 // 4]]
    chosen_targets = _targets([chosen for chosen, _ in pairs])

    def loss(chosen: Tensor, rejected: Tensor) -> Tensor:
        if objective == "dpo":
            return -logsigmoid(_BETA * (_log_ratio(chosen).sum() - _log_ratio(rejected).sum()))
        if objective == "ipo":
            return (_log_ratio(chosen).mean() - _log_ratio(rejected).mean() - 1 / (2 * _BETA)) ** 2
        if objective == "simpo":
            return -logsigmoid(_BETA * (chosen.mean() - rejected.mean()) - _GAMMA)
        odds = chosen.mean().exp().logit() - rejected.mean().exp().logit()
        return -_BETA * logsigmoid(odds) - chosen.sum() * len(pairs) / chosen_targets

    def terms(model: Any) -> Iterator[Tensor]:
        return (loss(*(_logprobs(model, side) for side in pair)) / len(pairs) for pair in pairs)

    store = store_of([side for pair in pairs for side in pair], machine.scratch, learn_from="pairs")
    gamma: dict[str, Any] = {"gamma": _GAMMA} if objective == "simpo" else {}
    return _step(machine, store, terms, objective=objective, beta=_BETA, **gamma)


def kto(machine: Machine) -> str:
    chats = _chats(machine)
    labels = [place % 3 > 0 for place in range(len(chats))]

    def terms(model: Any) -> Iterator[Tensor]:
        for chat, good in zip(chats, labels, strict=True):
            reward = _BETA * _log_ratio(_logprobs(model, chat)).sum()
            yield (-reward if good else reward).sigmoid() / len(chats)

    store = store_of(chats, machine.scratch, learn_from="labels", labels=labels)
    return _step(machine, store, terms, objective="kto", beta=_BETA)


def grpo(machine: Machine) -> str:
    """The reward writes down the answers that the step sampled, for the plain model to learn."""
    count, group_size, longest = (32, 8, 128) if machine.has_gpu else (4, 4, 12)
    prompts = [chat.ids[~chat.mask] for chat in _chats(machine)[-count:]]
    folder = Path(mkdtemp(dir=machine.scratch))
    (folder / "reward.py").write_text(_REWARD)
    log = folder / "answers.jsonl"

    def row(place: int, ids: np.ndarray) -> StoredRow:
        columns, turns = {"place": place, "log": str(log)}, [{"role": "user", "content": "?"}]
        asked = Row(f"prompt {place}", turns, columns=columns, is_prompt=True)
        return StoredRow([Sample(ids, np.zeros(len(ids), bool))], [True], asked)

    def terms(model: Any) -> Iterator[Tensor]:
        groups, rewards = defaultdict(list), defaultdict(list)
        for place, text, reward in map(json.loads, log.read_text().splitlines()):
            answer = [*map(int, text.split()), SPECIAL_TOKENS["eos_token_id"]][:longest]
            ids = np.array([*prompts[place], *answer])
            groups[place].append(Sample(ids, np.arange(len(ids)) >= len(prompts[place])))
            rewards[place].append(reward)
        targets = sum(map(_targets, groups.values()))
        for place, group in groups.items():
            centred = np.array(rewards[place]) - np.mean(rewards[place])
            for sample, advantage in zip(
                group, centred / (centred.std(ddof=1) + 1e-4), strict=True
            ):
                yield -advantage * _log_ratio(_logprobs(model, sample)).exp().sum() / targets

    rows = [row(place, ids) for place, ids in enumerate(prompts)]
    store = write_rows(folder / "tokens", rows, "chat", max(map(len, prompts)) + longest, "prompts")
    return _step(
        machine,
        _with_tokenizer(store, machine),
        terms,
        rewards=[f"{folder / 'reward.py'}:reward"],
        sampling={"group_size": group_size, "max_new_tokens": longest},
        grpo={"kl_weight": 0.1},  # which adds nothing, if the starting model is scored right
    )


def distill(machine: Machine) -> str:
    chats, folder = _chats(machine), model_folder(machine, seed=1)

    def terms(model: Any) -> Iterator[Tensor]:
        teacher = plain_model(folder, machine).requires_grad_(False)
        for chat in chats:
            ours, theirs = plain_logprobs(model, chat), plain_logprobs(teacher, chat)
            yield (ours.exp() * (ours - theirs)).sum() / _targets(chats)

    store = _with_tokenizer(store_of(chats, machine.scratch), machine)
    return _step(machine, store, terms, teacher=str(folder), distill={"answers": "data"})


OBJECTIVES: dict[str, Callable[[Machine], str]] = {
    "sft": sft,
    "grpo": grpo,
    "lora": partial(sft, lora=LoraSettings()),
    "qlora": partial(sft, lora=LoraSettings(quantize=True)),
    **{name: partial(preference, objective=name) for name in ("dpo", "ipo", "simpo", "orpo")},
    "kto": kto,
    "distill": distill,
}


def _step(
    machine: Machine, data: TokenStore, terms: Terms, lora: LoraSettings | None = None, **train: Any
) -> str:
    model = trainable(machine, lora, machine.precision.dtype)
    hardware = {"compile": "auto", "micro_batch_tokens": None if machine.has_gpu else 256}
    summary = trainer_for(model, data, lr=1, hardware=hardware, **PLAIN_SGD, **train).train()
    method = summary.method
    if fallbacks_used := [*filter(None, [method.padded_because]), *method.fallbacks]:
        raise CheckFailed(f"the engine gave up a fast path: {' '.join(fallbacks_used)}")

    plain, loss = _initial_model(model, lora, machine), torch.zeros((), device=machine.device)
    for term in terms(plain):
        term.backward()
        loss += term.detach()
    expected = loss.item()
    error = abs(summary.final_loss - expected) / max(abs(expected), 1)
    losses = within("the loss differs", error, max(1e-4, machine.precision.tolerance))
    how = f"{summary.tokens:,} tokens in micro-batches of {method.micro_batch_tokens:,}"
    return f"{how}{', compiled' * method.compiled}: {losses}, {_gradients(model, plain, machine)}"


def _initial_model(model: Any, lora: LoraSettings | None, machine: Machine) -> Any:
    """The model before the step, in fp32, with 4-bit weights dequantized."""
    plain = trainable(machine, lora and LoraSettings(), torch.float32).eval()
    for name, weight in model.named_parameters():
        if state := getattr(weight, "quant_state", None):
            whole = import_module("bitsandbytes.functional").dequantize_4bit(weight.data, state)
            plain.get_parameter(name).data.copy_(whole)
    return plain


def _gradients(model: Any, plain: Any, machine: Machine) -> str:
    """The step moved each weight by its gradient. A small one counts against a typical one."""
    trained = {name: w for name, w in plain.named_parameters() if w.requires_grad}
    with torch.no_grad():
        norms = [
            torch.stack(
                [(weight - model.get_parameter(name) - weight.grad).norm(), weight.grad.norm()]
            )
            for name, weight in trained.items()
        ]
    errors, sizes = torch.stack(norms).cpu().double().T
    whole = within("the gradients differ", float(errors.norm() / sizes.norm()), machine.tolerance)
    error, worst = (errors / sizes.clamp(min=sizes.median())).max(0)
    name, allowed = list(trained)[int(worst)], machine.precision.gradient_tolerance
    within(f"the gradient of {name} differs", float(error), allowed)
    return whole


def _chats(machine: Machine) -> list[Sample]:
    lengths = [4096, *chat_lengths(72)] if machine.has_gpu else [150, 23, 64, 201, 37, 90, 131, 48]
    return random_chats(lengths, shared=6, vocabulary=size_on(machine).vocab_size)


def _reversed_answer(chat: Sample) -> Sample:
    """Another answer to the same prompt, and a shorter one."""
    ids = np.concatenate([chat.ids[~chat.mask], chat.ids[chat.mask][::-1][5:]])
    return Sample(ids, chat.mask[: len(ids)])


def _with_tokenizer(store: TokenStore, machine: Machine) -> TokenStore:
    (store.folder.parent / "tokenizer").symlink_to(model_folder(machine))
    return store


def _logprobs(model: Any, sample: Sample) -> Tensor:
    return of_targets(plain_logprobs(model, sample), sample)


def _log_ratio(logprobs: Tensor) -> Tensor:
    """The log-ratio to the reference model in the first step: 0, with a gradient."""
    return logprobs - logprobs.detach()


def _targets(samples: list[Sample]) -> int:
    return sum(int(sample.mask[1:].sum()) for sample in samples)
