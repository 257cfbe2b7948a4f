"""Opens an experiment's export for a conversation."""

from ...training.data.store import TokenStore
from ...training.data.tokens.tokenizer import load_tokenizer, prompt_ids
from ...training.errors import UserError
from ...training.evaluation.generation.conversation import Conversation
from ...training.sampling.sampler import temperature_for
from ..evaluation.models import exported_model
from ..workspace.job import Job


def open_conversation(
    job: Job, system: str | None, max_new_tokens: int, temperature: float | None, seed: int
) -> Conversation:
    layout, data = job.layout, job.settings.data
    if not layout.summary.exists() or not layout.tokens.exists():
        raise UserError(f"{layout.name} has no model yet. Run `fournee run {layout.name}`.")
    kind = TokenStore(layout.tokens / "test").kind
    if system is not None:
        if kind == "text":
            raise UserError(f"{layout.name} was trained on plain text, so it has no system prompt.")
        data = data.model_copy(update={"system_prompt": system})
    tokenizer = load_tokenizer(layout.model)
    return Conversation(
        model=exported_model(job, layout.model),
        tokenizer=tokenizer,
        encode=lambda prompt: prompt_ids(tokenizer, prompt, data, kind),
        kind=kind,
        max_new_tokens=max_new_tokens,
        temperature=temperature_for(kind, temperature),
        seed=seed,
    )
