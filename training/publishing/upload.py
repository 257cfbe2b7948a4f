"""An export and its card, published in one commit."""

from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

from ..hub import hub_errors
from ..stored import StoredRecord
from .access import open_repo

_CARD = "README.md"
# What an earlier push may have left that transformers would load along with the new files.
_MODEL_FILES = (
    "model*.safetensors*",
    "pytorch_model*",
    "adapter_*",
    "config.json",
    "generation_config.json",
    "chat_template.*",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
)


class Receipt(StoredRecord):
    """push.json."""

    pushed: bool
    repo: str | None = None
    commit: str | None = None
    url: str | None = None


def publish(folder: Path, card: str, repo: str, private: bool, message: str) -> Receipt:
    present = open_repo(repo, private)
    files: dict[str, Path | bytes] = {
        path.relative_to(folder).as_posix(): path
        for path in sorted(folder.rglob("*"))
        if path.is_file()
    }
    files[_CARD] = card.encode()
    operations = [
        *(CommitOperationDelete(name) for name in present if _is_left_over(name, files)),
        *(CommitOperationAdd(name, content) for name, content in files.items()),
    ]
    api = HfApi()
    with hub_errors(f"The upload to {repo}"):
        commit = api.create_commit(repo, operations, commit_message=message)
    return Receipt(pushed=True, repo=repo, commit=commit.oid, url=f"{api.endpoint}/{repo}")


def _is_left_over(name: str, files: dict[str, Path | bytes]) -> bool:
    of_a_model = "/" not in name and any(fnmatch(name, pattern) for pattern in _MODEL_FILES)
    return of_a_model and name not in files
