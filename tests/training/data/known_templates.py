"""Chat templates with the habits of the well-known families, and tokenizers that carry them."""

import copy
from functools import cache

from tests.tiny import CHATML, tiny_tokenizer

_PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"

# name: (template, the token that ends an answer)
TEMPLATES = {
    "chatml": (CHATML, "<|im_end|>"),
    "markers": (
        "{% for m in messages %}<|im_start|>{{ m.role + '\n' }}{% if m.role == 'assistant' %}"
        "{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
        "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\n' }}{% endfor %}" + _PROMPT,
        "<|im_end|>",
    ),
    "dated headers": (
        "{{ bos_token }}Today is {{ strftime_now('%d %b %Y') }}.<|eot|>{% for m in messages %}"
        "<|head|>{{ m.role }}\n\n{{ m.content | trim }}<|eot|>{% endfor %}"
        "{% if add_generation_prompt %}<|head|>assistant\n\n{% endif %}",
        "<|eot|>",
    ),
    "brackets": (
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}"
        "[INST] {{ m.content | trim }} [/INST]{% elif m.role == 'assistant' %}"
        "{{ m.content | trim }}{{ eos_token }}{% endif %}{% endfor %}",
        "</s>",
    ),
    "alternating": (
        "{% for m in messages %}{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}"
        "{{ raise_exception('Roles must alternate') }}{% endif %}"
        "<|head|>{{ 'user' if m.role == 'user' else 'model' }}\n{{ m.content | trim }}<|eot|>\n"
        "{% endfor %}{% if add_generation_prompt %}<|head|>model\n{% endif %}",
        "<|eot|>",
    ),
    "calls and thoughts": (
        "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role + '\n' }}"
        "{% if loop.last and m.reasoning_content %}<think>{{ m.reasoning_content }}</think>"
        "{% endif %}{{ m.content }}{% for call in m.tool_calls or [] %}"
        "<call>{{ call.function.name }}{{ call.function.arguments | tojson }}</call>{% endfor %}"
        "<|im_end|>\n{% endfor %}" + _PROMPT,
        "<|im_end|>",
    ),
    "none": (None, "</s>"),
}
ENDLESS = (
    "{% for m in messages %}<|head|>{{ m.role }}:{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}<|head|>assistant:{% endif %}"
)
OPTIONAL_THINKING = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\n' }}"
    "{% if m.role == 'assistant' and enable_thinking is false %}<think></think>{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)


def tokenizer_with(template):
    """Byte-level. It adds BOS by itself, and has no padding token but its EOS."""
    tokenizer = copy.deepcopy(_base())
    tokenizer.chat_template = template
    return tokenizer


@cache
def _base():
    from tokenizers import processors

    tokenizer = tiny_tokenizer(None)
    more = ["<|im_end|>", "<|head|>", "<|eot|>"]
    tokenizer.add_special_tokens(
        {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>", "extra_special_tokens": more}
    )
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", tokenizer.bos_token_id)]
    )
    return tokenizer


def sentencepiece_with(template):
    """In Llama 2's manner: a mark for spaces, one before each text, and bytes as a fallback."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁ab", "▁a"]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    bpe = Tokenizer(models.BPE(vocabulary, [("▁", "a")], unk_token="<unk>", byte_fallback=True))
    bpe.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    bpe.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    special = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return PreTrainedTokenizerFast(tokenizer_object=bpe, chat_template=template, **special)
