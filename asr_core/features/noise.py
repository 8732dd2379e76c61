"""Noise and reverberation. They draw from the global generator, which the reader seeds."""

import logging
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from lhotse import Recording
from numpy.fft import irfft, rfft

from asr_core import audio
from asr_core.audio import Header, Samples, Source
from asr_core.corpora.folder import list_recordings
from asr_core.errors import Refused
from asr_core.features.audio_source import make_recording

log = logging.getLogger(__name__)
_LOSSLESS_SUFFIXES = (".wav", ".flac")
_MAX_CHECKED_RESPONSES = 1000
_MAX_LATE_ENERGY = 0.2  # the share of an impulse response's energy in the last half of its decay


class NoiseMixer:
    """An augmentation of the waveform that adds a random excerpt of some noise.

    Args:
        folder: The audio files to draw from at any depth, such as MUSAN's. A file's chance is in
            proportion to its length.
        probability: The chance that an utterance gets noise.
        snr_db: The range from which the signal-to-noise ratio is drawn, in decibels.
    """

    def __init__(self, folder: Path, *, probability: float, snr_db: tuple[float, float]) -> None:
        self.folder = folder
        self._probability = probability
        self._snr_db = snr_db
        self.paths: list[Path] = []
        self.paths_with_gaps: list[Path] = []  # whose sound does not fill the player's clock
        self._noises = []
        for path, header in _read_headers(folder, "noise"):
            self.paths.append(path)
            if header.frames != header.decoded_frames:
                self.paths_with_gaps.append(path)
            self._noises.append(make_recording(path, header))
        self._cumulative_seconds = np.cumsum([noise.duration for noise in self._noises]).tolist()

    def __call__(self, samples: Samples, rate: int) -> Samples:
        """Return the mono `samples`, which are at `rate`, with or without noise."""
        if random.random() >= self._probability:
            return samples
        (recording,) = random.choices(self._noises, cum_weights=self._cumulative_seconds)
        recording = _at_rate(recording, rate)
        seconds = min(len(samples) / rate, recording.duration)
        offset = random.randint(0, int((recording.duration - seconds) * 100)) / 100
        noise = np.resize(recording.load_audio(0, offset, seconds)[0], len(samples))
        noise_power = np.mean(noise**2) * 10 ** (random.uniform(*self._snr_db) / 10)
        if noise_power == 0:
            return samples
        mixed: Samples = samples + np.sqrt(np.mean(samples**2) / noise_power) * noise
        return mixed.astype(np.float32)


class Reverberator:
    """An augmentation of the waveform that convolves it with a room impulse response (RIR).

    The speech keeps its length, its level and its timing.

    Args:
        folder: The impulse responses at any depth. Each file is as likely as any other, and so is
            each of its channels.
        probability: The chance that an utterance is reverberated.
    """

    def __init__(self, folder: Path, *, probability: float) -> None:
        self._probability = probability
        self._responses = [
            make_recording(path, header)
            for path, header in _read_headers(folder, "impulse response")
        ]
        for response in self._responses[:: 1 + len(self._responses) // _MAX_CHECKED_RESPONSES]:
            _require_decay(response)

    def __call__(self, samples: Samples, rate: int) -> Samples:
        """Return the mono `samples`, which are at `rate`, with or without reverberation."""
        if random.random() >= self._probability:
            return samples
        response = random.choice(_at_rate(random.choice(self._responses), rate).load_audio())
        size = 1 << (len(samples) + len(response)).bit_length()
        convolved = irfft(rfft(samples, size) * rfft(response, size), size)
        direct_sound = int(np.abs(response).argmax())
        reverberant = convolved[direct_sound : direct_sound + len(samples)]
        power = np.mean(reverberant**2)
        if power == 0:
            return samples
        scaled: Samples = np.sqrt(np.mean(samples**2) / power) * reverberant
        return scaled.astype(np.float32)


@dataclass(frozen=True)
class Chain:
    """An augmentation of the waveform that applies several others in turn."""

    steps: Sequence[Callable[[Samples, int], Samples]]

    def __call__(self, samples: Samples, rate: int) -> Samples:
        for step in self.steps:
            samples = step(samples, rate)
        return samples


def _read_headers(folder: Path, kind: str) -> Iterator[tuple[Path, Header]]:
    """Yield the usable recordings under `folder`, whose `kind` of sound the messages name."""
    is_empty = True
    for path in sorted(list_recordings(folder)) if folder.is_dir() else ():
        # This happens at each start, and the sound need not be complete, so headers mostly do.
        claim = path.suffix in _LOSSLESS_SUFFIXES and audio.read_header(Source(path))
        header = claim if isinstance(claim, Header) else audio.scan(Source(path))
        if isinstance(header, Header):
            is_empty = False
            yield path, header
        elif path.suffix in _LOSSLESS_SUFFIXES and not header.reason.endswith("no samples"):
            raise Refused(f"Unreadable {kind}: {header.reason}. Remove or restore the file.")
        else:
            log.warning(f"This {kind} is not used: {header.reason}")
    if is_empty:
        problem = "which is no folder" if not folder.is_dir() else "at any depth"
        raise Refused(
            f"There are no .wav, .flac or other {kind} files in {folder}, {problem}. Put them "
            "there, or correct the path."
        )


def _at_rate(recording: Recording, rate: int) -> Recording:
    return recording if recording.sampling_rate == rate else recording.resample(rate)


def _require_decay(response: Recording) -> None:
    """Refuse a sound that does not die away. Corpora ship noise beside their impulse responses."""
    energy = np.square(response.load_audio()).sum(axis=0)
    decay = energy[energy.argmax() :]
    if not decay.any() or decay[1 + len(decay) // 2 :].sum() > _MAX_LATE_ENERGY * decay.sum():
        raise Refused(
            f"{response.sources[0].source} is no impulse response: it is silent, or does not die "
            "away after its peak. Give data.rir_dir a folder that holds no noise or speech."
        )
