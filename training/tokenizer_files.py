"""The tokenizer that a model's own files describe."""

from pathlib import Path
from typing import Any


def read_tokenizer(name: str | Path, revision: str | None = None) -> Any:
    """A family's class rebuilds the tokenizer from the vocabulary alone, and so can split text in
    another way than tokenizer.json says and the model learnt: SmolLM2 loses its rule for digits.

    Where transformers overrules the class that the files name, its choice stands, as it will make
    the same one for the export.
    """
    from transformers import AutoTokenizer, TokenizersBackend
    from transformers.models.auto.tokenization_auto import get_tokenizer_config
    from transformers.utils.hub import cached_file

    usual: Any = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
    if type(usual) is TokenizersBackend or not isinstance(usual, TokenizersBackend):
        return usual
    named = get_tokenizer_config(name, revision=revision).get("tokenizer_class")
    if named and named.removesuffix("Fast") != type(usual).__name__:
        return usual
    try:
        cached_file(name, "tokenizer.json", revision=revision)
    except OSError:
        return usual
    # The class still knows the special tokens that older files leave out.
    options: dict[str, Any] = {"revision": revision, **usual.special_tokens_map}
    return TokenizersBackend.from_pretrained(name, **options)
