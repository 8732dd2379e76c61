"""What a corpus says about an utterance."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple


@dataclass(frozen=True, slots=True)
class Utterance:
    """Audio with its normalised transcript. Without a `start`, a `duration` is taken loosely."""

    id: str
    audio: Path
    text: str
    speaker: str | None = None
    start: float | None = None
    duration: float | None = None
    channel: int | None = None  # None: the mean of all
    command: str | None = None  # writes the audio; `audio` is then the folder to run it in
    features: dict[str, Any] | None = None  # lhotse's record of stored ones, in the file `audio`
    language: str | None = None
    columns: dict[str, Any] | None = None  # anything else that JSON can hold, for `Batch.columns`
    part: int | None = None  # the place in data.train of the entry that lists it, for data.weights


class LeftOut(NamedTuple):
    id: str
    reason: str
    text: str | None = None  # given if its words are lost, and count as errors when scored


@dataclass(frozen=True)
class Listing:
    """Utterances that are read only if they have not been prepared under the same `key`."""

    key: str
    read: Callable[[], Iterable[Utterance | LeftOut]]
    # The keys that earlier releases gave the same utterances, given the `data.*` of an older run.
    former_keys: Callable[[Mapping[str, Any]], Iterable[str]] = field(
        default=lambda settings: (), kw_only=True
    )

    def __iter__(self) -> Iterator[Utterance | LeftOut]:
        return iter(self.read())


def features_file(features: dict[str, Any]) -> Path:
    one_each = features["storage_type"].endswith("_files")
    return Path(features["storage_path"], features["storage_key"] if one_each else "")
