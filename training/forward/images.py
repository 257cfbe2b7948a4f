"""Shows a model the images that its ids stand for, in a packed row or a padded batch.

The tower's features replace the embeddings at an image's positions, so a pack may hold an image
once for all the samples that share it. Shapes are named by suffix: T tokens, H heads, D width.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from ..images.processor import locate
from ..sample import Sample
from .attention import Kernel, Options
from .image_features import image_features, refuse_other_family
from .packing import Boundaries, Pack, Padded, inputs_of


class Placed(NamedTuple):
    """A sequence's tokens `start` to `stop` lie in the flattened batch from `offset` on."""

    ids: np.ndarray
    start: int
    stop: int
    offset: int

    @property
    def slots(self) -> slice:
        return slice(self.offset, self.offset + self.stop - self.start)


def showing_images(
    model: Any, samples: Sequence[Sample], tokens: Pack | Padded
) -> AbstractContextManager[None]:
    """Hold this over a forward pass on `tokens`, which were laid out from `samples`."""
    if not any(sample.has_images and inputs_of(sample).min() < 0 for sample in samples):
        return nullcontext()
    if isinstance(tokens, Pack):
        bounds = tokens.boundaries
        layout = bounds.shared.tolist(), bounds.lengths.tolist(), bounds.starts[0, :-1].tolist()
        placed = [Placed(s.ids, *at) for s, *at in zip(samples, *layout, strict=True)]
    else:
        width = tokens.ids.shape[1]
        placed = [Placed(s.ids, 0, len(s.ids), n * width) for n, s in enumerate(samples)]
    return ImageBatch(model, placed, tokens.ids.shape).shown(isinstance(tokens, Pack))


