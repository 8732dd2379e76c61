"""The pruned RNN-T (transducer) loss of Kuang et al., 2022, on bare tensors. It needs no k2.

A cheap joiner that only adds finds, for each frame, the few positions in the transcript that
matter. The real joiner then runs on those alone. No result depends on the batch's other utterances.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from asr_core.kernels.transducer import Arcs, sum_paths
from asr_core.tokenizer import BLANK


class Grid(NamedTuple):
    """A batch's RNN-T lattices: a row for each count of emitted tokens, a column for each frame."""

    tokens: Tensor  # (batch, rows), the token that leaves each row; after the last, blanks
    counts: Tensor  # (batch,), of tokens
    lengths: Tensor  # (batch,), in frames
    inside: Tensor  # (batch, rows, frames), False in the padding
    real: Tensor  # the indices of the frames that are not padding, among batch * frames
    modified: bool  # whether a token uses up its frame, as in the searches

    @classmethod
    def from_tokens(
        cls, tokens: Tensor, counts: Tensor, lengths: Tensor, frames: int, *, modified: bool = False
    ) -> "Grid":
        """Build the lattices of a batch.

        Args:
            tokens: The padded transcripts, (batch, length).
            counts: The number of tokens in each, (batch,).
            lengths: The number of frames of each, (batch,). These and `counts` are best on the CPU,
                where reading them does not wait for a GPU.
            frames: The padded number of frames.
            modified: Whether emitting a token uses up its frame.
        """
        device = tokens.device
        (real,) = (torch.arange(frames) < lengths.cpu()[:, None]).flatten().nonzero(as_tuple=True)
        counts, lengths, real = (x.to(device, non_blocking=True) for x in (counts, lengths, real))
        remaining = counts[:, None] - torch.arange(tokens.size(1) + 1, device=device)
        is_real = torch.arange(frames, device=device) < lengths[:, None]
        tokens = F.pad(tokens, (0, 1)).masked_fill(remaining <= 0, BLANK)
        inside = (remaining >= 0)[:, :, None] & is_real[:, None]
        return cls(tokens, counts, lengths, inside, real, modified)

    def sum_paths(self, arcs: Arcs, inside: Tensor) -> tuple[Tensor, Arcs]:
        """Sum over the paths through `arcs` that keep to the nodes where `inside` is true.

        Returns:
            Each utterance's log-likelihood, (batch,), and the share of it that passes through each
            arc.
        """
        if not self.modified:
            return sum_paths(arcs, inside, self.counts, self.lengths)
        # With columns that count blanks, a modified lattice is regular, with a free last blank.
        _, rows, frames = inside.shape
        s, t = (torch.arange(size, device=inside.device) for size in (rows, frames + 1))
        is_end = (s[:, None] == self.counts[:, None, None]) & (t == self.lengths[:, None, None])
        tokens, blanks, inside = (F.pad(each, (0, 1)) for each in (*arcs, inside))
        arcs = Arcs(_shear(tokens, 1), _shear(blanks.masked_fill(is_end, 0), 1))
        columns = self.lengths - self.counts + 1
        inside = _shear(inside | is_end, 1) & (t < columns[:, None, None])
        totals, shares = sum_paths(arcs, inside, self.counts, columns.clamp(min=1))
        return totals, Arcs(*(_shear(each, -1)[:, :, :frames] for each in shares))


def simple_loss(
    by_frame: Tensor, by_row: Tensor, grid: Grid, lm_scale: float
) -> tuple[Tensor, Arcs]:
    """Compute the loss of a joiner that only adds a frame's logits to a row's.

    Args:
        by_frame: The logits from the encoder, (batch, frames, vocabulary).
        by_row: The logits from the decoder, (batch, rows, vocabulary).
        grid: The batch's lattices.
        lm_scale: The part of each arc's score that comes from the decoder alone.

    Returns:
        Each utterance's loss, (batch,), and the share of its likelihood through each arc.
    """
    with torch.autocast(by_frame.device.type, enabled=False):
        by_frame = _at_least_float32(by_frame)
        by_row = _at_least_float32(by_row).log_softmax(2)
        by_frame = (by_frame - by_frame.detach().amax(2, keepdim=True)).transpose(1, 2)
        norms = (by_row.exp() @ by_frame.exp() + torch.finfo(by_row.dtype).tiny).log()
        acoustic = Arcs(_select_rows(by_frame, grid.tokens), by_frame[:, BLANK, None])
        language = Arcs(by_row.gather(2, grid.tokens[:, :, None]), by_row[:, :, BLANK, None])
        arcs = Arcs(
            language.tokens.add(acoustic.tokens - norms, alpha=1 - lm_scale),
            language.blanks.add(acoustic.blanks - norms, alpha=1 - lm_scale),
        )
        totals, shares = grid.sum_paths(arcs, grid.inside)
    return -totals, shares


