"""Parquet files as Hugging Face's `datasets` writes them, with the audio's bytes or its paths."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from asr_core.corpora.columns import group_by_role, normalize_name
from asr_core.corpora.entry import Entry, ReadOptions, UntranscribedOptions
from asr_core.corpora.nemo import make_entry
from asr_core.corpora.records import Record
from asr_core.corpora.unknown import refuse_known_text
from asr_core.errors import Refused

SUFFIX = ".parquet"
_SIGNATURE = b"PAR1"
_BUFFER_BYTES = 1 << 20
_ROWS_WITH_AUDIO = 16  # at a time
_ROWS_WITHOUT_AUDIO = 1024
_OTHER_TEXT_NAMES = ("normalizedtext", "textnormalized")  # VoxPopuli's and LibriTTS's


def is_parquet(path: Path) -> bool:
    """Return True if the file at `path` is named like a Parquet file, or begins like one."""
    with suppress(OSError), path.open("rb") as file:
        return path.suffix.lower() == SUFFIX or file.read(len(_SIGNATURE)) == _SIGNATURE
    return False


def read_parquet(path: Path, options: ReadOptions) -> Iterator[Entry]:
    """Yield an entry for each row of the file at `path`, whose columns `options` may name."""
    with _open(path) as file:
        types = {field.name: field.type for field in file.schema_arrow}
        audio = _choose_audio_column(path, types, options.audio_column)
        text = _choose_text_column(path, types, options)
        options = replace(options, audio_column=audio, text_column=text)
        is_struct = _kind(types[audio]) == "struct"
        leaves = {field.name for field in types[audio]} if is_struct else set()
        names = [name for name in types if _is_plain(name, types[name])]
        names += [f"{audio}.path"] if "path" in leaves else []
        has_bytes = "bytes" in leaves or _kind(types[audio]) == "binary"
        bytes_column = f"{audio}.bytes" if is_struct else audio
        embedded = _find_embedded(file, bytes_column) if has_bytes else iter(())
        batches = file.iter_batches(_ROWS_WITHOUT_AUDIO, columns=names, use_threads=False)
        for row, record in enumerate(each for batch in batches for each in batch.to_pylist()):
            where = f"{path}, row {row + 1}"
            if is_struct:
                record[audio] = (record.get(audio) or {}).get("path")
            if next(embedded, False):
                entry = _make_embedded_entry(where, path, row, record, options)
                entry.cell = bytes_column, row
            elif record.get(audio):
                entry = make_entry(where, record, options)
            else:
                entry = make_entry(where, record | {audio: f"{path.stem}-{row + 1}"}, options)
                entry.unusable = f"{where} has no audio"
            if text and entry.text is None:
                entry.unusable = f"{where} has no transcript"
                entry.cause = "no transcript"
            yield entry


def read_audio(path: Path, column: str) -> Iterator[bytes | None]:
    """Yield the bytes in `column` of each row of `path`, and None for those that are damaged."""
    with _open(path) as file:
        for group in range(file.num_row_groups):
            num_left = file.metadata.row_group(group).num_rows
            try:
                for content in _read_cells(file, group, column):
                    num_left -= 1
                    yield content
            except (OSError, ValueError) as error:
                if getattr(error, "errno", None):  # The storage has failed, and not the file.
                    raise
            yield from [None] * num_left


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    # Arrow's own allocator reserves a gigabyte, which would count against a cap on the memory.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    from pyarrow import ArrowInvalid, ArrowNotImplementedError
    from pyarrow.parquet import ParquetFile

    settings = {"buffer_size": _BUFFER_BYTES, "pre_buffer": False}
    try:
        with path.open("rb") as handle:
            if handle.read(len(_SIGNATURE)) not in (_SIGNATURE, b""):
                refuse_known_text(path)
            with closing(ParquetFile(handle, page_checksum_verification=True, **settings)) as file:
                yield file
    except (OSError, ArrowInvalid, ArrowNotImplementedError, UnicodeDecodeError) as error:
        if getattr(error, "errno", None):
            raise Refused(f"Cannot read {path}: {error}. Check the storage.") from error
        raise Refused(
            f"{path} is cut short, damaged, or no Parquet file. Download or write it again. "
            f"pyarrow says: {' '.join(str(error).split())}"
        ) from None


def _kind(arrow_type: Any) -> str:
    """Return the name of a type, such as "string" or "struct", whatever its size and encoding."""
    name = str(arrow_type).removeprefix("dictionary<values=").removeprefix("large_")
    return next((kind for kind in ("string", "binary", "struct") if name.startswith(kind)), name)


def _is_plain(name: str, arrow_type: Any) -> bool:
    """Return True for a column of texts or numbers. A language that is a number is a class's."""
    kind = _kind(arrow_type)
    if "language" in group_by_role([name]):
        return kind == "string"
    return kind.startswith(("string", "int", "uint", "float", "double", "bool"))


