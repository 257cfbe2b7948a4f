"""Tiny models that see, with their families' own templates and processors, and rows for them."""

import json
import random
from types import SimpleNamespace

import numpy as np
from PIL import Image, ImageDraw

from tests.tiny import train_tokenizer

COLOURS = ("red", "green", "blue")
QUESTIONS = ("what colour is it?", "is it red?", "name the colour", "is it blue?")


def _template(image, takes_strings=True):
    text = "{% if m['content'] is string %}{{ m['content'] }}{% else %}" * takes_strings
    return (
        "{% for m in messages %}<|im_start|>{{ m['role'] }}\n" + text
        + "{% for part in m['content'] %}{% if part['type'] == 'image' %}" + image
        + "{% elif part['type'] == 'text' %}{{ part['text'] }}{% endif %}{% endfor %}"
        + "{% endif %}" * takes_strings + "<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )  # fmt: skip


_SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
_SIGLIP = _SIZES | {"num_attention_heads": 4, "image_size": 16, "patch_size": 4}
_TEXT = _SIZES | {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}
_TEXT |= {"vocab_size": 384, "max_position_embeddings": 512, "head_dim": 8}
_TEXT |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_QWEN_TOKENS = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
_QWEN_TOKENS |= {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}
_QWEN_TOWER = {"depth": 2, "num_heads": 4, "patch_size": 4, "hidden_size": 32}
_QWEN3_TOWER = _QWEN_TOWER | {"intermediate_size": 64, "out_hidden_size": 32}
_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}


def _qwen(processor, tower, **text):
    return {
        "tokens": _QWEN_TOKENS,
        "template": _template("<|vision_start|><|image_pad|><|vision_end|>"),
        "config": {
            "vision_config": tower,
            "text_config": _TEXT | {"rope_parameters": _ROPE} | text,
        },
        "processor": {"processor_class": processor},
        "images": {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4}
        | {"size": {"shortest_edge": 64, "longest_edge": 4096}},
    }


def _tiled(name):
    tiles = {f"tile_{r}_{c}_token": f"<row_{r}_col_{c}>" for r in (1, 2) for c in (1, 2)}
    return {
        "tokens": {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>"}
        | {"global_image_token": "<global-img>", "end_of_utterance_token": "<end_of_utterance>"}
        | tiles,
        "template": _template("<image>"),
        "config": {"vision_config": _SIGLIP, "scale_factor": 2, "pad_token_id": 0}
        | {"text_config": _TEXT | {"model_type": "llama"}},
        "processor": {"processor_class": f"{name}Processor", "image_seq_len": 4},
        "images": {"image_processor_type": f"{name}ImageProcessor", "size": {"longest_edge": 64}}
        | {"max_image_size": {"longest_edge": 16}},
    }


FAMILIES = {
    "idefics3": _tiled("Idefics3"),
    "smolvlm": _tiled("SmolVLM"),
    "gemma3": {
        "tokens": {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>"}
        | {"eoi_token": "<end_of_image>"},
        "template": _template("<start_of_image>"),
        "config": {"vision_config": _SIGLIP, "mm_tokens_per_image": 16}
        | {
            "text_config": _TEXT
            | {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
        },
        "processor": {"processor_class": "Gemma3Processor", "image_seq_length": 16},
        "images": {"image_processor_type": "Gemma3ImageProcessor"}
        | {"size": {"height": 16, "width": 16}},
    },
    "llava": {
        "tokens": {"image_token": "<image>"},
        "template": _template("<image>", takes_strings=False),
        "config": {"vision_config": _SIGLIP | {"model_type": "clip_vision_model"}}
        | {"text_config": _TEXT | {"model_type": "llama"}},
        "processor": {"processor_class": "LlavaProcessor", "patch_size": 4}
        | {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1},
        "images": {"image_processor_type": "CLIPImageProcessor", "size": {"shortest_edge": 16}}
        | {"crop_size": {"height": 16, "width": 16}},
    },
    "qwen2_vl": _qwen("Qwen2VLProcessor", _QWEN_TOWER | {"embed_dim": 32}),
    "qwen2_5_vl": _qwen(
        "Qwen2_5_VLProcessor", _QWEN3_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]}
    ),
    "qwen3_vl": _qwen(
        "Qwen3VLProcessor",
        _QWEN3_TOWER | {"deepstack_visual_indexes": [0], "num_position_embeddings": 16},
    ),
    "qwen3_5": _qwen(
        "Qwen3VLProcessor",
        _QWEN3_TOWER | {"num_position_embeddings": 16},
        layer_types=["linear_attention", "full_attention"],
        rope_parameters=_ROPE | {"partial_rotary_factor": 1.0},
        **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 8),
        **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
    ),
}


