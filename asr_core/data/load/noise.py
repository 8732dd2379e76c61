"""Mixing noise into speech. It draws from the global generator, which the reader seeds."""

import logging
import random
from pathlib import Path

import numpy as np

from asr_core import audio
from asr_core.audio import Header, Samples, Source
from asr_core.data.sources import recording_of
from asr_core.errors import Refused

log = logging.getLogger(__name__)
_LOSSLESS = (".wav", ".flac")


class NoiseMixer:
    """Mixes in a random stretch of the audio files under `folder`, such as MUSAN."""

    def __init__(self, folder: Path, *, probability: float, snr_db: tuple[float, float]) -> None:
        self._probability, self._snr_db = probability, snr_db
        self.paths: list[Path] = []
        self.paths_with_gaps: list[Path] = []  # whose sound does not fill the player's clock
        self._noises = []
        for path in sorted(x for x in folder.rglob("*") if x.suffix.lower() in audio.SUFFIXES):
            # This happens at each start, and noise need not be whole, so headers will mostly do.
            claim = path.suffix in _LOSSLESS and audio.claim(Source(path))
            header = claim if isinstance(claim, Header) else audio.survey(Source(path))
            if isinstance(header, Header):
                self.paths.append(path)
                if header.frames != header.decoded_frames:
                    self.paths_with_gaps.append(path)
                self._noises.append(recording_of(path, header))
            elif path.suffix in _LOSSLESS and not header.reason.endswith("no samples"):
                raise Refused(f"Unreadable noise: {header.reason}. Remove or restore the file.")
            else:
                log.warning(f"This noise is not used: {header.reason}")
        if not self._noises:
            raise Refused(
                f"There are no .wav, .flac or other noise files in {folder}. Put them there, or "
                "let the recipe's run.sh download them."
            )
        self._weights = np.cumsum([noise.duration for noise in self._noises]).tolist()

    def __call__(self, samples: Samples, rate: int) -> Samples:
        if random.random() >= self._probability:
            return samples
        (recording,) = random.choices(self._noises, cum_weights=self._weights)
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
