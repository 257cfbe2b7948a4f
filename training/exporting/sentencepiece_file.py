"""SentencePiece's tokenizer.model, rebuilt from tokenizer.json.

transformers 5 no longer saves that file. Without it llama.cpp's converter refuses Gemma, and gives
the pieces of Llama 2 and Mistral equal scores, so that text is cut into other tokens.
"""

import json
import re
from typing import Any


def sentencepiece_file(tokenizer: Any) -> bytes | None:
    """None for a tokenizer of another kind."""
    from sentencepiece import sentencepiece_model_pb2

    bpe = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    if bpe["type"] != "BPE" or not bpe["byte_fallback"] or not tokenizer.unk_token:
        return None
    # SentencePiece joins the pair whose piece scores highest, and BPE the one whose merge is first.
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(bpe["merges"])))}
    schema: Any = sentencepiece_model_pb2
    model = schema.ModelProto(trainer_spec={"model_type": "BPE", "byte_fallback": True})
    added = tokenizer.added_tokens_decoder
    for number, piece in enumerate(tokenizer.convert_ids_to_tokens(range(len(tokenizer)))):
        if piece == tokenizer.unk_token:
            kind = "UNKNOWN"
        elif re.fullmatch("<0x[0-9A-F]{2}>", piece):
            kind = "BYTE"
        else:
            kind = "CONTROL" if number in added and added[number].special else "NORMAL"
        model.pieces.add(piece=piece, score=-ranks.get(piece, len(bpe["merges"])), type=kind)
    return model.SerializeToString()
