"""Keys and tokens: they come from the environment, and no message repeats one."""

import os
import re

from ..errors import UserError

# These travel in HTTP headers, which take only plain ASCII.
_TOKENS = (
    "HF_TOKEN",
    "HUGGING_FACE_HUB_TOKEN",
    "WANDB_API_KEY",
    "AWS_ACCESS_KEY_ID",
    "AWS_SESSION_TOKEN",
)
_QUOTES = "\"'“”‘’„«»"


def check_credentials() -> None:
    """Refuse a token that was pasted with its quotes, or with other characters around it."""
    for name in (*_TOKENS, "AWS_SECRET_ACCESS_KEY"):
        value = os.environ.get(name, "").strip()
        quoted = len(value) > 1 and value[0] in _QUOTES and value[-1] in _QUOTES
        if quoted or (name in _TOKENS and not re.fullmatch(r"[!-~]*", value)):
            raise UserError(
                f"{name} holds quotes, spaces or other characters that are not part of a key. Set "
                f"it again with the key alone: export {name}=..."
            )


def refuse_credentials_in(url: str | None, setting: str) -> None:
    """Settings are copied to logs, dashboards and reports, so an s3:// URL must hold no key.

    A settings validator may call this: unlike its own errors, this one does not quote the value.
    """
    if url and re.match(r"(?i)\s*s3a?://([^/]*[:@]|.*\?.*=)", url):
        raise UserError(
            f"{setting} holds credentials or options. Write it as s3://BUCKET/FOLDER, and set "
            "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL in the environment."
        )