def save_tiny_vision_model(folder, family="idefics3", **changes):
    import torch
    from transformers import AutoConfig, AutoModelForMultimodalLM, PreTrainedTokenizerFast

    spec = FAMILIES[family] | changes
    plain = train_tokenizer([*QUESTIONS, *COLOURS, "user assistant yes no"] * 2, 300)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=plain.backend_tokenizer,
        **plain.special_tokens_map,
        extra_special_tokens=spec["tokens"],
        chat_template=spec["template"],
    )
    ids = {f"{name}_id": getattr(tokenizer, f"{name}_id") for name in spec["tokens"]}
    config = AutoConfig.for_model(family, **json.loads(json.dumps(spec["config"])))
    for name, number in ids.items():
        if hasattr(config, name):
            setattr(config, name, number)
    torch.manual_seed(0)
    model = AutoModelForMultimodalLM.from_config(config)
    for weight in model.parameters():  # Gemma's projector starts at zero, and would hide a mistake
        if weight.ndim == 2 and not weight.any():
            torch.nn.init.normal_(weight, std=0.1)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    for name, content in (("processor", spec["processor"]), ("preprocessor", spec["images"])):
        (folder / f"{name}_config.json").write_text(json.dumps(content))
    return folder


def plain_processor(folder, monkeypatch):
    """The model's own processor. Video needs torchvision and num2words, so it is left out."""
    import transformers

    name = json.loads((folder / "processor_config.json").read_text())["processor_class"]
    own = getattr(transformers, name)
    monkeypatch.setattr(
        own, "get_attributes", classmethod(lambda _: ["image_processor", "tokenizer"])
    )
    if name != "SmolVLMProcessor":
        return own.from_pretrained(folder)
    monkeypatch.setattr(own, "video_processor", SimpleNamespace(num_frames=1, fps=1), raising=False)
    monkeypatch.setitem(own.__init__.__globals__, "num2words", str)
    monkeypatch.setattr(own.__init__, "__defaults__", (None, *own.__init__.__defaults__))
    return own.from_pretrained(folder)


def picture(number, size=(16, 16)):
    """A square of one of the COLOURS, on noise."""
    noise = np.random.default_rng(number).integers(96, 160, (size[1], size[0], 3), np.uint8)
    image = Image.fromarray(noise)
    left = random.Random(number).randrange(size[0] // 4)
    ImageDraw.Draw(image).rectangle(
        (left, 2, left + size[0] * 2 // 3, size[1] - 3), COLOURS[number % 3]
    )
    return image


def write_questions(folder, pictures=12):
    """questions.jsonl, with four questions on each picture."""
    (folder / "images").mkdir(parents=True, exist_ok=True)
    rows = []
    for number in range(pictures):
        picture(number).save(folder / f"images/{number}.png")
        colour = COLOURS[number % 3]
        for question in QUESTIONS:
            is_asked = "yes" if colour in question else "no"
            answer = is_asked if question.startswith("is") else colour
            rows.append({"image": f"images/{number}.png", "question": question, "answer": answer})
    path = folder / "questions.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
