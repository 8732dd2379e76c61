"""Flash attention over packed rows.

The backward pass writes the scores' gradient into a table. The queries' and the codes' gradients
are then sums that one program each can own, so nothing is added atomically.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from asr_core.kernels.gpu import positions
from asr_core.kernels.gpu.positions import add_d_position
from asr_core.kernels.gpu.tiles import (
    LOG2E,
    LOG_ZERO,
    KernelConfig,
    as_rows,
    cells,
    count_programs,
    dot,
    dropout_factors,
    launch_options,
    load_span,
    load_tile,
    locate,
    store_tile,
)

MAX_HEAD_SIZE = 128


class Operands(NamedTuple):
    """The tensors that all attention kernels read."""

    query: Any  # with its content bias
    key: Any
    value: Any
    table: Any  # (rows, heads, LONGEST): the scores by distance, and later all scores' gradient
    queries: Any
    keys: Any
    dropout: Any


@triton.jit
def _scores(
    operands: tl.tuple, query: tl.tensor, key: tl.tensor, tile: tl.tuple, F: tl.constexpr
) -> tl.tensor:
    """Return the scores of the queries from i0 on and the keys from j0 on, as exponents of 2."""
    first, i0, length, j0, keys = tile
    n = tl.arange(0, F.B)
    scores = dot(query, tl.trans(key)) * (F.D**-0.5 * LOG2E)
    if F.RELATIVE:
        scores += tl.load(cells(operands.table, first + i0, j0, F), (i0 + n < length)[:, None], 0.0)
    is_visible = (j0 + n < keys)[None, :]
    if F.CAUSAL:
        is_visible = is_visible & (n[None, :] - n[:, None] <= i0 - j0)
    return tl.where(is_visible, scores, LOG_ZERO)


@triton.jit
def _attend(operands: tl.tuple, result: tl.tuple, log_sums: tl.tensor, F: tl.constexpr) -> None:
    utterance, i0 = locate(tl.program_id(0), operands.queries, F.B)
    first, length = load_span(operands.queries, utterance)
    if i0 >= length:
        return
    key_first, keys = load_span(operands.keys, utterance)
    i = i0 + tl.arange(0, F.B)
    query = load_tile(operands.query, first, i, length, F)
    row_max = tl.full([F.B], LOG_ZERO, tl.float32)
    total = tl.full([F.B], 0, tl.float32)
    output = tl.full([F.B, F.W], 0, tl.float32)
    end = keys
    if F.CAUSAL:
        end = tl.minimum(keys, i0 + F.B)
    for j0 in range(0, end, F.B):
        j = j0 + tl.arange(0, F.B)
        key = load_tile(operands.key, key_first, j, keys, F)
        scores = _scores(operands, query, key, (first, i0, length, j0, keys), F)
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights = tl.exp2(scores - new_max[:, None])
        rescale = tl.exp2(row_max - new_max)
        total = total * rescale + tl.sum(weights, 1)
        row_max = new_max
        if F.DROPOUT:
            weights *= dropout_factors(operands.dropout, first, i, length, j)
        value = load_tile(operands.value, key_first, j, keys, F)
        output = dot(weights.to(value.dtype), value, output * rescale[:, None])
    total = tl.maximum(total, 1e-30)
    store_tile(result, first, i, length, output / total[:, None], F)
    tl.store(
        log_sums + (first + i) * F.H + tl.program_id(1), row_max + tl.log2(total), mask=i < length
    )


@triton.jit
def _d_keys(
    operands: tl.tuple,
    gradient: tl.tuple,
    log_sums: tl.tensor,
    deltas: tl.tensor,
    d_key: tl.tuple,
    d_value: tl.tuple,
    F: tl.constexpr,
) -> None:
    utterance, j0 = locate(tl.program_id(0), operands.keys, F.B)
    key_first, keys = load_span(operands.keys, utterance)
    if j0 >= keys:
        return
    first, length = load_span(operands.queries, utterance)
    j = j0 + tl.arange(0, F.B)
    key = load_tile(operands.key, key_first, j, keys, F)
    value = load_tile(operands.value, key_first, j, keys, F)
    key_total = tl.full([F.B, F.W], 0, tl.float32)
    value_total = tl.full([F.B, F.W], 0, tl.float32)
    for i0 in range(0, length, F.B):
        i = i0 + tl.arange(0, F.B)
        query = load_tile(operands.query, first, i, length, F)
        d_output = load_tile(gradient, first, i, length, F)
        scores = _scores(operands, query, key, (first, i0, length, j0, keys), F)
        row = (first + i) * F.H + tl.program_id(1)
        weights = tl.exp2(
            scores - tl.load(log_sums + row, mask=i < length, other=-LOG_ZERO)[:, None]
        )
        dropped_weights = weights
        d_weights = dot(d_output, tl.trans(value))
        if F.DROPOUT:
            factors = dropout_factors(operands.dropout, first, i, length, j)
            dropped_weights = weights * factors
            d_weights = d_weights * factors
        delta = tl.load(deltas + row, mask=i < length, other=0.0)[:, None]
        d_scores = (weights * (d_weights - delta) * F.D**-0.5).to(key.dtype)
        value_total = dot(tl.trans(dropped_weights.to(key.dtype)), d_output, value_total)
        key_total = dot(tl.trans(d_scores), query, key_total)
        tl.store(cells(operands.table, first + i0, j0, F), d_scores, (i < length)[:, None])
    store_tile(d_key, key_first, j, keys, key_total, F)
    store_tile(d_value, key_first, j, keys, value_total, F)


@triton.jit
def _d_queries(
    operands: tl.tuple, codes: tl.tuple, d_query: tl.tuple, d_biases: tl.tensor, F: tl.constexpr
) -> None:
    """Write the queries' gradient, and each program's part of the two biases' gradients.

    `d_biases` is (programs, 2, heads, W).
    """
    utterance, i0 = locate(tl.program_id(0), operands.queries, F.B)
    first, length = load_span(operands.queries, utterance)
    if i0 >= length:
        return
    key_first, keys = load_span(operands.keys, utterance)
    n = tl.arange(0, F.B)
    total = tl.full([F.B, F.W], 0, tl.float32)
    for j0 in range(0, keys, F.B):
        d_scores = tl.load(
            cells(operands.table, first + i0, j0, F), (i0 + n < length)[:, None], 0.0
        )
        total = dot(d_scores, load_tile(operands.key, key_first, j0 + n, keys, F), total)
    if F.RELATIVE:
        part = d_biases + (tl.program_id(0) * 2 * F.H + tl.program_id(1)) * F.W + tl.arange(0, F.W)
        by_content = tl.sum(total, 0)
        total = add_d_position(total, operands.table, codes, first, i0, length, F)
        tl.store(part, by_content)
        tl.store(part + F.H * F.W, tl.sum(total, 0) - by_content)
    store_tile(d_query, first, i0 + n, length, total, F)


def forward(inputs: list[Tensor], pattern: Any) -> tuple[Tensor, Tensor]:
    """Attend over `inputs` (query, key, value and any `Relative`) as `pattern` says.

    Returns:
        The output, and the (rows, heads) base-2 logs of the softmax's denominators.
    """
    query = inputs[0]
    config = _make_config(inputs, pattern)
    table = query.new_empty(len(query) if config.RELATIVE else 1, config.H, config.LONGEST)
    result = query.new_zeros(query.shape)
    log_sums = query.new_empty(len(query), config.H, dtype=torch.float32)
    arguments = _prepare_operands(inputs, table, pattern, config), as_rows(result), log_sums
    _attend[count_programs(pattern.queries, config), config.H](
        *arguments, config, **launch_options("attend", config)
    )
    return result, log_sums


def backward(
    gradient: Tensor, deltas: Tensor, log_sums: Tensor, inputs: list[Tensor], pattern: Any
) -> list[Tensor]:
    """Return the gradient of each of the `inputs`.

    Args:
        gradient: That of the output, (rows, dim).
        deltas: (rows, heads), each head's sum of the output times its gradient.
        log_sums: As `forward` has returned them.
        inputs: As for `forward`.
        pattern: As for `forward`.
    """
    query = inputs[0]
    relative = inputs[3:]
    config = _make_config(inputs, pattern)
    d_inputs = [each.new_zeros(each.shape) for each in inputs[:3]]
    d_query, d_key, d_value = map(as_rows, d_inputs)
    table = query.new_empty(len(query), config.H, config.LONGEST)
    operands = _prepare_operands(inputs, table, pattern, config)
    arguments = as_rows(gradient), log_sums, deltas.contiguous(), d_key, d_value
    _d_keys[count_programs(pattern.keys, config), config.H](
        operands, *arguments, config, **launch_options("d_keys", config)
    )

    tiles = count_programs(pattern.queries, config)
    codes = as_rows(relative[0] if relative else query)
    d_biases = log_sums.new_zeros(tiles, 2, config.H, config.W) if relative else log_sums
    _d_queries[tiles, config.H](
        operands, codes, d_query, d_biases, config, **launch_options("d_queries", config)
    )
    if relative:
        d_inputs.append(positions.codes_gradient(table, query, relative, pattern.queries, config))
        d_inputs += [d_biases[:, n, :, : config.D].sum(0).to(relative[1].dtype) for n in range(2)]
    return d_inputs


def _make_config(inputs: list[Tensor], pattern: Any) -> KernelConfig:
    size = inputs[0].size(1) // pattern.heads
    if size > MAX_HEAD_SIZE:
        raise NotImplementedError(f"attention has no kernel for heads wider than {MAX_HEAD_SIZE}")
    width = max(16, triton.next_power_of_2(size))
    rows = 64 if inputs[0].element_size() == 2 else 32  # This fits any Ampere's shared memory.
    switches = len(inputs) > 3, pattern.causal, pattern.locality, pattern.dropout is not None
    return KernelConfig(pattern.heads, size, width, rows, pattern.longest, *switches)


def _prepare_operands(
    inputs: list[Tensor], table: Tensor, pattern: Any, config: KernelConfig
) -> Operands:
    query, key, value, *relative = inputs
    if relative:
        query = positions.write_scores(table, query, relative, pattern.queries, config)
    # Without dropout the table is a placeholder, which is not read.
    layouts = pattern.queries, pattern.keys, pattern.dropout or table
    return Operands(as_rows(query), as_rows(key), as_rows(value), table, *layouts)
