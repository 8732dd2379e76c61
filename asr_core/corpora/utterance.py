"""What a corpus says about an utterance."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

# A lhotse storage type for features within a tar file. Their storage key is "offset,size".
ARCHIVE_STORAGE_TYPE = "asr_core_archive"


class Place(NamedTuple):
    """Details of where an utterance's audio is, which only the readers of manifests give."""

    side: int | None = None  # the channel, unless the file has just one
    within: tuple[int, int | None] | None = None  # its offset and size, if `audio` is an archive
    more_audio: Sequence[str] = ()  # files whose channels follow those of `audio`
    cell: tuple[str, int] | None = None  # its column and row, if `audio` is a Parquet file
    loudness: float | None = None  # the level in LUFS that it is normalised to


_DEFAULT_PLACE = Place()


@dataclass(frozen=True, slots=True)
class Utterance:
    """A piece of audio with its transcript.

    Args:
        id: A name that is unique in its set.
        audio: The audio file.
        text: The normalised transcript.
        speaker: The speaker's name, if it is known.
        start: The utterance's start in the file, in seconds.
        duration: Its length in seconds. Without a `start`, a duration within half a second of the
            file's length stands for the whole file.
        channel: One channel from 0, or several, which are mixed down. None stands for all.
        command: A shell command that writes the audio. `audio` is then the folder to run it in.
        features: lhotse's record of precomputed features. `audio` is then the file that has them.
        language: The language's code, if it is known.
        columns: Anything else that JSON can hold, for `Batch.columns`.
        part: The index in `data.train` of the entry that lists it, which `data.weights` needs.
    """

    id: str
    audio: Path
    text: str
    speaker: str | None = None
    start: float | None = None
    duration: float | None = None
    channel: int | Sequence[int] | None = None
    command: str | None = None
    features: dict[str, Any] | None = None
    language: str | None = None
    columns: dict[str, Any] | None = None
    part: int | None = None
    _place: Place = field(default=_DEFAULT_PLACE, kw_only=True, repr=False)


class LeftOut(NamedTuple):
    """A row of a manifest that gives no utterance."""

    id: str
    reason: str
    text: str | None = None  # given if its words are lost, and count as errors when scored
    cause: str = "other"  # what it is counted as


@dataclass(frozen=True)
class Listing:
    """Utterances that are read only if they have not been prepared yet.

    Args:
        key: Identifies the utterances. It must change whenever they do.
        read: Yields them, and may be called several times.
    """

    key: str
    read: Callable[[], Iterable[Utterance | LeftOut]]

    def __iter__(self) -> Iterator[Utterance | LeftOut]:
        return iter(self.read())


def features_file(features: dict[str, Any]) -> Path:
    """Return the file that holds the features of lhotse's record `features`."""
    if features["storage_type"].endswith("_files"):  # Each utterance has a file of its own.
        return Path(features["storage_path"], features["storage_key"])
    return Path(features["storage_path"])