def select_band(shares: Arcs, grid: Grid, width: int) -> Tensor:
    """Choose the rows that each frame keeps: k2's prune ranges.

    The band lies where most paths are, and is moved as little as it takes for a path to run within
    it.

    Args:
        shares: The arcs' shares, from `simple_loss`.
        grid: The batch's lattices.
        width: The number of rows for each frame. If there are fewer, all are kept.

    Returns:
        Row indices, (batch, frames, width).
    """
    _, rows, frames = grid.inside.shape
    width = min(width, rows)
    device = grid.inside.device
    mass = shares.blanks.unfold(1, width, 1).sum(3)
    mass[:, 1:] -= shares.tokens[:, : rows - width]
    highest = (grid.counts + 1 - width).clamp(min=0)[:, None]
    too_high = torch.arange(mass.size(1), device=device) > highest
    first = mass.masked_fill_(too_high[:, :, None], -torch.inf).argmax(1)
    times = torch.arange(frames, device=device)
    first = first.where(times < grid.lengths[:, None] - 1, highest)
    first = first.flip(1).cummin(1).values.flip(1)  # The band never moves back.
    # Nor does it move on faster than a path can follow.
    steepest = times if grid.modified else (width - 1) * times
    first = (first - steepest).flip(1).cummax(1).values.flip(1).clamp(max=0) + steepest
    return first[:, :, None] + torch.arange(width, device=device)


def pruned_loss(
    by_frame: Tensor,
    by_row: Tensor,
    join: Callable[[Tensor, Tensor], Tensor],
    band: Tensor,
    grid: Grid,
) -> Tensor:
    """Compute each utterance's loss over the paths within the band; infinite if there is none.

    Args:
        by_frame: The projected encoder output, (batch, frames, dim).
        by_row: The projected decoder output, (batch, rows, dim).
        join: The joiner, which maps (n, 1, dim) and (n, width, dim) to logits (n, width,
            vocabulary).
        band: The rows that each frame keeps, (batch, frames, width).
        grid: The batch's lattices.
    """
    batch, rows, frames = grid.inside.shape
    places = band + rows * torch.arange(batch, device=band.device)[:, None, None]
    places = places.flatten(0, 1)[grid.real]
    real_frames = by_frame.flatten(0, 1).index_select(0, grid.real)[:, None]
    logits = join(real_frames, F.embedding(places, by_row.flatten(0, 1)))
    tokens = grid.tokens.flatten()[places]
    log_probs = logits.log_softmax(2, dtype=torch.promote_types(logits.dtype, torch.float32))
    chosen = log_probs.gather(2, torch.stack([tokens, torch.full_like(tokens, BLANK)], 2))

    padded = chosen.new_zeros(batch * frames, *chosen.shape[1:]).index_copy(0, grid.real, chosen)
    padded = padded.unflatten(0, (batch, frames)).permute(3, 0, 2, 1)
    band = band.transpose(1, 2)
    arcs = padded.new_zeros(2, batch, rows, frames).scatter(2, band.expand_as(padded), padded)
    inside = torch.zeros_like(grid.inside).scatter_(1, band, True) & grid.inside
    return -grid.sum_paths(Arcs(*arcs), inside)[0]


def _shear(x: Tensor, step: int) -> Tensor:
    """Move row s of (batch, rows, columns) left by `step` * s, for a step of 1 or -1.

    Zeros fill the places that become free.
    """
    _, rows, columns = x.shape
    width = columns + rows + step
    flat = F.pad(F.pad(x, (0, rows)).flatten(1), (0, rows))
    return flat[:, : rows * width].unflatten(1, (rows, width))[:, :, :columns]


def _select_rows(table: Tensor, index: Tensor) -> Tensor:
    """Pick the rows `index` (batch, n) from each utterance's `table` (batch, rows, columns).

    On a GPU, `gather` would add the gradients of a repeated row atomically, in no fixed order.
    """
    offsets = table.size(1) * torch.arange(len(table), device=table.device)
    return F.embedding(index + offsets[:, None], table.flatten(0, 1))


def _at_least_float32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
