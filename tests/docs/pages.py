"""The manual's pages, and the blocks of code in them."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
PAGES = sorted([*ROOT.glob("*.md"), *DOCS.rglob("*.md"), *ROOT.glob("recipes/*/README.md")])
PAGES.append(ROOT / "benchmarks" / "README.md")
_BLOCK = re.compile(r"^(?:<!-- exit status (\d+) -->\n)?```(\w*)\n(.*?)^```", re.M | re.S)


class Block(NamedTuple):
    language: str
    text: str
    exit_status: int  # which a comment above a command gives, unless it is 0


def find_blocks(page):
    return [Block(kind, text, int(status or 0)) for status, kind, text in _BLOCK.findall(page)]


def prose(page):
    return _BLOCK.sub("", page)


def apply_edit(block, folder):
    """Do in `folder` what a reader would do with `block`.

    A file names itself in a first comment, and a diff with `--- NAME`. `@@` separates its hunks.
    """
    first, _, rest = block.text.partition("\n")
    if block.language in ("python", "yaml"):
        (folder / first.removeprefix("# ")).write_text(rest)
    elif block.language == "diff":
        path = folder / first.removeprefix("--- ")
        for hunk in rest.split("@@\n"):
            lines = hunk.splitlines(keepends=True)
            old, new = ("".join(x[1:] for x in lines if x[0] != skip) for skip in "+-")
            assert path.read_text().count(old) == 1, old
            path.write_text(path.read_text().replace(old, new))
