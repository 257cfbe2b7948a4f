"""Keeps every test on this machine, and shares the tiny model between them."""

import os
import tempfile
from pathlib import Path

import pytest

_HOME = Path(tempfile.mkdtemp(prefix="fournee-tests-"))
_NOWHERE = "http://127.0.0.1:9"  # the discard port: a test that needs a server starts its own
(_HOME / "empty").touch()

for _secret in ("HF_TOKEN", "WANDB_API_KEY", "AWS_PROFILE", "AWS_SESSION_TOKEN", "PREFECT_API_URL"):
    os.environ.pop(_secret, None)
os.environ.update(
    AWS_ACCESS_KEY_ID="dummy-key",
    AWS_SECRET_ACCESS_KEY="dummy-secret",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ENDPOINT_URL=_NOWHERE,
    AWS_CONFIG_FILE=str(_HOME / "empty"),
    AWS_SHARED_CREDENTIALS_FILE=str(_HOME / "empty"),
    HF_ENDPOINT=_NOWHERE,
    HF_HOME=str(_HOME / "huggingface"),
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_XET="1",
    DO_NOT_TRACK="1",
    DVC_NO_ANALYTICS="1",
    FOURNEE_GPU_LOCKS=str(_HOME / "locks"),
    GRADIO_ANALYTICS_ENABLED="False",
    PREFECT_HOME=str(_HOME / "prefect"),
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
    PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY="false",
    TRACKIO_DIR=str(_HOME / "trackio"),
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    OMP_NUM_THREADS="1",  # tiny models gain nothing from threads, and tests run side by side
)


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
