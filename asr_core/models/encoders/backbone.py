"""What all models of the family share: transformers' encoder, over a padded batch."""

import json
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from asr_core.checkpoint.format import DESCRIPTION
from asr_core.layers import portable
from asr_core.layers.freezing import freeze
from asr_core.layers.positions import padding_mask
from asr_core.layers.recompute import Recomputable
from asr_core.models.base import SpeechModel
from asr_core.models.encoders import modules
from asr_core.models.encoders.description import has_own_features
from asr_core.models.encoders.export.for_transformers import write_for_transformers
from asr_core.models.encoders.features import OwnFeatures, build_features
from asr_core.models.encoders.frames import FrameCounter
from asr_core.models.encoders.source import HEADS
from asr_core.models.encoders.waveform import (
    VARIANCE_FLOOR,
    PaddedEncoder,
    encode_singly,
    encode_together,
)
from asr_core.models.interfaces import ExportRequest


class Backbone(SpeechModel):
    """A model around a transformers encoder, which takes what `build_features` gives.

    An encoder that is shaped like wav2vec 2.0 is the member `wav2vec2`. It is run part by part, so
    that its normalisation over time leaves the padding out. Any other is the member `encoder`.

    Args:
        description: The architecture and its audio settings, which each checkpoint stores.
    """

    wav2vec2: Any
    encoder: Any
    prefers_long_windows = True  # They are pretrained on long utterances.
    default_export_format = "transformers"

    def __init__(self, description: dict[str, Any]) -> None:
        super().__init__()
        self.description = description
        self.sampling_rate = description["sampling_rate"]
        self._is_wav2vec2 = not has_own_features(description)
        with torch.device("cpu"):  # The model may be being built on the meta device.
            self.extractor = build_features(description)

    @property
    def network(self) -> Any:
        """transformers' encoder."""
        return self.wav2vec2 if self._is_wav2vec2 else self.encoder

    def attachments(self) -> dict[str, bytes]:
        return {DESCRIPTION: json.dumps(self.description, indent=2).encode()}

    def is_optional(self, name: str) -> bool:
        return name.startswith(HEADS)

    def output_lengths(self, lengths: Tensor) -> Tensor:
        return self._frames(lengths)

    def encode(self, features: Tensor, lengths: Tensor) -> Tensor:
        """Map padded `features` (batch, time, bins) of these `lengths` to (batch, frames, dim)."""
        if not self.description.get("runs_singly"):
            return self._encode_batch(features, lengths)
        rows = zip(features, lengths.split(1), strict=True)
        encoded = [self._encode_batch(row[None, : int(x)], x)[0] for row, x in rows]
        return pad_sequence(encoded, batch_first=True)

    def encode_hiss(self) -> Tensor:
        """Switch to evaluation, and encode a second of faint noise as (1, frames, dim)."""
        self.eval()
        with torch.random.fork_rng(devices=[]):  # transformers may draw for layer drop even here
            generator = torch.Generator().manual_seed(0)
            noise = torch.randn(self.description["sampling_rate"], generator=generator)
            features = self.extractor((1e-3 * noise).numpy()).to(next(self.parameters()))
            return self.encode(features[None], torch.tensor([len(features)]))

    def export(self, request: ExportRequest) -> str:
        if request.format == "transformers":
            return f"transformers' {write_for_transformers(self, request)}."
        return super().export(request)

    def _set_encoder(self, encoder: Any, *, trains_convolutions: bool) -> None:
        self.add_module("wav2vec2" if self._is_wav2vec2 else "encoder", encoder)
        modules.freeze_batch_norms(encoder)
        if getattr(encoder, "adapter", None):
            modules.mix_in(encoder.adapter, modules.UnpaddedAdapter)
        self._layers_name = modules.find_layers(encoder)
        for layer in encoder.get_submodule(self._layers_name):
            modules.mix_in(layer, Recomputable)
        convolutions = modules.find_convolutions(encoder)
        if convolutions:
            convolutions._requires_grad = False  # transformers would ask for the audio's gradient.
            convolutions.requires_grad_(True)
            if not trains_convolutions:
                freeze(convolutions)
            padded = [PaddedEncoder] if self._is_wav2vec2 else []
            modules.mix_in(convolutions, Recomputable, *padded)
        self._frames = FrameCounter(encoder, self.extractor)
        self.frame_seconds = self._frames.seconds

    def _encode_batch(self, features: Tensor, lengths: Tensor) -> Tensor:
        if not isinstance(self.extractor, OwnFeatures):
            x = self.wav2vec2.feature_projection(self._run_convolutions(features, lengths))
            x = x[0] if isinstance(x, tuple) else x  # HuBERT's gives no pair
            return self._run_transformer(x, self.output_lengths(lengths))
        stack = self._frames.stacked
        min_length = self._frames.min_length
        time = torch.sym_max(features.size(1), min_length) // stack * stack
        x = F.pad(features, (0, 0, 0, time - features.size(1)))
        mask = ~padding_mask(lengths.clamp(min=min_length) // stack, x[:, ::stack])
        return self.network(self.extractor.to_input(x), mask.long())[0]

    def _run_convolutions(self, features: Tensor, lengths: Tensor) -> Tensor:
        """Return wav2vec 2.0's convolutional features, as (batch, frames, channels)."""
        encode = encode_singly if features.is_cpu and not portable.is_enabled() else encode_together
        normalize = self.description["normalize"]
        floor = self.description.get("variance_floor", VARIANCE_FLOOR)
        return encode(self.wav2vec2.feature_extractor, features[:, :, 0], lengths, normalize, floor)

    def _run_transformer(self, x: Tensor, frames: Tensor) -> Tensor:
        return self.wav2vec2.encoder(x, attention_mask=~padding_mask(frames.clamp(min=1), x))[0]
