"""Keeps every test on this machine, and shares the tiny model between them."""

import os
import signal
import tempfile
from pathlib import Path

import pytest

from fournee.training.network.telemetry import turn_telemetry_off
from tests.homes import make_home

_HOME = Path(tempfile.mkdtemp(prefix="fournee-tests-"))
_NOWHERE = "http://127.0.0.1:9"  # the discard port: a test that needs a server starts its own
_CONFIGURATION = ("AWS_", "DVC_", "FOURNEE_", "HF_", "PREFECT_", "TRACKIO_", "WANDB_", "XDG_")

make_home(_HOME)
for _name in set(os.environ) - {"HF_HUB_OFFLINE"}:  # the stand-in GPU's tests run offline
    if _name.startswith(_CONFIGURATION):
        del os.environ[_name]
# A new user's environment. The rest only keeps tests from the clouds, and from each other.
os.environ.update(
    HOME=str(_HOME),
    AWS_ACCESS_KEY_ID="dummy-key",
    AWS_SECRET_ACCESS_KEY="dummy-secret",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ENDPOINT_URL=_NOWHERE,
    HF_ENDPOINT=_NOWHERE,
    HF_HUB_DISABLE_XET="1",  # the loopback Hub takes files by Git LFS
    WANDB_MODE="offline",
    FOURNEE_GPU_LOCKS=str(_HOME / "locks"),
    OMP_NUM_THREADS="1",
)
turn_telemetry_off()
# A shell's background job ignores Ctrl-C, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session")
def tiny_model_folder(tmp_path_factory):
    from tests.tiny import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("tiny-model"))


@pytest.fixture(scope="session")
def chats_file(tmp_path_factory):
    from tests.tiny import write_chats

    return write_chats(tmp_path_factory.mktemp("chats") / "chats.jsonl")


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    from tests.s3_server import running_s3

    with running_s3(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def s3_proxy(s3, monkeypatch):
    """Every bucket that is opened from now on goes through it."""
    from tests.loopback import serving
    from tests.s3_server import FlakyProxy

    with serving(FlakyProxy(s3, lambda *_: False)) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        yield proxy
