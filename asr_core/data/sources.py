"""lhotse's objects for a prepared cut, which load their data through our own readers."""

import io
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from lhotse import AudioSource, Recording, compute_num_samples
from lhotse.cut.data import DataCut
from lhotse.cut.set import deserialize_cut
from lhotse.features.io import FeaturesReader, register_reader

from asr_core import audio
from asr_core.audio import Header, Route, Samples, Source, Unreadable, Weights
from asr_core.corpora.utterance import ARCHIVE_STORAGE_TYPE
from asr_core.data.cuts import ACCESS, DOWNMIX, Cut


def to_lhotse(entry: Cut, *, plain_if_possible: bool = False) -> DataCut:
    """This uses `entry` up. A plain cut is of lhotse's classes alone, and loads by its backend."""
    columns = entry["supervisions"][0].pop("custom", None)  # lhotse takes some for its own
    access = entry.get("custom", {}).pop(ACCESS, None)
    downmix = entry.get("custom", {}).pop(DOWNMIX, None)
    cut = deserialize_cut(entry)
    cut.supervisions[0].custom = columns
    if cut.has_recording and (access or downmix or not plain_if_possible):
        recording = cut.recording
        stretch = compute_num_samples(cut.start, recording.sampling_rate), cut.num_samples
        for number, each in enumerate(recording.sources):
            span, route = access[number] if access else (None, None)
            source = Source(Path(each.source), span and tuple(span))
            channels = len(downmix or each.channels)
            header = Header(recording.num_samples, recording.sampling_rate, channels)
            find = partial(_stored_route, source, route, *stretch)
            recording.sources[number] = _Source(source, header, each.channels, find, downmix)
    return cut


def decoded(load: Callable[[], np.ndarray]) -> np.ndarray | Unreadable:
    try:
        return load()
    except Exception as error:  # decoders raise all kinds
        if not audio.is_fault_of_the_file(error):
            raise
        return Unreadable(str(error).partition("\n")[0] or type(error).__name__)


def recording_of(path: Path, header: Header) -> Recording:
    source = _Source(Source(path), header, list(range(header.channels)), header.route)
    return Recording(path.stem, [source], header.rate, header.frames, header.seconds)


def _stored_route(
    source: Source, route: Route | None, start: int, size: int, first: int, count: int
) -> Route | None:
    """It leads to the cut's own samples. A recipe that extends a cut has the file decoded again."""
    if route is None or start <= first <= first + count <= start + size + 1:
        return route
    return (
        header.route(first, count) if isinstance(header := audio.survey(source), Header) else route
    )


class _Source(AudioSource):
    def __init__(
        self,
        source: Source,
        header: Header,
        channels: list[int],
        route: Callable[[int, int], Route | None],
        downmix: Weights | None = None,
    ) -> None:
        super().__init__("file", channels, str(source.path))
        self._source, self._header, self._route = source, header, route
        self._downmix = downmix

    def load_audio(self, offset: float = 0.0, duration: float | None = None, **_: Any) -> Samples:
        frames, rate, channels = self._header[:3]
        first = compute_num_samples(offset, rate)
        count = frames - first if duration is None else compute_num_samples(duration, rate)
        route = self._route(first, count)
        if duration is None:  # so that lhotse notices a file that has been replaced by a longer one
            count += rate
        samples = audio.read(self._source, route, rate, channels, first, count)
        return audio.mono(samples, self._downmix)[None] if self._downmix else samples


@register_reader
class _FeaturesInAnArchive(FeaturesReader):
    name = ARCHIVE_STORAGE_TYPE

    def __init__(self, storage_path: str, *_: Any, **__: Any) -> None:
        self._path = Path(storage_path)

    def read(
        self, key: str, left_offset_frames: int = 0, right_offset_frames: int | None = None
    ) -> np.ndarray:
        import lilcom

        with Source(self._path).open() as archive:
            content = archive.at(*map(int, key.split(",")))
        is_plain = content.startswith(b"\x93NUMPY")
        features = np.load(io.BytesIO(content)) if is_plain else lilcom.decompress(content)
        return np.asarray(features[left_offset_frames:right_offset_frames])
