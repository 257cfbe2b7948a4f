"""Messages to the URLs of `finish.notify`. One that cannot be sent only costs a warning."""

import logging
import os
import threading
from typing import Any

log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 30


def check_receivers(urls: list[str]) -> None:
    """Warn at the start of a run, while its user is still there to read it."""
    for number, url in enumerate(urls, start=1):
        if not _receiver(url):
            log.warning(
                "finish.notify: entry %d is not a URL that Apprise knows, or its $NAME is not set.",
                number,
            )


def send_notice(urls: list[str], title: str, body: str) -> None:
    delivered: set[int] = set()

    def send(number: int, url: str) -> None:
        # Marked as text, it is escaped for a service that reads HTML.
        if (receiver := _receiver(url)) and receiver.notify(body, title, body_format="text"):
            delivered.add(number)

    for number, url in enumerate(urls, start=1):
        thread = threading.Thread(target=send, args=(number, url), daemon=True)
        thread.start()
        thread.join(_TIMEOUT_SECONDS)
        if number not in delivered:
            log.warning("finish.notify: the notice to entry %d could not be sent.", number)


def _receiver(url: str) -> Any:
    import apprise

    logging.getLogger("apprise").disabled = True  # its messages quote the URL
    receiver = apprise.Apprise()
    return receiver if receiver.add(os.path.expandvars(url)) else None
