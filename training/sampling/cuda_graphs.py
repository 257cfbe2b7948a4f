"""Captures a step once for each of its shapes, and replays it as one launch."""

import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from ..system.memory import is_out_of_memory

_SYNC_WARNING = "called a synchronizing CUDA operation"


class CudaGraphs:
    """A graph holds addresses: those of the weights, of their working copies and of autocast's
    cached casts. So graphs last for one call of the sampler, in which none of those can move.

    A step must keep its inputs and its state in tensors that were made before its first run.
    """

    def __init__(self, device: torch.device) -> None:
        self.failure: str | None = None
        """Why a step runs eagerly, if one does."""
        self._device, self._pool = device, torch.cuda.graph_pool_handle()
        self._captured: dict[Hashable, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self._eager: set[Hashable] = set()
        self._closed = False

    def run(self, shape: Hashable, step: Callable[[], Tensor]) -> Tensor:
        """The graphs share their memory, so the result is valid until the next run."""
        if shape in self._captured:
            graph, output = self._captured[shape]
            graph.replay()
            return output
        if self._closed or shape in self._eager:
            return step()
        with _on_side_stream(self._device):
            # The warm-up is a real step. It loads kernels and fills caches, which a capture can't.
            output, synchronizes = _watching_for_syncs(step)
            if synchronizes:
                self._eager.add(shape)
                self.failure = "the model's forward pass waits for the device"
            else:
                self._capture(shape, step)
        return output

    def close(self) -> None:
        """All at once: destroying a graph frees the cuBLAS workspace that the others use."""
        self._closed = True
        torch.cuda.synchronize(self._device)  # after an interrupt, a replay may still be running
        for graph, _ in self._captured.values():
            graph.reset()
        self._captured.clear()

    def _capture(self, shape: Hashable, step: Callable[[], Tensor]) -> None:
        """Nothing is computed, so the step's state stays as the warm-up left it."""
        graph = torch.cuda.CUDAGraph()
        try:
            # NCCL's watchdog and the checkpoint writer call CUDA from their own threads.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                output = step()
            finally:
                graph.capture_end()
        except RuntimeError as error:
            self.close()
            graph.reset()
            if is_out_of_memory(error):
                raise
            self.failure = "the capture fails: " + str(error).partition("\n")[0].rstrip(".")
        else:
            self._captured[shape] = graph, output


@contextmanager
def _on_side_stream(device: torch.device) -> Iterator[None]:
    """The default stream cannot be captured."""
    main, side = torch.cuda.current_stream(device), _side_stream(device)
    side.wait_stream(main)
    try:
        with torch.cuda.stream(side):
            yield
    finally:
        main.wait_stream(side)


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same one, as each stream has its own workspaces and cached memory."""
    return torch.cuda.Stream(device)


def _watching_for_syncs(step: Callable[[], Tensor]) -> tuple[Tensor, bool]:
    """A sync would invalidate a capture, which torch does not promise to recover from. The mode
    applies to every thread, so it only warns."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            output = step()
        finally:
            torch.cuda.set_sync_debug_mode(before)
    return output, any(_SYNC_WARNING in str(warning.message) for warning in caught)
