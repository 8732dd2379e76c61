"""Mixing noise into speech. It draws from the global generator, which the reader seeds."""

import logging
import random
from pathlib import Path

import numpy as np

from asr_core import audio
from asr_core.audio import Header, Samples, Source
from asr_core.errors import Refused
from asr_core.features.audio_source import make_recording

log = logging.getLogger(__name__)
_LOSSLESS_SUFFIXES = (".wav", ".flac")


class NoiseMixer:
    """An augmentation of the waveform that adds a random excerpt of some noise.

    Args:
        folder: The audio files to draw from at any depth, such as MUSAN's. A file's chance is in
            proportion to its length.
        probability: The chance that an utterance gets noise.
        snr_db: The range from which the signal-to-noise ratio is drawn, in decibels.
    """

    def __init__(self, folder: Path, *, probability: float, snr_db: tuple[float, float]) -> None:
        self._probability = probability
        self._snr_db = snr_db
        self.paths: list[Path] = []
        self.paths_with_gaps: list[Path] = []  # whose sound does not fill the player's clock
        self._noises = []
        paths = (path for path in folder.rglob("*") if path.suffix.lower() in audio.SUFFIXES)
        for path in sorted(paths):
            # This happens at each start, and noise need not be complete, so headers mostly do.
            claim = path.suffix in _LOSSLESS_SUFFIXES and audio.read_header(Source(path))
            header = claim if isinstance(claim, Header) else audio.scan(Source(path))
            if isinstance(header, Header):
                self.paths.append(path)
                if header.frames != header.decoded_frames:
                    self.paths_with_gaps.append(path)
                self._noises.append(make_recording(path, header))
            elif path.suffix in _LOSSLESS_SUFFIXES and not header.reason.endswith("no samples"):
                raise Refused(f"Unreadable noise: {header.reason}. Remove or restore the file.")
            else:
                log.warning(f"This noise is not used: {header.reason}")
        if not self._noises:
            raise Refused(
                f"There are no .wav, .flac or other noise files in {folder}. Put them there, or "
                "let the recipe's run.sh download them."
            )
        self._cumulative_seconds = np.cumsum([noise.duration for noise in self._noises]).tolist()

    def __call__(self, samples: Samples, rate: int) -> Samples:
        """Return the mono `samples`, which are at `rate`, with or without noise."""
        if random.random() >= self._probability:
            return samples
        (recording,) = random.choices(self._noises, cum_weights=self._cumulative_seconds)
        if recording.sampling_rate != rate:
            recording = recording.resample(rate)
        seconds = min(len(samples) / rate, recording.duration)
        offset = random.randint(0, int((recording.duration - seconds) * 100)) / 100
        noise = np.resize(recording.load_audio(0, offset, seconds)[0], len(samples))
        noise_power = np.mean(noise**2) * 10 ** (random.uniform(*self._snr_db) / 10)
        if noise_power == 0:
            return samples
        mixed: Samples = samples + np.sqrt(np.mean(samples**2) / noise_power) * noise
        return mixed.astype(np.float32)
