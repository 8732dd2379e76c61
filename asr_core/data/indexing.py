"""From a stream of utterances to a prepared set, in memory that hardly grows with it."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from itertools import chain, islice
from pathlib import Path
from typing import Any

from tqdm import tqdm

from asr_core import files
from asr_core.audio import Unreadable
from asr_core.corpora.utterance import LeftOut, Utterance
from asr_core.data import manifest
from asr_core.data.cuts import Cut, CutMaker, said_of
from asr_core.data.manifest import LEFT_OUT, Manifest
from asr_core.errors import Refused
from asr_core.tokenizer import Tokenizer, frames_needed

LONGEST_SECONDS = 600
_READERS = 8
_CHUNK = 64  # utterances for a thread at a time


def write_set(
    folder: Path,
    name: str,
    utterances: Iterable[Utterance | LeftOut],
    keeps: Callable[[float], bool],
    make_cut: CutMaker,
) -> None:
    unreadable: dict[str, dict[str, Any]] = {}
    counts, example = Counter[str](), ""

    def kept_cuts(note: Callable[[str], object]) -> Iterator[Cut]:
        nonlocal example
        pairs = _with_cuts(utterances, make_cut)
        for each, cut in tqdm(pairs, name, unit=" utterances", leave=False, disable=None):
            if isinstance(cut, Unreadable):
                reason = cut.reason
                if each.text is not None:
                    unreadable[each.id] = _details(each, reason)
            elif not keeps(cut["duration"]):
                counts["filtered"] += 1
                reason = (
                    f"its {cut['duration']:.2f} s are outside data.min_seconds and data.max_seconds"
                )
            else:
                _check_length(name, cut)
                counts["kept"] += 1
                yield cut
                continue
            example = example or f"{each.id}: {reason}"
            note(f"{each.id}\t{' '.join(reason.split())}\n")

    with (folder / LEFT_OUT).open("w", encoding="utf-8") as notes:
        fingerprint = manifest.write_manifest(folder, kept_cuts(notes.write))
    if not counts["kept"]:
        why = f"all its utterances are left out, such as {example}" if example else "it lists none"
        raise Refused(f"The {name} set is empty: {why}. Check data.train, data.dev and data.test.")
    info = {"fingerprint": fingerprint, "filtered": counts["filtered"], "unreadable": unreadable}
    files.write_json(folder / "info.json", {"version": manifest.VERSION, "columns": True, **info})


def is_current(folder: Path, make_cut: CutMaker) -> bool:
    """Whether `folder` is whole, and none of the files that it left out has been repaired."""
    try:
        unreadable = Manifest(folder).unreadable
    except (OSError, ValueError, KeyError, EOFError):
        return False
    return all(
        isinstance(
            make_cut(Utterance(name, Path(x["audio"]), "", **x.get("where", {}))), Unreadable
        )
        for name, x in unreadable.items()
        if "audio" in x
    )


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
    info = files.read_json(whole.folder / "info.json")
    files.write_json(
        folder / "info.json", info | {"fingerprint": manifest.write_manifest(folder, cuts)}
    )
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
    files.write_json(
        folder / "info.json", files.read_json(old.folder / "info.json") | {"columns": True}
    )
    files.write_text(folder / LEFT_OUT, "".join(f"{name}\t{why}\n" for name, why in old.left_out()))


def _with_cuts(
    utterances: Iterable[Utterance | LeftOut], make_cut: CutMaker
) -> Iterator[tuple[Utterance | LeftOut, Cut | Unreadable]]:
    def look_at(chunk: list[Utterance | LeftOut]) -> list[Cut | Unreadable]:
        return [
            Unreadable(each.reason) if isinstance(each, LeftOut) else make_cut(each)
            for each in chunk
        ]

    stream = iter(utterances)
    chunks = iter(lambda: list(islice(stream, _CHUNK)), [])
    with ThreadPoolExecutor(_READERS) as pool:
        while several := list(islice(chunks, 4 * _READERS)):  # `map` would read all at once
            yield from zip(chain(*several), chain(*pool.map(look_at, several)), strict=True)


def _details(each: Utterance | LeftOut, reason: str) -> dict[str, Any]:
    details: dict[str, Any] = {"text": each.text, "reason": reason}
    if isinstance(each, Utterance):
        known = ("id", "audio", "text", "part")
        where = {k: v for k, v in asdict(each).items() if k not in known and v is not None}
        details |= {"audio": str(each.audio.absolute()), "where": where}
    return details


def _check_length(name: str, cut: Cut) -> None:
    if cut["duration"] > LONGEST_SECONDS:
        raise Refused(
            f"{cut['id']} in the {name} set lasts {cut['duration']:.0f} s, and the limit for an "
            f"utterance is {LONGEST_SECONDS} s. Cut it into segments. `asr transcribe` takes "
            "recordings of any length."
        )
