"""`fournee presets`"""

from typing import Annotated

import typer


def presets(
    name: Annotated[str | None, typer.Argument(help="Show this one, as YAML.")] = None,
) -> None:
    """List the built-in presets, which can be run or extended, or show one."""
    from contextlib import suppress
    from textwrap import indent

    from ..tasks.config.launched import FILE, read_launched
    from ..tasks.config.presets import built_in_presets, description
    from ..tasks.workspace.root import enter_workspace
    from ..training.errors import UserError, did_you_mean
    from .columns import columns
    from .printing import say, show

    shipped, root = built_in_presets(), None
    with suppress(UserError):  # they can be read outside a workspace too
        root = enter_workspace()
    texts = shipped | (read_launched(root).pinned_presets if root else {})
    if name is None:
        show(columns([[preset, description(text)] for preset, text in texts.items()]))
        say("`fournee presets NAME` shows one. Use it with `fournee run NAME` or `extends: NAME`.")
        return
    if name not in texts:
        advice = did_you_mean(name, texts) or " `fournee presets` lists them."
        raise UserError(f"There is no built-in preset called {name}.{advice}")
    show(f"  {name}:", indent(texts[name], "    ").rstrip())
    if texts[name] != shipped.get(name, texts[name]):
        say(
            f"This workspace pinned {name} at its first use, and this release has another version. "
            f"To use that, which may retrain, delete {name} from pinned_presets in {FILE}."
        )
