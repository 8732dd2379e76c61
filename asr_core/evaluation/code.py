"""Digests that tell one version of the code from another."""

import hashlib
from functools import cache
from pathlib import Path

import asr_core
from asr_core.checkpoint.sameness import syntax_of


def model_code_digest(attachments: dict[str, bytes]) -> str:
    """Identify a model's source and its neighbours, whatever their comments and layout."""
    return hashlib.sha256(ascii(syntax_of(attachments)).encode()).hexdigest()[:16]


@cache
def library_digest() -> str:
    """Identify asr_core's own source, which changes within a version in a checkout."""
    digest = hashlib.sha256()
    for path in sorted(Path(asr_core.__file__).parent.rglob("[!.]*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
