"""Digests that tell one version of the code from another."""

import hashlib
import sys
from functools import cache
from pathlib import Path

import asr_core
from asr_core.models.compatibility import normalized_syntax
from asr_core.models.source import read_with_neighbours


def model_code_digest(attachments: dict[str, bytes]) -> str:
    """Identify the source files in `attachments`, whatever their comments and layout."""
    return hashlib.sha256(ascii(normalized_syntax(attachments)).encode()).hexdigest()[:16]


def recipe_code_digest() -> str | None:
    """Identify the running script and its neighbours, which hold the loss and the loop."""
    script = getattr(sys.modules["__main__"], "__file__", None)
    sources = read_with_neighbours(Path(script).resolve()) if script else {}
    return model_code_digest(sources) if sources else None


@cache
def library_digest() -> str:
    """Identify asr_core's own source, which changes within a version in a checkout."""
    digest = hashlib.sha256()
    for path in sorted(Path(asr_core.__file__).parent.rglob("[!.]*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
