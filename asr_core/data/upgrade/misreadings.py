"""What the earlier releases have read differently, cut by cut.

`version` is always that of the earlier prepared set, 1 or 2.
"""

import csv
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from asr_core import audio
from asr_core.audio import Header, Source, Unreadable, mpegts
from asr_core.audio.source import find_parts
from asr_core.data.cuts import DOWNMIX, Cut, get_main_file, list_routes, needs_ffmpeg
from asr_core.data.manifest import Manifest, get_utterance_info
from asr_core.data.prepare import review
from asr_core.data.sources import to_lhotse, try_decode
from asr_core.storage import files


class TranscriptComparer:
    """A test that tells an edited transcript from one that today's rules treat differently.

    The former rules left all letters and digits as they were written, but for `text.remove`.

    Args:
        sets: Today's sets, whose reviews have the transcripts as they were written.
        remove: The pattern of `text.remove`.
    """

    def __init__(self, sets: Sequence[Manifest], remove: str | None) -> None:
        self._remove = remove
        self._written: dict[str, str] = {}  # of those from which today's rules may take letters
        self._knows_originals = True
        for prepared in sets:
            if not files.read_json(prepared.folder / review.SUMMARY)["rules"]:
                self._knows_originals = False  # The recipe has changed the texts after the rules.
            with (prepared.folder / review.LIST).open(encoding="utf-8-sig", newline="") as file:
                rows = csv.DictReader(file, dialect="excel-tab")
                self._written |= {row["id"]: row["written"] for row in rows}

    def is_unedited(self, old: Cut, new: Cut) -> bool:
        """Return True if one transcript can have given the texts of both `old` and `new`."""
        old_letters = _keep_letters(get_utterance_info(old).text)
        new_letters = _keep_letters(get_utterance_info(new).text)
        if not self._knows_originals:  # Rules only remove letters, so this is a subsequence.
            remaining = iter(old_letters)
            return all(letter in remaining for letter in new_letters)
        written = self._written.get(review.escape_cell(new["id"]), get_utterance_info(new).text)
        if self._remove:
            written = re.sub(self._remove, " ", written)
        return old_letters in (new_letters, _keep_letters(written))


def may_be_affected(prepared: Manifest, version: int) -> bool:
    """Return True if `prepared` has anything that a set of `version` may have had otherwise."""
    summary = files.read_json(prepared.folder / review.SUMMARY)
    if not summary["rules"] or summary["tallies"].keys() - {"text.case", "empty"}:
        return True
    if any(count for cause, count in prepared.info["causes"].items() if cause != "missing audio"):
        return True
    for cut in prepared.entries():
        info = get_utterance_info(cut)
        is_plain = is_full_length(cut) and cut["channel"] == 0
        had_repeated_id = cut["id"].endswith(f"-{get_main_file(cut).stem}")
        if not is_plain or had_repeated_id or info.language or (info.speaker and prepared.is_drawn):
            return True
        if describe_sample_change(cut) or (
            needs_ffmpeg(cut) and _changes_tracks(get_main_file(cut))
        ):
            return True
        if version == 1 and (needs_ffmpeg(cut) or not info.text.isascii()):
            return True
    return False


def is_same_audio(old: Cut, new: Cut, version: int) -> bool:
    """Return True if one unchanged row and its file can give `old`, of `version`, and `new`."""
    if "recording" not in old or "recording" not in new:
        return True
    old_length = old["recording"]["num_samples"]
    if old_length != new["recording"]["num_samples"]:
        path = get_main_file(new)
        if version == 2:
            return needs_ffmpeg(new) and (
                _changes_tracks(path) or _count_decoded_frames(path) == old_length
            )
        claim = audio.read_header(Source(path))
        return isinstance(claim, Header) and claim.frames == old_length
    if (old["start"], old["duration"]) == (new["start"], new["duration"]):
        return True
    had_no_start = old["start"] == 0 and new["start"] != 0  # Its column was an unknown one.
    return bool(is_full_length(old) or had_no_start or (version == 1 and needs_ffmpeg(new)))


def is_full_length(cut: Cut) -> bool:
    """Return True if `cut` covers all of its recording, or has none."""
    return bool(cut["duration"] == cut.get("recording", cut)["duration"])


def has_opposed_channels(cut: Cut) -> bool:
    """Return True if the channels of `cut` cancel when they are averaged, as 0.1.0 did."""
    if not isinstance(cut["channel"], list):
        return False
    samples = try_decode(to_lhotse(dict(cut)).load_audio)
    return not isinstance(samples, Unreadable) and audio.detect_polarities(samples).min() < 0


def describe_change(old: Cut, new: Cut) -> str | None:
    """Say how `new` differs from `old` in its text, its length or its samples, if it does."""
    if get_utterance_info(old).text != get_utterance_info(new).text:
        new_text = get_utterance_info(new).text
        old_text = get_utterance_info(old).text
        return f"{new['id']} says {new_text!r}, not {old_text!r}"
    if abs(old["duration"] - new["duration"]) > 0.005:
        return f"{new['id']} lasts {new['duration']:.2f} s, not {old['duration']:.2f} s"
    return describe_sample_change(new)


def describe_sample_change(cut: Cut) -> str | None:
    """Say why every earlier release has given other samples for the times of `cut`, if it has."""
    if DOWNMIX in cut.get("custom", {}):
        return f"the channels of {cut['id']} are mixed by their layout, and no longer averaged"
    if any(route["edits"] for route in list_routes(cut)):
        return f"{cut['id']} is read on the player's clock"
    return None


@lru_cache(64)
def _changes_tracks(path: Path) -> bool:
    """Return True for a transport stream of which earlier releases have read only some parts."""
    with suppress(OSError), Source(path).open() as window:
        start = window.read_at(0, mpegts.SIGNATURE_BYTES)
        return mpegts.is_transport_stream(start) and len(find_parts(window)) > 1
    return False


@lru_cache(64)
def _count_decoded_frames(path: Path) -> int | None:
    """Return the length that 0.9.0, which ignored timestamps, gave a recording."""
    header = audio.scan(Source(path))
    return header.decoded_frames if isinstance(header, Header) else None


def _keep_letters(text: str) -> str:
    """Return the letters and digits, without their case and accents."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", text.upper().casefold())))
