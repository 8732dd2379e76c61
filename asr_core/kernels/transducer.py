"""The RNN-T forward-backward algorithm: the sum over all paths, and each arc's occupancy.

Node (s, t) is at frame t and has emitted s tokens. A token's arc leads to (s + 1, t), and a blank's
to (s, t + 1). Each path begins at (0, 0), and ends with the blank of the last node.

This module must load on torch 1.13, since the tests against PyPI's k2 run there.
"""

import logging
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from asr_core.kernels.failures import describe_cause
from asr_core.kernels.spans import takes_kernels
from asr_core.system.oom import is_out_of_memory

log = logging.getLogger(__name__)
_LOG_ZERO = -float("inf")
_MIN_WIDTH = 64
_TRIAL_TOKENS = 12
_TOLERANCE = 1e-4  # relative, where the rounding of float32 is about 1e-6
Walk = Callable[..., tuple[Tensor, Tensor]]


class Arcs(NamedTuple):
    """A value for each arc, as (batch, tokens + 1, frames) by the node that the arc leaves."""

    tokens: Tensor
    blanks: Tensor


def sum_paths(arcs: Arcs, inside: Tensor, counts: Tensor, lengths: Tensor) -> tuple[Tensor, Arcs]:
    """Sum over each utterance's paths.

    Args:
        arcs: The log-probabilities of the arcs.
        inside: The mask of the nodes that paths may visit, in the shape of the arcs. It has one
            stretch of frames for each s, within the utterance's `counts` and `lengths`.
        counts: (batch,), the tokens of each utterance.
        lengths: (batch,), its frames.

    Returns:
        The log-likelihoods, which are -inf without a path, and each arc's occupancy. Only the
        log-likelihoods have a gradient.
    """
    walk: Walk = plain_walk
    if takes_kernels(inside) and arcs.tokens.dtype != torch.float64:
        width = max(_MIN_WIDTH, 1 << (inside.size(2) - 1).bit_length())
        walk = choose_walk(inside.device, width)
    totals, *occupancies = _SumPaths.apply(*arcs, inside, counts, lengths, walk)
    return totals, Arcs(*occupancies)


@cache
def choose_walk(device: torch.device, width: int) -> Walk:
    """Return the kernel, once it has matched `plain_walk` at that `width` on `device`.

    The plain function makes some 16 launches for each token, and the kernel one in all. If the
    kernel cannot be compiled or differs, this warns and returns the plain function.
    """
    trial = _make_trial(device, width)
    expected = plain_walk(*trial)
    try:
        from asr_core.kernels.gpu.transducer import walk

        kernel: Walk = partial(walk, width=width)
        actual = kernel(*trial)
    except Exception as error:
        if is_out_of_memory(error):  # The batch is redone in pieces, and this trial too.
            raise
        problem = f"it cannot run ({describe_cause(error)})"
    else:
        pairs = zip(actual, expected, strict=True)
        if all(x.double().allclose(y, _TOLERANCE, _TOLERANCE) for x, y in pairs):
            return kernel
        problem = "it differs from the plain function"
    log.warning(f"The transducer loss is slower, without its kernel for {width} frames: {problem}.")
    return plain_walk


