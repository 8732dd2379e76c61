"""From a stream of utterances to a prepared set, in memory that hardly grows with it."""

import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from tqdm import tqdm

from asr_core.audio import Unreadable
from asr_core.corpora.paths import locate
from asr_core.corpora.utterance import LeftOut, Place, Utterance
from asr_core.data import manifest
from asr_core.data.cuts import Cut, list_files, needs_ffmpeg
from asr_core.data.manifest import INFO, LEFT_OUT
from asr_core.data.prepare import commands, recordings, unpacking
from asr_core.data.prepare.cut_maker import DAMAGED, OUTSIDE, CutMaker
from asr_core.data.prepare.review import Review
from asr_core.errors import Refused
from asr_core.storage import cache, files

FILTERED = "outside the duration limits"  # a cause of being left out
_MAX_UTTERANCE_SECONDS = 600
UnreadableDetails = Mapping[str, dict[str, Any]]  # by id, as `Manifest.unreadable` has them


class WriteResult(NamedTuple):
    """A summary of a set that has been written."""

    fingerprint: str
    num_rows: int
    num_listed: int  # with those that were filtered or unreadable
    unreadable: UnreadableDetails
    first_left_out: str  # its id and the reason


def write_set(
    folder: Path,
    name: str,
    utterances: Iterable[Utterance | LeftOut],
    accepts: Callable[[float], bool],
    make_cut: CutMaker,
    excluded: Mapping[str, str] | None = None,
) -> WriteResult:
    """Write a set's manifest, its review, and the lists of its inputs and of what is left out.

    Args:
        folder: An empty folder.
        name: The set's name, for the progress bar and for errors.
        utterances: The rows of the corpus, which are read once.
        accepts: Tells whether a duration in seconds passes the filters.
        make_cut: Surveys the audio.
        excluded: Ids that count as unreadable whatever their audio is, each with its reason.
    """
    unreadable: dict[str, dict[str, Any]] = {}
    start_ns = time.time_ns()
    uses_ffmpeg = False

    def select_cuts(tally: _Tally, inputs: _InputLists, review: Review) -> Iterator[Cut]:
        nonlocal uses_ffmpeg
        pairs = make_cut.make_all(utterances, excluded or {})
        for utterance, cut in tqdm(pairs, name, unit=" utterances", leave=False, disable=None):
            if isinstance(cut, Unreadable):
                if utterance.text is not None:
                    unreadable[utterance.id] = _describe_unreadable(utterance, cut, start_ns)
                tally.leave_out(utterance.id, cut.cause, cut.reason, _stated_seconds(utterance))
                continue
            assert isinstance(utterance, Utterance)
            inputs.add(utterance, cut)
            seconds = cut["duration"]
            if accepts(seconds):
                _check_length(name, cut)
                tally.add_row(seconds)
                review.add(utterance.id, utterance.text)
                uses_ffmpeg = uses_ffmpeg or needs_ffmpeg(cut)
                yield cut
            else:
                reason = f"its {seconds:.2f} s are outside data.min_seconds and data.max_seconds"
                tally.leave_out(utterance.id, FILTERED, reason, seconds)

    with (
        (folder / LEFT_OUT).open("w", encoding="utf-8") as left_out,
        _InputLists(folder) as inputs,
        Review(folder) as review,
    ):
        tally = _Tally(left_out)
        fingerprint = manifest.write_manifest(folder, select_cuts(tally, inputs, review))
    num_filtered = tally.causes[FILTERED]
    info = {
        "version": manifest.VERSION,
        "fingerprint": fingerprint,
        "filtered": num_filtered,
        "unreadable": unreadable,
        "causes": tally.causes,
        "seconds_left_out": tally.estimate_seconds_left_out(),
        "ffmpeg": uses_ffmpeg,
    }
    files.write_json(folder / INFO, info)
    num_listed = tally.num_rows + num_filtered + len(unreadable)
    return WriteResult(fingerprint, tally.num_rows, num_listed, unreadable, tally.first_left_out)


