"""A MkDocs hook that makes links to files outside docs/ work in the built site.

A page links to `../examples/count_primes.py`, which is right in a repository browser. MkDocs knows
only the files in docs/, so this hook adds each such target to the site and points the link at it.
"""

import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
RELATIVE_LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+")


def on_files(files, config):
    waiting = [target for page in DOCS.glob("*.md") for target in targets(page)]
    while waiting:
        path = waiting.pop()
        if not path.is_relative_to(DOCS) and site_path(path) not in files.src_uris:
            files.append(
                File.generated(
                    config,
                    site_path(path),
                    content=content(path),
                    inclusion=InclusionLevel.NOT_IN_NAV,
                )
            )
            waiting += targets(path)
    return files


def on_page_markdown(markdown, page, **_):
    return markdown if page.file.generated_by else with_site_links(markdown, DOCS)


def targets(path):
    """The files and folders that the page for this path links to."""
    if path.is_dir():
        return sorted(it for it in path.iterdir() if it.is_file())
    links = RELATIVE_LINK.findall(path.read_text()) if path.suffix == ".md" else []
    return [it for link in links if (it := (path.parent / link).resolve()).exists()]


def site_path(path):
    """Where a file is in the site. All pages are in one folder, so links need no `../`."""
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    name = "-".join(path.relative_to(ROOT).parts).lstrip(".")
    if path.suffix == ".ipynb":
        return name
    # The prefix keeps MkDocs from taking README.md for the home page.
    return f"repository-{name.removesuffix('.md')}.md"


def content(path):
    """Markdown is shown as it is, a folder as a list, and code as a listing. Notebooks download."""
    title = f"# {path.relative_to(ROOT)}\n\n"
    if path.is_dir():
        return title + "".join(f"- [{it.name}]({site_path(it)})\n" for it in targets(path))
    if path.suffix == ".md":
        return with_site_links(path.read_text(), path.parent)
    if path.suffix == ".ipynb":
        return path.read_bytes()
    return f"{title}````{path.suffix.lstrip('.')}\n{path.read_text()}````\n"


def with_site_links(markdown, folder):
    def replace(link):
        target = (folder / link[0]).resolve()
        # A link to nothing stays as it is, and MkDocs reports it.
        return site_path(target) if target.exists() else link[0]

    return RELATIVE_LINK.sub(replace, markdown)
