"""The sum over a transducer's paths, and how likely each arc is. It loads on torch 1.13 too.

Node (s, t) is at frame t and has emitted s tokens. A token's arc leads to (s + 1, t), and a
blank's to (s, t + 1). Each path begins at (0, 0), and ends with the blank of the last node.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from asr_core.kernels.spans import takes_kernels

_NEVER = -float("inf")
_is_accelerated = False


class Arcs(NamedTuple):
    """Both are (batch, tokens + 1, frames), by the node that an arc leaves."""

    tokens: Tensor
    blanks: Tensor


@contextmanager
def accelerated() -> Iterator[None]:
    """Outside this even a GPU takes the plain function, to which a run's proof holds the kernel."""
    global _is_accelerated
    _is_accelerated = True
    try:
        yield
    finally:
        _is_accelerated = False


def sum_paths(arcs: Arcs, inside: Tensor, counts: Tensor, lengths: Tensor) -> tuple[Tensor, Arcs]:
    """Each utterance's log-likelihood, -inf without a path; and the share of it through each arc.

    Paths keep to the nodes that are `inside`: one stretch of frames for each s, within the
    utterance's `counts` of tokens and `lengths`. Only the log-likelihood has a gradient.
    """
    is_kernel = _is_accelerated and takes_kernels(inside)
    totals, *shares = _Sum.apply(*arcs, inside, counts, lengths, is_kernel)
    return totals, Arcs(*shares)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        tokens: Tensor,
        blanks: Tensor,
        inside: Tensor,
        counts: Tensor,
        lengths: Tensor,
        is_kernel: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        walk = plain_walk
        if is_kernel:
            from asr_core.kernels.gpu.transducer import walk

        rows = torch.arange(inside.size(1), device=inside.device)[:, None]
        times = torch.arange(inside.size(2), device=inside.device)
        is_last = (rows == counts[:, None, None]) & (times == lengths[:, None, None] - 1) & inside
        up = torch.where(inside & F.pad(inside[:, 1:], (0, 0, 0, 1)), tokens, _NEVER)
        on = torch.where(inside & F.pad(inside[:, :, 1:], (0, 1)), blanks, _NEVER)
        out = torch.where(is_last, blanks, _NEVER)
        to_here, from_here = walk(up, on, out, counts, lengths)
        totals = from_here[:, 0, 0]
        to_here -= totals.nan_to_num(neginf=0.0)[:, None, None]
        above = F.pad(from_here[:, 1:], (0, 0, 0, 1), value=_NEVER)
        after = F.pad(from_here[:, :, 1:], (0, 1), value=_NEVER)
        by_token = above.add_(up).add_(to_here).exp_().to(tokens.dtype)
        by_blank = torch.maximum(after.add_(on), out).add_(to_here).exp_().to(tokens.dtype)
        ctx.save_for_backward(by_token, by_blank)
        ctx.mark_non_differentiable(by_token, by_blank)
        ctx.set_materialize_grads(False)
        return totals.to(tokens.dtype, copy=True), by_token, by_blank

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
        by_token, by_blank = (each * gradient[:, None, None] for each in ctx.saved_tensors)
        return by_token, by_blank, None, None, None, None


def plain_walk(
    up: Tensor, on: Tensor, out: Tensor, counts: Tensor, lengths: Tensor
) -> tuple[Tensor, Tensor]:
    """The sums over the paths to each node, and over those from it to the end.

    `up` are the tokens' arcs, `on` the blanks', and `out` the last blank: -inf where there is none.
    With the blanks' running sum taken out, a row follows from the one before by one logcumsumexp.
    That sum grows large, hence float64. It must not hold -inf, so what lies beyond a row's stretch
    is wrong at first: no arc leaves it, and it is cleared at the end.
    """
    waited = F.pad(on[:, :, :-1].double().nan_to_num(torch.nan, neginf=0.0).cumsum(2), (1, 0))
    steps = (up[:, :-1] + waited[:, :-1] - waited[:, 1:]).unbind(1)
    to_here, from_here = torch.zeros_like(waited), (out + waited).flip(2)
    rows = to_here.unbind(1)
    for before, step, row in zip(rows, steps, rows[1:], strict=False):
        row.copy_((before + step).logcumsumexp(1))
    rows = from_here.unbind(1)
    rows[-1].copy_(rows[-1].logcumsumexp(1))
    for above, step, row in zip(rows[::-1], steps[::-1], rows[-2::-1], strict=False):
        row.copy_(torch.maximum(row, above + step.flip(1)).logcumsumexp(1))
    is_dead = (up == _NEVER) & (on == _NEVER) & (out == _NEVER)
    to_here, from_here = to_here.add_(waited), from_here.flip(2).sub_(waited)
    return to_here.masked_fill_(is_dead, _NEVER), from_here.masked_fill_(is_dead, _NEVER)
