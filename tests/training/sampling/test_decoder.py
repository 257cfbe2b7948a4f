"""The GPU's way of decoding, with values: buckets, idle rows, and a step that is only replayed."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fournee.training.models.lora import add_adapter
from fournee.training.models.targets import choose_targets
from fournee.training.sampling import decoder, paged_attention, sampler
from fournee.training.sampling.sampler import check_sampler, generate
from fournee.training.sampling.trial import SamplerTrial
from fournee.training.settings.model import LoraSettings
from tests.tiny import tiny_tokenizer
from tests.training.sampling.test_sampler import PROMPTS, greedy_alone, lively
from tests.training.sampling.test_scheduler import uneven


@pytest.fixture(scope="module")
def tokenizer():
    return tiny_tokenizer()


class Tape(TorchDispatchMode):
    """As in a CUDA graph, a replay runs the same operators on the same memory, and no Python."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator is not torch.ops.aten._local_scalar_dense.default, "a sync"
        self.calls.append((operator, args, kwargs or {}, result := operator(*args, **kwargs or {})))
        return result

    def replay(self):
        for operator, args, kwargs, result in self.calls:
            if not operator.is_view or operator is torch.ops.aten.to.dtype:
                again = operator(*args, **kwargs)
                for old, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                    old.copy_(new)


class Tapes:
    failure = None

    def __init__(self, device):
        self.tapes = {}

    def run(self, shape, step):
        if shape in self.tapes:
            self.tapes[shape][0].replay()
        else:
            with Tape() as tape:
                self.tapes[shape] = tape, step()
        return self.tapes[shape][1]

    def close(self):
        self.tapes.clear()


def varlen_attn(q, keys, values, offsets, _, max_q, max_k, *, seqused_k, block_table, **options):
    """What torch documents of its paged kernel, which needs a GPU."""
    assert offsets.tolist() == list(range(len(q) + 1)) and max_q == 1 and options["enable_gqa"]
    assert seqused_k.dtype == block_table.dtype == offsets.dtype == torch.int32
    assert 1 <= seqused_k.min() <= seqused_k.max() <= max_k
    left, outputs = options["window_size"][0], []
    for query, length, blocks in zip(q, seqused_k.tolist(), block_table, strict=True):
        seen = slice(max(0, length - 1 - left) if left >= 0 else 0, length)
        k, v = (x[blocks].flatten(0, 1)[seen].transpose(0, 1) for x in (keys, values))
        attend = torch.nn.functional.scaled_dot_product_attention
        outputs.append(attend(query[:, None], k, v, scale=options["scale"], enable_gqa=True)[:, 0])
    return torch.stack(outputs)


def on_path(model, **changes):
    return {"trial": SamplerTrial(replace(check_sampler(model).path, **changes))}


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
def test_replayed_steps_give_the_answers_of_eager_ones(family, tokenizer, monkeypatch):
    model = lively(family, max_position_embeddings=64, pad_token_id=None)  # answers reach 64
    eager = uneven(model, tokenizer, 7)
    monkeypatch.setattr(decoder, "CudaGraphs", Tapes)
    replayed = on_path(model, kernel=paged_attention.gathered, cuda_graphs=True)
    assert uneven(model, tokenizer, 7, **replayed) == eager
    long = uneven(model, tokenizer, 15, stops=[2])
    monkeypatch.setattr(sampler, "CPU_KV_CACHE_BYTES", 2**17)  # so that some are preempted
    assert uneven(model, tokenizer, 15, stops=[2], **replayed) == long


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_the_flash_kernel_is_asked_for_the_right_tokens(family, tokenizer, monkeypatch):
    model = lively(family)
    monkeypatch.setattr(paged_attention, "varlen_attn", varlen_attn)
    monkeypatch.setattr(decoder, "torch_varlen", decoder.per_sample)
    flash = on_path(model, kernel=paged_attention.flash)
    assert uneven(model, tokenizer, 7, **flash) == uneven(model, tokenizer, 7)


def test_an_adapter_s_token_rows_are_merged_anew_for_each_call(tokenizer):
    base, lora = lively(), LoraSettings(rank=2)
    model = add_adapter(base, lora, choose_targets(base, lora, [44, 200])).eval()
    before = generate(model, tokenizer, PROMPTS, 6)
    for name, weight in model.named_parameters():
        if "trainable_tokens_delta" in name:
            weight.data.neg_()
    after = generate(model, tokenizer, PROMPTS, 6)
    assert after != before
    assert [answer.ids for answer in after] == [greedy_alone(model, p, 6) for p in PROMPTS]
