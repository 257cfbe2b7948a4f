"""The texts are those that NCCL, CUDA and gloo give. Only gloo's can be brought about here."""

import pytest
from torch.distributed import DistBackendError

from fournee.tasks.launch.rank import report_for
from fournee.tasks.launch.spec import LaunchSpec

SPEC = LaunchSpec(
    id="1", stage="train", name="tiny", nodes=1, processes=2, device="cuda", timeout_seconds=600
)


@pytest.mark.parametrize(
    ("error", "retried"),
    [
        (DistBackendError("NCCL error: remote process exited or there was a network error"), True),
        (RuntimeError("[gloo/transport/tcp/pair.cc:544] Connection closed by peer"), True),
        (RuntimeError("CUDA error: uncorrectable ECC error encountered"), True),
        (DistBackendError("NCCL error: invalid usage. Duplicate GPU detected : rank 1"), False),
        (DistBackendError("NCCL: Error while creating shared memory segment /dev/shm/nccl"), False),
        (RuntimeError("CUDA error: device-side assert triggered"), False),
        (KeyError("gloo"), False),
    ],
)
def test_a_ranks_error_keeps_its_words_and_is_retried_only_if_it_can_pass(error, retried):
    ending = report_for(error, SPEC, "1")
    assert str(error) in ending.message
    assert (ending.kind == "TransientError") == retried
