"""The current micro-batch's packed layout, in device tensors that never move."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from asr_core.accelerate.front_end import Slots
from asr_core.accelerate.static_shape import StaticShape, count_slots
from asr_core.data.load.batch import Examples
from asr_core.kernels import spans
from asr_core.kernels.spans import Spans
from asr_core.layers.packing import Compile, Packing
from asr_core.layers.subsampling import ConvSubsampling
from asr_core.seeds import derive_seed, splitmix64

_COLUMNS = 1 << 16
_REGIONS_PER_CALL = 1 << 12
_Index = tuple[Tensor, Tensor]  # an index into flattened rows, and the mask of its unused entries


class Layout:
    """The tensors from which graphs read the layout, and the conversions to and from padding.

    `load` rewrites all those tensors in one copy. The lengths stay on the CPU, as in a `Batch`.
    """

    def __init__(self, shape: StaticShape, seed: int, device: torch.device) -> None:
        self.shape = shape
        self._seed = seed
        self._device = device
        empty = np.zeros(0, np.int64)
        self._sizes = [len(x) for x in self._describe(empty, empty, empty, empty, 0)]
        # Each part of the buffer begins at a multiple of 16 bytes, as compiled code assumes.
        self._starts = np.cumsum([0, *(size + -size % 4 for size in self._sizes)]).tolist()
        self._buffer = torch.zeros(self._starts[-1], dtype=torch.int32, device=device)
        parts = [
            self._buffer[start : start + size]
            for start, size in zip(self._starts, self._sizes, strict=False)
        ]
        self.frames = Spans(*parts[:6])
        self.tokens = Spans(*parts[6:12])
        owner, self._feature_counts, self._frame_keys, self._token_keys = parts[12:16]
        self._dropout_enabled = parts[16]
        self.slots = Slots(self.frames.first, owner)
        columns = _hash_keys(np.array(derive_seed(seed, "columns")), np.arange(_COLUMNS))
        self._column_keys = torch.from_numpy(columns).to(device)

    def load(self, examples: Examples, step: int, *, as_trial: bool = False) -> None:
        """Describe `examples` to the device, with the dropout keys of `step`.

        With `as_trial` there is no dropout, and the utterances lie at both ends of the shape, so
        that a check covers both.
        """
        features = examples.feature_lengths
        tokens = examples.tokens.lengths
        self.feature_lengths = torch.tensor(features)
        self.token_lengths = torch.tensor(tokens)
        self.frame_lengths = ConvSubsampling.output_lengths(self.feature_lengths)
        seeds = np.array([derive_seed(self._seed, step, name) for name in examples.ids])
        reserved = count_slots(features)
        if as_trial and len(reserved) > 2:
            reserved[0] += self.shape.frames - reserved.sum()
        parts = self._describe(reserved, features, tokens, seeds, not as_trial)
        # The staging buffer is new each time, as the last may not have been copied yet.
        staged = torch.empty(len(self._buffer), dtype=torch.int32, pin_memory=self._buffer.is_cuda)
        array = staged.numpy()
        for start, part in zip(self._starts, parts, strict=False):
            array[start : start + len(part)] = part
        self._buffer.data.copy_(staged, non_blocking=True)
        self._index_cache: dict[tuple[int, int], tuple[_Index, _Index]] = {}

    def packing(self, compile: Compile, call: int, *, of_tokens: bool) -> Packing:
        """Return the state for one pass through a module.

        Args:
            compile: The function that compiles a region.
            call: The number of the module's call in this micro-batch. Each has other dropout masks.
            of_tokens: Whether its rows are tokens, and not frames.
        """
        keys = self._token_keys if of_tokens else self._frame_keys
        return Packing(
            frames=self.frames,
            tokens=self.tokens,
            longest=self.shape.longest,
            row_keys=keys,
            column_keys=self._column_keys,
            dropout_enabled=self._dropout_enabled[0],
            compile=compile,
            regions=call * _REGIONS_PER_CALL,
        )

    def packed_features(self, features: Tensor) -> Tensor:
        """Pack `features` (batch, time, bins) to (1, 4 * frames + 3, bins)."""
        rows = torch.arange(4 * self.shape.frames + 3, device=self._device)
        owner = self.slots.owner[(rows // 4).clamp_(max=self.shape.frames - 1)]
        place = rows - 4 * self.slots.first[owner]
        is_unused = place >= self._feature_counts[owner]
        return _gather(features.flatten(0, 1), (owner * features.size(1) + place, is_unused))[None]

    def packed(self, padded: Tensor, within: Spans) -> Tensor:
        """Pack `padded` (batch, time, ...) to (1, rows, ...), by the spans `within`."""
        to_rows, to_padded = self._get_indices(within, padded.size(1))
        return _Regrouping.apply(padded.flatten(0, 1), to_rows, to_padded)[None]

    def padded(self, packed: Tensor, within: Spans, time: int) -> Tensor:
        """Unpack `packed` (1, rows, ...) by the spans `within` to (batch, `time`, ...)."""
        to_rows, to_padded = self._get_indices(within, time)
        return _Regrouping.apply(packed[0], to_padded, to_rows).unflatten(0, (-1, time))

    def _get_indices(self, within: Spans, time: int) -> tuple[_Index, _Index]:
        key = id(within), time
        if key not in self._index_cache:
            count = len(self.feature_lengths)
            times = torch.arange(time, device=self._device)
            index = within.first[:count, None] + times
            is_unused = times >= within.lengths[:count, None]
            to_rows = within.owner * time + within.place, within.owner < 0
            self._index_cache[key] = to_rows, (index.flatten(), is_unused.flatten())
        return self._index_cache[key]

    def _describe(
        self,
        reserved: np.ndarray,
        features: np.ndarray,
        tokens: np.ndarray,
        seeds: np.ndarray,
        dropout_enabled: int,
    ) -> list[np.ndarray]:
        """Return the contents of each device tensor, in the order in which they are stored."""
        shape = self.shape
        max_utterances = self.shape.utterances
        lengths = ConvSubsampling.output_lengths(torch.tensor(features)).numpy()
        frame_spans = spans.build_arrays(reserved, lengths, shape.frames, max_utterances)
        token_spans = spans.build_arrays(tokens + 1, tokens + 1, shape.tokens, max_utterances)
        owner = np.repeat(
            [*range(len(reserved)), max_utterances], [*reserved, shape.frames - reserved.sum()]
        )
        counts = np.pad(features, (0, max_utterances + 1 - len(features)))
        seeds = np.append(seeds, 0)
        # Fields 4 and 5 of `Spans` are each row's utterance, and its position in that.
        frame_keys = _hash_keys(seeds[frame_spans[4]], frame_spans[5])
        token_keys = _hash_keys(seeds[token_spans[4]], ~token_spans[5])
        return [
            *frame_spans,
            *token_spans,
            owner,
            counts,
            frame_keys,
            token_keys,
            np.array([dropout_enabled]),
        ]


class _Regrouping(torch.autograd.Function):
    """A gather whose gradient is the opposite gather. Autograd's own would add atomically."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, index: _Index, inverse: _Index) -> Tensor:
        ctx.inverse = inverse
        return _gather(x, index)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _gather(gradient, ctx.inverse), None, None


def _gather(x: Tensor, places: _Index) -> Tensor:
    index, is_unused = places
    rows = x.index_select(0, index.masked_fill(is_unused, 0))
    return rows.masked_fill_(is_unused.view(-1, *[1] * (x.dim() - 1)), 0)


def _hash_keys(seeds: np.ndarray, places: np.ndarray) -> np.ndarray:
    return splitmix64(seeds.astype(np.uint64), places.astype(np.uint64)).astype(np.int32)
