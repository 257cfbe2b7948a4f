"""An experiment's model as servers get it, and the data that compares them with training."""

from pathlib import Path
from typing import Any

from ...training.data.splits.rows import read_summary
from ...training.data.store import Kind, TokenStore
from ...training.errors import UserError
from ...training.evaluation.generation.suite import GenerationSuite
from ...training.exporting.exchanges import rows_to_sample, sample_exchanges
from ...training.exporting.exporter import ExportSource
from ...training.exporting.folder import replaced_files
from ...training.exporting.ollama.modelfile import Modelfile
from ...training.sampling.sampler import temperature_for
from ..workspace.job import Job
from .cached_models import encoder


def refuse_exporting_images(job: Job) -> None:
    if job.settings.export.variants and read_summary(job.layout.rows).has_images:
        raise UserError(
            "A model that is trained on images cannot be exported as GGUF yet: the file would lack "
            "its projector, and could not see. Remove export.gguf, and serve the transformers "
            "folder."
        )


def export_source(job: Job, folder: Path, served: Any, trained: Any) -> ExportSource:
    """`served` is the tokenizer that is shipped, and `trained` the one that training used."""
    store, rows = TokenStore(job.layout.tokens / "train"), rows_to_sample(job.layout.rows)
    exchanges = sample_exchanges(rows, trained, encoder(job, trained), store.max_length)
    return ExportSource(folder, served, store.kind, exchanges, _temperature(job, store.kind))


def replaced_files_of(job: Job, trained: Any) -> dict[str, str]:
    kind = TokenStore(job.layout.tokens / "test").kind
    return replaced_files(job.layout.model, trained, kind == "chat", _temperature(job, kind))


def modelfile_of(job: Job, source: ExportSource, suite: GenerationSuite) -> Modelfile:
    """Raises NoModelfile."""
    prompts = [len(suite.prompt_ids(case)) for case in suite.cases]
    longest = max([TokenStore(job.layout.tokens / "train").max_length, *prompts])
    return Modelfile.of(source, longest + suite.max_new_tokens)


def _temperature(job: Job, kind: Kind) -> float:
    return temperature_for(kind, job.settings.generate.temperature)
