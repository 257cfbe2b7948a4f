"""Whether an earlier release read a run's data otherwise than this one does."""

from ..errors import UserError
from ..settings.data import DataSettings, Source
from .shapes.cleaning import Kept, clean_rows
from .sources.locations import list_files
from .summary import DataSummary


def read_differently(data: DataSettings, summary: DataSummary) -> str | None:
    """A sentence on each local source whose first rows now have another shape than was stored."""
    sentences = [
        f"{stored.source} was learnt as {stored.shape}, and {change}."
        for (_, source), stored in zip(data.sources(), summary.sources, strict=False)
        if source.place == "local" and (change := _change(source, str(stored.shape)))
    ]
    return " ".join(sentences) or None


def _change(source: Source, stored: str) -> str | None:
    file = list_files(source)[0]
    with file.open() as (content, _):
        try:
            outcomes = clean_rows(content, file, source)
            first = next((outcome for outcome in outcomes if isinstance(outcome, Kept)), None)
        except UserError:
            return "is now asked about or refused (`fournee preview` says why)"
    return f"is now read as {first.shape}" if first and str(first.shape) != stored else None
