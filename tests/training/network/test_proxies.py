import os

import httpx
import pytest

from fournee.training.errors import UserError
from fournee.training.network.proxies import prepare_proxies
from tests.hub_server import running_hub


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    others = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    monkeypatch.setattr(os, "environ", others)


@pytest.mark.parametrize("scheme", ["socks5", "socks5h", "socks", "http"])
def test_loopback_is_reached_past_any_proxy(scheme):
    os.environ |= {"ALL_PROXY": f"{scheme}://127.0.0.1:9", "NO_PROXY": ".example.invalid"}
    prepare_proxies()
    with running_hub() as hub:
        assert httpx.get(f"{hub.url}/api/whoami-v2").status_code == 401
    assert os.environ["no_proxy"].startswith(".example.invalid,")


def test_a_proxy_that_cannot_be_used_is_named_without_its_password():
    os.environ["ALL_PROXY"] = "socks4://me:hunter2@127.0.0.1:9"
    with pytest.raises(UserError, match="unset ALL_PROXY") as refusal:
        prepare_proxies()
    assert "hunter2" not in str(refusal.value)
