"""A model in the pieces that sherpa-onnx runs. It binds their tensors by position."""

import torch
from torch import Tensor, nn

from asr_core.features.config import FeatureConfig
from asr_core.layers import Chunks, Encoding, Transducer, padding_mask, streaming
from asr_core.layers.subsampling import SUBSAMPLING
from asr_core.layers.transducer import get_transducer
from asr_core.models.heads.onnx.graphs import refusing_on_error

States = dict[str, tuple[Tensor, list[int]]]  # by name, each with the batch's axis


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
        return _for_search(self.model, encoding), encoding.lengths


class Online(nn.Module):
    """An encoder for one chunk. A subclass lays its caches out as sherpa-onnx keeps them.

    Its `forward` takes the features and the states, and returns the output and the new states.

    Args:
        model: A model with a `chunking`.
        bins: The size of a feature frame.
        chunks: The size of a chunk, and its left context.

    Attributes:
        stride: The feature frames by which each chunk advances.
        window: The feature frames that it reads.
    """

    takes_ctc = False  # whether sherpa-onnx streams this layout without a transducer too

    def __init__(self, model: nn.Module, bins: int, chunks: Chunks) -> None:
        super().__init__()
        self.model = model
        self.bins = bins
        self.chunks = chunks
        self.stride = SUBSAMPLING * chunks.size
        self.window = self.stride + streaming.get_chunking(model).lookahead

    def empty_states(self, batch: int) -> States:
        """Return the states at the start of `batch` streams."""
        raise NotImplementedError

    def output_names(self) -> list[str]:
        """Return the names of the new states."""
        return [f"new_{name}" for name in self.empty_states(1)]

    def next_states(self, outputs: list[Tensor], features_before: Tensor) -> list[Tensor]:
        """Return the states that follow a chunk's `outputs`, after `features_before` (batch,)."""
        return outputs

    def metadata(self) -> dict[str, object]:
        """Return what sherpa-onnx needs to make the states."""
        raise NotImplementedError

    @torch.no_grad()
    def first_step(self) -> streaming.Step:
        """Return a stream's step after one chunk, which shows the caches' shapes."""
        step = streaming.Step(self.chunks, torch.zeros(1, dtype=torch.int64))
        self.encode(torch.zeros(1, self.window, self.bins), step)
        return step

    def encode(self, x: Tensor, step: streaming.Step) -> Tensor:
        """Return the output for the features `x` (batch, window, bins) in that `step`."""
        with streaming.stepping(step):
            encoding = self.model(x, torch.full_like(step.frames_before, self.window))
        return _for_search(self.model, encoding)


class ConformerOnline(Online):
    """A conformer's encoder for one chunk, under a transducer.

    sherpa-onnx keeps two caches (layers, frames, batch, dim) of one depth. Here each attention has
    two layers, its keys and its values, and what the convolutions leave of theirs is zeros.
    """

    def __init__(self, model: nn.Module, bins: int, chunks: Chunks) -> None:
        super().__init__(model, bins, chunks)
        with refusing_on_error("its caches are not those of a conformer"):
            caches = self.first_step().after
            self._counts = {kind: len(caches[kind]) for kind in ("attention", "convolution")}
            _, self._reach, self._dim = caches["convolution"][0].shape
        self._layers = max(self._counts.values())

    def empty_states(self, batch: int) -> States:
        return {
            "attn_cache": (torch.zeros(self._layers, self.chunks.left, batch, self._dim), [2]),
            "cnn_cache": (torch.zeros(self._layers, self._reach, batch, self._dim), [2]),
            "processed_lens": (torch.zeros(batch, dtype=torch.int64), [0]),
        }

    def output_names(self) -> list[str]:
        return super().output_names()[:-1]  # sherpa-onnx counts the features itself.

    def next_states(self, outputs: list[Tensor], features_before: Tensor) -> list[Tensor]:
        return [*outputs, features_before]

    def metadata(self) -> dict[str, object]:
        return {
            "model_type": "conformer",
            "num_encoder_layers": self._layers,
            "left_context": self.chunks.left,
            "encoder_dim": self._dim,
            "cnn_module_kernel": self._reach + 1,
            "pad_length": self.window - self.stride,
        }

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
        step = streaming.Step(self.chunks, features_before // SUBSAMPLING, {**before})
        outputs = [self.encode(x, step)]
        for kind, count in self._counts.items():
            layers = [*step.after[kind], *before[kind][count:]]
            outputs.append(torch.stack(layers).transpose(1, 2))
        return tuple(outputs)


def _for_search(model: nn.Module, encoding: Encoding) -> Tensor:
    """Return a transducer's frames for its joiner, or else CTC's log-probabilities."""
    head = get_transducer(model)
    return head.joiner.from_encoder(encoding.hidden) if head else encoding.log_probs


class Decoder(nn.Module):
    """A transducer's stateless decoder, with its projection for the joiner."""

    def __init__(self, head: Transducer) -> None:
        super().__init__()
        self.head = head

    def forward(self, y: Tensor) -> Tensor:
        """Map the last tokens `y`, as (batch, context), to (batch, dim)."""
        return self.head.predict(y)
