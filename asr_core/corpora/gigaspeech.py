"""GigaSpeech's one list, a JSON document of several gigabytes, which is read as a stream."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from asr_core.corpora.entry import Entry, duration_between, parse_seconds
from asr_core.corpora.records import Record, parse_text
from asr_core.corpora.selection import Selection
from asr_core.errors import Refused
from asr_core.storage.lines import open_text

LIST = "GigaSpeech.json"
_SUBSETS = ("XS", "S", "M", "L", "XL", "DEV", "TEST")
_SUBSET_OF_SPLIT = {"train": "XL", "dev": "DEV", "test": "TEST"}
_SIGNS = {"COMMA": ",", "PERIOD": ".", "QUESTIONMARK": "?", "EXCLAMATIONPOINT": "!"}
_SIGN = re.compile(rf"\s*<({'|'.join(_SIGNS)})>")
_NO_SPEECH = re.compile(r"(\s*<(SIL|MUSIC|NOISE|OTHER)>)+\s*")  # Its scoring ignores these too.
_BLOCK_CHARACTERS = 1 << 16


def is_list(path: Path) -> bool:
    """Return True if `path` is a file with the name of GigaSpeech's list."""
    return path.name.startswith(LIST) and path.is_file()


def choose_subset(path: Path, split: str | None) -> str:
    """Return the subset that stands for `split`, in the list at `path`."""
    if split is None:
        raise Refused(f"{path} lists all of GigaSpeech. Name a subset, as in {path.name}/DEV.")
    return _SUBSET_OF_SPLIT[split]


def read_gigaspeech(selection: Selection) -> Iterator[Entry]:
    """Yield the segments of speech that belong to the subset of `selection`."""
    path, subset = selection
    if subset not in _SUBSETS:
        raise Refused(f"{path} has no subset {subset}. Name one of {', '.join(_SUBSETS)}.")
    for number, recording in enumerate(_read_recordings(path), 1):
        where = f"{path}, recording {number}"
        try:
            for segment in recording.get("segments", ()):
                is_wanted = f"{{{subset}}}" in segment["subsets"]
                if is_wanted and not _NO_SPEECH.fullmatch(segment["text_tn"]):
                    yield _make_entry(where, recording["path"], segment)
        except (LookupError, TypeError, AttributeError) as error:
            raise Refused(f"{where} is not as GigaSpeech has it ({error!r}).") from None


def _read_recordings(path: Path) -> Iterator[Record]:
    import ijson

    with open_text(path) as file:
        blocks = (block.encode() for block in iter(partial(file.read, _BLOCK_CHARACTERS), ""))
        try:
            yield from ijson.items(ijson.from_iter(blocks), "audios.item", use_float=True)
        except (ijson.JSONError, UnicodeEncodeError) as error:
            cause = str(error).partition("\n")[0]
            raise Refused(f"{path} is not whole JSON ({cause}). Download it again.") from None


def _make_entry(where: str, audio: str, segment: Record) -> Entry:
    start = parse_seconds(str(segment["begin_time"]), "start", where)
    end = parse_seconds(str(segment["end_time"]), "end", where)
    text = parse_text(_SIGN.sub(lambda match: _SIGNS[match[1]], segment["text_tn"]), where)
    speaker = segment.get("speaker")
    return Entry(
        where,
        str(audio),
        text,
        id=str(segment["sid"]),
        speaker=None if speaker == "N/A" else speaker,
        start=start,
        duration=duration_between(start, end, where),
        language="en",
    )
