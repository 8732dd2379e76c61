"""The transcript of a recording, and the formats that it is written in."""

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from asr_core.errors import require_choice
from asr_core.inference import subtitles
from asr_core.inference.words import Word, join_words

FORMATS = ("text", "json", "srt", "vtt", "ctm")


class Segment(NamedTuple):
    """The `text` of the stretch of a recording from `start` to `end`, in seconds."""

    start: float
    end: float
    text: str


@dataclass(frozen=True)
class Transcript:
    """The words that were recognised in a recording.

    Attributes:
        words: The words, in order.
        duration: The length of the recording, in seconds.
        strays: The unsure words that were taken for noise, and so are not among `words`.
    """

    words: list[Word]
    duration: float
    strays: list[Word] = field(default_factory=list)

    @property
    def text(self) -> str:
        """The words as one text."""
        return join_words(self.words)

    def format(self, kind: str, name: str = "recording") -> str:
        """Return the contents of a file. Those of text, json and ctm may be concatenated.

        Args:
            kind: One of "text", "json", "srt", "vtt" and "ctm".
            name: The recording's name, which the subtitle formats do not use.
        """
        require_choice("kind", kind, FORMATS)
        if kind == "text":
            return f"{name}\t{self.text}\n"
        if kind == "ctm":
            name = ctm_name(name)
            return "".join(
                f"{name} 1 {word.start:.3f} {word.end - word.start:.3f} "
                f"{word.text} {word.confidence:.4f}\n"
                for word in self.words
            )
        if kind == "json":
            record = {"name": name, "duration": round(self.duration, 3), "text": self.text}
            words = {"words": as_json(self.words), "strays": as_json(self.strays)}
            return json.dumps(record | words, ensure_ascii=False) + "\n"
        write = subtitles.format_srt if kind == "srt" else subtitles.format_vtt
        return write(subtitles.make_cues(self.words, self.duration))


def as_json(words: list[Word]) -> list[dict[str, Any]]:
    """Return `words` as the records that the JSON formats have."""
    return [
        {"word": word.text, "start": word.start, "end": word.end, "confidence": word.confidence}
        for word in words
    ]


def ctm_name(name: str) -> str:
    """Turn `name` into one field of a CTM file, which looks like no path and no comment."""
    return "_".join(name.replace("/", " ").replace(";;", " ").split()) or "_"
