"""A prepared cut, as lhotse serialises it, and where its audio or features are."""

from pathlib import Path
from typing import Any

from asr_core.audio import Route
from asr_core.corpora.utterance import features_file

# These keys of a cut's `custom` hold what lhotse has no field for.
ACCESS = "access"  # for each source, its span in an archive and FFmpeg's route
DOWNMIX = "downmix"  # the weights that make the one channel of a surround recording
LOUDNESS = "loudness"  # the level in LUFS that the samples are normalised to
Cut = dict[str, Any]


def get_main_file(cut: Cut) -> Path:
    """Return the first file of the audio of `cut`, or else the file of its features."""
    if "recording" in cut:
        return Path(cut["recording"]["sources"][0]["source"])
    return features_file(cut["features"])


def list_files(cut: Cut) -> list[Path]:
    """Return all files of `cut`. It has several if its channels are stored separately."""
    if "recording" in cut:
        return [Path(source["source"]) for source in cut["recording"]["sources"]]
    return [get_main_file(cut)]


def list_routes(cut: Cut) -> list[Route]:
    """Return how FFmpeg gets to the samples of `cut`, in those of its files that it reads."""
    return [route for _, route in cut.get("custom", {}).get(ACCESS, ()) if route]


def needs_ffmpeg(cut: Cut) -> bool:
    """Return True if FFmpeg decodes any file of `cut`."""
    return bool(list_routes(cut))


def locate_in_file(cut: Cut) -> tuple[object, ...]:
    """Return a hashable key for where in its file the audio or the features of `cut` are."""
    span = cut.get("custom", {}).get(ACCESS, [[None]])[0][0]
    stored = cut.get("features", {}).get("storage_key")
    return str(span), stored, str(cut["channel"]), round(cut["start"], 2), round(cut["duration"], 2)
