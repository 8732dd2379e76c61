"""What fine-tuning and pretraining share: transformers' encoder, over a padded batch."""

import json
import math
from functools import cache
from typing import Any

from torch import Tensor, nn

from asr_core.checkpoint.format import DESCRIPTION
from asr_core.layers import portable
from asr_core.layers.freezing import freeze
from asr_core.layers.positions import padding_mask
from asr_core.layers.recompute import Recomputable
from asr_core.models.base import SpeechModel
from asr_core.models.interfaces import ExportRequest
from asr_core.models.wav2vec2 import pretrained
from asr_core.models.wav2vec2.export import write_for_transformers
from asr_core.models.wav2vec2.feature_encoder import (
    VARIANCE_FLOOR,
    PaddedEncoder,
    encode_singly,
    encode_together,
)


class WaveformModel(SpeechModel):
    """A model around a transformers encoder, which takes samples as (batch, time, 1).

    Args:
        description: The architecture and its audio settings, which each checkpoint stores.
    """

    wav2vec2: Any
    prefers_long_windows = True  # It is pretrained on long utterances.
    default_export_format = "transformers"

    def __init__(self, description: dict[str, Any]) -> None:
        super().__init__()
        self.description = description
        self.sampling_rate = description["sampling_rate"]

    def attachments(self) -> dict[str, bytes]:
        return {DESCRIPTION: json.dumps(self.description, indent=2).encode()}

    def is_optional(self, name: str) -> bool:
        return name.startswith(pretrained.HEADS)

    def output_lengths(self, lengths: Tensor) -> Tensor:
        config = self.wav2vec2.config
        for kernel, stride in zip(config.conv_kernel, config.conv_stride, strict=True):
            lengths = (lengths - kernel) // stride + 1
        return lengths.clamp(min=0)

    def export(self, request: ExportRequest) -> str:
        if request.format == "transformers":
            return f"transformers' {write_for_transformers(self, request)}."
        return super().export(request)

    def _set_encoder(self, encoder: Any, *, trains_convolutions: bool) -> None:
        self.wav2vec2 = encoder
        extractor = encoder.feature_extractor
        stride = math.prod(encoder.config.conv_stride)
        self.frame_seconds = stride / self.description["sampling_rate"]
        extractor._freeze_parameters()  # which also spares the audio's gradient
        extractor.requires_grad_(True)
        if not trains_convolutions:
            freeze(extractor)
        extractor.__class__ = _with_bases(extractor.__class__, Recomputable, PaddedEncoder)
        for layer in encoder.encoder.layers:
            layer.__class__ = _with_bases(layer.__class__, Recomputable)

    def _run_convolutions(self, features: Tensor, lengths: Tensor) -> Tensor:
        """Return the convolutional features, as (batch, frames, channels)."""
        encode = encode_singly if features.is_cpu and not portable.is_enabled() else encode_together
        normalize = self.description["normalize"]
        floor = self.description.get("variance_floor", VARIANCE_FLOOR)
        return encode(self.wav2vec2.feature_extractor, features[:, :, 0], lengths, normalize, floor)

    def _run_transformer(self, x: Tensor, frames: Tensor) -> Tensor:
        return self.wav2vec2.encoder(x, attention_mask=~padding_mask(frames.clamp(min=1), x))[0]


@cache
def _with_bases(module_class: type[nn.Module], *bases: type[nn.Module]) -> type[nn.Module]:
    """Return a subclass of `module_class` under the same name, with `bases` mixed in before it."""
    return type(module_class.__name__, (*bases, module_class), {})
