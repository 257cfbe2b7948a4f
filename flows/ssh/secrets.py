"""The credentials that one run needs, from wherever they are kept at home, as variables."""

import netrc
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from urllib.parse import urlsplit

from ...tasks.workspace.identity.resolution import Resolution
from ...training.errors import UserError
from ...training.settings.experiment import Experiment

_OF_THE_MACHINE = {"HOME", "HOSTNAME", "LANG", "LOGNAME", "PATH", "PWD", "SHELL", "TMPDIR", "USER"}
_S3_OPTIONS = ("AWS_REQUEST_CHECKSUM_CALCULATION", "AWS_RESPONSE_CHECKSUM_VALIDATION")
_WANDB = ("WANDB_API_KEY", "WANDB_BASE_URL", "WANDB_ENTITY", "WANDB_MODE")


def needed_variables(lineage: Sequence[Resolution], asked: Sequence[str] = ()) -> dict[str, str]:
    """For the experiment, which comes first, and its ancestors. `asked` are those of `--env`."""
    if unset := [name for name in asked if name not in os.environ]:
        name = unset[0].partition("=")[0]  # a value must not be repeated
        raise UserError(
            f"--env takes the name of a variable that is set here. Export {name} first."
        )
    settings = lineage[0].settings
    named = variables_named([*settings.finish.notify, settings.finish.command or ""])
    variables = _as_set([*asked, *(named - _OF_THE_MACHINE)])
    if settings.evaluate.judge:
        variables |= _as_set(["FOURNEE_JUDGE_KEY"])
    if settings.tracking.wandb == "online":
        variables |= _wandb()
    if any(_uses_s3(one.settings) for one in lineage):
        variables |= _s3()
    return variables | _hub(settings, {pin for one in lineage for pin in one.pins})


def variables_named(texts: Iterable[str]) -> set[str]:
    """Those that appear as $NAME or ${NAME}."""
    return {name for text in texts for name in re.findall(r"\$\{?([A-Za-z_]\w*)", text)}


def _as_set(names: Iterable[str]) -> dict[str, str]:
    return {name: os.environ[name] for name in names if name in os.environ}


def _hub(settings: Experiment, pins: set[str]) -> dict[str, str]:
    """The token stays at home unless the run writes to the Hub, or reads what is not public."""
    from huggingface_hub import get_token

    writes = settings.push.repo or settings.tracking.space
    if not (writes or pins or settings.evaluate.harness):
        return {}
    token = get_token()
    is_needed = token and (writes or not all(map(_is_public, pins)))
    return _as_set(["HF_ENDPOINT"]) | ({"HF_TOKEN": token} if token and is_needed else {})


def _is_public(pin: str) -> bool:
    from huggingface_hub import auth_check

    kind, repo = pin.partition("@")[0].split(" ", 1)
    try:
        auth_check(repo, repo_type=kind, token=False)
    except Exception:  # gated, private, or the Hub does not say
        return False
    return True


def _uses_s3(settings: Experiment) -> bool:
    return bool(settings.storage) or any(one.place == "s3" for _, one in settings.data.sources())


def _s3() -> dict[str, str]:
    """A profile or a sign-in becomes the keys that it stands for."""
    from botocore.session import Session

    session = Session()
    keys = (credentials := session.get_credentials()) and credentials.get_frozen_credentials()
    endpoints = _as_set(["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"])
    found = {
        "AWS_ACCESS_KEY_ID": keys and keys.access_key,
        "AWS_SECRET_ACCESS_KEY": keys and keys.secret_key,
        "AWS_SESSION_TOKEN": keys and keys.token,
        "AWS_DEFAULT_REGION": session.get_config_variable("region"),
        "AWS_ENDPOINT_URL": session.get_scoped_config().get("endpoint_url"),
    }
    chosen = {name: str(value) for name, value in found.items() if value}
    return chosen | endpoints | _as_set(_S3_OPTIONS)


def _wandb() -> dict[str, str]:
    """`wandb login` keeps its key in ~/.netrc."""
    server = urlsplit(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc
    with suppress(OSError, netrc.NetrcParseError):
        if login := netrc.netrc().hosts.get(server):
            return {"WANDB_API_KEY": login[2]} | _as_set(_WANDB)
    return _as_set(_WANDB)
