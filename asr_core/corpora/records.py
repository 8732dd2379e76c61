"""Manifests of objects: JSON Lines, JSON and YAML."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from asr_core.errors import Refused
from asr_core.storage.lines import opened, read_lines, read_text

Record = dict[str, Any]
_JSON, _YAML = {".json", ".jsonl"}, {".yaml", ".yml"}
_SURROGATE = re.compile("[\ud800-\udfff]")


def has_records(path: Path) -> bool:
    return _opening(path).startswith("{") or bool((_JSON | _YAML) & _suffixes(path))


def read_records(path: Path) -> Iterator[tuple[str, Record]]:
    """Each with its place. JSON Lines are streamed; the others must fit in memory."""
    opening = _opening(path)
    if _YAML & _suffixes(path) and not opening.startswith("{"):
        yield from _items(str(path), _parse_yaml(path))
    elif opening.startswith("[") or opening.split("\n")[0].strip() == "{":
        yield from _items(str(path), _parse_whole(str(path), read_text(path)))
    else:
        for where, line in read_lines(path):
            if not isinstance(record := _parse_json(where, line), dict):
                raise Refused(f"{where} is not a JSON object. Write one on each line.")
            if _is_by_id(record):
                yield from _items(where, _parse_whole(where, line))
            else:
                yield where, record


def text_of(value: object, where: str) -> str | None:
    if isinstance(value, list | dict | bool):
        raise Refused(f"{where}: the transcript must be a string.")
    if "\0" in str(value):
        raise Refused(f"{where}: the transcript holds a NUL character. Remove it.")
    if half := _SURROGATE.search(str(value)):
        raise Refused(f"{where}: the transcript holds {half[0]!a}, half a character. Remove it.")
    return None if value is None else str(value)


def name_of(value: object) -> str | None:
    return None if value is None or value == "" else str(value)


def _suffixes(path: Path) -> set[str]:
    return {suffix.lower() for suffix in path.suffixes[-2:]}


def _opening(path: Path) -> str:
    with opened(path) as text:
        return text.read(1000).lstrip("\ufeff").lstrip()


def _is_by_id(whole: object) -> bool:
    """As SpeechBrain writes them."""
    return isinstance(whole, dict) and {type(each) for each in whole.values()} == {dict}


def _items(where: str, whole: Any) -> Iterator[tuple[str, Record]]:
    if _is_by_id(whole):
        whole = [{"id": name} | record for name, record in whole.items()]
    if not isinstance(whole, list):
        raise Refused(f"{where} must hold a list of objects, or an object on each line.")
    for number, record in enumerate(whole, 1):
        if not isinstance(record, dict):
            raise Refused(f"{where}: entry {number} is not a JSON object.")
        yield f"{where}, entry {number}", record


def _parse_whole(where: str, text: str) -> Any:
    """Objects that are keyed by their ids become a list, since several may have one id."""
    whole = _parse_json(where, text)
    if not _is_by_id(whole):
        return whole
    pairs: list[tuple[str, Any]] = []

    def keep_the_outermost(items: list[tuple[str, Any]]) -> Record:
        pairs[:] = items  # it is the last to be closed
        return dict(items)

    json.loads(text, object_pairs_hook=keep_the_outermost)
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
