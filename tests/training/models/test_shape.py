"""The planner's counts, against torch's count of the products and against published sizes."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from fournee.training import ModelShape
from fournee.training.models.shape import shape_of
from fournee.training.settings.model import ModelSettings
from tests.training.models.bases import IDS, tiny


@pytest.mark.parametrize(
    "family", ["llama", "gemma3", "gemma4_text", "mixtral", "qwen2_moe", "deepseek_v3"]
)
def test_the_work_is_what_torch_counts(family):
    model = tiny(family)
    model.set_attn_implementation("eager")
    model.set_experts_implementation("eager")
    ids = IDS[:, :8]  # no longer than a window, which eager attention does not exploit
    with FlopCounterMode(display=False) as counter:
        model(input_ids=ids, use_cache=False).logits.sum().backward()
    counted = ModelShape.of(model).flops_per_token(8) * 8
    assert counted == pytest.approx(counter.get_total_flops(), rel=0.01)


def test_each_layer_has_its_own_heads_and_window():
    model = tiny("gemma4_text", per_layer_config=None)
    config = type(model.config).from_dict(
        model.config.to_dict() | {"per_layer_config": {2: {"head_dim": 32}}}
    )
    shape = ModelShape.of(type(model)(config))
    assert (shape.attention_widths, shape.windows) == ((64, 64, 128), (8, 8, None))


@pytest.mark.parametrize(("family", "attending"), [("qwen3_5", 1), ("jamba", 1), ("mamba2", 0)])
def test_state_space_layers_do_not_attend(family, attending):
    assert sum(map(bool, ModelShape.of(tiny(family)).attention_widths)) == attending


def test_towers_take_memory_and_no_work():
    with torch.device("meta"):
        whole, text = (ModelShape.of(tiny(family)) for family in ("gemma3", "gemma3_text"))
    assert whole.parameters > text.parameters
    assert (whole.body_flops, whole.layer_parameters) == (text.body_flops, text.layer_parameters)


def test_mixtral_has_its_published_total_and_active_sizes():
    shape = shape_of(ModelSettings(family="mixtral"))
    assert shape.parameters == pytest.approx(46.7e9, rel=0.002)
    assert shape.matrix_parameters + shape.vocab * shape.width == pytest.approx(12.9e9, rel=0.005)
    assert shape.layer_parameters == pytest.approx(46.4e9, rel=0.002)
    assert shape.ffn == 2 * 14336