class ImageBatch:
    """`model` is the transformers model, without an adapter's wrapper."""

    def __init__(self, model: Any, placed: list[Placed], shape: Sequence[int]) -> None:
        self._model, self._placed, self._shape = model, placed, tuple(shape)
        self._device = next(model.get_input_embeddings().parameters()).device
        self._ids = self._laid_out([one.ids for one in placed])
        images = np.unique(self._ids[self._ids < 0]).tolist()
        refuse_other_family(model, images[0])
        self._processor = locate(images[0])[0]
        self._features = dict(zip(images, image_features(model, images), strict=True))

    def inputs(self, packed: bool = False) -> dict[str, Tensor]:
        """The model's keyword arguments that images change."""
        family = self._processor.family
        arrays = {"input_ids": np.where(self._ids < 0, self._processor.token_id, self._ids)}
        if family.has_position_axes:
            by_sequence = [self._positions(one.ids) for one in self._placed]
            axes = zip(*by_sequence, strict=True)
            arrays["position_ids"] = np.stack([self._laid_out(axis) for axis in axes])
        if family.attends_both_ways and not packed:
            arrays["token_type_ids"] = (self._ids < 0).astype(np.int64)
        return {name: self._uploaded(array) for name, array in arrays.items()}

    @contextmanager
    def shown(self, packed: bool = False) -> Iterator[None]:
        """Acts on the passes that have the batch's shape, and so not on later decoding steps."""
        inputs, slots = self.inputs(packed), self._uploaded(np.flatnonzero(self._ids < 0))
        embeddings, *deeper = self._embeddings()
        is_ours = False

        def before_model(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
            nonlocal is_ours
            ids = args[0] if args else kwargs["input_ids"]
            if not (is_ours := ids.shape == self._shape):
                return args, kwargs
            if packed and self._processor.family.attends_both_ways:
                attention = kwargs["packed"]
                attention.kernel = partial(_both_ways, attention.kernel, self._spans())
            return (), kwargs | inputs

        def after_embedding(_: nn.Module, _args: Any, embedded: Tensor) -> Tensor:
            if not is_ours:
                return embedded
            rows_TD = embedded.flatten(0, 1).index_copy(0, slots, embeddings.to(embedded.dtype))
            return rows_TD.view_as(embedded)

        def before_decoder(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
            if not (is_ours and deeper):  # Qwen3-VL adds features to its first layers too
                return args, kwargs
            mask = self._uploaded(self._ids < 0)
            return args, kwargs | {"visual_pos_masks": mask, "deepstack_visual_embeds": deeper}

        model = self._model
        with ExitStack() as hooks:
            for hook in (
                model.base_model.register_forward_pre_hook(before_model, with_kwargs=True),
                model.get_input_embeddings().register_forward_hook(after_embedding),
                model.get_decoder().register_forward_pre_hook(before_decoder, with_kwargs=True),
            ):
                hooks.callback(hook.remove)
            yield

    def _embeddings(self) -> Tensor:
        """[levels, image positions in the batch, width]"""
        levels = [features["embeddings"] for features in self._features.values()]
        sizes = [level.shape[1] for level in levels]
        firsts = dict(zip(self._features, np.cumsum([0, *sizes]).tolist(), strict=False))
        counts = dict(zip(self._features, sizes, strict=True))

        def rows_of(ids: np.ndarray) -> np.ndarray:
            rows = np.zeros_like(ids)
            for image in set(np.unique(ids).tolist()) & firsts.keys():  # it may come twice
                own = np.flatnonzero(ids == image)
                rows[own] = firsts[image] + np.arange(len(own)) % counts[image]
            return rows

        rows = self._laid_out([rows_of(one.ids) for one in self._placed])[self._ids < 0]
        joined = torch.cat([level.to(self._device, non_blocking=True) for level in levels], dim=1)
        return joined.index_select(1, self._uploaded(rows))

    def _positions(self, ids: np.ndarray) -> np.ndarray:
        """[axes, tokens], by the model's own rule. Only a sequence's first tokens may be needed."""
        runs = _runs(ids)
        unseen = [start for start, _ in runs if ids[start] not in self._features]
        seen = ids[: min(unseen, default=len(ids))]
        grids = [self._features[int(ids[start])]["grid"] for start, _ in _runs(seen)]
        given = torch.from_numpy(seen)[None]
        positions, _ = self._model.base_model.get_rope_index(
            given,
            mm_token_type_ids=(given < 0).long(),
            image_grid_thw=torch.cat(grids) if grids else None,
        )
        return positions[:, 0].numpy()

    def _spans(self) -> list["_Span"]:
        spans, keys = [], 0
        for one in self._placed:
            for start, stop in _runs(one.ids[: one.stop]):
                if stop > (start := max(start, one.start)):
                    spans.append(_Span(one.offset + start - one.start, stop - start, keys, stop))
            keys += one.stop
        return spans

    def _laid_out(self, by_sequence: Sequence[np.ndarray]) -> np.ndarray:
        flat = np.zeros(self._shape[0] * self._shape[1], np.int64)
        for values, one in zip(by_sequence, self._placed, strict=True):
            flat[one.slots] = values[one.start : one.stop]
        return flat.reshape(self._shape)

    def _uploaded(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._device, non_blocking=True)


class _Span(NamedTuple):
    """An image's queries in the row, and its sample's keys up to the image's end."""

    first_query: int
    queries: int
    first_key: int
    keys: int


def _both_ways(
    causal: Kernel,
    spans: list[_Span],
    q_THD: Tensor,
    k_THD: Tensor,
    v_THD: Tensor,
    bounds: Boundaries,
    options: Options,
) -> Tensor:
    """Causal attention, in which each token of an image also sees the rest of that image."""
    attended, pieces, done = causal(q_THD, k_THD, v_THD, bounds, options), [], 0
    for first_query, queries, first_key, keys in spans:
        visible = None
        if options.window and options.window < keys:
            visible = q_THD.new_ones(queries, keys, dtype=torch.bool)
            visible = visible.triu(keys - queries + 1 - options.window)
        q = q_THD[first_query : first_query + queries]
        k, v = (x[first_key : first_key + keys] for x in (k_THD, v_THD))
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        heads_first = (x.transpose(0, 1)[None] for x in (q, k, v))
        own = scaled_dot_product_attention(
            *heads_first, attn_mask=visible, dropout_p=options.dropout, scale=options.scale
        )
        pieces += [attended[done:first_query], own[0].transpose(0, 1)]
        done = first_query + queries
    return torch.cat([*pieces, attended[done:]])


def _runs(ids: np.ndarray) -> list[list[int]]:
    """The start and the stop of each span of image positions."""
    return np.flatnonzero(np.diff(ids < 0, prepend=False, append=False)).reshape(-1, 2).tolist()
