"""The Hugging Face Hub: pinned revisions, downloads, and errors that say what to do."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, Literal

from ..errors import FourneeError, TransientError, UserError
from ..settings.credentials import check_credentials

log = logging.getLogger(__name__)

Kind = Literal["model", "dataset"]
_TIMEOUT_SECONDS = 15
IDLE_TIMEOUT_SECONDS = 60  # for any other request; a commit takes the Hub some time
_LOG_IN = "set HF_TOKEN or run `hf auth login`"


def pin(repo_id: str, revision: str | None, kind: Kind) -> str:
    """The commit that `revision` (by default, main) names now. A commit needs no network."""
    if revision and re.fullmatch(r"[0-9a-f]{40}", revision):
        return revision
    from huggingface_hub import HfApi

    what = f"The {'data set' if kind == 'dataset' else kind} {repo_id}"
    try:
        with hub_errors(f"{what} at {revision}" if revision else what):
            info = HfApi().repo_info(
                repo_id, revision=revision, repo_type=kind, timeout=_TIMEOUT_SECONDS
            )
            if info.gated:  # anyone may see such a repository, so ask for the right to its files
                HfApi().auth_check(repo_id, repo_type=kind)
    except TransientError:
        if commit := _downloaded_commit(repo_id, revision or "main", kind):
            log.warning("The Hub cannot be reached, so %s stays as last downloaded.", repo_id)
            return commit
        raise
    if not info.sha:
        raise UserError(f"{what} has no commit. Upload its files first.")
    return info.sha


def download_model(repo_id: str, commit: str) -> None:
    """Fill the cache with the model's configuration and weights, for a machine with no network."""
    from huggingface_hub import errors, hf_hub_download, snapshot_download

    with hub_errors(f"The model {repo_id}"):
        with suppress(errors.EntryNotFoundError):  # the cache notes that there is none
            hf_hub_download(repo_id, "adapter_config.json", revision=commit)
        for weights in ("*.safetensors", "pytorch_model*.bin"):  # as transformers prefers them
            folder = snapshot_download(
                repo_id, revision=commit, allow_patterns=["*.json", weights], ignore_patterns="*/*"
            )
            if any(Path(folder).glob(weights)):
                return


def _downloaded_commit(repo_id: str, revision: str, kind: Kind) -> str | None:
    from huggingface_hub import constants

    folder = f"{kind}s--{repo_id.replace('/', '--')}"  # the cache's documented layout
    reference = Path(constants.HF_HUB_CACHE, folder, "refs", revision)
    return reference.read_text().strip() if reference.is_file() else None


@contextmanager
def hub_errors(what: str) -> Iterator[None]:
    """Explain a failure of the Hub. `what` names its subject, such as "The model org/name"."""
    check_credentials()
    _install_default_timeouts()
    try:
        yield
    except FourneeError:
        raise
    except Exception as error:
        # transformers and datasets wrap the client's errors in their own: try the innermost first.
        causes: list[BaseException] = [error]
        while causes[0].__cause__:
            causes.insert(0, causes[0].__cause__)
        for cause in causes:
            if explained := _explain(cause, what[:1].upper() + what[1:]):
                raise explained from error
        raise


@cache
def _install_default_timeouts() -> None:
    """The Hub's client has no timeout, and its calls pass None in place of any default."""
    from huggingface_hub import set_client_factory
    from huggingface_hub.utils._http import _GLOBAL_CLIENT_FACTORY as make_client

    def limit(request: Any) -> None:
        given = request.extensions.get("timeout", {})
        phases = ("connect", "write", "read", "pool")
        request.extensions["timeout"] = {
            key: given.get(key) or IDLE_TIMEOUT_SECONDS for key in phases
        }

    def make_limited_client() -> Any:
        client = make_client()
        client.event_hooks["request"].append(limit)
        return client

    set_client_factory(make_limited_client)


def _explain(error: BaseException, what: str) -> FourneeError | None:
    from huggingface_hub import constants, errors

    match error:
        case errors.HFValidationError():
            return UserError(f"{what} is neither a local path nor a Hub id. Check its spelling.")
        case errors.GatedRepoError():
            return UserError(f"{what} is gated. Accept its terms on the Hub, and {_LOG_IN}.")
        case errors.RepositoryNotFoundError():
            return UserError(
                f"{what} is not on the Hub. Check its spelling; if it is private, {_LOG_IN}."
            )
        case errors.RevisionNotFoundError():
            return UserError(f"{what}: the Hub has no such branch, tag or commit. Check revision.")
        case errors.HfHubHTTPError():
            return _explain_status(error.response.status_code, error.server_message, what)
        case errors.OfflineModeIsEnabled():
            return TransientError(f"{what} is not downloaded, and HF_HUB_OFFLINE is set. Unset it.")
    if isinstance(error, ConnectionError | TimeoutError | errors.LocalEntryNotFoundError) or any(
        kind.__name__ == "TransportError" for kind in type(error).__mro__
    ):
        return TransientError(
            f"{what}: the Hub at {constants.ENDPOINT} cannot be reached. "
            "Check the network, and run the same command again."
        )
    return None


def _explain_status(status: int, message: str | None, what: str) -> FourneeError:
    answer = f"{what}: the Hub answered {status}" + (
        f" ({message.strip()[:200]})" if message else ""
    )
    if status in (408, 429) or status >= 500:
        return TransientError(f"{answer}. Run the same command again later.")
    if status in (401, 403):
        return UserError(f"{answer}. Check the name, or {_LOG_IN} with a token that has access.")
    return UserError(f"{answer}. Check the name and the revision.")
