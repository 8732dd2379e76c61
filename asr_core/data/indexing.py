"""From a stream of utterances to a prepared set, in memory that hardly grows with it."""

import math
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import asdict
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from asr_core import files, kept, threads
from asr_core.audio import Unreadable
from asr_core.corpora.paths import locate
from asr_core.corpora.utterance import LeftOut, Place, Utterance
from asr_core.data import commands, manifest
from asr_core.data.cuts import DAMAGED, OUTSIDE, Cut, CutMaker, file_of, needs_ffmpeg, said_of
from asr_core.data.manifest import LEFT_OUT, Manifest
from asr_core.errors import Refused
from asr_core.tokenizer import Tokenizer, frames_needed

LONGEST_SECONDS = 600
_READERS = 8
_CHUNK = 64  # utterances for a thread at a time


class Written(NamedTuple):
    fingerprint: str
    kept: int
    listed: int  # with those that were filtered or unreadable
    unreadable: dict[str, dict[str, Any]]
    example: str  # of what was left out


def write_set(
    folder: Path,
    name: str,
    utterances: Iterable[Utterance | LeftOut],
    keeps: Callable[[float], bool],
    make_cut: CutMaker,
    without: Mapping[str, str] | None = None,
) -> Written:
    """Those in `without` count as unreadable, for the reasons given, whatever their audio is."""
    unreadable: dict[str, dict[str, Any]] = {}
    counts, causes, example, began = Counter[str](), Counter[str](), "", time.time_ns()

    uses_ffmpeg = False

    def kept_cuts(note: Callable[[str], object], used: _Outputs) -> Iterator[Cut]:
        nonlocal example, uses_ffmpeg
        pairs = with_cuts(utterances, make_cut, without or {})
        for each, cut in tqdm(pairs, name, unit=" utterances", leave=False, disable=None):
            if isinstance(cut, Unreadable):
                reason = cut.reason
                causes[cut.cause] += 1
                if each.text is not None:
                    unreadable[each.id] = _details(each, cut, began)
            elif not keeps(cut["duration"]):
                counts["filtered"] += 1
                causes["outside the duration limits"] += 1
                reason = (
                    f"its {cut['duration']:.2f} s are outside data.min_seconds and data.max_seconds"
                )
            else:
                _check_length(name, cut)
                counts["kept"] += 1
                uses_ffmpeg = uses_ffmpeg or needs_ffmpeg(cut)
                used.note(each, cut)
                yield cut
                continue
            example = example or f"{each.id}: {reason}"
            note(f"{each.id}\t{' '.join(reason.split())}\n")

    with (folder / LEFT_OUT).open("w", encoding="utf-8") as notes, _Outputs(folder) as outputs:
        fingerprint = manifest.write_manifest(folder, kept_cuts(notes.write, outputs))
    info = {"fingerprint": fingerprint, "filtered": counts["filtered"], "unreadable": unreadable}
    info |= {"version": make_cut.version, "columns": True, "causes": causes, "ffmpeg": uses_ffmpeg}
    files.write_json(folder / "info.json", info)
    listed = counts.total() + len(unreadable)
    return Written(fingerprint, counts["kept"], listed, unreadable, example)


class _Outputs(ExitStack):
    """Lists the commands' outputs that a set uses, if it uses any."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._path = folder / commands.LIST
        self._write: Callable[[str], object] | None = None
        self._last: Path | None = None

    def note(self, each: Utterance | LeftOut, cut: Cut) -> None:
        if isinstance(each, Utterance) and each.command and file_of(cut) != self._last:
            self._write = self._write or self.enter_context(self._path.open("w")).write
            self._last = file_of(cut)
            self._write(commands.describe(each.command, each.audio, self._last))


def turned_up(unreadable: Mapping[str, dict[str, Any]], make_cut: CutMaker) -> list[str]:
    """Those of a set's unreadable utterances that can be read now."""

    def is_readable(name: str, details: dict[str, Any]) -> bool:
        if "stamp" in details and details["stamp"] == _stamp(details["audio"]):
            return False  # known without decoding it again
        where: dict[str, Any] = {"_place": ()} | details.get("where", {})
        where["_place"] = Place(*where["_place"])
        utterance = Utterance(name, locate(Path(), details["audio"]), "", **where)
        try:
            return not isinstance(make_cut(utterance), Unreadable)
        except kept.Unwritable:  # there is nowhere to put its command's output
            return False

    return [name for name, x in unreadable.items() if "audio" in x and is_readable(name, x)]


