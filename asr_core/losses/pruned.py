"""The pruned transducer loss (Kuang et al., 2022) on bare tensors. It needs no k2.

A cheap joiner that only adds finds, for each frame, the few places in the transcript that matter.
The real joiner then runs on those alone. Nothing depends on an utterance's neighbours.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from asr_core.kernels.transducer import Arcs, sum_paths
from asr_core.tokenizer import BLANK


class Grid(NamedTuple):
    """A batch's nodes: a row for each number of tokens emitted, and a column for each frame."""

    tokens: Tensor  # (batch, rows), the token that leaves each row; after the last, blanks
    counts: Tensor  # (batch,), of tokens
    lengths: Tensor  # (batch,), in frames
    inside: Tensor  # (batch, rows, frames), False in the padding
    real: Tensor  # the places of the frames that are no padding, among batch * frames
    modified: bool  # whether a token uses up its frame, as in the searches

    @classmethod
    def of(
        cls, tokens: Tensor, counts: Tensor, lengths: Tensor, frames: int, *, modified: bool = False
    ) -> "Grid":
        """`counts` and `lengths` are best on the CPU, where nothing waits for a GPU."""
        device = tokens.device
        (real,) = (torch.arange(frames) < lengths.cpu()[:, None]).flatten().nonzero(as_tuple=True)
        counts, lengths, real = (x.to(device, non_blocking=True) for x in (counts, lengths, real))
        left = counts[:, None] - torch.arange(tokens.size(1) + 1, device=device)
        is_real = torch.arange(frames, device=device) < lengths[:, None]
        tokens = F.pad(tokens, (0, 1)).masked_fill(left <= 0, BLANK)
        inside = (left >= 0)[:, :, None] & is_real[:, None]
        return cls(tokens, counts, lengths, inside, real, modified)

    def sum_paths(self, arcs: Arcs, inside: Tensor) -> tuple[Tensor, Arcs]:
        """With columns that count blanks, a modified lattice is regular, with a free last blank."""
        if not self.modified:
            return sum_paths(arcs, inside, self.counts, self.lengths)
        _, rows, frames = inside.shape
        s, t = (torch.arange(size, device=inside.device) for size in (rows, frames + 1))
        is_end = (s[:, None] == self.counts[:, None, None]) & (t == self.lengths[:, None, None])
        tokens, blanks, inside = (F.pad(each, (0, 1)) for each in (*arcs, inside))
        arcs = Arcs(_sheared(tokens, 1), _sheared(blanks.masked_fill(is_end, 0), 1))
        columns = self.lengths - self.counts + 1
        inside = _sheared(inside | is_end, 1) & (t < columns[:, None, None])
        totals, shares = sum_paths(arcs, inside, self.counts, columns.clamp(min=1))
        return totals, Arcs(*(_sheared(each, -1)[:, :, :frames] for each in shares))


def simple_loss(
    by_frame: Tensor, by_row: Tensor, grid: Grid, lm_scale: float
) -> tuple[Tensor, Arcs]:
    """Each utterance's loss if a node's logits are its frame's plus its row's; and arcs' shares.

    `by_frame` is (batch, frames, vocabulary) and `by_row` (batch, rows, vocabulary). `lm_scale` of
    each arc's score comes from the row alone.
    """
    with torch.autocast(by_frame.device.type, enabled=False):
        by_frame, by_row = _wide(by_frame), _wide(by_row).log_softmax(2)
        by_frame = (by_frame - by_frame.detach().amax(2, keepdim=True)).transpose(1, 2)
        norms = (by_row.exp() @ by_frame.exp() + torch.finfo(by_row.dtype).tiny).log()
        heard = Arcs(_rows(by_frame, grid.tokens), by_frame[:, BLANK, None])
        expected = by_row.gather(2, grid.tokens[:, :, None]), by_row[:, :, BLANK, None]
        arcs = (y.add(x - norms, alpha=1 - lm_scale) for x, y in zip(heard, expected, strict=True))
        totals, shares = grid.sum_paths(Arcs(*arcs), grid.inside)
    return -totals, shares


def band_of(shares: Arcs, grid: Grid, width: int) -> Tensor:
    """(batch, frames, width): the rows that each frame keeps, or all if there are fewer.

    It is where most paths are, moved as little as it takes for a path to run within it.
    """
    _, rows, frames = grid.inside.shape
    width, device = min(width, rows), grid.inside.device
    kept = shares.blanks.unfold(1, width, 1).sum(3)
    kept[:, 1:] -= shares.tokens[:, : rows - width]
    highest = (grid.counts + 1 - width).clamp(min=0)[:, None]
    too_high = torch.arange(kept.size(1), device=device) > highest
    first = kept.masked_fill_(too_high[:, :, None], -torch.inf).argmax(1)
    times = torch.arange(frames, device=device)
    first = first.where(times < grid.lengths[:, None] - 1, highest)
    first = first.flip(1).cummin(1).values.flip(1)  # it never falls
    steepest = times if grid.modified else (width - 1) * times  # so that a path can follow
    first = (first - steepest).flip(1).cummax(1).values.flip(1).clamp(max=0) + steepest
    return first[:, :, None] + torch.arange(width, device=device)


def pruned_loss(
    by_frame: Tensor,
    by_row: Tensor,
    join: Callable[[Tensor, Tensor], Tensor],
    band: Tensor,
    grid: Grid,
) -> Tensor:
    """Each utterance's loss over the paths within the `band`; infinite if there is none.

    `by_frame` (batch, frames, dim) and `by_row` (batch, rows, dim) are what `join` takes: it makes
    logits (n, width, vocabulary) of (n, 1, dim) and (n, width, dim).
    """
    batch, rows, frames = grid.inside.shape
    places = band + rows * torch.arange(batch, device=band.device)[:, None, None]
    places = places.flatten(0, 1)[grid.real]
    frames_kept = by_frame.flatten(0, 1).index_select(0, grid.real)[:, None]
    logits = join(frames_kept, F.embedding(places, by_row.flatten(0, 1)))
    tokens = grid.tokens.flatten()[places]
    log_probs = logits.log_softmax(2, dtype=torch.promote_types(logits.dtype, torch.float32))
    chosen = log_probs.gather(2, torch.stack([tokens, torch.full_like(tokens, BLANK)], 2))

    padded = chosen.new_zeros(batch * frames, *chosen.shape[1:]).index_copy(0, grid.real, chosen)
    padded, band = padded.unflatten(0, (batch, frames)).permute(3, 0, 2, 1), band.transpose(1, 2)
    arcs = padded.new_zeros(2, batch, rows, frames).scatter(2, band.expand_as(padded), padded)
    inside = torch.zeros_like(grid.inside).scatter_(1, band, True) & grid.inside
    return -grid.sum_paths(Arcs(*arcs), inside)[0]


def _sheared(x: Tensor, step: int) -> Tensor:
    """Row s of (batch, rows, columns) moves left by `step` * s, which is 1 or -1. Zeros come in."""
    _, rows, columns = x.shape
    width = columns + rows + step
    flat = F.pad(F.pad(x, (0, rows)).flatten(1), (0, rows))
    return flat[:, : rows * width].unflatten(1, (rows, width))[:, :, :columns]


def _rows(table: Tensor, index: Tensor) -> Tensor:
    """Each utterance's own. On a GPU, `gather` would add a repeated row's gradients atomically."""
    offsets = table.size(1) * torch.arange(len(table), device=table.device)
    return F.embedding(index + offsets[:, None], table.flatten(0, 1))


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
