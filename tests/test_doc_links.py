"""The manual's links lead somewhere, and so do the source's references to the manual."""

import re

import pytest

from tests.doc_pages import CHECKOUT, FENCE, pages

SOURCES = (".ci", "benchmarks", "cli", "examples", "flows", "infra", "tasks", "training")


def prose(path):
    return FENCE.sub("", path.read_text("utf-8"))


def anchors(path):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", prose(CHECKOUT / page))
    return [target for target in targets if "://" not in target]


def resolves(target, start):
    name, _, anchor = target.partition("#")
    path = start.parent / name if name else start
    return path.exists() and (not anchor or anchor in anchors(path))


@pytest.mark.parametrize("page", pages())
def test_a_page_s_links_resolve(page):
    assert not [target for target in links(page) if not resolves(target, CHECKOUT / page)]


def test_the_source_names_only_pages_and_anchors_that_exist():
    files = [
        *CHECKOUT.glob("*"),
        *(path for top in SOURCES for path in CHECKOUT.glob(f"{top}/**/*")),
    ]
    named = {
        (target, str(path.relative_to(CHECKOUT)))
        for path in files
        if path.is_file() and path.suffix != ".pyc"
        for target in re.findall(
            r"\bdocs/[\w/-]+\.md(?:#[\w-]+)?", path.read_text("utf-8", "ignore")
        )
    }
    assert named
    assert not [found for found in named if not resolves(found[0], CHECKOUT / "README.md")]


def test_the_readme_leads_to_every_page():
    linked = {target.partition("#")[0] for target in links("README.md")}
    assert set(pages()) - linked == {"README.md"}
