"""The fast way: a prompt is computed once, and an answer that ends gives its row to another."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from ..forward.attention import IMPLEMENTATION
from ..forward.cpu.products import few_row_forwards
from ..models.compiling import Compiled
from ..models.layers import swapped
from ..models.shape import ModelShape
from ..system.internals import use_attention
from ..system.memory import is_out_of_memory
from .requests import Request, extend
from .rows import Rows

_PROMPT_TOKENS_AT_ONCE = 4096
_VERDICTS: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


def write_refilling(
    model: Any,
    requests: list[Request],
    temperature: float,
    count: int,
    report: Callable[[list[Request]], None],
    compiled: Compiled | None = None,
) -> None:
    """Write in `count` rows. `report` hears of the requests that have just gained a token."""
    longest = max(request.most_tokens for request in requests)
    rows, waiting = Rows(model, count, longest, compiled), _groups(requests, count)
    running: list[Request] = []
    eager_fp32 = model.device.type == "cpu" and not (compiled or torch.is_autocast_enabled("cpu"))
    with _packed_attention(model), swapped(few_row_forwards(model) if eager_fp32 else {}):
        while waiting or running:
            if groups := _admit(waiting, count - len(running), count):
                free = iter(range(len(running), count))
                places = [[next(free) for _ in group] for group in groups]
                logits = rows.read([group[0].prompt for group in groups], places)[0]
                logits = logits[[n for n, group in enumerate(groups) for _ in group]]
                moved = [request for group in groups for request in group]
                running += moved
            else:
                moved = running
                logits = rows.write([r.ids[-1] for r in running], list(map(_position, running)))
            extend(moved, logits, temperature)
            report(moved)
            running = _close_gaps(rows, running)


def suits(model: Any) -> bool:
    """Whether rows give this model's own logits. It is tried once, on a few tokens."""
    if model not in _VERDICTS:
        try:
            _VERDICTS[model] = not _ruled_out(model) and agrees(Rows(model, 2))
        except Exception as error:  # an architecture may object in any way at all
            if is_out_of_memory(error):
                raise
            _VERDICTS[model] = False
    return _VERDICTS[model]


def agrees(rows: Rows) -> bool:
    """Whether a prompt and two more tokens get the logits that the model itself gives them."""
    model, shape, ids = rows.model, ModelShape.of(rows.model), [3, 9, 4, 7, 5, 8]
    own = model(input_ids=torch.tensor([ids], device=model.device), use_cache=False).logits[0, -3:]
    with _packed_attention(model):
        read, seen = rows.read([[6, 5], ids[:4]], [[0], [1]])
        written = [rows.write([4, ids[at]], [at - 2, at])[1] for at in (4, 5)]
    if seen.unknown or len(seen.calls) < shape.layers:
        return False
    if any(shape.windows) and not any(call.window for call in seen.calls):
        return False
    exact = own.dtype == torch.float32 and model.device.type == "cpu"
    gap, size = (x.float().norm().item() for x in (torch.stack([read[1], *written]) - own, own))
    return gap <= (1e-3 if exact else 5e-2) * size


def _groups(requests: list[Request], most: int) -> deque[list[Request]]:
    by_prompt = defaultdict(list)
    for request in requests:
        by_prompt[tuple(request.prompt)].append(request)
    return deque(
        group[start : start + most]
        for group in by_prompt.values()
        for start in range(0, len(group), most)
    )


def _admit(waiting: deque[list[Request]], free: int, count: int) -> list[list[Request]]:
    """Reading prompts holds up every row, so it waits until an eighth of them are free."""
    groups, tokens = [], 0
    if 8 * free >= count:
        while waiting and len(waiting[0]) <= free and tokens < _PROMPT_TOKENS_AT_ONCE:
            groups.append(group := waiting.popleft())
            free, tokens = free - len(group), tokens + len(group[0].prompt)
    return groups


def _position(request: Request) -> int:
    return len(request.prompt) + len(request.ids) - 1


def _close_gaps(rows: Rows, running: list[Request]) -> list[Request]:
    """Move the last unfinished answers into the rows of those that have ended."""
    left = sum(not request.done for request in running)
    gaps = [row for row in range(left) if running[row].done]
    last = [row for row in range(left, len(running)) if not running[row].done]
    if gaps:
        rows.move(last, gaps, max(_position(running[row]) for row in last))
    filled = dict(zip(gaps, last, strict=True))
    return [running[filled.get(row, row)] for row in range(left)]


@contextmanager
def _packed_attention(model: Any) -> Iterator[None]:
    with use_attention(model.config.get_text_config(), IMPLEMENTATION):
        yield


def _ruled_out(model: Any) -> bool:
    """What a short trial might not reveal: layers with a state of their own, and chunks."""
    chunked = getattr(model.config.get_text_config(), "attention_chunk_size", None)
    return bool(chunked) or any(isinstance(part, nn.Conv1d) for part in model.modules())
