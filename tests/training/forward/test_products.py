import pytest
import torch
from torch import nn

from fournee.training.forward.cpu import products
from fournee.training.models.layers import swapped


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("rows", [1, 3, 64, 65])
def test_putting_the_weights_first_gives_the_same_product(monkeypatch, rows, bias):
    monkeypatch.setattr(products, "_is_amd", lambda: True)
    torch.manual_seed(0)
    linear, x = nn.Linear(8, 5, bias=bias), torch.randn(1, rows, 8)
    forwards = products.few_row_forwards(linear)
    assert list(forwards) == [linear]
    with torch.no_grad(), swapped(forwards):
        found = linear(x)
    torch.testing.assert_close(found, linear(x))
    assert found.is_contiguous()
