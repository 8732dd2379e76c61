"""wav2vec 2.0's convolutions over a padded batch, giving each utterance what it gets alone."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from asr_core.layers import portable
from asr_core.layers.positions import padding_mask

FLOOR = 1e-7  # what transformers adds to the samples' variance


def encode_singly(
    encoder: Any, samples: Tensor, lengths: Tensor, normalize: bool, floor: float = FLOOR
) -> Tensor:
    """`samples` (batch, time) -> (batch, frames, channels), with one frame at least.

    Best on a CPU, where it skips the padding and stays in the cache.
    """
    least, channels, encoded = _reach(encoder), encoder.conv_layers[-1].conv.out_channels, []
    for row, length in zip(samples, lengths.tolist(), strict=True):
        if length < least:
            encoded.append(samples.new_zeros(1, channels))
        else:
            audio = F.layer_norm(row[:length], [length], eps=floor) if normalize else row[:length]
            encoded.append(encoder(audio[None])[0].T)
    return pad_sequence(encoded, batch_first=True)


def encode_together(
    encoder: Any, samples: Tensor, lengths: Tensor, normalize: bool, floor: float = FLOOR
) -> Tensor:
    """The same in the valid frames. Best on a GPU, which pays for each launch and each new shape.

    `encoder` must have `PaddedEncoder` among its classes.
    """
    longest = samples.size(1) if portable.is_on() else int(lengths.max())
    time = torch.sym_max(longest, _reach(encoder))
    samples = F.pad(samples, (0, time - samples.size(1)))
    if normalize:
        centred, inverse_deviation = _statistics(samples[:, None], lengths, floor)
        samples = (centred * inverse_deviation)[:, 0]
    return encoder(samples, lengths).mT


class PaddedEncoder(nn.Module):
    """Mixed into transformers' feature encoder, to take `lengths` too.

    Its convolutions are unpadded, so no valid frame sees padding. But the base models normalise
    their first layer over time, and that must leave the padding out.
    """

    conv_layers: Any

    def forward(self, samples: Tensor, lengths: Tensor | None = None) -> Tensor:
        first, *rest = self.conv_layers
        norm = getattr(first, "layer_norm", None)
        if lengths is None or not isinstance(norm, nn.GroupNorm):
            return super().forward(samples)
        frames = (lengths - first.conv.kernel_size[0]) // first.conv.stride[0] + 1
        x, inverse_deviation = _statistics(first.conv(samples[:, None]), frames, norm.eps)
        x = torch.addcmul(norm.bias[:, None], x, inverse_deviation * norm.weight[:, None])
        x = first.activation(x)
        for layer in rest:
            x = layer(x)
        return x


def _statistics(x: Tensor, lengths: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """`x` (batch, channels, time) less its mean over valid times, and 1 / its deviation there."""
    counts = lengths.clamp(min=1).to(x.device, non_blocking=True)
    padding, counts = padding_mask(counts, x.mT)[:, None], counts[:, None, None]
    wide = torch.promote_types(x.dtype, torch.float32)
    mean = x.masked_fill(padding, 0.0).sum(-1, keepdim=True, dtype=wide) / counts
    centred = (x - mean).masked_fill_(padding, 0.0)
    variance = torch.linalg.vector_norm(centred, dim=-1, keepdim=True).square() / counts
    return centred, (variance + eps).rsqrt()


def _reach(encoder: Any) -> int:
    """The samples that one frame needs."""
    convs = [layer.conv for layer in encoder.conv_layers]
    strides = [conv.stride[0] for conv in convs]
    return 1 + sum((x.kernel_size[0] - 1) * math.prod(strides[:n]) for n, x in enumerate(convs))
