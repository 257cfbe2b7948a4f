"""The download and tokenize stages as one call, for use from Python."""

import os
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ..disk.digests import digest_of, file_digest
from ..errors import UserError
from ..images.processor import DESCRIPTION
from ..network import hub
from ..settings.data import DataSettings
from ..settings.editions import EDITION
from ..settings.keywords import section_of
from .cache import cached
from .image_files import image_files
from .shapes.cleaning import refuse_too_many
from .sources.locations import list_files, pinned
from .splits.download import gather_rows
from .splits.rows import SKIPPED, SUMMARY, read_summary, some_images
from .store import TokenStore
from .summary import SPLITS, DataSummary
from .templates.special_tokens import WRITABLE
from .tokens.tokenizer import context_of, fit_tokenizer
from .tokens.tokenizing import tokenize_rows


class Tokens(NamedTuple):
    train: TokenStore
    validation: TokenStore
    test: TokenStore
    summary: DataSummary


def load_tokens(
    source: str | Path | None, tokenizer: Any, *, cache: str | Path | None = None, **data: Any
) -> Tokens:
    """Read, split and tokenize `source`. Other keywords are the `data` settings of params.yaml.

    `tokenizer` is changed in place into the one to export: it gets the template, the pinned date
    and the stop token. Results are kept by content in `cache`, by default ~/.cache/fournee.
    """
    asked = section_of(DataSettings, data | {"source": source and str(source)})
    settings = pinned(asked, lambda repo, revision: hub.pin(repo, revision, "dataset"))
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "fournee")
    store = Path(cache or home).expanduser().absolute()

    key = digest_of([EDITION, settings.identity("download"), _local_digests(settings)], 24)
    # A Trainer's folder resumes only on the same split, and nothing here tells how old that is.
    rows = cached(store / f"download-{key}", partial(gather_rows, settings, plain_split=True))

    fit_tokenizer(tokenizer, settings, read_summary(rows).kind, images=some_images(rows))
    context = context_of(tokenizer)
    key = digest_of([key, settings.identity("tokenize"), _description(tokenizer), context], 24)
    tokenize = partial(tokenize_rows, rows, tokenizer, settings, context=context)
    tokens = cached(store / f"tokenize-{key}", tokenize)
    train, validation, test = (TokenStore(tokens / split) for split in SPLITS)
    summary = DataSummary.read(tokens / SUMMARY)
    saved_in = f"{rows / SKIPPED} and {tokens / SKIPPED}"
    refuse_too_many(summary.dropped.get("bad row", 0), summary.records, settings, saved_in)
    return Tokens(train, validation, test, summary)


def _local_digests(settings: DataSettings) -> list[tuple[str, str]]:
    local = (source for _, source in settings.sources() if source.place == "local")
    files = [(source, file) for source in local for file in list_files(source)]
    images = (path for source, file in files for path in image_files(file, source))
    try:
        named = [(file.name, file_digest(Path(file.path))) for _, file in files]
        return named + [(path.name, file_digest(path)) for path in images if path.is_file()]
    except OSError as error:
        raise UserError(f"{error.filename} cannot be read: {error.strerror}.") from error


def _description(tokenizer: Any) -> list[Any]:
    """All that decides which ids a text gets."""
    writable = tokenizer.init_kwargs.get(WRITABLE)
    whole = tokenizer.backend_tokenizer.to_str()
    images = filter(None, [tokenizer.init_kwargs.get(DESCRIPTION)])
    return [whole, tokenizer.chat_template, tokenizer.special_tokens_map, writable, *images]
