"""`fournee export`"""

from typing import Annotated

import typer


def export(
    name: Annotated[str, typer.Argument(help="An experiment that has been trained.")],
    gguf: Annotated[
        list[str] | None,
        typer.Option(metavar="QUANTIZATION", help="f16, q8_0 or q4_k_m. Repeat it for several."),
    ] = None,
) -> None:
    """Make and test the files for llama.cpp and Ollama. Nothing is trained or published."""
    from ..flows.export import export_experiment
    from ..training.exporting.results import MODELFILE, Exports
    from .printing import say

    layout = export_experiment(name, gguf or [])
    folder = layout.export.relative_to(layout.root)
    say(f"The files are in {folder}.")
    if (layout.export / MODELFILE).exists():
        say(f"For Ollama: ollama create {name.lower()} --file {folder / MODELFILE}")
    elif not Exports.found_in(layout.export).gguf:
        say(f"For llama.cpp and Ollama, add a GGUF file: fournee export {name} --gguf q8_0")
    if gguf:
        say(f"`fournee run {name}` keeps and publishes those that export.gguf names.")
