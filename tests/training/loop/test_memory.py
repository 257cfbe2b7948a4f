import pytest

from fournee.training import FourneeError
from fournee.training.batching.micro_batches import MicroBatchLimits
from fournee.training.loop.memory import DoesNotFit, MicroBatchSizer
from fournee.training.settings.hardware import Recompute
from fournee.training.system.memory import is_out_of_memory


def fail(sizer):
    sizer.tighten(DoesNotFit([sizer.limits.tokens // 2] * 2, agreed=True))
    return sizer.limits.tokens


def steps_until_roomy(sizer):
    for step in range(1, 1000):
        sizer.record_success()
        if sizer.limits.tokens == 4096:
            return step
    return None


def test_a_near_miss_costs_an_eighth_and_failures_in_a_row_cut_deeper():
    sizer = MicroBatchSizer(MicroBatchLimits(tokens=4096), True, None)
    assert [fail(sizer) for _ in range(4)] == [3584, 2688, 1344, 672]
    sizer.record_success()
    assert fail(sizer) == 588


@pytest.mark.parametrize(("retry_is_cheap", "waits"), [(True, [100, 400]), (False, [None, None])])
def test_the_budget_is_tried_again_ever_more_rarely_where_failing_retry_is_cheap(
    retry_is_cheap, waits
):
    sizer = MicroBatchSizer(MicroBatchLimits(tokens=4096), True, None, retry_is_cheap)
    assert [fail(sizer) and steps_until_roomy(sizer) for _ in range(2)] == waits


def test_one_sample_takes_each_level_in_turn_and_is_then_refused():
    sizer = MicroBatchSizer(MicroBatchLimits(tokens=4096), Recompute.OFFLOAD, None)
    for level in list(Recompute)[1:]:
        assert level.description in sizer.tighten(DoesNotFit([90_000], agreed=True))
        assert (sizer.limits.recomputes(90_000), sizer.limits.recomputes(4096)) == (level, 0)
    with pytest.raises(FourneeError, match="one sample of 90,000 tokens"):
        sizer.tighten(DoesNotFit([90_000], agreed=True))


def test_a_measured_budget_outlives_a_restart_and_brings_no_recomputation(tmp_path):
    estimate, notes = MicroBatchLimits(tokens=3000, recompute_above=3000), tmp_path / "limits.json"
    MicroBatchSizer(estimate, True, notes).widen(4096)
    assert MicroBatchSizer(estimate, True, notes).limits == MicroBatchLimits(
        tokens=4096, recompute_above=4096
    )


@pytest.mark.parametrize(
    ("message", "is_memory"),
    [
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("Triton Error [CUDA]: out of memory", True),
        ("InductorError: OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB", True),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", True),
        ("out of resource: shared memory, Required: 131072, Hardware limit: 101376", False),
        ("CUDA error: an illegal memory access was encountered", False),
    ],
)
def test_each_librarys_way_to_run_out_of_memory_is_recognised(message, is_memory):
    assert is_out_of_memory(RuntimeError(message)) == is_memory
