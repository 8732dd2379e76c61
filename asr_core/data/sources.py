"""lhotse's objects for a prepared cut, which load their data through our own readers."""

import io
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from lhotse import compute_num_samples
from lhotse.augmentation import LoudnessNormalization
from lhotse.cut.data import DataCut
from lhotse.cut.set import deserialize_cut
from lhotse.features.io import FeaturesReader, register_reader

from asr_core import audio
from asr_core.audio import Header, Route, Source, Unreadable
from asr_core.corpora.utterance import ARCHIVE_STORAGE_TYPE
from asr_core.data.cuts import ACCESS, DOWNMIX, LOUDNESS, Cut
from asr_core.features.audio_source import DecodedSource


def to_lhotse(entry: Cut, *, plain_if_possible: bool = False) -> DataCut:
    """Deserialise `entry`, which is changed by that and must not be used again.

    With `plain_if_possible`, a cut that lhotse's backend can load is of lhotse's classes alone.
    """
    columns = entry["supervisions"][0].pop("custom", None)  # lhotse would interpret some of them.
    access = entry.get("custom", {}).pop(ACCESS, None)
    downmix = entry.get("custom", {}).pop(DOWNMIX, None)
    loudness = entry.get("custom", {}).pop(LOUDNESS, None)
    cut = deserialize_cut(entry)
    if loudness is not None:
        cut.recording.transforms = [_Loudness(loudness)]
    cut.supervisions[0].custom = columns
    if cut.has_recording and (access or downmix or not plain_if_possible):
        recording = cut.recording
        first_sample = compute_num_samples(cut.start, recording.sampling_rate)
        for index, plain in enumerate(recording.sources):
            span, route = access[index] if access else (None, None)
            source = Source(Path(plain.source), span and tuple(span))
            channels = len(downmix or plain.channels)
            header = Header(recording.num_samples, recording.sampling_rate, channels)
            find = partial(_find_route, source, route, first_sample, cut.num_samples)
            recording.sources[index] = DecodedSource(source, header, plain.channels, find, downmix)
    return cut


def try_decode(load: Callable[[], np.ndarray]) -> np.ndarray | Unreadable:
    """Call `load`. An error that is the file's fault is returned, and any other is raised."""
    try:
        return load()
    except Exception as error:  # Decoders raise all kinds of errors.
        if not audio.is_file_error(error):
            raise
        return Unreadable(str(error).partition("\n")[0] or type(error).__name__)


def _find_route(
    source: Source, stored: Route | None, cut_first: int, cut_count: int, first: int, count: int
) -> Route | None:
    """Return the route to `count` samples from `first`.

    The stored one leads to the cut's own samples. If a recipe has extended the cut, the file is
    decoded again.
    """
    if stored is None or cut_first <= first <= first + count <= cut_first + cut_count + 1:
        return stored
    header = audio.scan(source)
    return header.find_route(first, count) if isinstance(header, Header) else stored


class _Loudness(LoudnessNormalization):
    """lhotse's normalisation, but silence stays as it is, where lhotse makes NaNs of it."""

    def __call__(self, samples: np.ndarray, sampling_rate: int) -> np.ndarray:
        normalized: np.ndarray = super().__call__(samples, sampling_rate)
        return normalized if np.isfinite(normalized).all() else samples

    def to_dict(self) -> dict[str, Any]:
        return dict(LoudnessNormalization(self.target).to_dict())


@register_reader
class _ArchiveFeaturesReader(FeaturesReader):
    name = ARCHIVE_STORAGE_TYPE

    def __init__(self, storage_path: str, *_: Any, **__: Any) -> None:
        self._path = Path(storage_path)

    def read(
        self, key: str, left_offset_frames: int = 0, right_offset_frames: int | None = None
    ) -> np.ndarray:
        import lilcom

        offset, size = key.split(",")
        with Source(self._path).open() as archive:
            content = archive.read_at(int(offset), int(size))
        is_numpy = content.startswith(b"\x93NUMPY")
        features = np.load(io.BytesIO(content)) if is_numpy else lilcom.decompress(content)
        return np.asarray(features[left_offset_frames:right_offset_frames])
