"""Continuous batching: a request joins the batch as soon as there is a row and blocks for it.

Requests with the same prompt form a group, which is prefilled once and shares the prompt's full
blocks. Blocks are taken as answers grow. When none is left, the newest row is preempted: it gives
up its blocks, and is prefilled again later, with the tokens that it had.
"""

from collections import defaultdict, deque
from collections.abc import Callable
from itertools import accumulate

from ..planning.memory_estimate import PREFILL_TOKENS
from .decoder import BatchRow, Decoder
from .kv_cache import blocks_for
from .requests import Request

Report = Callable[[list[Request]], None]
"""Is called with the requests that have just gained tokens."""


class Scheduler:
    def __init__(self, decoder: Decoder, requests: list[Request]) -> None:
        """The decoder's cache must hold the longest request alone."""
        self.decoder, self.cache = decoder, decoder.cache
        self.waiting = deque(_groups(requests))
        self.running: list[BatchRow] = []

    def run(self, report: Report) -> None:
        while self.waiting or self.running:
            if groups := self._admit():
                self.decoder.prefill(groups)
                advanced = [row for group in groups for row in group]
            else:
                self._grow()
                self.decoder.decode(advanced := self.running)
            report([row.request for row in advanced])
            self._retire()

    def _admit(self) -> list[list[BatchRow]]:
        """A prefill holds up every row, so it waits until an eighth of them are free."""
        batch_size, groups, tokens = self.decoder.batch_size, [], 0
        if 8 * (batch_size - len(self.running)) < batch_size:
            return []
        while self.waiting:
            tokens += self.waiting[0][0].length
            if (groups and tokens > PREFILL_TOKENS) or not (group := self._start_next_group()):
                break
            groups.append(group)
        return groups

    def _start_next_group(self) -> list[BatchRow]:
        """All of it or none. Only a group that does not fit even alone is split."""
        group, cache = self.waiting[0], self.cache
        shared = group[0].length // cache.block_size
        candidates = group[: self.decoder.batch_size - len(self.running)]
        own = [self._blocks_after(request, cache.block_size) - shared for request in candidates]
        fitting = sum(shared + total <= cache.free_blocks for total in accumulate(own))
        if fitting < len(group) and self.running:
            return []
        self.waiting.popleft()
        if rest := group[fitting:]:
            self.waiting.appendleft(rest)
        prefix = cache.allocate(shared)
        rows = [
            BatchRow(group[n], cache.share(prefix) + cache.allocate(own[n])) for n in range(fitting)
        ]
        cache.release(prefix)
        self.running += rows
        return rows

    def _grow(self) -> None:
        """Give every row the blocks for its next steps, the oldest first."""
        served = 0
        while served < len(self.running):
            request, blocks = self.running[served]
            lacking = self._blocks_after(request, self.decoder.steps) - len(blocks)
            if lacking > self.cache.free_blocks:
                preempted = self.running.pop()
                self.cache.release(preempted.blocks)
                self.waiting.appendleft([preempted.request])
                continue
            if lacking > 0:
                blocks += self.cache.allocate(lacking)
            served += 1

    def _retire(self) -> None:
        running, self.running = self.running, []
        for row in running:
            if row.request.done:
                self.cache.release(row.blocks)
            else:
                self.running.append(row)

    def _blocks_after(self, request: Request, tokens: int) -> int:
        """Once it has this many more tokens. The latest token is not stored yet."""
        length = min(request.length + tokens, request.max_length)
        return blocks_for(length - 1, self.cache.block_size)


def blocks_needed(requests: list[Request], batch_size: int, block_size: int) -> int:
    """With this many, no request waits for blocks, even if every answer runs to its limit."""
    shared, own = [], []
    for group in _groups(requests):
        shared.append(group[0].length // block_size)
        own += [blocks_for(request.max_length - 1, block_size) - shared[-1] for request in group]
    return sum(sum(sorted(counts)[-batch_size:]) for counts in (shared, own))


def _groups(requests: list[Request]) -> list[list[Request]]:
    by_tokens = defaultdict(list)
    for request in requests:
        by_tokens[*request.prompt, *request.ids].append(request)
    return list(by_tokens.values())
