import pytest
import torch

from fournee.training.data.store import write_store
from fournee.training.forward import attention, fast_path
from fournee.training.forward.packing import pack
from tests.training.forward.references import assert_matches_reference, lively, tree_samples


def documented(
    q, k, v, starts, key_starts, _longest, longest, *, scale, window_size, enable_gqa=False
):
    """PyTorch's variable-length kernel needs CUDA, so its documented meaning is spelled out:
    a sample's last query is level with its last key."""
    assert enable_gqa or q.shape[1] == k.shape[1]
    (own, left_q), (other, left_k) = (to_the_end(each) for each in (starts, key_starts))
    back = left_k - left_q[:, None]
    reach = longest if window_size[0] < 0 else window_size[0]
    visible = (own[:, None] == other) & (back <= reach) & (-back <= window_size[1])
    return torch.nn.functional.scaled_dot_product_attention(
        *(x.transpose(0, 1) for x in (q, k, v)), visible, scale=scale, enable_gqa=enable_gqa
    ).transpose(0, 1)


def to_the_end(starts):
    """Each token's sample, and how far it is from that sample's end."""
    tokens = torch.arange(int(starts[-1]))
    sample = torch.bucketize(tokens, starts, right=True)
    return sample, starts[sample] - tokens


@pytest.mark.parametrize("takes_groups", [True, False])
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_tree_in_the_cuda_kernels_form_has_the_padded_gradients(
    family, takes_groups, tmp_path, monkeypatch
):
    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", documented)
    monkeypatch.setattr(attention, "_VARLEN_TAKES_GROUPS", takes_groups)
    monkeypatch.setattr(fast_path, "kernels_for", lambda *_: {"flash": attention.torch_varlen})
    store = write_store(tmp_path, tree_samples(), "chat", 64)
    model = lively(family, **{"sliding_window": 9} if family == "mistral" else {})
    method = assert_matches_reference(model, store, {"device": "cpu"})
    assert (method.attention, method.fallbacks) == ("flash", [])


@pytest.mark.parametrize(("window", "cap"), [(None, None), (5, None), (5, 0.5)])
def test_the_compilers_operator_has_the_gradients_of_the_loop(window, cap):
    bounds = pack(tree_samples(), share_prefix=True).boundaries
    queries, keys = bounds.starts[:, -1]
    shapes = (queries, 4, 8), (keys, 2, 8), (keys, 2, 8)
    qkv = [torch.randn(shape, requires_grad=True) for shape in shapes]
    outputs = (
        torch.ops.fournee.attention(*qkv, torch.from_numpy(bounds.starts), 0.3, window, cap),
        attention.per_sample(*qkv, bounds, attention.Options(0.3, window, cap, 0.0)),
    )
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), qkv) for each in outputs))
