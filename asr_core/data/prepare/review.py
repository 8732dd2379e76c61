"""Preparation's report on a set's transcripts: what the rules did, and what deserves a look."""

import csv
import logging
import unicodedata
from collections import Counter
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import regex

from asr_core.storage import files
from asr_core.text.normalized import Normalized
from asr_core.text.punctuation import SPOKEN_SIGNS
from asr_core.text.scripts import UNSPACED

log = logging.getLogger(__name__)
LIST = "review.tsv"
SUMMARY = "review.json"
_ROUTINE_RULES = ("text.punctuation", "text.case")  # They change most rows, so none is listed.
_FINDINGS = {
    "kept markers": "with markers, which are learnt as they are (text.markers)",
    "parentheses": "with words in parentheses, which are taken for speech",
    "brackets": "with half a marker, whose words are taken for speech",
    "digits": "with digits, which text.replace can spell out",
    "signs": "with signs that are spoken, which text.replace can spell out",
    "rare characters": "with rare characters",
    "emptied": "with no words left, and so taken for non-speech",
    "empty": "with no text at all, and so taken for non-speech",
}
_DIGITS = regex.compile(r"\p{Nd}+(?:[.,]\p{Nd}+)*")
_SIGNS = regex.compile(rf"[{SPOKEN_SIGNS}\p{{Sc}}\p{{Sm}}°]|(?<!\S)-(?=\d)|(?<=\d)/(?=\d)")
_NEVER_RARE = regex.compile(rf"(?V1)[A-Za-z0-9' {SPOKEN_SIGNS}\p{{Sc}}\p{{Sm}}{UNSPACED}]")
# A character is rare if it is in at most so many rows, and in one or at most this share of them.
_MAX_RARE_ROWS = 3
_MAX_RARE_SHARE = 0.01
_MAX_COUNTED = 10_000
_MAX_SHOWN = 8
_EXAMPLE_WIDTH = 60


@dataclass
class _Tally:
    transcripts: int = 0
    example: str = ""
    found: dict[str, int] = field(default_factory=dict)


