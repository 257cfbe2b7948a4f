"""The shipped presets describe the models and recipes that they are named after."""

from pathlib import Path

import pytest

from fournee.tasks.config.params import Params
from fournee.training.models.configs import config_of
from fournee.training.models.shape import shape_of

PARAMS = Params.read(Path(__file__).parents[3])


def shape(name):
    preset = PARAMS.load(name)
    return shape_of(preset.model, preset.tokenizer.vocab_size, preset.data.max_length)


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("galactica-125m", 0.125),
        ("galactica-1.3b", 1.315),
        ("galactica-6.7b", 6.657),
        ("mistral-7b", 7.242),
        ("llama2-7b", 6.738),
    ],
)
def test_parameters_are_counted_without_allocating_them(name, billions):
    assert shape(name).parameters / 1e9 == pytest.approx(billions, abs=0.001)


def test_depth_ten_has_nanochats_size_and_work():
    d10 = shape("d10")
    assert (d10.width, d10.layers) == (640, 10)
    assert d10.matrix_parameters == pytest.approx(70.1e6, rel=1e-3)
    assert d10.flops_per_token(2048) == pytest.approx(5.78e8, rel=1e-3)


def test_mistral_has_its_window_and_theta():
    config = config_of(PARAMS.load("mistral-7b").model, 32000, 2048)
    assert (config.sliding_window, config.rope_parameters["rope_theta"]) == (512, 1e4)


def test_only_the_demo_is_built_by_default_and_every_preset_is_valid():
    presets = {name: PARAMS.load(name) for name in PARAMS.presets}
    assert list(PARAMS.experiments) == ["demo"]
    assert presets["multi-pass"].data == presets["large-batch"].data
    assert presets["llama2-7b"].train.betas == (0.9, 0.95)