def too_wordy(train: Manifest, tokenizer: Tokenizer, frame_rate: float) -> dict[int, str]:
    """The rows whose transcript cannot be aligned to so many frames a second, with the reason."""
    found = {}
    for row in range(len(train)):
        frames = math.ceil(int(train.milliseconds[row]) * frame_rate / 1000)
        if 2 * train.characters[row] + 1 <= frames:  # even with a blank between all tokens
            continue
        if (needed := frames_needed(tokenizer.encode(train.text(row)))) > frames:
            found[row] = (
                f"its text is too long: it needs {needed} frames, and the audio gives {frames}"
            )
    return found


def write_without(folder: Path, whole: Manifest, reasons: dict[int, str]) -> None:
    cuts = (whole.entry(row) for row in range(len(whole)) if row not in reasons)
    info: dict[str, Any] = whole.info | {"fingerprint": manifest.write_manifest(folder, cuts)}
    if "causes" in info:
        info["causes"] = info["causes"] | {"text too long for its audio": len(reasons)}
    files.write_json(folder / "info.json", info)
    notes = chain(whole.left_out(), ((whole.id(row), reason) for row, reason in reasons.items()))
    files.write_text(folder / LEFT_OUT, "".join(f"{name}\t{reason}\n" for name, reason in notes))


def write_with_columns(folder: Path, old: Manifest, listed: Iterable[Utterance | LeftOut]) -> None:
    """The same set with languages and columns, which `listed` gives in the same order."""
    utterances = (each for each in listed if isinstance(each, Utterance))

    def completed(cut: Cut) -> Cut:
        if same := next((each for each in utterances if each.id == cut["id"]), None):
            cut["supervisions"][0] |= said_of(same)
        return cut

    manifest.write_manifest(folder, map(completed, map(old.entry, range(len(old)))))
    files.write_json(folder / "info.json", old.info | {"columns": True})
    files.write_text(folder / LEFT_OUT, "".join(f"{name}\t{why}\n" for name, why in old.left_out()))


def with_cuts(
    utterances: Iterable[Utterance | LeftOut], make_cut: CutMaker, without: Mapping[str, str]
) -> Iterator[tuple[Utterance | LeftOut, Cut | Unreadable]]:
    def cut_of(each: Utterance | LeftOut) -> Cut | Unreadable:
        if isinstance(each, LeftOut):
            return Unreadable(each.reason, cause=each.cause)
        return Unreadable(without[each.id]) if each.id in without else make_cut(each)

    def look_at(chunk: list[Utterance | LeftOut]) -> list[Cut | Unreadable]:
        return list(map(cut_of, chunk))

    stream = iter(utterances)
    chunks = iter(lambda: list(islice(stream, _CHUNK)), [])
    with threads.Pool(_READERS) as pool:
        while several := list(islice(chunks, 4 * _READERS)):  # `map` would read all at once
            yield from zip(chain(*several), chain(*pool.map(look_at, several)), strict=True)


def _details(each: Utterance | LeftOut, problem: Unreadable, began: int) -> dict[str, Any]:
    details: dict[str, Any] = {"text": each.text, "reason": problem.reason}
    if isinstance(each, Utterance):
        known = ("id", "audio", "text", "part")
        where = {k: v for k, v in asdict(each).items() if k not in known and v is not None}
        details |= {"audio": str(each.audio.absolute()), "where": where}
        is_in_the_file = problem.cause in (DAMAGED, OUTSIDE) and not (
            each.command or each._place.more_audio
        )
        if is_in_the_file and (stamp := _stamp(each.audio)) and stamp[1] < began:
            details["stamp"] = stamp
    return details


def _stamp(path: str | Path) -> list[int] | None:
    """The size, and the time of the last change of any kind."""
    with suppress(OSError):
        return [(found := os.stat(path)).st_size, found.st_ctime_ns]
    return None


def _check_length(name: str, cut: Cut) -> None:
    if cut["duration"] > LONGEST_SECONDS:
        raise Refused(
            f"{cut['id']} in the {name} set lasts {cut['duration']:.0f} s, and the limit for an "
            f"utterance is {LONGEST_SECONDS} s. Cut it into segments. `asr transcribe` takes "
            "recordings of any length."
        )
