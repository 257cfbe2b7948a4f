"""A prefix in an S3 bucket, with timeouts short enough that an outage costs seconds."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, Self

from ..errors import Stopped, TransientError, UserError
from ..settings.credentials import check_credentials

PROBE_SECONDS = 3
TRANSFER_SECONDS = 20  # of inactivity, not for a whole transfer
ATTEMPTS = 8  # per request; s3fs's backoff between them adds up to 10 s
PROBES_BEFORE_GIVING_UP = 3  # an upload that saturates the link can starve one or two
_PERMANENT_STATUSES = (400, 405, 411, 413, 501, 507)
_RETRYABLE_400_CODES = ("RequestTimeout", "IncompleteBody", "XAmzContentSHA256Mismatch")

STORAGE_ERRORS = (TransientError, UserError)
"""What a bucket raises: an outage, or a wrong name or key."""


@dataclass(frozen=True)
class Bucket:
    """The objects under one prefix. Credentials and endpoint come from AWS's usual variables."""

    url: str
    _files: Any
    _probe_client: Any

    @classmethod
    def at(cls, url: str) -> Self:
        check_credentials()
        return cls(url.rstrip("/"), _client(TRANSFER_SECONDS, ATTEMPTS), _client(PROBE_SECONDS, 1))

    def __truediv__(self, name: str) -> Self:
        return replace(self, url=f"{self.url}/{name}")

    def probe(self) -> None:
        """Raise at once if the server is down or refuses us. One that answers 500 is up."""
        from .s3_client import is_retryable

        with self._errors():
            try:
                self._probe_client.call_s3("list_objects_v2", **self._listing(), MaxKeys=1)
            except OSError as error:
                if not is_retryable(error.__cause__):
                    raise

    def check_access(self) -> None:
        """Write, read and delete an object, which is the only reliable test of permissions."""
        quick = replace(self, _files=_client(2 * PROBE_SECONDS, ATTEMPTS))
        name = f".write-check-{uuid.uuid4().hex}"
        quick.write(name, name.encode())
        read_back = quick.read(name)
        quick.delete(name)
        if read_back != name.encode():
            raise UserError(
                f"{self.url} accepts an upload and does not give it back. Check that "
                "AWS_ENDPOINT_URL names an S3 server."
            )

    def names(self) -> set[str]:
        """The path of every object under the prefix, relative to it."""
        return set(self.sizes())

    def sizes(self) -> dict[str, int]:
        """The size in bytes of every object under the prefix, by its relative path."""
        # Not s3fs's `find`, which also probes an empty prefix as an object, and may list it.
        listing, found = self._listing(), {}
        with self._errors():
            while True:
                page = self._files.call_s3("list_objects_v2", **listing)
                for entry in page.get("Contents", []):
                    found[entry["Key"].removeprefix(listing["Prefix"])] = entry["Size"]
                if not page.get("IsTruncated"):
                    return found
                listing["ContinuationToken"] = page["NextContinuationToken"]

    def has(self, name: str) -> bool:
        with self._errors(), suppress(FileNotFoundError):
            return bool(self._files.call_s3("head_object", **self._object(name)))
        return False

    def read(self, name: str) -> bytes | None:
        with self._errors(), suppress(FileNotFoundError):
            return self._files.cat_file(f"{self.url}/{name}")
        return None

    def write(self, name: str, content: bytes) -> None:
        with self._errors():
            self._files.pipe_file(f"{self.url}/{name}", content)

    def upload(self, path: Path, name: str) -> None:
        with self._errors():
            self._files.put_file(str(path), f"{self.url}/{name}")

    def download(self, name: str, path: Path) -> None:
        with self._errors():
            path.parent.mkdir(parents=True, exist_ok=True)
            self._files.get_file(f"{self.url}/{name}", str(path))

    def copy(self, name: str, target: "Bucket") -> None:
        """A server-side copy."""
        with self._errors():
            self._files.cp_file(f"{self.url}/{name}", f"{target.url}/{name}")

    def delete(self, name: str) -> None:
        with self._errors():
            self._files.call_s3("delete_object", **self._object(name))

    def run_while_up(self, transfers: Callable[[], None]) -> None:
        """Run `transfers`, and abandon them once the server has stopped answering.

        Their own timeouts and retries would take minutes.
        """
        with ThreadPool(1) as pool:  # its thread, unlike an executor's, never blocks an exit
            result, failures = pool.apply_async(transfers), 0
            while not (result.wait(PROBE_SECONDS) or result.ready()):
                try:
                    self.probe()
                    failures = 0
                except TransientError:
                    failures += 1
                    if failures == PROBES_BEFORE_GIVING_UP:
                        raise
            result.get()

    def _listing(self) -> dict[str, str]:
        bucket, _, prefix = f"{self.url}/".removeprefix("s3://").partition("/")
        return {"Bucket": bucket, "Prefix": prefix}

    def _object(self, name: str) -> dict[str, str]:
        listing = self._listing()
        return {"Bucket": listing["Bucket"], "Key": listing["Prefix"] + name}

    @contextmanager
    def _errors(self) -> Iterator[None]:
        from botocore import exceptions

        try:
            yield
        except Stopped:  # a signal's handler raised it
            raise
        except (exceptions.NoCredentialsError, exceptions.PartialCredentialsError) as error:
            raise UserError(
                f"There are no credentials for {self.url}. Set AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
            ) from error
        except (exceptions.ParamValidationError, exceptions.ProfileNotFound) as error:
            raise UserError(
                f"{self.url} cannot be used: {str(error).splitlines()[-1].split(': ')[0]}. "
                "Correct `storage` or AWS_PROFILE."
            ) from error
        except Exception as error:  # s3fs lets those of botocore, aiohttp and asyncio through
            raise self._explained(error) from error

    def _explained(self, error: Exception) -> Exception:
        from .s3_client import http_status

        reply = getattr(error.__cause__, "response", None) or {}
        code = reply.get("Error", {}).get("Code")
        if code == "NoSuchBucket":
            return UserError(
                f"The bucket of {self.url} does not exist. Create it, or correct `storage`."
            )
        if code and isinstance(error, PermissionError):
            return UserError(
                f"{self.url} refuses these credentials ({code}). Give AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY a key that may list, read, write and delete there."
            )
        if http_status(error.__cause__) in _PERMANENT_STATUSES and code not in _RETRYABLE_400_CODES:
            return UserError(
                f"{self.url} refuses the request ({code}). Check the bucket's policy and quota, "
                "and AWS_ENDPOINT_URL."
            )
        # botocore's messages quote the request's address, which may hold a password.
        cause = code or getattr(error, "strerror", None) or type(error).__name__
        return TransientError(f"A transfer with {self.url} failed ({cause}).")


def _client(idle_seconds: float, attempts: int) -> Any:
    from .s3_client import s3_client  # its imports take half a second

    return s3_client(idle_seconds, attempts)
