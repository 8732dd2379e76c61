"""The alignment of two word networks that sclite chooses."""

from collections.abc import Iterable
from itertools import product

import numpy as np

from asr_core.scoring.cost_table import CostTable
from asr_core.scoring.network import EMPTY, SUBSTITUTION_COST, Network, Token

_Cell = tuple[int, int]  # A token of the reference, and one of the hypothesis.


def best_path(reference: Network, hypothesis: Network) -> list[tuple[Token, Token]]:
    """Return pairs of what was said and what was heard, with `EMPTY` where a token is missing.

    Of equally cheap steps a pair goes first, then an insertion, then a deletion, counting from the
    end. An optional token that has no partner is correct, and so is paired with itself.
    """
    table = _Table(reference, hypothesis)
    pairs = []
    cell, _ = table.cheapest(reference.final, hypothesis.final)
    while cell != (0, 0):
        earlier = _step_back(table, reference, hypothesis, cell)
        said = EMPTY if earlier[0] == cell[0] else reference.tokens[cell[0]]
        heard = EMPTY if earlier[1] == cell[1] else hypothesis.tokens[cell[1]]
        if said.is_optional and not heard.text:
            heard = said
        if heard.is_optional and not said.text:
            said = heard
        if said.text or heard.text:
            pairs.append((said, heard))
        cell = earlier
    return pairs[::-1]


class _Table:
    """The costs are symmetric, so the side with the longer alternatives can be the rows.

    Alternatives cost next to nothing there, while among the columns they need extra passes.
    """

    def __init__(self, reference: Network, hypothesis: Network) -> None:
        self._is_transposed = hypothesis.widest_choice > reference.widest_choice
        if self._is_transposed:
            self._costs = CostTable(hypothesis, reference)
        else:
            self._costs = CostTable(reference, hypothesis)

    def move_to(self, cell: _Cell) -> None:
        self._costs.move_to(self._oriented(cell)[0])

    def cheapest(self, said: Iterable[int], heard: Iterable[int]) -> tuple[_Cell, np.float32]:
        """Return the first of the cheapest cells with these tokens, and its cost."""
        best = (0, 0)
        least = np.float32(np.inf)
        for cell in product(said, heard):
            cost = self._costs.cost(*self._oriented(cell))
            if cost < least:
                best = cell
                least = cost
        return best, least

    def _oriented(self, cell: _Cell) -> _Cell:
        return (cell[1], cell[0]) if self._is_transposed else cell


def _step_back(table: _Table, reference: Network, hypothesis: Network, cell: _Cell) -> _Cell:
    table.move_to(cell)
    said = reference.tokens[cell[0]]
    heard = hypothesis.tokens[cell[1]]
    said_before = reference.previous[cell[0]]
    heard_before = hypothesis.previous[cell[1]]
    pair_cost = 0 if said.text and said.text == heard.text else SUBSTITUTION_COST
    steps = [
        (*table.cheapest(said_before, heard_before), pair_cost),
        (*table.cheapest([cell[0]], heard_before), heard.gap_cost),
        (*table.cheapest(said_before, [cell[1]]), said.gap_cost),
    ]
    return min(steps, key=lambda step: step[1] + np.float32(step[2]))[0]
