"""A causal Zipformer's chunk as sherpa-onnx runs it, which binds the tensors by position."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import cycle
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from asr_core.errors import Refused
from asr_core.layers import Chunks, streaming
from asr_core.models.heads.onnx.modules import Online, States
from asr_core.models.zipformer.config import Architecture

_FRONT_END_CHANNELS = 128  # sherpa-onnx always gives that cache so many.
# For each of a layer's caches: its kind, the order of its axes (batch, time and channels), and the
# batch's axis. The one without an order has an axis of one head in front.
_LAYER_CACHES = (
    ("keys", (1, 0, 2), 1),
    ("gated values", None, 1),
    ("values", (1, 0, 2), 1),
    ("values", (1, 0, 2), 1),
    ("convolution", (0, 2, 1), 0),
    ("convolution", (0, 2, 1), 0),
)


class ZipformerOnline(Online):
    """The encoder for one chunk, with six caches for each layer, the front end's, and a count.

    Args:
        model: A causal Zipformer.
        bins: The size of a feature frame.
        chunks: The size of a chunk, and its left context.
    """

    takes_ctc = True

    def __init__(self, model: nn.Module, bins: int, chunks: Chunks) -> None:
        super().__init__(model, bins, chunks)
        self._architecture = cast(Architecture, model.architecture)
        self._channels = self._architecture.front_end_channels[-1]
        if self._channels > _FRONT_END_CHANNELS:
            raise Refused(
                f"sherpa-onnx streams a Zipformer with {_FRONT_END_CHANNELS} channels in its front "
                f"end at most, and this one has {self._channels}. Leave --chunk-ms out."
            )
        self._first_step = self.first_step()

    def empty_states(self, batch: int) -> States:
        caches = {
            kind: [each.new_zeros(batch, *each.shape[1:]) for each in alike]
            for kind, alike in self._first_step.after.items()
        }
        tensors = self._to_states(caches, torch.zeros(batch, dtype=torch.int64))
        layers = (len(tensors) - 2) // len(_LAYER_CACHES)
        axes = [axis for _, _, axis in _LAYER_CACHES] * layers + [0, 0]
        return {f"state_{n}": (x, [axes[n]]) for n, x in enumerate(tensors)}

    def metadata(self) -> dict[str, object]:
        stacks = self._architecture.stacks
        left = self._first_step.after["keys"][0].size(1) * stacks[0].factor
        lists = {
            "encoder_dims": [each.dim for each in stacks],
            "query_head_dims": [each.query_dim for each in stacks],
            "value_head_dims": [each.value_dim for each in stacks],
            "num_heads": [each.heads for each in stacks],
            "num_encoder_layers": [each.layers for each in stacks],
            "cnn_module_kernels": [each.kernel_size for each in stacks],
            "left_context_len": [left // each.factor for each in stacks],
        }
        joined = {key: ",".join(map(str, values)) for key, values in lists.items()}
        return {"model_type": "zipformer2", **joined}

    def forward(self, x: Tensor, *states: Tensor) -> tuple[Tensor, ...]:
        """Encode the features `x` of one chunk, and return its output and the new `states`."""
        *layers, front_end, frames_before = states
        caches: dict[str, list[Tensor]] = defaultdict(list)
        for state, (kind, order, _) in zip(layers, cycle(_LAYER_CACHES)):
            # Each order is its own inverse.
            caches[kind].append(state[0] if order is None else state.permute(order))
        caches["front end"].append(front_end[:, : self._channels].permute(0, 2, 3, 1).flatten(2))
        step = streaming.Step(self.chunks, frames_before, dict(caches))
        output = self.encode(x, step)
        return output, *self._to_states(step.after, frames_before + self.chunks.size)

    def _to_states(self, caches: Mapping[str, list[Tensor]], frames_before: Tensor) -> list[Tensor]:
        by_kind = {kind: iter(alike) for kind, alike in caches.items()}
        states = []
        for kind, order, _ in _LAYER_CACHES * len(caches["keys"]):
            cache = next(by_kind[kind])
            states.append(cache[None] if order is None else cache.permute(order))
        image = next(by_kind["front end"]).unflatten(2, (-1, self._channels))
        image = F.pad(image, (0, _FRONT_END_CHANNELS - self._channels)).permute(0, 3, 1, 2)
        return [*states, image, frames_before]
