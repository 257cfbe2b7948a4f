import pytest
import torch

from fournee.training.fastpath import attention
from fournee.training.fastpath.packing import pack
from tests.engines import random_samples


def documented(
    q, k, v, starts, _starts, longest, _longest, *, scale, window_size, enable_gqa=False
):
    """PyTorch's variable-length kernel needs CUDA, so its documented meaning is spelled out."""
    assert enable_gqa or q.shape == k.shape
    sample = torch.bucketize(torch.arange(len(q)), starts, right=True)
    back = torch.arange(len(q))[:, None] - torch.arange(len(q))
    left = longest if window_size[0] < 0 else window_size[0]
    visible = (sample[:, None] == sample) & (back <= left) & (-back <= window_size[1])
    return torch.nn.functional.scaled_dot_product_attention(
        *(x.transpose(0, 1) for x in (q, k, v)), visible, scale=scale, enable_gqa=enable_gqa
    ).transpose(0, 1)


@pytest.mark.parametrize("takes_groups", [True, False])
@pytest.mark.parametrize("window", [None, 5])
def test_the_arguments_of_the_varlen_kernel_mean_what_we_need(window, takes_groups, monkeypatch):
    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", documented)
    monkeypatch.setattr(attention, "_VARLEN_TAKES_GROUPS", takes_groups)
    bounds = pack(list(random_samples(3)), share_prefix=False).boundaries
    q, k, v = (torch.randn(int(bounds.lengths.sum()), heads, 8) for heads in (4, 2, 2))
    given = (q, k, v, bounds, attention.Options(0.3, window, None, 0.0))
    torch.testing.assert_close(attention.torch_varlen(*given), attention.per_sample(*given))


@pytest.mark.parametrize(("window", "cap"), [(None, None), (5, None), (5, 0.5)])
def test_the_compilers_operator_has_the_gradients_of_the_loop(window, cap):
    bounds = pack(list(random_samples(3)), share_prefix=False).boundaries
    qkv = [torch.randn(int(bounds.lengths.sum()), n, 8, requires_grad=True) for n in (4, 2, 2)]
    outputs = (
        torch.ops.fournee.attention(*qkv, torch.from_numpy(bounds.starts), 0.3, window, cap),
        attention.per_sample(*qkv, bounds, attention.Options(0.3, window, cap, 0.0)),
    )
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), qkv) for each in outputs))
