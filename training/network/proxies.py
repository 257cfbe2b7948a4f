"""Validate the environment's proxies, and exempt loopback, where our own servers are."""

import os

from ..errors import UserError

LOOPBACK = ("127.0.0.1", "localhost")
_VARIABLES = ("http_proxy", "https_proxy", "all_proxy")
_SCHEMES = ("http", "https", "socks5", "socks5h")


def prepare_proxies() -> None:
    """Call before any HTTP client is made. Child processes inherit it."""
    proxies = {name: url for name, url in os.environ.items() if url and name.lower() in _VARIABLES}
    for name, url in proxies.items():
        scheme, marked, address = url.partition("://")
        if scheme == "socks":  # as desktops spell SOCKS 5
            os.environ[name] = f"socks5://{address}"
        elif marked and scheme.lower() not in _SCHEMES:
            raise UserError(
                f"{name} names a {scheme} proxy, which Python's HTTP clients cannot use. Give an "
                f"http:// or socks5:// address, or unset {name}."
            )
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if proxies and exempt != "*":
        hosts = ",".join(dict.fromkeys(filter(None, [*exempt.split(","), *LOOPBACK])))
        os.environ.update(no_proxy=hosts, NO_PROXY=hosts)
