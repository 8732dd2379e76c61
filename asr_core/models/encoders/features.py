"""A model's own features, from the feature extractor that transformers has for it."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from asr_core.errors import Refused, require
from asr_core.features.config import FeatureConfig
from asr_core.features.extractor import FeatureExtractor, build_extractor
from asr_core.models import hub
from asr_core.models.encoders.description import has_own_features

_QUIET_GAIN = 0.05
_MAX_LEVEL_SHIFT = 0.5  # That gain lowers plain log-mel features by 6.


class OwnFeatures(FeatureExtractor):
    """What transformers' extractor gives for one utterance, without any padding.

    w2v-BERT's extractor stacks frames in pairs. They are taken apart here, so that SpecAugment sees
    a plain spectrogram, and the model stacks them again.

    Args:
        config: The run's `features` settings.
        settings: Those of the extractor, as in preprocessor_config.json.
    """

    def __init__(self, config: FeatureConfig, settings: dict[str, Any]) -> None:
        import transformers

        super().__init__(config)
        expected = "none for a model that has features of its own"
        require(config.normalize == "none", "features.normalize", config.normalize, expected)
        name = settings.get("feature_extractor_type", "Wav2Vec2FeatureExtractor")
        extractor_class: Any = getattr(transformers, str(name), None)
        if transformers.SequenceFeatureExtractor not in getattr(extractor_class, "__mro__", ()):
            raise Refused(
                f"The model's features are those of {name}, which the installed transformers "
                "lacks. A model's own code is never run."
            )
        try:
            self.extractor = extractor_class.from_dict(dict(settings))
        except (ImportError, TypeError, ValueError) as error:
            raise Refused(f"The model's {name} cannot be built: {hub.one_line(error)}") from error
        self.is_spectral = self.extractor.model_input_names[0] != "input_values"
        self.stacked_frames: int = getattr(self.extractor, "stride", 1)

    def compute(self, audio: Tensor) -> Tensor:
        inputs, length = self._extract(audio)
        features = inputs if self.is_spectral else inputs.flatten()
        return features[:length].reshape(length * self.stacked_frames, -1).float()

    def to_input(self, features: Tensor) -> Tensor:
        """Lay a batch of `features` (batch, time, bins) out as transformers' extractor does."""
        if self.is_spectral:
            return features.reshape(features.size(0), -1, self.stacked_frames * features.size(2))
        return features.mT if self._has_channel_axis else features[:, :, 0]

    @cached_property
    def _has_channel_axis(self) -> bool:
        return self._extract(torch.zeros(self.min_samples))[0].dim() == 2

    def _extract(self, audio: Tensor) -> tuple[Tensor, int]:
        """Return transformers' input for `audio`, and how many of its frames are no padding."""
        found = self.extractor(
            audio.numpy(),
            sampling_rate=self.extractor.sampling_rate,
            return_attention_mask=True,
            return_tensors="pt",
        )
        mask = found.get("attention_mask", found.get("padding_mask"))
        return found[self.extractor.model_input_names[0]][0], int(mask.sum())

    @cached_property
    def amplifies_silence(self) -> bool:
        noise = torch.randn(self.config.sampling_rate, generator=torch.Generator().manual_seed(0))
        shift = self.compute(noise).mean() - self.compute(_QUIET_GAIN * noise).mean()
        return self.is_spectral and bool(shift.abs() < _MAX_LEVEL_SHIFT)


def build_features(
    description: dict[str, Any], config: FeatureConfig | None = None
) -> FeatureExtractor:
    """Return the extractor for the model of `description`, under a run's `config` if it has one."""
    config = config or FeatureConfig(description["sampling_rate"], kind="waveform")
    if has_own_features(description):
        return OwnFeatures(config, description["features"])
    return build_extractor(config)
