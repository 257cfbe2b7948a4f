import pytest

from fournee.flows.ssh.host import Host
from fournee.training.errors import UserError


@pytest.mark.parametrize(
    ("text", "destination", "port", "folder"),
    [
        ("gpu", "gpu", None, ""),
        ("root@203.0.113.7:/work/my runs", "root@203.0.113.7", None, "/work/my runs"),
        ("gpu:$(touch x); é", "gpu", None, "$(touch x); é"),
        ("me@[::1]:runs", "me@::1", None, "runs"),
        ("ssh://root@gpu.test:40022/workspace/f", "root@gpu.test", 40022, "/workspace/f"),
        ("ssh://gpu:22/~/runs", "gpu", 22, "~/runs"),
    ],
)
def test_an_address_is_read_and_can_be_typed_again(text, destination, port, folder):
    host = Host.parse(text)
    assert (host.destination, host.port, host.folder) == (destination, port, folder)
    assert Host.parse(str(host)).is_same(host)


@pytest.mark.parametrize(
    "text", ["", "-oProxyCommand=x", "me@-v", "a b", "ssh gpu", "`x`", "a;b", "gpu:a\nb", "ssh://"]
)
def test_what_ssh_or_a_shell_would_interpret_is_refused(text):
    with pytest.raises(UserError, match="is not an address"):
        Host.parse(text)


def test_a_port_after_the_colon_is_not_taken_for_a_folder():
    with pytest.raises(UserError, match=r"write ssh://root@gpu:40022\."):
        Host.parse("root@gpu:40022")
