"""wav2vec 2.0's convolutions over a padded batch, giving each utterance what it gets alone."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from asr_core.layers import portable
from asr_core.layers.positions import padding_mask

VARIANCE_FLOOR = 1e-7  # what transformers adds to the samples' variance


def encode_singly(
    encoder: Any, samples: Tensor, lengths: Tensor, normalize: bool, floor: float = VARIANCE_FLOOR
) -> Tensor:
    """Encode each utterance alone. On a CPU that skips the padding, and stays in the cache.

    Args:
        encoder: The feature encoder of transformers.
        samples: The padded audio, as (batch, time).
        lengths: The number of samples in each row.
        normalize: Whether each utterance is first brought to zero mean and unit variance.
        floor: What is added to that variance.

    Returns:
        (batch, frames, channels), with one frame at least.
    """
    min_samples = _receptive_field(encoder)
    channels = encoder.conv_layers[-1].conv.out_channels
    encoded = []
    for row, length in zip(samples, lengths.tolist(), strict=True):
        if length < min_samples:
            encoded.append(samples.new_zeros(1, channels))
        else:
            audio = F.layer_norm(row[:length], [length], eps=floor) if normalize else row[:length]
            encoded.append(encoder(audio[None])[0].T)
    return pad_sequence(encoded, batch_first=True)


def encode_together(
    encoder: Any, samples: Tensor, lengths: Tensor, normalize: bool, floor: float = VARIANCE_FLOOR
) -> Tensor:
    """Encode the batch at once, which suits a GPU, since that pays for each launch and shape.

    The valid frames are those of `encode_singly`, and `samples`, `lengths`, `normalize` and `floor`
    are as there. The `encoder` must have `PaddedEncoder` among its classes.
    """
    longest = samples.size(1) if portable.is_enabled() else int(lengths.max())
    time = torch.sym_max(longest, _receptive_field(encoder))
    samples = F.pad(samples, (0, time - samples.size(1)))
    if normalize:
        centred, inverse_deviation = _masked_statistics(samples[:, None], lengths, floor)
        samples = (centred * inverse_deviation)[:, 0]
    return encoder(samples, lengths).mT


class PaddedEncoder(nn.Module):
    """A mix-in for the feature encoder of transformers, which lets it take lengths too.

    Its convolutions are unpadded, so no valid frame sees padding. But the base models normalise
    their first layer over time, and that must leave the padding out.
    """

    conv_layers: Any

    def forward(self, samples: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Encode (batch, time) `samples` of these `lengths` as (batch, channels, frames)."""
        first, *rest = self.conv_layers
        norm = getattr(first, "layer_norm", None)
        if lengths is None or not isinstance(norm, nn.GroupNorm):
            return super().forward(samples)
        frames = (lengths - first.conv.kernel_size[0]) // first.conv.stride[0] + 1
        x, inverse_deviation = _masked_statistics(first.conv(samples[:, None]), frames, norm.eps)
        x = torch.addcmul(norm.bias[:, None], x, inverse_deviation * norm.weight[:, None])
        x = first.activation(x)
        for layer in rest:
            x = layer(x)
        return x


def _masked_statistics(x: Tensor, lengths: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Centre `x` (batch, channels, time) over valid times. Also return 1 / its deviation there."""
    counts = lengths.clamp(min=1).to(x.device, non_blocking=True)
    padding = padding_mask(counts, x.mT)[:, None]
    counts = counts[:, None, None]
    wide = torch.promote_types(x.dtype, torch.float32)
    mean = x.masked_fill(padding, 0.0).sum(-1, keepdim=True, dtype=wide) / counts
    centred = (x - mean).masked_fill_(padding, 0.0)
    variance = torch.linalg.vector_norm(centred, dim=-1, keepdim=True).square() / counts
    return centred, (variance + eps).rsqrt()


def _receptive_field(encoder: Any) -> int:
    """Return the number of samples that one frame needs."""
    convs = [layer.conv for layer in encoder.conv_layers]
    strides = [conv.stride[0] for conv in convs]
    return 1 + sum((x.kernel_size[0] - 1) * math.prod(strides[:n]) for n, x in enumerate(convs))
