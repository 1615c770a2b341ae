"""MkDocs hooks: the pages of the site that are not in docs/, and the links that leave it."""

import re
from pathlib import Path

from mkdocs.structure.files import File

import polyaccel
from polyaccel.compare.function import compare

ROOT = Path(__file__).parent.parent
FROM_ROOT = {"index.md": "README.md", "changelog.md": "CHANGELOG.md"}
LINK = re.compile(r"\[([^\]]+)\]\((?!https?:|#)([^)]+)\)")


def reference():
    """One entry for each public name, from its docstring."""
    entries = []
    for name in polyaccel.__all__:
        value = compare if name == "compare" else getattr(polyaccel, name)  # That is a package.
        entries.append(
            f"::: {value.__module__}.{value.__name__}\n    options:\n"
            "      show_root_full_path: false\n      heading_level: 2\n"
        )
    return "\n".join(["# API reference\n", *entries, "::: polyaccel.errors\n"])


def on_files(files, config):
    for page, name in FROM_ROOT.items():
        files.append(File.generated(config, page, content=(ROOT / name).read_text("utf-8")))
    files.append(File.generated(config, "reference.md", content=reference()))
    return files


def on_page_markdown(markdown, page, **_):
    """Point each link at its page of the site. One to a source file keeps only its text."""
    folder = ROOT if page.file.src_uri in FROM_ROOT else ROOT / "docs"
    pages = {ROOT / name: page for page, name in FROM_ROOT.items()}

    def relink(match):
        name, mark, anchor = match[2].partition("#")
        target = (folder / name).resolve()
        if target in pages or target.parent == ROOT / "docs":
            return f"[{match[1]}]({pages.get(target, target.name)}{mark}{anchor})"
        return match[1] if target.exists() else match[0]

    return LINK.sub(relink, markdown)
