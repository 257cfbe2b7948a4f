"""An s3fs client whose requests all time out, and which works with S3-compatible servers."""

import asyncio
import io
import os
from typing import Any

from aiobotocore.httpsession import AIOHTTPSession
from botocore.exceptions import ReadTimeoutError
from s3fs import S3FileSystem, set_custom_error_handler


def s3_client(idle_seconds: float, attempts: int) -> Any:
    # Each request is retried on its own. A large upload has hundreds, and some will fail.
    set_custom_error_handler(is_retryable)
    # Google Cloud Storage refuses botocore's checksum headers. Without them, the request's
    # signature covers a SHA-256 of the body.
    checksums = {
        option: os.environ.get(f"AWS_{option.upper()}", "when_required").lower()
        for option in ("request_checksum_calculation", "response_checksum_validation")
    }
    files = S3FileSystem(
        skip_instance_cache=True,
        use_listings_cache=False,
        max_concurrency=4,  # each part in flight holds 50 MB
        config_kwargs={
            "connect_timeout": idle_seconds,
            "read_timeout": idle_seconds,
            "retries": {"total_max_attempts": 1},
            "http_session_cls": _Session,
            **checksums,
        },
    )
    files.retries = attempts
    return files


def http_status(error: BaseException | None) -> int:
    """0 if the server did not answer."""
    reply = getattr(error, "response", None) or {}
    return reply.get("ResponseMetadata", {}).get("HTTPStatusCode") or 0


def is_retryable(error: BaseException | None) -> bool:
    return http_status(error) in (408, 429, 500, 502, 503, 504)


class _Session(AIOHTTPSession):
    """aiohttp's read timeout starts only once a request is sent. This one covers the sending."""

    def __init__(self, *arguments: Any, timeout: Any, **options: Any) -> None:
        super().__init__(*arguments, timeout=timeout, **options)
        _, self._idle_seconds = timeout

    async def send(self, request: Any) -> Any:
        request.headers.pop("Expect", None)  # aiohttp would wait for `100 Continue` without limit
        if not isinstance(request.body, io.IOBase):
            return await super().send(request)
        sending, sent = asyncio.ensure_future(super().send(request)), None
        try:
            while not (await asyncio.wait([sending], timeout=self._idle_seconds))[0]:
                if sent == request.body.tell():
                    raise ReadTimeoutError(endpoint_url=request.url)
                sent = request.body.tell()
            return sending.result()
        finally:
            sending.cancel()
