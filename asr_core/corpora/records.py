"""Manifests of objects: JSON Lines, JSON and YAML."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from asr_core.errors import Refused
from asr_core.storage.lines import open_text, read_lines, read_text

Record = dict[str, Any]
_JSON_SUFFIXES = {".json", ".jsonl"}
_YAML_SUFFIXES = {".yaml", ".yml"}
_SURROGATE = re.compile("[\ud800-\udfff]")


def has_records(path: Path) -> bool:
    """Return True if the contents or the suffix of `path` show it to be JSON or YAML."""
    if _read_start(path).startswith("{"):
        return True
    return bool((_JSON_SUFFIXES | _YAML_SUFFIXES) & _suffixes(path))


def read_records(path: Path) -> Iterator[tuple[str, Record]]:
    """Yield the place and the contents of each object in the file at `path`.

    JSON Lines are streamed. The other formats must fit in memory.
    """
    start = _read_start(path)
    if _YAML_SUFFIXES & _suffixes(path) and not start.startswith("{"):
        yield from _list_records(str(path), _parse_yaml(path))
    elif start.startswith("[") or start.split("\n")[0].strip() == "{":
        yield from _list_records(str(path), _parse_document(str(path), read_text(path)))
    else:
        for where, line in read_lines(path):
            record = _parse_json(where, line)
            if not isinstance(record, dict):
                raise Refused(f"{where} is not a JSON object. Write one on each line.")
            if _is_keyed_by_id(record):
                yield from _list_records(where, _parse_document(where, line))
            else:
                yield where, record


def parse_text(value: object, where: str) -> str | None:
    """Return `value` as a transcript, or None if it is missing. `where` is for errors."""
    if isinstance(value, list | dict | bool):
        raise Refused(f"{where}: the transcript must be a string.")
    if "\0" in str(value):
        raise Refused(f"{where}: the transcript holds a NUL character. Remove it.")
    if surrogate := _SURROGATE.search(str(value)):
        raise Refused(
            f"{where}: the transcript holds {surrogate[0]!a}, half a character. Remove it."
        )
    return None if value is None else str(value)


def parse_name(value: object) -> str | None:
    """Return `value` as an id or a name, or None if it is missing or empty."""
    return None if value is None or value == "" else str(value)


def _suffixes(path: Path) -> set[str]:
    return {suffix.lower() for suffix in path.suffixes[-2:]}


def _read_start(path: Path) -> str:
    with open_text(path) as text:
        return text.read(1000).lstrip("\ufeff").lstrip()


def _is_keyed_by_id(document: object) -> bool:
    """Return True for objects that are keyed by their ids, as SpeechBrain writes them."""
    return isinstance(document, dict) and {type(value) for value in document.values()} == {dict}


def _list_records(where: str, document: Any) -> Iterator[tuple[str, Record]]:
    if _is_keyed_by_id(document):
        document = [{"id": name} | record for name, record in document.items()]
    if not isinstance(document, list):
        raise Refused(f"{where} must hold a list of objects, or an object on each line.")
    for number, record in enumerate(document, 1):
        if not isinstance(record, dict):
            raise Refused(f"{where}: entry {number} is not a JSON object.")
        yield f"{where}, entry {number}", record


def _parse_document(where: str, text: str) -> Any:
    """Parse JSON. Objects that are keyed by their ids become a list, since ids may repeat."""
    document = _parse_json(where, text)
    if not _is_keyed_by_id(document):
        return document
    pairs: list[tuple[str, Any]] = []

    def collect_pairs(items: list[tuple[str, Any]]) -> Record:
        pairs[:] = items  # The outermost object is the last to be closed.
        return dict(items)

    json.loads(text, object_pairs_hook=collect_pairs)
    return [{"id": name} | record for name, record in pairs if isinstance(record, dict)]


def _parse_json(where: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        cause = error if "\n" in text else getattr(error, "msg", error)
        raise Refused(f"{where} is not JSON ({cause}). Write an object on each line.") from None


def _parse_yaml(path: Path) -> Any:
    try:
        return yaml.load(read_text(path), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except yaml.YAMLError as error:
        raise Refused(f"{path} is not plain YAML: {' '.join(str(error).split())}") from None
