"""The manual as a repository browser shows it. `make docs` checks the built site."""

import re
from pathlib import Path

import pytest

import ray_on_spark

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings}


def broken_links(page):
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link


@pytest.mark.parametrize("page", PAGES, ids=lambda it: it.name)
def test_relative_links_and_their_anchors_resolve(page):
    assert list(broken_links(page)) == []


def test_the_api_reference_has_an_entry_for_each_public_name():
    page = (ROOT / "docs/api.md").read_text()
    entries = re.findall(r"^::: ray_on_spark\.(\w+)$", page, re.MULTILINE)
    assert sorted(entries) == sorted(ray_on_spark.__all__)


def test_the_api_reference_names_each_pytest_fixture():
    source = (ROOT / "ray_on_spark/pytest_plugin.py").read_text()
    fixtures = re.findall(r"^@pytest\.fixture.*\ndef ([a-z]\w*)", source, re.MULTILINE)
    section = (ROOT / "docs/api.md").read_text().split("\n## Fixtures\n")[1].split("\n## ")[0]
    assert set(re.findall(r"`(\w+)`", section)) == set(fixtures)


def test_a_missing_file_or_heading_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A `node's` life\n```\n# Comment\n```\n"
        "[a](#a-nodes-life) [b](page.md#comment) [c](gone.md) [d](https://example.com)"
    )
    assert list(broken_links(page)) == ["page.md#comment", "gone.md"]
