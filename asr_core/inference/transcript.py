"""What has been heard in a recording, and the formats that it is written in."""

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from asr_core.errors import require_choice
from asr_core.inference import subtitles
from asr_core.inference.words import Word, text_of

FORMATS = ("text", "json", "srt", "vtt", "ctm")


class Segment(NamedTuple):
    start: float  # in seconds
    end: float
    text: str


@dataclass(frozen=True)
class Transcript:
    words: list[Word]
    duration: float  # of the recording, in seconds
    strays: list[Word] = field(default_factory=list)  # taken for noise, and so not among `words`

    @property
    def text(self) -> str:
        return text_of(self.words)

    def format(self, kind: str, name: str = "recording") -> str:
        """The contents of a file. Those of text, json and ctm may be joined with others."""
        require_choice("kind", kind, FORMATS)
        if kind == "text":
            return f"{name}\t{self.text}\n"
        if kind == "ctm":
            name = ctm_name(name)
            return "".join(
                f"{name} 1 {x.start:.3f} {x.end - x.start:.3f} {x.text} {x.confidence:.4f}\n"
                for x in self.words
            )
        if kind == "json":
            record = {"name": name, "duration": round(self.duration, 3), "text": self.text}
            words = {"words": as_json(self.words), "strays": as_json(self.strays)}
            return json.dumps(record | words, ensure_ascii=False) + "\n"
        write = subtitles.srt if kind == "srt" else subtitles.vtt
        return write(subtitles.cues(self.words, self.duration))


def as_json(words: list[Word]) -> list[dict[str, Any]]:
    return [
        {"word": x.text, "start": x.start, "end": x.end, "confidence": x.confidence} for x in words
    ]


def ctm_name(name: str) -> str:
    """One field, which is no path and no comment."""
    return "_".join(name.replace("/", " ").replace(";;", " ").split()) or "_"
