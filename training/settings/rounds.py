"""Rejection sampling: train on the best of the model's own answers, round after round."""

from ..user_code import user_file
from .evaluation import MetricName
from .section import Section, setting


class RoundSettings(Section):
    """Sample from the trained model and score it. `fournee rounds` then trains on the best."""

    affects = ("generate",)

    scorer: MetricName = setting(
        ...,
        "A built-in metric, or your function as `file.py:name`. That takes an answer and its "
        "prompt's row, and returns the reward, or None for an invalid answer.",
    )
    count: int = setting(
        3, "Rounds of training. Only the last is published.", ge=1, affects=("report", "push")
    )
    prompts: str | None = setting(
        None,
        "A JSONL file whose rows have a `prompt`. Without one, a plain-text model writes whole "
        "documents.",
    )
    draws: int | None = setting(
        None, "Prompts in each round. By default, all in the file, or 800 without one.", ge=1
    )
    candidates: int = setting(20, "Answers sampled for each prompt; the best is kept.", ge=1)
    temperature: float = setting(1.0, "The sampling temperature.", gt=0)
    max_new_tokens: int = setting(128, "An answer that has not ended by then is invalid.", ge=1)
    min_reward: float | None = setting(None, "Keep no answer that scores below this.")
    seed: int = setting(0, "Seeds the choice of prompts, and sampling.", ge=0, lt=2**63)
    sampling_batch: int = setting(64, "Answers sampled together.", ge=1, affects=())
    lr: float = setting(1e-6, "The learning rate of each round.", gt=0, affects=())
    passes: float = setting(1.0, "Epochs over the kept answers in each round.", gt=0, affects=())
    batch_size: int = setting(16, "Samples in one optimizer step of a round.", ge=1, affects=())
    after: str | None = setting(
        None, "Set by `fournee rounds`: the generations.json of the round before."
    )

    def local_files(self) -> dict[str, list[str]]:
        paths = [user_file(self.scorer), self.prompts, self.after]
        return {"generate": [path for path in paths if path]}