class Review(ExitStack):
    """A context that reviews transcripts in turn, and writes a list and a summary in `folder`."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        self._total = 0
        self._rules: dict[str, None] = {}
        self._tallies: dict[str, _Tally] = {}
        self._common_characters: set[str] = set()
        self._rows_by_character: dict[str, list[tuple[str, str]]] = {}  # for each other character

    def __enter__(self) -> "Review":
        # With its byte order mark, a spreadsheet reads the file as UTF-8.
        file = (self._folder / LIST).open("w", encoding="utf-8-sig", newline="")
        self._writer = csv.writer(self.enter_context(file), "excel-tab")
        self._writer.writerow(["id", "kind", "found", "written", "prepared"])
        self.push(self._finish)
        return self

    def add(self, name: str, text: str) -> None:
        """Review `text`, the transcript of the utterance `name`."""
        self._total += 1
        speech = text
        if isinstance(text, Normalized):
            self._add_changes(name, text)
            speech = self._add_markers(name, text)
        for kind, pattern in (("digits", _DIGITS), ("signs", _SIGNS)):
            found = pattern.findall(speech)
            if found:
                self._record(kind, name, text, found, _excerpt(speech, speech.find(found[0])))
        if not text:
            self._record(
                "emptied" if _get_original(text) else "empty", name, text, [], _get_original(text)
            )
        for character in set(speech) - self._common_characters:
            rows = self._rows_by_character.setdefault(character, [])
            rows.append((name, text))
            if len(rows) > _MAX_RARE_ROWS or _NEVER_RARE.match(character):
                self._common_characters.add(character)
                del self._rows_by_character[character]

    def _add_changes(self, name: str, text: Normalized) -> None:
        self._rules |= dict.fromkeys(text.rules)
        for rule, before, after, found in text.changes:
            if rule == "text.punctuation":  # A sign that is spoken in this corpus would show here.
                found = tuple(sorted(set(before) - set(after) - {" "}))
            example = "" if rule in self._tallies else _describe_difference(before, after)
            self._record(rule, name, text, list(found), example)

    def _add_markers(self, name: str, text: Normalized) -> str:
        """Record the markers that were kept and the doubtful ones, and return the spoken rest."""
        if text.asides:
            position = text.written.find(text.asides[0])
            self._record(
                "parentheses", name, text, list(text.asides), _excerpt(text.written, position)
            )
        if text.brackets:
            position = text.written.find(text.brackets[0])
            self._record(
                "brackets", name, text, list(text.brackets), _excerpt(text.written, position)
            )
        if not text.markers or "text.markers" in text.rules:
            return text
        self._record("kept markers", name, text, list(text.markers), _excerpt(text, 0))
        pattern = "|".join(regex.escape(" ".join(marker.split())) for marker in text.markers)
        return regex.sub(pattern, " ", text, flags=regex.IGNORECASE)

    def _record(self, kind: str, name: str, text: str, found: list[str], example: str) -> None:
        if kind not in self._tallies:
            self._tallies[kind] = _Tally(example=f"{name}: {example}" if example else name)
        tally = self._tallies[kind]
        tally.transcripts += 1
        for match in found:
            if match in tally.found or len(tally.found) < _MAX_COUNTED:
                tally.found[match] = tally.found.get(match, 0) + 1
        if kind not in _ROUTINE_RULES:
            cells = name, kind, " ".join(dict.fromkeys(found)), _get_original(text), text
            self._writer.writerow(map(escape_cell, cells))

    def _finish(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is not None:
            return
        rare: dict[tuple[str, str], list[str]] = {}
        for character, rows in sorted(self._rows_by_character.items()):
            if len(rows) <= max(1, _MAX_RARE_SHARE * self._total):
                for row in rows:
                    rare.setdefault(row, []).append(character)
        for (name, text), characters in rare.items():
            example = _excerpt(text, text.find(characters[0]))
            self._record(
                "rare characters", name, text, list(map(_make_visible, characters)), example
            )
        tallies = {kind: asdict(tally) for kind, tally in self._tallies.items()}
        summary = {"transcripts": self._total, "rules": list(self._rules), "tallies": tallies}
        files.write_json(self._folder / SUMMARY, summary)


def log_report(name: str, folder: Path) -> None:
    """Log the report of the set `name`, if its `folder` has one."""
    summary = files.read_json_or(folder / SUMMARY, None)
    if summary is None:
        return
    total = summary["transcripts"]
    tallies = summary["tallies"]
    if not summary["rules"] and tallies.get("empty", {}).get("transcripts") == total:
        return  # This is audio without transcripts.
    for rule in summary["rules"]:
        if rule in tallies:
            count = tallies[rule]["transcripts"]
            what = "removing HTML" if rule == "HTML" else rule
            details = _describe_tally(tallies[rule])
            log.info(f"{name}: {what} changed {count} of {total} transcripts{details}")
    # HTML has no setting, so nobody needs to be told that there was none.
    idle = [rule for rule in summary["rules"] if rule not in tallies and rule != "HTML"]
    if idle:
        log.info(f"{name}: no transcript was changed by {' or '.join(idle)}")
    for kind, meaning in _FINDINGS.items():
        if kind in tallies:
            count = tallies[kind]["transcripts"]
            details = _describe_tally(tallies[kind])
            log.info(f"{name}: {count} of {total} transcripts {meaning}{details}")
    if tallies.keys() - set(_ROUTINE_RULES):
        log.info(f"{name}: the whole list is in {folder / LIST}")


def _get_original(text: str) -> str:
    """Return a transcript as it was before the rules, if that is known."""
    return text.written if isinstance(text, Normalized) else text


def make_key(text: str) -> str:
    """Return all that the review of `text` depends on, besides its characters."""
    return f"{text.key}\t{text.written}" if isinstance(text, Normalized) else ""


def escape_cell(text: str) -> str:
    """Keep a spreadsheet from taking `text` for a formula, a number or a date."""
    is_formula = text.lstrip().startswith(("=", "+", "-", "@"))
    is_number = regex.fullmatch(r"\W*+\d[\W\d]*", text)
    return f"'{text}" if is_formula or is_number else text


def _describe_tally(tally: dict[str, Any]) -> str:
    """Describe the commonest finds, and an example."""
    found = Counter(tally["found"])
    shown = [f"{_excerpt(text, 0)!r} x{count}" for text, count in found.most_common(_MAX_SHOWN)]
    if len(found) > _MAX_SHOWN:
        shown.append("...")
    finds = f": {', '.join(shown)}" if shown else ""
    return f"{finds}; as in {tally['example']}"


def _describe_difference(before: str, after: str) -> str:
    pairs = enumerate(zip(before, after, strict=False))
    first = next((n for n, (old, new) in pairs if old != new), min(len(before), len(after)))
    return f"{_excerpt(before, first)!r} -> {_excerpt(after, first)!r}"


def _excerpt(text: str, position: int) -> str:
    start = position - _EXAMPLE_WIDTH // 3 if position > _EXAMPLE_WIDTH // 2 else 0
    opening = "..." if start else ""
    closing = "..." if start + _EXAMPLE_WIDTH < len(text) else ""
    return opening + text[start : start + _EXAMPLE_WIDTH] + closing


def _make_visible(character: str) -> str:
    """Add the code point to what cannot be seen, or may be a look-alike from another script."""
    code = f"U+{ord(character):04X}"
    if unicodedata.category(character).startswith(("C", "M", "Z")):
        return code
    is_latin = regex.match(r"[\p{Latin}\p{ASCII}]", character)
    return character if is_latin else f"{character} ({code})"
