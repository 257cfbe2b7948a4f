"""The host's memory and the disk that each stage takes."""

from ..settings.experiment import Experiment
from .bill import conversion_disk_bytes
from .memory_estimate import RUNTIME_BYTES
from .placement import Workload
from .plan import Footprint, Plan

_ROW_BYTES_PER_TOKEN = 4  # text
_STORE_BYTES_PER_TOKEN = 5  # an id, and whether it is a target


def with_footprints(
    plan: Plan, settings: Experiment, work: Workload, device_bytes: int, tokens: int
) -> Plan:
    """`tokens` is the size of the data. The data's stages stream it, so only their disk grows."""
    placement = plan.method.placement
    pretrained = [work.teacher, None if settings.model.from_scratch else work.shape]
    rows = _ROW_BYTES_PER_TOKEN * tokens
    data = rows + _STORE_BYTES_PER_TOKEN * tokens
    inputs = data + sum(2 * shape.parameters for shape in pretrained if shape)
    trained = inputs + plan.disk_bytes

    measured = plan.peak_memory_bytes if placement.device == "cpu" else plan.host_memory_bytes
    training = measured or work.host_memory(placement, device_bytes)
    inference = work.later_host_memory(placement, device_bytes)
    converted = conversion_disk_bytes(plan, settings)
    needs = {
        "download": (RUNTIME_BYTES, rows),
        "tokenize": (RUNTIME_BYTES, data),
        "train": (training, trained),  # the dry run takes no more
        "evaluate": (inference, trained),
        "generate": (inference, trained),
        "export": (inference if converted else RUNTIME_BYTES, trained + converted),
    }
    footprints = {
        stage: Footprint(host_memory_bytes=host, disk_bytes=disk)
        for stage, (host, disk) in needs.items()
    }
    return plan.model_copy(update={"footprints": footprints})
