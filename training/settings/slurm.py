"""The Slurm job that trains, and the jobs that evaluate its checkpoints."""

from typing import Self

from pydantic import field_validator, model_validator

from .section import Section, setting

_WORD = r"^[^\s\"'\\]+$"  # these are written into the job's script, one a line
_SETTING_FOR_OPTION = {
    "partition": "partition",
    "account": "account",
    "constraint": "constraint",
    "nodes": "nodes",
    "gpus-per-node": "gpus_per_node",
    "cpus-per-task": "cpus_per_node",
    "mem": "memory_gb",
    "time": "hours",
    "signal": "warning_seconds",
}
_RESERVED_OPTIONS = {"ntasks", "ntasks-per-node", "array", "output", "error", "job-name", "chdir"}


class SlurmSettings(Section):
    """Submit the stages that use a GPU to Slurm. Every node must see the workspace."""

    partition: str | None = setting(None, "By default, the cluster's.", pattern=_WORD)
    account: str | None = setting(None, "The account to charge.", pattern=_WORD)
    constraint: str | None = setting(None, "Features that the nodes must have.", pattern=_WORD)
    nodes: int = setting(1, "Machines in the job.", ge=1)
    gpus_per_node: int = setting(1, "GPUs on each machine; 0 trains on CPUs.", ge=0)
    cpus_per_node: int | None = setting(
        None, "Cores on each machine. By default, 8 a GPU, or one a process with no GPU.", ge=1
    )
    memory_gb: float | None = setting(
        None, "Memory on each machine. By default, the cluster's.", gt=0
    )
    hours: float = setting(24.0, "The time limit of one job. A longer run is requeued.", gt=0)
    warning_seconds: int = setting(
        180, "How long before the time limit training saves and stops.", ge=1
    )
    requeues: int = setting(20, "How often a job may requeue itself at its time limit.", ge=0)
    evaluate_checkpoints: bool = setting(
        False, "Evaluate each new checkpoint in a job of its own while training continues."
    )
    setup: list[str] = setting([], "Shell lines that run first in a job, such as `module load`.")
    options: dict[str, str | int | bool] = setting(
        {}, "More sbatch options, such as `qos: high` or `exclusive: true`."
    )

    def for_one_device(self) -> Self:
        """A job of one GPU, with its share of a node's cores and memory."""
        shares = max(1, self.gpus_per_node)
        share = {
            "nodes": 1,
            "gpus_per_node": min(1, self.gpus_per_node),
            "cpus_per_node": self.cpus_per_node and max(1, self.cpus_per_node // shares),
            "memory_gb": self.memory_gb and self.memory_gb / shares,
            "options": {key: value for key, value in self.options.items() if key != "exclusive"},
        }
        return self.model_copy(update=share)

    @field_validator("options")
    @classmethod
    def _one_line_each(cls, options: dict[str, str | int | bool]) -> dict[str, str | int | bool]:
        for key, value in options.items():
            option = key.replace("_", "-")
            if not option.replace("-", "").isalnum() or option.startswith("-"):
                raise ValueError(f"{key!r} is not an sbatch option; write its long name, no dashes")
            if option in _SETTING_FOR_OPTION:
                raise ValueError(f"set hardware.slurm.{_SETTING_FOR_OPTION[option]}, not {key}")
            if option in _RESERVED_OPTIONS:
                raise ValueError(f"Fournée sets {key} itself; remove it")
            if not str(value).isprintable():
                raise ValueError(f"the value of {key} must be one line")
        return options

    @model_validator(mode="after")
    def _warned_in_time(self) -> Self:
        if self.warning_seconds >= self.hours * 3600:
            raise ValueError("warning_seconds is longer than the job; lower it, or raise hours")
        return self
