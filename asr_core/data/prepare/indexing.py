"""From a stream of utterances to a prepared set, in memory that hardly grows with it."""

import math
import os
import shutil
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import asdict
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from asr_core.audio import Unreadable
from asr_core.corpora.paths import locate
from asr_core.corpora.utterance import LeftOut, Place, Utterance
from asr_core.data import manifest
from asr_core.data.cuts import Cut, files_of, needs_ffmpeg
from asr_core.data.manifest import INFO, LEFT_OUT, Manifest
from asr_core.data.prepare import commands, recordings, review
from asr_core.data.prepare.cut_maker import DAMAGED, OUTSIDE, CutMaker
from asr_core.errors import Refused
from asr_core.storage import cache, files
from asr_core.system import threads
from asr_core.tokenizer import Tokenizer, frames_needed

LONGEST_SECONDS = 600
FILTERED, TOO_WORDY = "outside the duration limits", "text too long for its audio"  # causes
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
    tally = _Tally()
    began = time.time_ns()
    uses_ffmpeg = False

    def kept_cuts(
        note: Callable[[str], object], inputs: _Inputs, texts: review.Review
    ) -> Iterator[Cut]:
        nonlocal uses_ffmpeg
        pairs = with_cuts(utterances, make_cut, without or {})
        for each, cut in tqdm(pairs, name, unit=" utterances", leave=False, disable=None):
            if isinstance(cut, Unreadable):
                if each.text is not None:
                    unreadable[each.id] = _details(each, cut, began)
                note(tally.leave_out(each, cut.cause, cut.reason, _stated_seconds(each)))
                continue
            assert isinstance(each, Utterance)
            inputs.note(each, cut)
            seconds = cut["duration"]
            if keeps(seconds):
                _check_length(name, cut)
                tally.keep(seconds)
                texts.add(each.id, each.text)
                uses_ffmpeg = uses_ffmpeg or needs_ffmpeg(cut)
                yield cut
            else:
                reason = f"its {seconds:.2f} s are outside data.min_seconds and data.max_seconds"
                note(tally.leave_out(each, FILTERED, reason, seconds))

    with (
        (folder / LEFT_OUT).open("w", encoding="utf-8") as notes,
        _Inputs(folder) as inputs,
        review.Review(folder) as texts,
    ):
        fingerprint = manifest.write_manifest(folder, kept_cuts(notes.write, inputs, texts))
    filtered = tally.causes[FILTERED]
    info = {
        "version": manifest.VERSION,
        "fingerprint": fingerprint,
        "filtered": filtered,
        "unreadable": unreadable,
        "causes": tally.causes,
        "seconds_left_out": tally.seconds_left_out(),
        "ffmpeg": uses_ffmpeg,
    }
    files.write_json(folder / INFO, info)
    listed = tally.kept + filtered + len(unreadable)
    return Written(fingerprint, tally.kept, listed, unreadable, tally.example)


class _Tally:
    """Counts the utterances and the seconds that a set keeps, and by cause those left out."""

    def __init__(self) -> None:
        self.kept = 0
        self.causes = Counter[str]()
        self.example = ""
        self._kept_seconds = 0.0
        self._seconds = defaultdict[str, float](float)
        self._unmeasured = Counter[str]()

    def keep(self, seconds: float) -> None:
        self.kept += 1
        self._kept_seconds += seconds

    def leave_out(
        self, each: Utterance | LeftOut, cause: str, reason: str, seconds: float | None
    ) -> str:
        """Return its line of the set's list."""
        self.causes[cause] += 1
        self.example = self.example or f"{each.id}: {reason}"
        self._seconds[cause] += seconds or 0
        if seconds is None:
            self._unmeasured[cause] += 1
        return f"{each.id}\t{' '.join(reason.split())}\n"

    def seconds_left_out(self) -> dict[str, float]:
        mean = self._kept_seconds / max(1, self.kept)
        return {cause: x + mean * self._unmeasured[cause] for cause, x in self._seconds.items()}


def _stated_seconds(each: Utterance | LeftOut) -> float | None:
    """A row that has lost no words, such as a repeat or a note, has lost no audio either."""
    if isinstance(each, Utterance):
        return each.duration or None
    return 0 if each.text is None else None


class _Inputs(ExitStack):
    """Lists the recordings and the commands that a set has been made from."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._recordings = self.enter_context((folder / recordings.LIST).open("w"))
        self._commands = self.enter_context((folder / commands.LIST).open("w"))
        self._last: list[Path] = []

    def note(self, each: Utterance, cut: Cut) -> None:
        paths = files_of(cut)
        if paths == self._last:
            return
        self._last = paths
        if each.command:
            self._commands.write(commands.describe(each.command, each.audio, paths[0]))
        else:
            self._recordings.writelines(map(recordings.describe, paths))


def turned_up(unreadable: Mapping[str, dict[str, Any]], make_cut: CutMaker) -> list[str]:
    """Those of a set's unreadable utterances that can be read now."""

    def is_readable(name: str, details: dict[str, Any]) -> bool:
        if "stamp" in details and details["stamp"] == _stamp(details["audio"]):
            return False  # known without decoding it again
        where: dict[str, Any] = dict(details["where"])
        where["_place"] = Place(*where["_place"])
        utterance = Utterance(name, locate(Path(), details["audio"]), "", **where)
        try:
            return not isinstance(make_cut(utterance), Unreadable)
        except cache.Unwritable:  # there is nowhere to put its command's output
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
    seconds = int(whole.milliseconds[list(reasons)].sum(dtype="int64")) / 1000
    info["causes"] = info["causes"] | {TOO_WORDY: len(reasons)}
    info["seconds_left_out"] = info["seconds_left_out"] | {TOO_WORDY: seconds}
    files.write_json(folder / INFO, info)
    for name in (review.LIST, review.SUMMARY):
        shutil.copyfile(whole.folder / name, folder / name)
    notes = chain(whole.left_out(), ((whole.id(row), reason) for row, reason in reasons.items()))
    files.write_text(folder / LEFT_OUT, "".join(f"{name}\t{reason}\n" for name, reason in notes))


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
    details["cause"] = problem.cause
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
