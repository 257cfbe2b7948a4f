"""Tiny published models, and the way from one to its export."""

import torch
from transformers import AutoModelForCausalLM, AutoModelForMultimodalLM

from benchmarks.families.shrinking import tiny_config
from fournee.training.models.export import export_trained
from fournee.training.models.loading import build_trainable
from fournee.training.settings.model import ModelSettings
from tests.engines import random_samples
from tests.tiny import FAMILIES, tiny_model, tiny_tokenizer

CPU = torch.device("cpu")
IDS = torch.arange(3, 23)[None]
TOKENIZER = tiny_tokenizer()


def tiny(family, **changes):
    if family in FAMILIES:
        return tiny_model(family, **changes)
    config = tiny_config(family)
    config.get_text_config().update(changes)
    auto = AutoModelForCausalLM if config.get_text_config() is config else AutoModelForMultimodalLM
    torch.manual_seed(0)
    return auto.from_config(config, dtype=torch.float32)


def publish(folder, family="llama", **changes):
    model = tiny(family, **changes) if isinstance(family, str) else family
    model.save_pretrained(folder / "base")
    TOKENIZER.save_pretrained(folder / "base")
    return str(folder / "base")


def trainable(base, tokenizer=TOKENIZER, resumed=None, dtype=torch.float32, **model):
    settings = ModelSettings(name=base, **model)
    return build_trainable(settings, tokenizer, 64, 0, CPU, dtype, resumed), settings


def trained_names(model):
    return {name for name, parameter in model.named_parameters() if parameter.requires_grad}


@torch.no_grad()
def disturb(model):
    """Stands for training, and moves every trained weight further than a few steps would."""
    torch.manual_seed(1)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter += 0.03 * torch.randn_like(parameter)
    return model.eval()


def export(model, settings, folder, tokenizer=TOKENIZER, dtype=torch.float32, device=CPU):
    samples = random_samples(4)
    export_trained(model, tokenizer, settings, folder, dtype=dtype, device=device, samples=samples)
    return folder
