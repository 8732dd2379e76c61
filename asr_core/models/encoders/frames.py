"""How many frames an encoder gives for its input."""

from typing import Any

import torch
from torch import Tensor

from asr_core.errors import Refused
from asr_core.features.extractor import FeatureExtractor

_LENGTH_METHODS = ("_get_feat_extract_output_lengths", "_get_subsampling_output_length")
_MIN_FRAMES = 2  # Some models pool their frames in pairs.
_SHORT_SECONDS = 0.96
_EXTRA_SECONDS = 4  # The frames that these add give the rate.


class FrameCounter:
    """The frames of transformers' `encoder` for the features of `extractor`.

    Attributes:
        stacked: How many feature frames make one of the encoder's input.
        seconds: The duration of one frame of its output.
        min_length: The fewest feature frames that it can be run on.
    """

    def __init__(self, encoder: Any, extractor: FeatureExtractor) -> None:
        methods = [getattr(encoder, name) for name in _LENGTH_METHODS if hasattr(encoder, name)]
        if not methods:
            kind = encoder.config.model_type
            raise Refused(f"{kind} does not say how many frames it gives, so it cannot be batched.")
        self._count = methods[0]
        self.stacked: int = getattr(extractor, "stacked_frames", 1)
        with torch.device("cpu"):  # The model may be being built on the meta device.
            short = extractor.shape(_SHORT_SECONDS)[0]
            long = extractor.shape(_SHORT_SECONDS + _EXTRA_SECONDS)[0]
            few, many = self(torch.tensor([short, long])).tolist()
            self.min_length = int((self(torch.arange(short)) < _MIN_FRAMES).sum())
        self.seconds: float = _EXTRA_SECONDS / (many - few)

    def __call__(self, lengths: Tensor) -> Tensor:
        """Return the output's frames for each of `lengths`, which count feature frames."""
        return self._count(lengths // self.stacked).long().clamp(min=0)
