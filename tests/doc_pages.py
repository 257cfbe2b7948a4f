"""The code blocks of the README and the docs."""

import re
from pathlib import Path

CHECKOUT = Path(__file__).parents[1]
DEFAULT_URL = "http://127.0.0.1:8000/v1"
"""Of `fournee serve`. A test replaces it with that of a server which it has started."""


def pages():
    found = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/**/*.md"))]
    return [str(path.relative_to(CHECKOUT)) for path in found]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (CHECKOUT / page).read_text("utf-8"), re.DOTALL)
