"""Adding the noise and the reverberation of `data.noise_dir` and `data.rir_dir` to any recipe."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from asr_core.audio import Samples
from asr_core.data.config import DataConfig
from asr_core.data.manifest import Manifest
from asr_core.errors import Refused
from asr_core.features.augment import Augmentation
from asr_core.features.noise import Chain, NoiseMixer, Reverberator

log = logging.getLogger(__name__)


def add_acoustics(augmentation: Augmentation, data: DataConfig, train: Manifest) -> Augmentation:
    """Return a recipe's `augmentation` of the set `train`, with what the settings `data` add.

    Reverberation comes before the recipe's own change of the waveform, and noise after it.
    """
    if not (data.noise_dir or data.rir_dir):
        return augmentation
    if not all("recording" in train.entry(row) for row in train.sample_rows()):
        raise Refused(
            "data.noise_dir and data.rir_dir change the audio, and the training set has stored "
            "features in its place. Restore the audio, or leave those settings out."
        )
    steps: list[Callable[[Samples, int], Samples]] = []
    if data.rir_dir:
        steps.append(Reverberator(Path(data.rir_dir), probability=data.rir_probability))
        log.info(f"train: {data.rir_probability:.0%} is reverberated by {data.rir_dir}")
    own = augmentation.waveform
    if own:
        steps.append(own)
    own_folder = str(own.folder.absolute()) if isinstance(own, NoiseMixer) else None
    if data.noise_dir and data.noise_dir != own_folder:  # The recipe may mix it in already.
        low, high = data.noise_snr_db
        chance = data.noise_probability
        mixer = NoiseMixer(Path(data.noise_dir), probability=chance, snr_db=(low, high))
        steps.append(mixer)
        log.info(f"train: {chance:.0%} gets noise from {len(mixer.paths)} files in {mixer.folder}")
    return replace(augmentation, waveform=Chain(steps))
