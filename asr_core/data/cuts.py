"""A prepared cut, as lhotse serialises it, and where its audio or features are."""

from pathlib import Path
from typing import Any

from asr_core.audio import Route
from asr_core.corpora.utterance import features_file

ACCESS = "access"  # in a cut's `custom`: for each source, what lhotse has no field for
DOWNMIX = "downmix"  # there too: the weights that make the one channel of a surround recording
Cut = dict[str, Any]  # as lhotse serialises one


def file_of(cut: Cut) -> Path:
    """The file that a cut's audio or features are in."""
    if "recording" in cut:
        return Path(cut["recording"]["sources"][0]["source"])
    return features_file(cut["features"])


def files_of(cut: Cut) -> list[Path]:
    """All the files of a cut, which has several if its channels are stored apart."""
    if "recording" in cut:
        return [Path(each["source"]) for each in cut["recording"]["sources"]]
    return [file_of(cut)]


def routes_of(cut: Cut) -> list[Route]:
    """Return how FFmpeg gets to the cut's samples, in those of its files that it reads."""
    return [route for _, route in cut.get("custom", {}).get(ACCESS, ()) if route]


def needs_ffmpeg(cut: Cut) -> bool:
    return bool(routes_of(cut))


def place_of(cut: Cut) -> tuple[object, ...]:
    """Where in that file they are."""
    span = cut.get("custom", {}).get(ACCESS, [[None]])[0][0]
    stored = cut.get("features", {}).get("storage_key")
    return str(span), stored, str(cut["channel"]), round(cut["start"], 2), round(cut["duration"], 2)