def _choose_audio_column(path: Path, types: dict[str, Any], chosen: str | None) -> str:
    named = group_by_role(types).get("audio", [])
    structs = [name for name in types if _kind(types[name]) == "struct"]
    with_bytes = [name for name in structs if types[name].get_field_index("bytes") >= 0]
    if len(with_bytes) > 1:
        with_bytes = [name for name in with_bytes if name in named] or with_bytes
    with_bytes = with_bytes or [name for name in named if _kind(types[name]) == "binary"]
    column = _require_one(path, "audio", types, with_bytes or named, chosen)
    kind = _kind(types[column])
    is_struct = kind == "struct" and types[column].get_field_index("array") < 0
    if not (is_struct or kind in ("string", "binary")):
        raise Refused(
            f"{path}: the column {column} seems to hold decoded samples ({types[column]}). Cast it "
            "to datasets' Audio, which holds the bytes of files, and write the data set again."
        )
    return column


def _choose_text_column(path: Path, types: dict[str, Any], options: ReadOptions) -> str | None:
    if isinstance(options, UntranscribedOptions):
        return None
    names = ["text"] if "text" in types else group_by_role(types).get("text")
    names = names or [name for name in types if normalize_name(name) in _OTHER_TEXT_NAMES]
    column = _require_one(path, "text", types, names, options.text_column)
    if _kind(types[column]) != "string":
        raise Refused(
            f"{path}: the column {column} holds {types[column]}, and a transcript is a string. "
            "Name another with data.text_column."
        )
    return column


def _require_one(
    path: Path, role: str, types: dict[str, Any], candidates: list[str], chosen: str | None
) -> str:
    """Return the column for `role`: the user's `chosen` one, or the only one of `candidates`."""
    if chosen:
        candidates = [name for name in types if normalize_name(name) == normalize_name(chosen)]
    if len(candidates) == 1:
        return candidates[0]
    problem = f"no column {chosen}" if chosen else f"no column with a usual name for the {role}"
    if candidates:
        problem = f"several columns that could hold the {role}"
    raise Refused(
        f"{path} has {problem}. Set data.{role}_column to one of: {', '.join(candidates or types)}."
    )


def _find_embedded(file: Any, column: str) -> Iterator[bool]:
    """Yield whether each row has bytes in `column`. Its statistics mostly tell without reading."""
    index = [leaf.path for leaf in file.schema].index(column)
    for group in range(file.num_row_groups):
        chunk = file.metadata.row_group(group).column(index)
        num_rows = chunk.num_values
        num_empty = chunk.statistics.null_count if chunk.statistics else None
        if num_empty in (0, num_rows):
            yield from [num_empty == 0] * num_rows
        else:
            yield from (content is not None for content in _read_cells(file, group, column))


def _read_cells(file: Any, group: int, column: str) -> Iterator[bytes | None]:
    for batch in file.iter_batches(_ROWS_WITH_AUDIO, [group], [column], use_threads=False):
        for cell in batch.column(0).to_pylist():
            yield cell["bytes"] if isinstance(cell, dict) else cell


def _make_embedded_entry(
    where: str, path: Path, row: int, record: Record, options: ReadOptions
) -> Entry:
    """Return the entry of a row that holds its audio. A path beside that only gives it a name."""
    column = str(options.audio_column)
    name = PurePosixPath(record.get(column) or "").name or f"{path.stem}-{row + 1}.audio"
    entry = make_entry(where, record | {column: name}, options, is_clip=True)
    entry.member = f"{row + 1}/{name}"  # The row's number tells equal names apart.
    entry.audio = str(path)
    return entry
