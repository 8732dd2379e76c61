"""What a corpus says about an utterance."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

IN_AN_ARCHIVE = "asr_core_archive"  # a storage type of features; the key is "offset,size"


class Place(NamedTuple):
    """More on where an utterance's audio is, which only the readers of manifests give."""

    side: int | None = None  # the channel, unless the file has just one
    within: tuple[int, int | None] | None = None  # its offset and size, if `audio` is an archive
    more_audio: Sequence[str] = ()  # files whose channels follow those of `audio`


_USUAL = Place()


@dataclass(frozen=True, slots=True)
class Utterance:
    """Audio with its normalised transcript. Without a `start`, a `duration` is taken loosely."""

    id: str
    audio: Path
    text: str
    speaker: str | None = None
    start: float | None = None
    duration: float | None = None
    channel: int | Sequence[int] | None = (
        None  # from 0. Several are mixed down; None stands for all
    )
    command: str | None = None  # writes the audio; `audio` is then the folder to run it in
    features: dict[str, Any] | None = None  # lhotse's record of stored ones, in the file `audio`
    language: str | None = None
    columns: dict[str, Any] | None = None  # anything else that JSON can hold, for `Batch.columns`
    part: int | None = None  # the place in data.train of the entry that lists it, for data.weights
    _place: Place = field(default=_USUAL, kw_only=True, repr=False)


class LeftOut(NamedTuple):
    id: str
    reason: str
    text: str | None = None  # given if its words are lost, and count as errors when scored
    cause: str = "other"  # what it is counted as


@dataclass(frozen=True)
class Listing:
    """Utterances that are read only if they have not been prepared under the same `key`."""

    key: str
    read: Callable[[], Iterable[Utterance | LeftOut]]

    def __iter__(self) -> Iterator[Utterance | LeftOut]:
        return iter(self.read())


def features_file(features: dict[str, Any]) -> Path:
    one_each = features["storage_type"].endswith("_files")
    return Path(features["storage_path"], features["storage_key"] if one_each else "")
