"""The alignment of two word networks that sclite chooses."""

from collections.abc import Iterable
from itertools import product

import numpy as np

from asr_core.scoring.cost_table import CostTable
from asr_core.scoring.network import EMPTY, SUBSTITUTION_COST, Network, Token

_Cell = tuple[int, int]  # A token of the reference, and one of the hypothesis.


def best_path(reference: Network, hypothesis: Network) -> list[tuple[Token, Token]]:
    """Return pairs of tokens of `reference` and `hypothesis`, with `EMPTY` where one is missing.

    Of equally cheap steps a pair goes first, then an insertion, then a deletion, counting from the
    end. An optional token that has no partner is correct, and so is paired with itself.
    """
    table = _Table(reference, hypothesis)
    pairs = []
    cell, _ = table.cheapest(reference.final, hypothesis.final)
    while cell != (0, 0):
        earlier = _step_back(table, reference, hypothesis, cell)
        ref = EMPTY if earlier[0] == cell[0] else reference.tokens[cell[0]]
        hyp = EMPTY if earlier[1] == cell[1] else hypothesis.tokens[cell[1]]
        if ref.is_optional and not hyp.text:
            hyp = ref
        if hyp.is_optional and not ref.text:
            ref = hyp
        if ref.text or hyp.text:
            pairs.append((ref, hyp))
        cell = earlier
    return pairs[::-1]


class _Table:
    """A `CostTable` whose rows are the side with the longer alternatives.

    The costs are symmetric, so either side can be the rows. Alternatives cost next to nothing
    there, while among the columns they need extra passes.
    """

    def __init__(self, reference: Network, hypothesis: Network) -> None:
        self._is_transposed = hypothesis.max_choice_tokens > reference.max_choice_tokens
        if self._is_transposed:
            self._costs = CostTable(hypothesis, reference)
        else:
            self._costs = CostTable(reference, hypothesis)

    def move_to(self, cell: _Cell) -> None:
        self._costs.move_to(self._oriented(cell)[0])

    def cheapest(self, ref: Iterable[int], hyp: Iterable[int]) -> tuple[_Cell, np.float32]:
        """Return the first of the cheapest cells with these tokens, and its cost."""
        best = (0, 0)
        min_cost = np.float32(np.inf)
        for cell in product(ref, hyp):
            cost = self._costs.cost(*self._oriented(cell))
            if cost < min_cost:
                best = cell
                min_cost = cost
        return best, min_cost

    def _oriented(self, cell: _Cell) -> _Cell:
        return (cell[1], cell[0]) if self._is_transposed else cell


def _step_back(table: _Table, reference: Network, hypothesis: Network, cell: _Cell) -> _Cell:
    table.move_to(cell)
    ref = reference.tokens[cell[0]]
    hyp = hypothesis.tokens[cell[1]]
    ref_before = reference.previous[cell[0]]
    hyp_before = hypothesis.previous[cell[1]]
    pair_cost = 0 if ref.text and ref.text == hyp.text else SUBSTITUTION_COST
    steps = [
        (*table.cheapest(ref_before, hyp_before), pair_cost),
        (*table.cheapest([cell[0]], hyp_before), hyp.gap_cost),
        (*table.cheapest(ref_before, [cell[1]]), ref.gap_cost),
    ]
    # Each step holds the earlier cell, its cost, and the cost of going on from there.
    return min(steps, key=lambda step: step[1] + np.float32(step[2]))[0]
