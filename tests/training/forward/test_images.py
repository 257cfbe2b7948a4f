"""Tokens, losses, gradients and answers equal those of plain transformers, a sample at a time."""

import json

import numpy as np
import pytest
import torch

from fournee.training.data.library import load_tokens
from fournee.training.data.tokens.tokenizer import load_tokenizer
from fournee.training.forward import image_features
from fournee.training.forward.fast_path import choose_path
from fournee.training.forward.language_model import LanguageModelWithLoss
from fournee.training.images import processor, store
from fournee.training.models.export import save
from fournee.training.models.loading import open_model
from fournee.training.optim.precision import Precision
from fournee.training.sampling.sampler import generate
from tests.tiny_vision import FAMILIES, picture, plain_processor, save_tiny_vision_model

SIZES = [(32, 24), (16, 32), (24, 24)]
# A number is an image. Rows share one, repeat one, have several, and have none.
CHATS = [
    [[0, "what colour is it?"], "red"],
    [[0, "is it red?"], "yes"],
    [[1, "is it red?"], "no"],
    [["name the colour"], "blue"],
    [["is it ", 2, 2, " or ", 0], "red", [1, "is it blue?"], "no"],
    [[0, "what colour is it?"], "green", ["name the colour", 2]],
    [[1], "green"],
]


def messages(chat, image):
    def part(one):
        if isinstance(one, str):
            return {"type": "text", "text": one}
        return {"type": "image", "image": image(one)}

    return [
        {"role": "assistant", "content": [part(turn)]}
        if isinstance(turn, str)
        else {"role": "user", "content": list(map(part, turn))}
        for turn in chat
    ]


@pytest.fixture(scope="module", params=FAMILIES)
def prepared(request, tmp_path_factory):
    """A model as it is exported, its samples, and what its own processor makes of the chats."""
    folder = tmp_path_factory.mktemp(request.param)
    base = save_tiny_vision_model(folder / "base", request.param)
    for number, size in enumerate(SIZES):
        picture(number, size).save(folder / f"{number}.png")
    rows = ({"messages": messages(chat, "{}.png".format)} for chat in CHATS)
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    tokenizer, sizes = load_tokenizer(base), {"validation_size": 0, "test_size": 0}
    samples = list(load_tokens(folder / "rows.jsonl", tokenizer, cache=folder, **sizes).train)
    save(open_model(base, "cpu"), tokenizer, folder / "export")
    with pytest.MonkeyPatch.context() as patch:
        own = plain_processor(folder / "export", patch)

        def inputs(chat, **options):
            turns = messages(chat, lambda number: picture(number, SIZES[number]))
            images = [p["image"] for turn in turns for p in turn["content"] if "image" in p]
            text = own.apply_chat_template(turns, tokenize=False, **options)
            return own(text=[text], images=[images] if images else None, return_tensors="pt")

        whole = [inputs(chat) for chat in CHATS]
        asking = [inputs(chat[:1], add_generation_prompt=True) for chat in CHATS]
    return folder / "export", tokenizer, samples, whole, asking


def test_every_family_that_is_taken_is_tested():
    assert FAMILIES.keys() == processor.FAMILIES.keys()


def test_the_tokens_are_those_of_the_exports_processor(prepared):
    _, tokenizer, samples, whole, _ = prepared
    token = processor.processor_of(tokenizer).token_id
    for sample, inputs in zip(samples, whole, strict=True):
        assert (
            np.where(sample.ids < 0, token, sample.ids).tolist() == inputs["input_ids"][0].tolist()
        )
    assert tokenizer.decode(samples[4].ids[samples[4].mask]) == "red<|im_end|>no<|im_end|>"


@pytest.mark.parametrize(("packed", "tower"), [(True, False), (True, True), (False, False)])
def test_losses_and_gradients_are_those_of_plain_transformers(prepared, packed, tower):
    folder, _, samples, whole, _ = prepared
    model = open_model(folder, "cpu")
    if tower:
        model.requires_grad_()
    expected = 0.0
    for sample, inputs in zip(samples, whole, strict=True):
        logits, targets = model(**inputs).logits[0, :-1], torch.from_numpy(sample.mask[1:])
        labels = inputs["input_ids"][0, 1:][targets]
        loss = torch.nn.functional.cross_entropy(logits[targets], labels, reduction="sum")
        loss.backward()
        expected += loss.item()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()

    module, precision = LanguageModelWithLoss(model), Precision.choose("fp32", torch.device("cpu"))
    choose_path(module, [s.without_images() for s in samples[:2]], precision, packed=packed)
    batch = module.collate(samples)
    with module.train().patched():
        (found := module(batch).summed).backward()

    if packed and model.config.model_type != "qwen3_5":  # its convolutions would mix samples
        assert module.padded_because is None
        images_once = sum(len(np.unique(np.flatnonzero(s.ids < 0))) for s in samples[1:2])
        assert batch.tokens < sum(len(s.ids) for s in samples) - 2 * images_once
    assert found.item() == pytest.approx(expected, rel=1e-5)
    assert any("vis" in name for name in gradients) == tower
    typical = np.median([gradient.norm() for gradient in gradients.values()])
    for name, own in gradients.items():
        gap = (model.get_parameter(name).grad - own).norm()
        assert gap <= 1e-3 * max(own.norm(), typical), name


def test_answers_are_those_of_plain_transformers(prepared):
    folder, tokenizer, samples, _, asking = prepared
    model = open_model(folder, "cpu")
    prompts = [sample.ids[: sample.mask.argmax()].tolist() for sample in samples]
    for answer, inputs in zip(generate(model, tokenizer, prompts, 4), asking, strict=True):
        own = model.generate(**inputs, max_new_tokens=4, do_sample=False)
        own = own[0, inputs["input_ids"].shape[1] :].tolist()
        assert answer.ids + [tokenizer.eos_token_id] * answer.stopped == own


@pytest.mark.parametrize("prepared", ["idefics3"], indirect=True)
def test_a_frozen_tower_encodes_an_image_once_and_another_tower_again(
    prepared, monkeypatch, tmp_path
):
    folder, _, samples, _, _ = prepared
    encoded, encode = [], image_features._encode
    monkeypatch.setattr(image_features, "_encode", lambda *a: encoded.append(1) or encode(*a))
    monkeypatch.setattr(store, "_features_folder", tmp_path)

    def loss(model):
        module = LanguageModelWithLoss(model)
        return module(module.collate(samples)).summed.item()

    first = loss(open_model(folder, "cpu"))
    assert (loss(open_model(folder, "cpu")), len(encoded)) == (first, len(SIZES))

    next(tmp_path.glob("*/*")).write_bytes(b"damaged")
    assert (loss(open_model(folder, "cpu")), len(encoded)) == (first, len(SIZES) + 1)

    other = open_model(folder, "cpu")
    next(other.model.connector.parameters()).mul_(2)
    assert loss(other) != first
    assert len(encoded) == 2 * len(SIZES) + 1
