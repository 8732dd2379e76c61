"""lhotse recordings that are decoded by `asr_core.audio`, whatever backend lhotse has."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from lhotse import AudioSource, Recording, compute_num_samples

from asr_core import audio
from asr_core.audio import Header, Route, Samples, Source, Weights


class DecodedSource(AudioSource):
    """A lhotse `AudioSource` for one file, or one member of an archive.

    Args:
        source: The bytes to decode.
        header: Their number of samples, sampling rate and number of channels.
        channels: The recording's channel ids that this source provides.
        find_route: Returns FFmpeg's way to a range of samples, given its start and its length.
        downmix: The weights that make one channel of a surround recording.
    """

    def __init__(
        self,
        source: Source,
        header: Header,
        channels: list[int],
        find_route: Callable[[int, int], Route | None],
        downmix: Weights | None = None,
    ) -> None:
        super().__init__("file", channels, str(source.path))
        self._source = source
        self._header = header
        self._find_route = find_route
        self._downmix = downmix

    def load_audio(self, offset: float = 0.0, duration: float | None = None, **_: Any) -> Samples:
        """Return the (channels, samples) of `duration` seconds from `offset`, or of the rest."""
        frames, rate, channels = self._header[:3]
        first = compute_num_samples(offset, rate)
        count = frames - first if duration is None else compute_num_samples(duration, rate)
        route = self._find_route(first, count)
        if duration is None:  # With more, lhotse notices a file that was replaced by a longer one.
            count += rate
        samples = audio.read(self._source, route, rate, channels, first, count)
        return audio.to_mono(samples, self._downmix)[None] if self._downmix else samples


def make_recording(path: Path, header: Header) -> Recording:
    """Return the recording of the whole file at `path`, which `header` describes."""
    source = DecodedSource(Source(path), header, list(range(header.channels)), header.find_route)
    return Recording(path.stem, [source], header.rate, header.frames, header.seconds)
