"""An export and its card, published in one commit."""

from collections.abc import Mapping
from json import JSONDecodeError
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

from ..disk.stored import StoredRecord
from ..errors import TransientError
from ..network.hub import hub_errors
from ..network.retries import with_retries
from .access import open_repo
from .files import is_model_file


class Receipt(StoredRecord):
    """push.json."""

    pushed: bool
    repo: str | None = None
    commit: str | None = None
    url: str | None = None


def publish(files: Mapping[str, Path | bytes], repo: str, private: bool, message: str) -> Receipt:
    """The Hub keeps what it has received, so after a break only the rest is sent."""
    api = HfApi()
    additions = [CommitOperationAdd(name, content) for name, content in files.items()]

    def commit() -> str:
        # What an earlier push left would be loaded with the new files, or in their place.
        left_over = sorted(set(filter(is_model_file, open_repo(repo, private))) - set(files))
        operations = [*map(CommitOperationDelete, left_over), *additions]
        try:
            with hub_errors(f"The upload to {repo}"):
                return api.create_commit(repo, operations, commit_message=message).oid
        except JSONDecodeError:  # the client reads the verdict on the card before its status
            raise TransientError(
                f"The upload to {repo}: the Hub answered with an error page. "
                "Run the same command again later."
            ) from None

    return Receipt(
        pushed=True, repo=repo, commit=with_retries(commit), url=f"{api.endpoint}/{repo}"
    )
