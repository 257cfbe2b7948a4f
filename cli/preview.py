"""`fournee preview`"""

from typing import Annotated

import typer


def preview(
    file: Annotated[
        str | None,
        typer.Argument(metavar="FILE", help="Or a folder, a glob, a Hub data set, an s3:// URL."),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(help="Whose tokenizer and template. By default, SmolLM2-135M-Instruct's."),
    ] = None,
    experiment: Annotated[
        str | None, typer.Option(metavar="NAME", help="Take the settings of this experiment.")
    ] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="A setting, as in data.max_length=512."),
    ] = None,
    rows: Annotated[int, typer.Option(min=0, help="How many rows to show.")] = 3,
    as_json: Annotated[
        bool, typer.Option("--json", help="One JSON line for every sample that is kept.")
    ] = False,
) -> None:
    """Show a file's rows as the model will see them, and what it will learn from them."""
    from ..tasks.commands.preview import preview_context, preview_settings, preview_tokenizer
    from ..training.data.sources.locations import list_files
    from ..training.data.tokens.tokenizer import leave_torch_unloaded

    leave_torch_unloaded()
    settings = preview_settings(file, model, experiment, overrides or ())
    for _, source in settings.data.sources():
        if source.place == "local":
            list_files(source)  # a wrong name fails before anything is loaded

    from ..training.data.preview import SAMPLED_BYTES, Preview
    from .preview_printing import print_json_lines, print_summary

    tokenizer = preview_tokenizer(settings, experiment)
    max_bytes = float("inf") if as_json else SAMPLED_BYTES
    context = preview_context(settings, tokenizer)
    sample = Preview(
        settings.data, tokenizer, settings.tokenizer.special_tokens, max_bytes, context
    )
    if as_json:
        print_json_lines(sample)
    else:
        print_summary(sample, rows)
    sample.refuse_outcome()
