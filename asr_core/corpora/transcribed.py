"""The record of the files that `asr transcribe -o` has written to a folder."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

RECORD_FILE = ".transcribed.jsonl"


def read_record(folder: Path) -> Iterator[dict[str, Any]]:
    """Yield an entry for each time that a file was written to `folder`, with it as `output`."""
    with suppress(FileNotFoundError), (folder / RECORD_FILE).open("rb") as lines:
        for line in lines:
            with suppress(ValueError, AttributeError):  # A kill has torn the line.
                entry = json.loads(line)
                if {"output", "sha256"} <= entry.keys():
                    yield entry


def list_label_tables(folder: Path) -> list[Path]:
    """Return the tables of pseudo-labels in `folder`. Any other tables there are the user's."""
    paths = {folder / entry["output"] for entry in read_record(folder)}
    return sorted(path for path in paths if path.suffix == ".csv" and path.is_file())
