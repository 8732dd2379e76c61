"""A model in the pieces that sherpa-onnx runs. It binds their tensors by position."""

import torch
from torch import Tensor, nn

from asr_core.features.config import FeatureConfig
from asr_core.layers import Chunks, Transducer, padding_mask, streaming
from asr_core.layers.subsampling import LOOKAHEAD, SUBSAMPLING
from asr_core.layers.transducer import get_transducer


class Offline(nn.Module):
    """An encoder over what any runtime has: unnormalised log-mel features, or samples."""

    def __init__(self, model: nn.Module, features: FeatureConfig) -> None:
        super().__init__()
        self.model = model
        self._features = features

    def forward(self, x: Tensor, x_lens: Tensor) -> tuple[Tensor, Tensor]:
        """Encode the padded batch `x`, whose lengths are `x_lens`.

        Returns:
            CTC's log-probabilities, or a transducer's frames for its joiner; and their lengths.
        """
        if self._features.kind == "waveform":
            x = x[:, :, None]
        padding = padding_mask(x_lens, x)[:, :, None]
        x = x.masked_fill(padding, 0.0)
        if self._features.normalize == "utterance":  # as `FeatureExtractor.normalize`
            frames = x_lens[:, None, None].clamp(min=1)
            x = (x - x.sum(1, keepdim=True) / frames).masked_fill(padding, 0.0)
            variance = x.square().sum((1, 2), keepdim=True) / (frames * x.size(2) - 1).clamp(min=1)
            x = x / variance.sqrt().clamp(min=1e-3)
        encoding = self.model(x, x_lens)
        head = get_transducer(self.model)
        frames = head.joiner.from_encoder(encoding.hidden) if head else encoding.log_probs
        return frames, encoding.lengths


class Online(nn.Module):
    """A transducer's encoder for one chunk.

    sherpa-onnx keeps two caches (layers, frames, batch, dim) of one depth. Here each attention has
    two layers, its keys and its values, and what the convolutions leave of theirs is zeros.
    """

    @torch.no_grad()
    def __init__(self, model: nn.Module, head: Transducer, bins: int, chunks: Chunks) -> None:
        super().__init__()
        self.model = model
        self.joiner = head.joiner
        self.chunks = chunks
        self.features = SUBSAMPLING * chunks.size + LOOKAHEAD
        step = streaming.Step(chunks.left, torch.zeros(1))
        with streaming.stepping(step):
            model(torch.zeros(1, self.features, bins), torch.tensor([self.features]))
        self._counts = {kind: len(step.after[kind]) for kind in ("attention", "convolution")}
        self.layers = max(self._counts.values())
        _, self.reach, self.dim = step.after["convolution"][0].shape

    def empty_caches(self, batch: int) -> list[Tensor]:
        """Return the caches of attention and convolution at the start of `batch` streams."""
        sizes = self.chunks.left, self.reach
        return [torch.zeros(self.layers, frames, batch, self.dim) for frames in sizes]

    def forward(
        self, x: Tensor, attention: Tensor, convolution: Tensor, features_before: Tensor
    ) -> tuple[Tensor, ...]:
        """Encode one chunk, and return its frames for the joiner and the two new caches.

        Args:
            x: The chunk's features, as (batch, time, bins).
            attention: The cache of keys and values.
            convolution: The cache of the convolutions' inputs.
            features_before: The number of feature frames before the chunk, as (batch,).
        """
        caches = {"attention": attention, "convolution": convolution}
        before = {kind: each.transpose(1, 2).unbind() for kind, each in caches.items()}
        step = streaming.Step(self.chunks.left, features_before // SUBSAMPLING, {**before})
        with streaming.stepping(step):
            hidden = self.model(x, torch.full_like(features_before, self.features)).hidden
        outputs = [self.joiner.from_encoder(hidden)]
        for kind, count in self._counts.items():
            layers = [*step.after[kind], *before[kind][count:]]
            outputs.append(torch.stack(layers).transpose(1, 2))
        return tuple(outputs)


class Decoder(nn.Module):
    """A transducer's stateless decoder, with its projection for the joiner."""

    def __init__(self, head: Transducer) -> None:
        super().__init__()
        self.head = head

    def forward(self, y: Tensor) -> Tensor:
        """Map the last tokens `y`, as (batch, context), to (batch, dim)."""
        return self.head.predict(y)
