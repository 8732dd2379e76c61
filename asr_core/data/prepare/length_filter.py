"""Leaving out the training utterances whose transcripts are too long for their audio."""

import hashlib
import json
import math
import shutil
from itertools import chain
from pathlib import Path
from typing import Any

from asr_core.data.manifest import INFO, LEFT_OUT, LINE_CHECKSUMS, Manifest, write_manifest
from asr_core.data.prepare import review
from asr_core.errors import Refused
from asr_core.storage import cache, files
from asr_core.tokenizer import Tokenizer, frames_needed

TEXT_TOO_LONG = "text too long for its audio"  # a cause of being left out
COUNT_FILE = "too_long.json"  # in a filtered set: how many rows the filter has removed


def drop_unalignable(train: Manifest, tokenizer: Tokenizer, frame_rate: float) -> Manifest:
    """Return a cached copy of a set without the rows that CTC cannot align.

    Args:
        train: The set. It is returned itself if all its rows can be aligned.
        tokenizer: Gives the tokens of each transcript.
        frame_rate: The encoder's frames a second.
    """
    # A set is made again under the same name if its recordings change, but not their lengths.
    contents = [files.sha256(train.folder / name) for name in (INFO, LINE_CHECKSUMS)]
    key = hashlib.sha256(json.dumps([contents, frame_rate]).encode() + tokenizer.model)
    folder = train.folder.with_name(f"{train.folder.name}-{key.hexdigest()[:8]}")

    def write(path: Path) -> None:
        reasons = _find_unalignable(train, tokenizer, frame_rate)
        if len(reasons) == len(train):
            raise Refused(
                f"The train set is empty: all its utterances are left out, such as {train.id(0)}: "
                f"{reasons[0]}. Check the transcripts, or take longer tokens (tokenizer.kind=bpe)."
            )
        if reasons:
            _write_without(path.parent, train, reasons)
        files.write_json(path, len(reasons))

    count = files.read_json(cache.get_or_create(folder, COUNT_FILE, write))
    return Manifest(folder) if count else train


def _find_unalignable(train: Manifest, tokenizer: Tokenizer, frame_rate: float) -> dict[int, str]:
    reasons = {}
    for row in range(len(train)):
        frames = math.ceil(int(train.milliseconds[row]) * frame_rate / 1000)
        if 2 * train.characters[row] + 1 <= frames:  # It fits even with a blank between all tokens.
            continue
        needed = frames_needed(tokenizer.encode(train.text(row)))
        if needed > frames:
            reasons[row] = (
                f"its text is too long: it needs {needed} frames, and the audio gives {frames}"
            )
    return reasons


def _write_without(folder: Path, train: Manifest, reasons: dict[int, str]) -> None:
    cuts = (train.entry(row) for row in range(len(train)) if row not in reasons)
    info: dict[str, Any] = train.info | {"fingerprint": write_manifest(folder, cuts)}
    seconds = int(train.milliseconds[list(reasons)].sum(dtype="int64")) / 1000
    info["causes"] = info["causes"] | {TEXT_TOO_LONG: len(reasons)}
    info["seconds_left_out"] = info["seconds_left_out"] | {TEXT_TOO_LONG: seconds}
    files.write_json(folder / INFO, info)
    for name in (review.LIST, review.SUMMARY):
        shutil.copyfile(train.folder / name, folder / name)
    dropped = ((train.id(row), reason) for row, reason in reasons.items())
    lines = (f"{name}\t{reason}\n" for name, reason in chain(train.left_out(), dropped))
    files.write_text(folder / LEFT_OUT, "".join(lines))
