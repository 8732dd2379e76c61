"""Digests that tell one version of the code from another."""

import ast
import hashlib
import io
import zipfile
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import asr_core
from asr_core.stored.format import MODULES, SOURCE

_HAVE_DOCSTRINGS = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def model_code_digest(attachments: Mapping[str, bytes]) -> str:
    """Identify a model's source and its neighbours, whatever their comments and layout."""
    sources = {SOURCE: attachments.get(SOURCE, b"")}
    if MODULES in attachments:
        with zipfile.ZipFile(io.BytesIO(attachments[MODULES])) as archive:
            sources |= {name: archive.read(name) for name in archive.namelist()}
    described = [(name, _statements(source)) for name, source in sorted(sources.items())]
    return hashlib.sha256(ascii(described).encode()).hexdigest()[:16]


@cache
def library_digest() -> str:
    """Identify asr_core's own source, which changes within a version in a checkout."""
    digest = hashlib.sha256()
    for path in sorted(Path(asr_core.__file__).parent.rglob("[!.]*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _statements(source: bytes) -> str | bytes:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # a compiled extension, or the syntax of a later Python
        return source
    for node in ast.walk(tree):
        if isinstance(node, _HAVE_DOCSTRINGS) and ast.get_docstring(node) is not None:
            del node.body[0]
    return ast.dump(tree)
