"""An A100 that computes nothing, and notes what it is asked to do.

Fake tensors have shapes, types and devices but no values, and their API is private to torch.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.decomposition import select_decomp_table
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._pytree import tree_leaves

from fournee.training.fastpath import working_copies
from fournee.training.planning.memory_estimate import RUNTIME_BYTES

NAME, MEMORY = "NVIDIA A100-SXM4-80GB", 85_000_000_000

# Fake tensors would skip the bodies of these operators, and with them the gradients' memory.
_BODIES = {
    "fournee::linear": working_copies.multiply,
    "fournee::linear_backward": working_copies.multiply_back,
}
_PRODUCTS = {"aten::mm", "aten::addmm", "aten::addmm_", "aten::linear", "aten::matmul"}
_LOOKUPS = {"aten::embedding"}  # reads only the rows that it needs
_FILLS = {"aten::zeros_like", "aten::zeros", "aten::zero_", "aten::embedding_dense_backward"}


class Card(FakeTensorMode):
    def __init__(self) -> None:
        super().__init__(allow_non_fake_inputs=True)
        self.weight_shapes: set[tuple[int, ...]] = set()
        self.held = self.peak = self.compilations = 0
        self._live: set[int] = set()
        self._inside = False
        self.start_counting()

    def start_counting(self) -> None:
        self.moved: Counter[str] = Counter()  # bytes of weight-sized tensors, by operator
        self.reads, self.layer_graphs_run, self.peak = 0, 0, self.held

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        kwargs, name = kwargs or {}, func._schema.name
        if name in _BODIES:
            with self:
                return _BODIES[name](*args)
        if self._inside or func.is_view or func.namespace == "prim":
            return super().dispatch(func, types, args, kwargs)
        self._inside = True  # an operator may be made of others
        try:
            result = super().dispatch(func, types, args, kwargs)
        finally:
            self._inside = False
        self._note(func, _on_card((args, kwargs)), _on_card(result))
        return result

    def _note(self, func: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        name = func._schema.name
        if name == "aten::_fused_adamw_":  # writes the weights and both moments, and returns none
            outputs = inputs[: 3 * len(inputs) // 5]
        touched = outputs if name in _FILLS else [] if name in _LOOKUPS else inputs + outputs
        if func._overloadname == "dtype_out":
            touched = inputs  # its output is among them
        size = sum(x.nbytes for x in touched if tuple(sorted(x.shape)) in self.weight_shapes)
        self.moved["products" if name in _PRODUCTS else name] += size
        for storage in (x.untyped_storage() for x in outputs):
            if id(storage) not in self._live:
                self._live.add(id(storage))
                self.held += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage), storage.nbytes())
        self.peak = max(self.peak, self.held)

    def _free(self, key: int, size: int) -> None:
        self._live.remove(key)
        self.held -= size

    @contextmanager
    def plugged_in(self) -> Iterator[None]:
        real_compile = torch.compile
        # Inductor's own choice of what to keep for the backward pass, without its fused kernels.
        backend = aot_autograd(
            fw_compiler=self._counted,
            bw_compiler=lambda graph, _: make_boxed_func(graph),
            partition_fn=min_cut_rematerialization_partition,
            decompositions=select_decomp_table(),
        )
        stand_ins = {
            "torch.compile": lambda f, **options: real_compile(f, backend=backend, **options),
            "torch.cuda.device_count": lambda: 1,
            "torch.cuda.get_device_properties": lambda _=0: SimpleNamespace(
                name=NAME, total_memory=MEMORY
            ),
            "torch.cuda.get_device_capability": lambda _=0: (8, 0),
            "torch.cuda.is_bf16_supported": lambda **_: True,
            "torch.cuda.amp.common.amp_definitely_not_available": lambda: False,
            "torch.cuda.set_device": lambda _: None,
            "torch.cuda.get_rng_state": lambda: None,
            "torch.cuda.memory_allocated": lambda _: self.held,
            "torch.cuda.memory_reserved": lambda _: self.held,
            "torch.cuda.max_memory_allocated": lambda _: self.peak,
            "torch.cuda.reset_peak_memory_stats": lambda _: setattr(self, "peak", self.held),
            "torch.cuda.mem_get_info": lambda _: (MEMORY - RUNTIME_BYTES - self.held, MEMORY),
            "torch.cuda.device.__enter__": lambda _: None,
            "torch.cuda.device.__exit__": lambda *_: False,
            "fournee.training.engine.path_choice._gradient_gaps": lambda *_: {},  # no values
            "torch.equal": lambda *_: True,
            "torch.Tensor.pin_memory": lambda tensor: tensor,
            "torch.nn.Module.to": lambda module, *_: module,  # it is built in place
        }
        with ExitStack() as stack:
            for target, stand_in in stand_ins.items():
                stack.enter_context(patch(target, stand_in))
            for method in ("item", "__float__", "__bool__", "tolist"):
                stack.enter_context(patch.object(FakeTensor, method, self._reader(method)))
            stack.enter_context(self)
            yield

    def _counted(self, graph: Any, _inputs: Any) -> Callable[..., Any]:
        self.compilations += 1
        of_head = any(node.target is torch.ops.aten.amax.default for node in graph.graph.nodes)

        def run(*inputs: Any) -> Any:
            self.layer_graphs_run += not of_head
            return graph(*inputs)

        return make_boxed_func(run)

    def _reader(self, method: str) -> Callable[[Any], Any]:
        """Every value reads as 1."""
        own = getattr(FakeTensor, method)

        def read(tensor: Any) -> Any:
            if tensor.fake_mode is not self:  # the compiler has fake tensors too
                return own(tensor)
            self.reads += tensor.is_cuda
            return {"tolist": [1.0] * tensor.numel(), "__bool__": True}.get(method, 1.0)

        return read


def _on_card(nest: Any) -> list[Tensor]:
    return [
        x for x in tree_leaves(nest) if isinstance(x, FakeTensor) and x.fake_device.type == "cuda"
    ]
