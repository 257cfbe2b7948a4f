"""Learning from rewards or from a teacher."""

from typing import Literal

from .section import Section, setting


class SamplingSettings(Section):
    """How the model answers the prompts of a step."""

    group_size: int | None = setting(
        None, "Answers to each prompt. By default 8 for grpo, and 1 for distill.", ge=1
    )
    max_new_tokens: int = setting(256, "An answer is cut off after this many tokens.", ge=1)
    temperature: float = setting(
        1.0, "Divides the logits, both in sampling and in the loss.", gt=0, le=10
    )


class GrpoSettings(Section):
    """The variants of GRPO's loss."""

    loss: Literal["dapo", "dr_grpo"] = setting(
        "dapo",
        "dapo divides by the step's answer tokens. dr_grpo divides by the most that there could "
        "be, and does not divide advantages by their standard deviation.",
    )
    kl_weight: float = setting(
        0.0, "Add this much of the KL divergence from the starting model.", ge=0
    )
    cut_off: Literal["keep", "ignore"] = setting(
        "keep",
        "An answer that is cut off is scored as it stands and counts in its group's mean. keep "
        "also learns from it, and ignore leaves it out of the loss.",
    )


class DistillSettings(Section):
    """Where the student is compared with its teacher, and how."""

    answers: Literal["student", "data"] = setting(
        "student", "Compare on answers that the student samples, or on those in the data."
    )
    reverse: float = setting(
        1.0,
        "1 is the reverse KL divergence and 0 the forward one. A value between them gives the "
        "generalised Jensen-Shannon divergence.",
        ge=0,
        le=1,
    )