def find_readable(unreadable: UnreadableDetails, make_cut: CutMaker) -> list[str]:
    """Return the ids of a set's `unreadable` utterances that `make_cut` can read by now."""

    def is_readable(name: str, details: dict[str, Any]) -> bool:
        if "audio" not in details:  # The fault is in the manifest.
            return False
        if "stamp" in details and details["stamp"] == _stamp(details["audio"]):
            return False  # The file is unchanged, and need not be decoded again.
        fields = details["where"] | {"_place": Place(*details["where"]["_place"])}
        utterance = Utterance(name, locate(Path(), details["audio"]), "", **fields)
        try:
            return not isinstance(make_cut(utterance), Unreadable)
        except cache.Unwritable:  # There is nowhere to put its command's output.
            return False

    return [name for name, details in unreadable.items() if is_readable(name, details)]


class _Tally:
    """Counts of a set's rows and of what is left out, which is also listed in the file given."""

    def __init__(self, left_out: TextIO) -> None:
        self.num_rows = 0
        self.causes = Counter[str]()
        self.first_left_out = ""
        self._left_out = left_out
        self._row_seconds = 0.0
        self._seconds_by_cause = defaultdict[str, float](float)
        self._unmeasured_by_cause = Counter[str]()

    def add_row(self, seconds: float) -> None:
        self.num_rows += 1
        self._row_seconds += seconds

    def leave_out(self, name: str, cause: str, reason: str, seconds: float | None) -> None:
        self.causes[cause] += 1
        self.first_left_out = self.first_left_out or f"{name}: {reason}"
        self._seconds_by_cause[cause] += seconds or 0
        if seconds is None:
            self._unmeasured_by_cause[cause] += 1
        self._left_out.write(f"{name}\t{' '.join(reason.split())}\n")

    def estimate_seconds_left_out(self) -> dict[str, float]:
        mean = self._row_seconds / max(1, self.num_rows)
        return {
            cause: seconds + mean * self._unmeasured_by_cause[cause]
            for cause, seconds in self._seconds_by_cause.items()
        }


class _InputLists(ExitStack):
    """The writer of the lists of the recordings, commands and Parquet audio that a set uses."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._recordings = self.enter_context((folder / recordings.LIST).open("w"))
        self._commands = self.enter_context((folder / commands.LIST).open("w"))
        self._unpacked = self.enter_context((folder / unpacking.LIST).open("w"))
        self._last_paths: list[Path] = []

    def add(self, utterance: Utterance, cut: Cut) -> None:
        paths = list_files(cut)
        if paths == self._last_paths:
            return
        self._last_paths = paths
        if utterance.command:
            self._commands.write(commands.describe(utterance.command, utterance.audio, paths[0]))
        elif utterance._place.cell:
            self._unpacked.write(unpacking.describe(paths[0]))
        else:
            self._recordings.writelines(map(recordings.describe, paths))


def _stated_seconds(utterance: Utterance | LeftOut) -> float | None:
    """Return how much audio is lost with an utterance, or None if that is unknown."""
    if isinstance(utterance, Utterance):
        return utterance.duration or None
    # A row that has lost no words, such as a repeat or a note, has lost no audio either.
    return 0 if utterance.text is None else None


def _describe_unreadable(
    utterance: Utterance | LeftOut, problem: Unreadable, start_ns: int
) -> dict[str, Any]:
    """Return what it takes to score the utterance as errors, and to try its audio again."""
    details: dict[str, Any] = {
        "text": utterance.text,
        "reason": problem.reason,
        "cause": problem.cause,
    }
    if isinstance(utterance, LeftOut):
        return details
    details["audio"] = str(utterance.audio.absolute())
    details["where"] = {
        name: value
        for name, value in asdict(utterance).items()
        if name not in ("id", "audio", "text", "part") and value is not None
    }
    is_one_file = not (utterance.command or utterance._place.more_audio)
    if is_one_file and problem.cause in (DAMAGED, OUTSIDE):
        stamp = _stamp(utterance.audio)
        if stamp and stamp[1] < start_ns:  # Otherwise it may have changed since it was decoded.
            details["stamp"] = stamp
    return details


def _stamp(path: str | Path) -> list[int] | None:
    """Return the file's size, and the time of its last change of any kind."""
    with suppress(OSError):
        status = os.stat(path)
        return [status.st_size, status.st_ctime_ns]
    return None


def _check_length(name: str, cut: Cut) -> None:
    if cut["duration"] > _MAX_UTTERANCE_SECONDS:
        raise Refused(
            f"{cut['id']} in the {name} set lasts {cut['duration']:.0f} s, and the limit for an "
            f"utterance is {_MAX_UTTERANCE_SECONDS} s. Cut it into segments. `asr transcribe` "
            "takes recordings of any length."
        )
