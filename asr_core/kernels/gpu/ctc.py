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

_LOG_ZERO = tl.constexpr(-1e30)
_MAX_CLASS_BLOCK = 1024


class Lattice(NamedTuple):
    """The tensors of CTC's forward-backward algorithm."""

    tokens: Any  # (batch, U), padded with blanks
    counts: Any  # (batch,)
    norms: Any  # (rows,), the logarithm of softmax's denominator
    emitted: Any  # (rows, U), each token's log-probability; the last is always the blank's
    paths: Any  # (2, rows, U), alpha and beta: the sums over the paths to a token, and from it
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
    utterance = tl.load(spans.owner + row)
    u = tl.arange(0, U)
    if utterance < 0:
        return
    maxima = tl.full([B], _LOG_ZERO, tl.float32)
    sums = tl.zeros([B], tl.float32)
    for start in range(0, V, B):
        v = start + tl.arange(0, B)
        x = tl.load(logits + row * V + v, mask=v < V, other=-float("inf")).to(tl.float32)
        new_maxima = tl.maximum(maxima, x)
        sums = sums * tl.exp(maxima - new_maxima) + tl.exp(x - new_maxima)
        maxima = new_maxima
    maximum = tl.max(maxima, 0)
    norm = maximum + tl.log(tl.sum(sums * tl.exp(maxima - maximum), 0))
    chosen = tl.load(logits + row * V + tl.load(lattice.tokens + utterance * U + u))
    tl.store(lattice.norms + row, norm)
    tl.store(lattice.emitted + row * U + u, chosen.to(tl.float32) - norm)


@triton.jit
def _log_add(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b) + tl.log(1 + tl.exp(-tl.abs(a - b)))


@triton.jit
def _sum_paths(spans: tl.tuple, lattice: tl.tuple, rows: tl.tensor, U: tl.constexpr) -> None:
    """Compute alpha in program (utterance, 0), and beta on the mirror image in (utterance, 1)."""
    utterance = tl.program_id(0)
    back = tl.program_id(1)
    u = tl.arange(0, U)
    first = tl.load(spans.first + utterance)
    length = tl.load(spans.lengths + utterance)
    count = tl.load(lattice.counts + utterance)
    is_real = u < count
    column = tl.where(back == 1, count - 1 - u, u)
    before = tl.maximum(u - 1, 0)
    token = tl.load(lattice.tokens + utterance * U + column, mask=is_real, other=0)
    may_skip = token != tl.gather(token, before, 0)
    blank = tl.where(u == 0, 0.0, _LOG_ZERO)
    label = tl.full([U], _LOG_ZERO, tl.float32)
    for t in tl.range(0, length, num_stages=4):
        row = (first + tl.where(back == 1, length - 1 - t, t)).to(tl.int64)
        either = _log_add(blank, tl.where(u > 0, tl.gather(label, before, 0), _LOG_ZERO))
        label = _log_add(label, tl.where(may_skip, either, blank))
        label += tl.load(lattice.emitted + row * U + column, mask=is_real, other=0.0)
        label = tl.where(is_real, label, _LOG_ZERO)
        blank = either + tl.load(lattice.emitted + row * U + U - 1)
        tl.store(lattice.paths + (back * rows + row) * U + column, label, mask=is_real)
    if back == 0:
        last_blank = tl.max(tl.where(u == count, blank, _LOG_ZERO), 0)
        total = _log_add(last_blank, tl.max(tl.where(u == count - 1, label, _LOG_ZERO), 0))
        tl.store(lattice.totals + utterance, tl.where(total > _LOG_ZERO / 2, total, -float("inf")))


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
    utterance = tl.load(spans.owner + row)
    u = tl.arange(0, U)
    if utterance < 0:
        for start in range(0, V, B):
            v = start + tl.arange(0, B)
            tl.store(result + row * V + v, 0.0, mask=v < V)
        return
    d_loss = tl.load(gradient + utterance)
    count = tl.load(lattice.counts + utterance)
    tokens = lattice.tokens + utterance * U
    emitted = lattice.emitted + row * U
    alpha = lattice.paths + row * U
    beta = lattice.paths + (tl.num_programs(0) + row) * U
    token = tl.load(tokens + u)
    total = tl.load(lattice.totals + utterance)
    occupancies = tl.zeros([U], tl.float32)
    on_labels = 0.0
    for start in range(0, count, 16):  # A repeated token gets the sum over its positions.
        w = start + tl.arange(0, 16)
        through = tl.load(alpha + w, w < count, _LOG_ZERO) + tl.load(beta + w, w < count, 0.0)
        occupancy = tl.exp(through - tl.load(emitted + w) - total)
        same = token[:, None] == tl.load(tokens + w)[None, :]
        occupancies += tl.sum(tl.where(same, occupancy[None, :], 0.0), 1)
        on_labels += tl.sum(occupancy, 0)
    norm = tl.load(lattice.norms + row)
    for start in range(0, V, B):
        v = start + tl.arange(0, B)
        probability = tl.exp(
            tl.load(logits + row * V + v, mask=v < V, other=0.0).to(tl.float32) - norm
        )
        d_logit = d_loss * (probability - tl.where(v == 0, 1 - on_labels, 0.0))
        tl.store(result + row * V + v, d_logit, mask=v < V)
    tl.debug_barrier()  # Other threads are about to write the tokens' classes again.
    d_logit = d_loss * (tl.exp(tl.load(emitted + u)) - occupancies)
    tl.store(result + row * V + token, d_logit, mask=u < count)


class Ctc(torch.autograd.Function):
    """The CTC loss on a GPU, with the arguments of `asr_core.kernels.ctc.ctc`."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, spans: Spans, tokens: Tensor, counts: Tensor, max_tokens: int
    ) -> Tensor:
        logits = logits.contiguous()
        rows, classes = logits.shape
        width = triton.next_power_of_2(max(16, max_tokens, tokens.size(1) + 1))
        counts = (counts.pin_memory() if logits.is_cuda else counts).to(tokens, non_blocking=True)
        tokens = F.pad(tokens, (0, width - tokens.size(1)))
        tokens = tokens * (torch.arange(width, device=tokens.device) < counts[:, None])
        shapes = rows, (rows, width), (2, rows, width), len(counts)
        sums = (logits.new_empty(shape, dtype=torch.float32) for shape in shapes)
        lattice = Lattice(tokens.int(), counts.int(), *sums)
        ctx.sizes = classes, min(_MAX_CLASS_BLOCK, triton.next_power_of_2(classes)), width
        _emit[(rows,)](logits, spans, lattice, *ctx.sizes)
        _sum_paths[len(counts), 2](spans, lattice, rows, width)
        ctx.spans = spans
        ctx.save_for_backward(logits, *lattice)
        return -lattice.totals

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        logits, *lattice = ctx.saved_tensors
        result = torch.empty_like(logits)
        arguments = logits, ctx.spans, Lattice(*lattice), gradient.contiguous()
        _d_logits[(len(logits),)](*arguments, result, *ctx.sizes)
        return result, None, None, None, None
