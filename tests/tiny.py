"""Real models, a real tokenizer and chat data, all small enough to train in a second."""

import json
import random

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WORDS = ["pain", "four", "farine", "levain", "croûte", "mie", "sel", "eau", "pâte", "blé"]
VOCABULARY = 320

_DECODER = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
FAMILIES = {
    "llama": _DECODER,
    "smollm3": _DECODER | {"no_rope_layer_interval": 2},
    "qwen2": _DECODER,
    "qwen3": _DECODER | {"head_dim": 8},
    "mistral": _DECODER | {"sliding_window": 5},
    "gemma2": _DECODER
    | {
        "head_dim": 8,
        "sliding_window": 5,
        "attn_logit_softcapping": 0.05,
        "final_logit_softcapping": 0.5,
        "query_pre_attn_scalar": 1,
    },
    "opt": {
        "hidden_size": 32,
        "word_embed_proj_dim": 32,
        "ffn_dim": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "dropout": 0.0,
    },
    "gpt2": {
        "n_embd": 32,
        "n_layer": 2,
        "n_head": 4,
        "attn_pdrop": 0.0,
        "embd_pdrop": 0.0,
        "resid_pdrop": 0.0,
    },
}


def chats(rows=120):
    """Questions that are all different, with answers that a tiny model can learn."""
    draw = random.Random(0)
    for number in range(rows):
        words = " ".join(draw.choices(WORDS, k=draw.randint(1, 8)))
        yield [
            {"role": "user", "content": f"Répète {number}: {words}"},
            {"role": "assistant", "content": f"Voici: {words}."},
        ]


def write_chats(path, rows=120):
    lines = (json.dumps({"messages": chat}, ensure_ascii=False) + "\n" for chat in chats(rows))
    path.write_text("".join(lines), encoding="utf-8")
    return path


def tiny_tokenizer(chat_template=CHATML):
    texts = (f"{turn['role']}\n{turn['content']}" for chat in chats() for turn in chat)
    return train_tokenizer(texts, VOCABULARY, chat_template)


def train_tokenizer(texts, vocabulary, chat_template=CHATML):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocabulary,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator(texts, trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=bpe,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=chat_template,
    )


def tiny_model(family="llama", **changes):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    shared = {"vocab_size": VOCABULARY, "max_position_embeddings": 256}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = AutoConfig.for_model(
        family, **shared | tokens | FAMILIES.get(family, _DECODER) | changes
    )
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config)


def save_tiny_model(folder, family="llama"):
    tiny_model(family).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def write_pairs(path):
    rows = (
        {
            "prompt": chat[-2]["content"],
            "chosen": chat[-1]["content"],
            "rejected": "No. " * (1 + n % 5),
        }
        for n, chat in enumerate(chats())
    )
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {"source": path.name}
