"""What the generated pages share."""

import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
NOTICE = "<!-- `python -m tools.manual` generates this page. Edit the code that it describes. -->"


def join(*blocks: str) -> str:
    """Join the Markdown `blocks` that are not empty."""
    return "\n\n".join(block for block in blocks if block)


def fence(language: str, code: str) -> str:
    """Return `code` as a block in that `language`."""
    return f"```{language}\n{code}\n```"


def escape(text: str) -> str:
    """Return a docstring's or a help's `text` on one line, with only its backticks as markup."""
    parts = " ".join(text.split()).split("`")
    parts[::2] = [re.sub(r"[*\[\]]", r"\\\g<0>", part).replace("<", "&lt;") for part in parts[::2]]
    return "`".join(parts)


def paragraphs(text: str) -> str:
    """Return the prose of a docstring, in which an indented paragraph is code."""
    blocks = []
    for block in text.split("\n\n"):
        is_code = block.startswith("    ")
        blocks.append(fence("text", textwrap.dedent(block)) if is_code else escape(block))
    return join(*blocks)
