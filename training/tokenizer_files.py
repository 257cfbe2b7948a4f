"""The tokenizer that a model's own files describe."""

from pathlib import Path
from typing import Any


def read_tokenizer(name: str | Path, revision: str | None = None) -> Any:
    """Load a tokenizer exactly as its tokenizer.json describes it.

    A model family's class rebuilds the tokenizer from the vocabulary alone, and so can split text
    differently from pretraining: SmolLM2 loses its rule for digits. Where transformers overrides
    the class that the files name, its choice stands, as it will make the same one for the export.
    """
    from transformers import AutoTokenizer, TokenizersBackend
    from transformers.models.auto.tokenization_auto import get_tokenizer_config
    from transformers.utils.hub import cached_file

    auto: Any = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
    if type(auto) is TokenizersBackend or not isinstance(auto, TokenizersBackend):
        return auto
    named = get_tokenizer_config(name, revision=revision).get("tokenizer_class")
    if named and named.removesuffix("Fast") != type(auto).__name__:
        return auto
    try:
        cached_file(name, "tokenizer.json", revision=revision)
    except OSError:
        return auto
    # The class still knows the special tokens that older files leave out.
    options: dict[str, Any] = {"revision": revision, **auto.special_tokens_map}
    return TokenizersBackend.from_pretrained(name, **options)
