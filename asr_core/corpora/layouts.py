"""The lists that well-known corpora ship with, which have a line for each recording.

lhotse's recipes for these corpora open every recording and stop at a damaged one, need all splits,
and hold them in memory. So each corpus is described by a `Layout`, and one reader takes them all.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from asr_core.corpora.cells import split_cells
from asr_core.corpora.columns import normalize_name
from asr_core.corpora.entry import Entry, ReadOptions
from asr_core.errors import Refused
from asr_core.storage.lines import numbered_lines
from asr_core.storage.suffixes import SUFFIXES
from asr_core.text.languages import language_code

_SAMPLED_LINES = 50


@dataclass(frozen=True)
class Layout:
    """The form of a corpus's list.

    Args:
        name: The corpus's name, for messages.
        file_name: Matches the names that the list ships under.
        delimiter: The character between two cells.
        columns: The cells of a line. A header with `id` and the first of `texts` replaces them.
        id: Matches the cell `id`. Its groups may be used in `audio`, and `speaker` is the speaker.
        audio: The recording's path, from a folder that `choose_base` finds.
        texts: The columns of the transcript, of which the first that is not empty counts.
        may_lack_last: Whether a line may be without the last of the `columns`.
        language: The language of all recordings, if the corpus has only one.
        language_folder: Else its group `language` finds that in the list's path.
    """

    name: str
    file_name: re.Pattern[str]
    delimiter: str
    columns: tuple[str, ...]
    id: re.Pattern[str]
    audio: str = "{id}"
    texts: tuple[str, ...] = ("text",)
    may_lack_last: bool = False
    language: str | None = None
    language_folder: re.Pattern[str] | None = None


AISHELL = Layout(
    "AISHELL",
    re.compile(r"aishell_transcript.*\.txt"),
    " ",
    ("id", "text"),
    re.compile(r"\w+(?P<speaker>S\d{4})W\d+"),
    audio="{speaker}/{id}.wav",
    language="zh",
)
_LJSPEECH = Layout(
    "LJSpeech",
    re.compile(r"metadata\.csv"),
    "|",
    ("id", "text", "normalized_text"),
    re.compile(r"[^\s,;]+"),
    texts=("normalized_text", "text"),
    may_lack_last=True,  # Many corpora borrow its form, and have one text.
)
_LAYOUTS = (
    replace(_LJSPEECH, id=re.compile(r"[A-Z]{2}\d{3}-\d{4}")),
    Layout(
        "MLS",
        re.compile(r"transcripts\.txt"),
        "\t",
        ("id", "text"),
        re.compile(r"(?P<speaker>\d+)_(?P<book>\d+)_\d+"),
        audio="{speaker}/{book}/{id}",
        language_folder=re.compile(r"/mls_(?P<language>[a-z]+)(_opus)?/\w+/[^/]+$"),
    ),
    Layout(
        "VoxPopuli",
        re.compile(r"asr_(train|dev|test)\.tsv"),
        "\t",
        ("id", "raw_text", "normalized_text", "speaker_id", "split", "gender"),
        re.compile(r"(?P<year>\d{4})\S+"),
        audio="{year}/{id}",
        texts=("normalized_text", "raw_text"),
        language_folder=re.compile(r"/transcribed_data/(?P<language>[a-z]{2})/[^/]+$"),
    ),
    Layout(
        "FLEURS",
        re.compile(r"(train|dev|test)\.tsv"),
        "\t",
        ("prompt", "id", "raw_transcription", "transcription", "letters", "samples", "gender"),
        re.compile(r"\d+\.\w+"),
        texts=("transcription", "raw_transcription"),
        language_folder=re.compile(r"/(?P<language>[a-z]{2,3})(_[a-z]{4})?_\w{2,3}/[^/]+$"),
    ),
)
_UNUSED_COLUMNS = ("id", "speaker", "speaker_id", "letters", "samples")


def has_known_name(name: str) -> bool:
    """Return True if some corpus ships its list under the file name `name`."""
    return any(layout.file_name.fullmatch(name) for layout in (AISHELL, *_LAYOUTS))


def find_layout(path: Path) -> Layout | None:
    """Return the layout that most of the first lines of the list at `path` have, if any."""
    for layout in _list_candidates(path):
        rows = [row for _, row in islice(_read_rows(path, layout), _SAMPLED_LINES)]
        if 2 * sum(1 for row in rows if row) > len(rows):
            return layout
    return None


def _list_candidates(path: Path) -> Iterator[Layout]:
    """Yield the layouts, also as a spreadsheet saves them.

    LJSpeech's is so plain that either the file's name or the ids must be its own too.
    """
    if path.name.startswith("metadata"):
        yield _LJSPEECH
    for layout in _LAYOUTS:
        for delimiter in "\t|,;":
            yield replace(layout, delimiter=delimiter)


def read_list(path: Path, layout: Layout, options: ReadOptions) -> Iterator[Entry]:
    """Yield the entries of the file `path`, which has `layout`. `options` may choose the text."""
    text_column = options.text_column
    language = layout.language
    if layout.language_folder and (match := layout.language_folder.search(str(path))):
        language = language_code(match["language"])
    if layout.name == _LJSPEECH.name and not text_column:
        _refuse_labels_in_last_column(path, layout)
    for where, row in _read_rows(path, layout):
        if row is None:
            cells = ", ".join(layout.columns)
            raise Refused(f"{where} is no line of {layout.name}'s, which has: {cells}. Correct it.")
        # The setting may be meant for another manifest of the run.
        names = [text_column] if text_column and text_column in row else layout.texts
        text = next((row[name] for name in names if row.get(name)), "")
        has_suffix = row["id"].lower().endswith(SUFFIXES)
        speaker = row.get("speaker") or row.get("speaker_id")
        yield Entry(
            where,
            layout.audio.format_map(row),
            text,
            id=None if has_suffix else row["id"],
            speaker=None if speaker == "None" else speaker,
            language=language,
            columns={k: v for k, v in row.items() if k not in (*_UNUSED_COLUMNS, *layout.texts)},
            may_be_a_note=not text and not any(map(str.isdigit, row["id"])),
        )


def _read_rows(path: Path, layout: Layout) -> Iterator[tuple[str, dict[str, str] | None]]:
    """Yield the place of each line, and None if it does not fit.

    Otherwise it comes with its cells and the parts of its id, by their names.
    """
    columns = layout.columns
    known = {normalize_name(name): name for name in columns}
    num_optional = 1 if layout.may_lack_last else 0
    for number, line in numbered_lines(path):
        cells = _split_line(line, layout.delimiter, len(columns) - num_optional)
        names = _name_columns(cells, known) if number <= _SAMPLED_LINES else ()
        if {"id", layout.texts[0]} <= set(names):
            columns = names
        elif any(cells):
            row = dict(zip(columns, cells, strict=False))
            is_complete = len(row) >= len(columns) - num_optional and not any(cells[len(columns) :])
            match = layout.id.fullmatch(row.get("id", "")) if is_complete else None
            yield f"{path}:{number}", row | match.groupdict() if match else None


def _name_columns(header: list[str], known: dict[str, str]) -> tuple[str, ...]:
    return tuple(known.get(normalize_name(cell), cell) for cell in header if cell)


def _split_line(line: str, delimiter: str, count: int) -> list[str]:
    """Return a line's cells. These lists escape no quotes, unless a spreadsheet has saved them."""
    if delimiter == " ":
        return line.split(maxsplit=1)
    cells = split_cells(line, delimiter)
    if len(cells) < count:
        return [cell.strip() for cell in line.split(delimiter)]
    is_csv = delimiter in ",;" or cells[0].inside is not None
    return [
        cell.value if is_csv or {'"', delimiter} & set(cell.inside or "") else cell.raw.strip()
        for cell in cells
    ]


def _refuse_labels_in_last_column(path: Path, layout: Layout) -> None:
    """Refuse a list that borrows LJSpeech's form, and has a speaker in place of its second text."""
    rows = [row for _, row in islice(_read_rows(path, layout), _SAMPLED_LINES) if row]
    texts = {row.get("text", "") for row in rows}
    last_cells = {row.get("normalized_text") or row.get("text", "") for row in rows}
    is_much_shorter = 2 * sum(map(len, last_cells)) < sum(map(len, texts))
    if is_much_shorter or 2 * len(last_cells) <= len(texts):
        raise Refused(
            f"{path} has LJSpeech's form, but its last column seems to hold speakers or labels. "
            "Add a header, such as path|text|speaker."
        )
