"""Parsing a transcript as people write it into speech, speakers' labels and time stamps."""

from collections import Counter
from collections.abc import Container, Iterable
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import regex

from asr_core.storage.lines import numbered_lines
from asr_core.text import markers
from asr_core.text.cues import Cue, read_cues

_CLOCK = r"\d{1,3}:\d\d(?::\d\d)?(?:[.,:-]\d{1,3})?"
_TIMES = rf"{_CLOCK}(?:\s*(?:-+>?|\N{{EN DASH}})\s*{_CLOCK})?"
_STAMP = regex.compile(
    rf"""(?x)
    [(\[#{{] \s* {_TIMES} \s* [)\]#}}]
    | ^ (?: [^\t]* \t )? \d+\.\d+ \t \d+\.\d+ (?: \t | $ )  # from Audacity, or from --times
    """
)
_BARE_STAMP = regex.compile(rf"^{_TIMES}(?::?\s+(?:[-|\N{{EN DASH}}]\s+)?|$)|\s+{_TIMES}(?=:?$)")
_NO_TIME_OF_DAY = regex.compile(r"\d:\d\d[:.,]\d|>")
_NEW_SPEAKER = regex.compile(r"^(?:>>+|[-\u2010-\u2015](?!\d))\s*")
_MUSIC = regex.compile("[\u2669-\u266c]+")
_NAME = r"[\p{L}\p{N}][\w.'\u2019#-]*(?:,? [\w.'\u2019#-]+){0,3}"
_BRACKETED_LABEL = regex.compile(rf"^\[({_NAME})\](?=\s*:)")
_LABEL = regex.compile(rf"\**({_NAME})(?:\s*\([^()]{{1,40}}\))?\**\s*(?:\uff1a|:(?![\d/]))\**\s*")
_LOWER_CASE_WORD = regex.compile(r" \p{Ll}")
# "10:30" is a time of day, unless so many lines have such a time, and so many of those rise.
_MIN_STAMPS = 3
_MIN_RISING_FRACTION = 0.8


class WrittenLine(NamedTuple):
    """A line of a transcript, split into its label and its speech."""

    text: str  # as it was given
    speech: str  # without its label, time stamps and markers
    label: str = ""  # as written, such as "JOHN: ". Only the audio can tell that nobody says it.
    speaker: str | None = None  # the name in the label, or in a subtitle's own field


class WrittenTranscript(NamedTuple):
    """The lines of a text or of subtitles."""

    lines: list[WrittenLine]
    has_turns: bool  # whether a label holds until the next one, as it does not in subtitles


def read_transcript(source: str | Path | Iterable[str]) -> WrittenTranscript:
    """Read `source`: a file of text or subtitles, or the lines themselves.

    A file's blank lines do not count.
    """
    if not isinstance(source, str | Path):
        return WrittenTranscript(_parse([Cue(line) for line in source]), has_turns=True)
    path = Path(source).expanduser()
    lines = [line for _, line in numbered_lines(path)]
    cues = read_cues(lines, path)
    if cues is not None:
        return WrittenTranscript(_parse(cues), has_turns=False)
    cues = [Cue(line.strip()) for line in lines if line.strip()]
    return WrittenTranscript(_parse(cues), has_turns=True)


def _parse(cues: list[Cue]) -> list[WrittenLine]:
    texts = [_STAMP.sub(" ", markers.strip_html(cue.text)).strip() for cue in cues]
    unstamped = _remove_bare_stamps(texts)
    tags = markers.find_recurring_tags(unstamped)
    spoken = [_remove_markers(text, tags) for text in unstamped]
    # Some programs put a name and a time on a line of their own, above each turn.
    is_stamped = [text != rest for text, rest in zip(texts, unstamped, strict=True)] + [True]
    headings = [n for n in range(len(cues)) if is_stamped[n] and not is_stamped[n + 1]]
    headings = [n for n in headings if regex.fullmatch(_NAME, spoken[n])]
    if len({spoken[n] for n in headings}) < len(headings):
        for number in headings:
            spoken[number] += ":"
    labels = [_LABEL.match(text) for text in spoken]
    counts = Counter(label[1] for label in labels if label)
    lines = []
    for cue, text, label in zip(cues, spoken, labels, strict=True):
        # "He said:" is no name, unless it recurs as "Speaker one:" does.
        if label and not cue.speaker and (counts[label[1]] > 1 or _looks_like_a_name(label[1])):
            lines.append(WrittenLine(cue.text, text[label.end() :], label[0], label[1]))
        else:
            lines.append(WrittenLine(cue.text, text, speaker=cue.speaker))
    return lines


def _remove_bare_stamps(texts: list[str]) -> list[str]:
    """Remove the times at either end of the lines, unless they may be times of day."""
    times = [_parse_seconds(stamp[0]) for stamp in map(_BARE_STAMP.search, texts) if stamp]
    rising = sum(earlier <= later for earlier, later in pairwise(times))
    are_stamps = len(times) >= _MIN_STAMPS and rising >= _MIN_RISING_FRACTION * (len(times) - 1)

    def remove(stamp: regex.Match[str]) -> str:
        is_alone = stamp[0] == stamp.string
        return "" if are_stamps or is_alone or _NO_TIME_OF_DAY.search(stamp[0]) else stamp[0]

    return [_BARE_STAMP.sub(remove, text, count=1) for text in texts]


def _parse_seconds(stamp: str) -> int:
    """Return the whole seconds of a stamp's first time."""
    fields = regex.findall(r"\d+(?::\d\d){1,2}", stamp)[0].split(":")
    return sum(int(field) * 60**place for place, field in enumerate(reversed(fields)))


def _remove_markers(text: str, recurring_tags: Container[str]) -> str:
    text = _BRACKETED_LABEL.sub(r"\1", _NEW_SPEAKER.sub("", _MUSIC.sub(" ", text).strip()))
    return " ".join(markers.remove(text, recurring_tags).split())


def _looks_like_a_name(label: str) -> bool:
    return not _LOWER_CASE_WORD.search(label)
