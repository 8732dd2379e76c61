"""CTC's kernels. Only the labels' states are kept: the blank gets what they leave of a frame.

U is a power of two above every count of tokens, and V the number of classes.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F

from asr_core.kernels.spans import Spans

_NEVER = tl.constexpr(-1e30)
_MOST_CLASSES_AT_ONCE = 1024


class Lattice(NamedTuple):
    tokens: Any  # (batch, U), padded with blanks
    counts: Any  # (batch,)
    norms: Any  # (rows,), the logarithm of softmax's denominator
    emitted: Any  # (rows, U), each token's log-probability; so the last is the blank's
    paths: Any  # (2, rows, U), the sum over the paths to a token, and that over the paths from it
    totals: Any  # (batch,)


@triton.jit
def _emit(
    logits: tl.tensor,
    spans: tl.tuple,
    lattice: tl.tuple,
    V: tl.constexpr,
    B: tl.constexpr,
    U: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    utterance, u = tl.load(spans.owner + row), tl.arange(0, U)
    if utterance < 0:
        return
    tops, sums = tl.full([B], _NEVER, tl.float32), tl.zeros([B], tl.float32)
    for start in range(0, V, B):
        v = start + tl.arange(0, B)
        x = tl.load(logits + row * V + v, mask=v < V, other=-float("inf")).to(tl.float32)
        new_tops = tl.maximum(tops, x)
        sums, tops = sums * tl.exp(tops - new_tops) + tl.exp(x - new_tops), new_tops
    top = tl.max(tops, 0)
    norm = top + tl.log(tl.sum(sums * tl.exp(tops - top), 0))
    chosen = tl.load(logits + row * V + tl.load(lattice.tokens + utterance * U + u))
    tl.store(lattice.norms + row, norm)
    tl.store(lattice.emitted + row * U + u, chosen.to(tl.float32) - norm)


@triton.jit
def _log_add(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b) + tl.log(1 + tl.exp(-tl.abs(a - b)))


@triton.jit
def _sum_paths(spans: tl.tuple, lattice: tl.tuple, rows: tl.tensor, U: tl.constexpr) -> None:
    """Program (utterance, 0) goes forwards; (utterance, 1) does so on its mirror image."""
    utterance, back, u = tl.program_id(0), tl.program_id(1), tl.arange(0, U)
    first, length = tl.load(spans.first + utterance), tl.load(spans.lengths + utterance)
    count = tl.load(lattice.counts + utterance)
    real, column, before = u < count, tl.where(back == 1, count - 1 - u, u), tl.maximum(u - 1, 0)
    token = tl.load(lattice.tokens + utterance * U + column, mask=real, other=0)
    may_skip = token != tl.gather(token, before, 0)
    blank, label = tl.where(u == 0, 0.0, _NEVER), tl.full([U], _NEVER, tl.float32)
    for t in tl.range(0, length, num_stages=4):
        row = (first + tl.where(back == 1, length - 1 - t, t)).to(tl.int64)
        either = _log_add(blank, tl.where(u > 0, tl.gather(label, before, 0), _NEVER))
        label = _log_add(label, tl.where(may_skip, either, blank))
        label += tl.load(lattice.emitted + row * U + column, mask=real, other=0.0)
        label = tl.where(real, label, _NEVER)
        blank = either + tl.load(lattice.emitted + row * U + U - 1)
        tl.store(lattice.paths + (back * rows + row) * U + column, label, mask=real)
    if back == 0:
        last_blank = tl.max(tl.where(u == count, blank, _NEVER), 0)
        total = _log_add(last_blank, tl.max(tl.where(u == count - 1, label, _NEVER), 0))
        tl.store(lattice.totals + utterance, tl.where(total > _NEVER / 2, total, -float("inf")))


@triton.jit
def _d_logits(
    logits: tl.tensor,
    spans: tl.tuple,
    lattice: tl.tuple,
    gradient: tl.tensor,
    result: tl.tensor,
    V: tl.constexpr,
    B: tl.constexpr,
    U: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    utterance, u = tl.load(spans.owner + row), tl.arange(0, U)
    if utterance < 0:
        for start in range(0, V, B):
            v = start + tl.arange(0, B)
            tl.store(result + row * V + v, 0.0, mask=v < V)
        return
    above, count = tl.load(gradient + utterance), tl.load(lattice.counts + utterance)
    tokens, emitted = lattice.tokens + utterance * U, lattice.emitted + row * U
    to_here, from_here = lattice.paths + row * U, lattice.paths + (tl.num_programs(0) + row) * U
    token, total = tl.load(tokens + u), tl.load(lattice.totals + utterance)
    shares, on_labels = tl.zeros([U], tl.float32), 0.0
    for start in range(0, count, 16):  # a repeated token gets the sum over its places
        w = start + tl.arange(0, 16)
        through = tl.load(to_here + w, w < count, _NEVER) + tl.load(from_here + w, w < count, 0.0)
        share = tl.exp(through - tl.load(emitted + w) - total)
        same = token[:, None] == tl.load(tokens + w)[None, :]
        shares += tl.sum(tl.where(same, share[None, :], 0.0), 1)
        on_labels += tl.sum(share, 0)
    norm = tl.load(lattice.norms + row)
    for start in range(0, V, B):
        v = start + tl.arange(0, B)
        chance = tl.exp(tl.load(logits + row * V + v, mask=v < V, other=0.0).to(tl.float32) - norm)
        slope = above * (chance - tl.where(v == 0, 1 - on_labels, 0.0))
        tl.store(result + row * V + v, slope, mask=v < V)
    tl.debug_barrier()  # the tokens' classes are written again, by other threads
    slope = above * (tl.exp(tl.load(emitted + u)) - shares)
    tl.store(result + row * V + token, slope, mask=u < count)


class Ctc(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, spans: Spans, tokens: Tensor, counts: Tensor, most_tokens: int
    ) -> Tensor:
        logits, (rows, classes) = logits.contiguous(), logits.shape
        width = triton.next_power_of_2(max(16, most_tokens, tokens.size(1) + 1))
        counts = (counts.pin_memory() if logits.is_cuda else counts).to(tokens, non_blocking=True)
        tokens = F.pad(tokens, (0, width - tokens.size(1)))
        tokens = tokens * (torch.arange(width, device=tokens.device) < counts[:, None])
        shapes = rows, (rows, width), (2, rows, width), len(counts)
        sums = (logits.new_empty(shape, dtype=torch.float32) for shape in shapes)
        lattice = Lattice(tokens.int(), counts.int(), *sums)
        ctx.sizes = classes, min(_MOST_CLASSES_AT_ONCE, triton.next_power_of_2(classes)), width
        _emit[(rows,)](logits, spans, lattice, *ctx.sizes)
        _sum_paths[len(counts), 2](spans, lattice, rows, width)
        ctx.spans = spans
        ctx.save_for_backward(logits, *lattice)
        return -lattice.totals

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        logits, *lattice = ctx.saved_tensors
        result = torch.empty_like(logits)
        known = logits, ctx.spans, Lattice(*lattice), gradient.contiguous()
        _d_logits[(len(logits),)](*known, result, *ctx.sizes)
        return result, None, None, None, None