def _make_trial(device: torch.device, width: int) -> list[Tensor]:
    """Return a walk's arguments for two made-up utterances, of which one fills the `width`."""
    counts = torch.tensor([_TRIAL_TOKENS, _TRIAL_TOKENS // 2])
    lengths = torch.tensor([width, width // 3])
    has_token = torch.arange(_TRIAL_TOKENS + 1) <= counts[:, None]
    has_frame = torch.arange(width) < lengths[:, None]
    inside = has_token[:, :, None] & has_frame[:, None]
    generator = torch.Generator().manual_seed(0)
    arcs = Arcs(*-torch.rand(2, *inside.shape, generator=generator))
    arguments = [*_mask_arcs(arcs, inside, counts, lengths), counts, lengths]
    return [each.to(device) for each in arguments]


def _mask_arcs(
    arcs: Arcs, inside: Tensor, counts: Tensor, lengths: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the token, blank and final arcs that a walk takes, with -inf where there is none."""
    rows = torch.arange(inside.size(1), device=inside.device)[:, None]
    times = torch.arange(inside.size(2), device=inside.device)
    is_last = (rows == counts[:, None, None]) & (times == lengths[:, None, None] - 1) & inside
    token_arcs = torch.where(inside & F.pad(inside[:, 1:], (0, 0, 0, 1)), arcs.tokens, _LOG_ZERO)
    blank_arcs = torch.where(inside & F.pad(inside[:, :, 1:], (0, 1)), arcs.blanks, _LOG_ZERO)
    return token_arcs, blank_arcs, torch.where(is_last, arcs.blanks, _LOG_ZERO)


class _SumPaths(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        tokens: Tensor,
        blanks: Tensor,
        inside: Tensor,
        counts: Tensor,
        lengths: Tensor,
        walk: Walk,
    ) -> tuple[Tensor, Tensor, Tensor]:
        token_arcs, blank_arcs, final_arcs = _mask_arcs(
            Arcs(tokens, blanks), inside, counts, lengths
        )
        alpha, beta = walk(token_arcs, blank_arcs, final_arcs, counts, lengths)
        totals = beta[:, 0, 0]
        alpha -= totals.nan_to_num(neginf=0.0)[:, None, None]
        beta_after_token = F.pad(beta[:, 1:], (0, 0, 0, 1), value=_LOG_ZERO)
        beta_after_blank = F.pad(beta[:, :, 1:], (0, 1), value=_LOG_ZERO)
        token_occupancy = beta_after_token.add_(token_arcs).add_(alpha).exp_().to(tokens.dtype)
        blank_occupancy = (
            torch.maximum(beta_after_blank.add_(blank_arcs), final_arcs)
            .add_(alpha)
            .exp_()
            .to(tokens.dtype)
        )
        ctx.save_for_backward(token_occupancy, blank_occupancy)
        ctx.mark_non_differentiable(token_occupancy, blank_occupancy)
        ctx.set_materialize_grads(False)
        return totals.to(tokens.dtype, copy=True), token_occupancy, blank_occupancy

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
        token_occupancy, blank_occupancy = (
            each * gradient[:, None, None] for each in ctx.saved_tensors
        )
        return token_occupancy, blank_occupancy, None, None, None, None


def plain_walk(
    token_arcs: Tensor, blank_arcs: Tensor, final_arcs: Tensor, counts: Tensor, lengths: Tensor
) -> tuple[Tensor, Tensor]:
    """Return alpha and beta: the log sums over the paths to each node, and from it to the end.

    With the blanks' running sum taken out, a row follows from the one before by one logcumsumexp.
    That sum grows large, hence float64. It must not hold -inf, so what lies beyond a row's stretch
    is wrong at first: no arc leaves it, and it is cleared at the end.

    Args:
        token_arcs: (batch, tokens + 1, frames), with -inf where there is no arc.
        blank_arcs: Likewise, without the final blank.
        final_arcs: Likewise, with the final blank alone.
        counts: Unused here. The kernel takes the same arguments.
        lengths: Likewise.
    """
    blank_sums = F.pad(
        blank_arcs[:, :, :-1].double().nan_to_num(torch.nan, neginf=0.0).cumsum(2), (1, 0)
    )
    steps = (token_arcs[:, :-1] + blank_sums[:, :-1] - blank_sums[:, 1:]).unbind(1)
    alpha = torch.zeros_like(blank_sums)
    beta = (final_arcs + blank_sums).flip(2)
    rows = alpha.unbind(1)
    for previous_row, step, row in zip(rows, steps, rows[1:], strict=False):
        row.copy_((previous_row + step).logcumsumexp(1))
    rows = beta.unbind(1)
    rows[-1].copy_(rows[-1].logcumsumexp(1))
    for next_row, step, row in zip(rows[::-1], steps[::-1], rows[-2::-1], strict=False):
        row.copy_(torch.maximum(row, next_row + step.flip(1)).logcumsumexp(1))
    is_dead = (token_arcs == _LOG_ZERO) & (blank_arcs == _LOG_ZERO) & (final_arcs == _LOG_ZERO)
    alpha = alpha.add_(blank_sums)
    beta = beta.flip(2).sub_(blank_sums)
    return alpha.masked_fill_(is_dead, _LOG_ZERO), beta.masked_fill_(is_dead, _LOG_ZERO)
