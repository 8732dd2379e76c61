"""The micro-batch at hand, told to the device in tensors that never move; and its two layouts."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from asr_core.accelerate.front_end import Slots
from asr_core.accelerate.static_shape import StaticShape, slots
from asr_core.data.load.batch import Examples
from asr_core.kernels import spans
from asr_core.kernels.spans import Spans
from asr_core.layers.packing import Compile, Packing
from asr_core.layers.subsampling import ConvSubsampling
from asr_core.seeds import derive_seed, mixed

_COLUMNS = 1 << 16
_REGIONS_PER_CALL = 1 << 12
_Places = tuple[Tensor, Tensor]  # an index into flattened rows, and where it is void


class Layout:
    """`show` rewrites its tensors in one copy. The lengths are on the CPU, as in a `Batch`."""

    def __init__(self, room: StaticShape, seed: int, device: torch.device) -> None:
        self.room, self._seed, self._device = room, seed, device
        nothing = np.zeros(0, np.int64)
        self._sizes = [len(x) for x in self._describe(nothing, nothing, nothing, nothing, 0)]
        # Each begins at a multiple of 16 bytes, as compiled code assumes.
        self._starts = np.cumsum([0, *(size + -size % 4 for size in self._sizes)]).tolist()
        self._numbers = torch.zeros(self._starts[-1], dtype=torch.int32, device=device)
        parts = [self._numbers[a : a + n] for a, n in zip(self._starts, self._sizes, strict=False)]
        self.frames, self.tokens = Spans(*parts[:6]), Spans(*parts[6:12])
        owner, self._feature_counts, self._frame_keys, self._token_keys, self._drops = parts[12:]
        self.slots = Slots(self.frames.first, owner)
        columns = _keys(np.array(derive_seed(seed, "columns")), np.arange(_COLUMNS))
        self._column_keys = torch.from_numpy(columns).to(device)

    def show(self, examples: Examples, step: int, *, as_trial: bool = False) -> None:
        """A trial has no dropout. It lies at both ends of the room, so that both are tried."""
        features, tokens = examples.feature_lengths, examples.tokens.lengths
        self.feature_lengths, self.token_lengths = torch.tensor(features), torch.tensor(tokens)
        self.frame_lengths = ConvSubsampling.output_lengths(self.feature_lengths)
        seeds = np.array([derive_seed(self._seed, step, name) for name in examples.ids])
        taken = slots(features)
        if as_trial and len(taken) > 2:
            taken[0] += self.room.frames - taken.sum()
        parts = self._describe(taken, features, tokens, seeds, not as_trial)
        # A new one each time, as the last may not have been copied yet.
        staged = torch.empty(
            len(self._numbers), dtype=torch.int32, pin_memory=self._numbers.is_cuda
        )
        numbers = staged.numpy()
        for start, part in zip(self._starts, parts, strict=False):
            numbers[start : start + len(part)] = part
        self._numbers.data.copy_(staged, non_blocking=True)
        self._known: dict[tuple[int, int], tuple[_Places, _Places]] = {}

    def packing(self, compile: Compile, call: int, *, of_tokens: bool) -> Packing:
        """A stage's second `call` in one pass has other masks than its first."""
        keys = self._token_keys if of_tokens else self._frame_keys
        known = self.frames, self.tokens, self.room.longest, keys, self._column_keys
        return Packing(*known, self._drops[0], compile, regions=call * _REGIONS_PER_CALL)

    def packed_features(self, features: Tensor) -> Tensor:
        """(batch, time, bins) -> (1, 4 * frames + 3, bins)."""
        rows = torch.arange(4 * self.room.frames + 3, device=self._device)
        owner = self.slots.owner[(rows // 4).clamp_(max=self.room.frames - 1)]
        place = rows - 4 * self.slots.first[owner]
        void = place >= self._feature_counts[owner]
        return _gather(features.flatten(0, 1), (owner * features.size(1) + place, void))[None]

    def packed(self, padded: Tensor, within: Spans) -> Tensor:
        """(batch, time, ...) -> (1, rows, ...), with zeros outside the utterances."""
        to_rows, to_padded = self._places(within, padded.size(1))
        return _Regrouping.apply(padded.flatten(0, 1), to_rows, to_padded)[None]

    def padded(self, packed: Tensor, within: Spans, time: int) -> Tensor:
        """The reverse."""
        to_rows, to_padded = self._places(within, time)
        return _Regrouping.apply(packed[0], to_padded, to_rows).unflatten(0, (-1, time))

    def _places(self, within: Spans, time: int) -> tuple[_Places, _Places]:
        if (key := (id(within), time)) not in self._known:
            count, times = len(self.feature_lengths), torch.arange(time, device=self._device)
            index, void = within.first[:count, None] + times, times >= within.lengths[:count, None]
            to_rows = within.owner * time + within.place, within.owner < 0
            self._known[key] = to_rows, (index.flatten(), void.flatten())
        return self._known[key]

    def _describe(
        self,
        taken: np.ndarray,
        features: np.ndarray,
        tokens: np.ndarray,
        seeds: np.ndarray,
        drops: int,
    ) -> list[np.ndarray]:
        room, most = self.room, self.room.utterances
        lengths = ConvSubsampling.output_lengths(torch.tensor(features)).numpy()
        of_frames = spans.describe(taken, lengths, room.frames, most)
        of_tokens = spans.describe(tokens + 1, tokens + 1, room.tokens, most)
        owner = np.repeat([*range(len(taken)), most], [*taken, room.frames - taken.sum()])
        counts, seeds = np.pad(features, (0, most + 1 - len(features))), np.append(seeds, 0)
        frame_keys = _keys(seeds[of_frames[4]], of_frames[5])
        token_keys = _keys(seeds[of_tokens[4]], ~of_tokens[5])
        return [*of_frames, *of_tokens, owner, counts, frame_keys, token_keys, np.array([drops])]


class _Regrouping(torch.autograd.Function):
    """A gather whose gradient is the opposite gather. Autograd's own would add atomically."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, there: _Places, back: _Places) -> Tensor:
        ctx.back = back
        return _gather(x, there)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _gather(gradient, ctx.back), None, None


def _gather(x: Tensor, places: _Places) -> Tensor:
    index, void = places
    rows = x.index_select(0, index.masked_fill(void, 0))
    return rows.masked_fill_(void.view(-1, *[1] * (x.dim() - 1)), 0)


def _keys(seeds: np.ndarray, places: np.ndarray) -> np.ndarray:
    return mixed(seeds.astype(np.uint64), places.astype(np.uint64)).astype(np.int32)
