"""The dynamic program that aligns two word networks, a row of cells at a time.

A cell holds the least cost of an alignment that ends with one token of each network. Costs are
float32, as in sclite, since the rounding of what `@` costs decides between equal alignments.
"""

import math
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray
from rapidfuzz.distance import Levenshtein

from asr_core.scoring.network import GAP_COST, SUBSTITUTION_COST, Network

Costs = NDArray[np.float32]
_Rows = dict[int, Costs]  # The cells within the band, by the row's number.

_CELLS_IN_A_BLOCK = 16_000_000
_MAX_EXACTLY_ROUNDED = 500  # Longer rows are not rounded step by step, which is slow.


class CostTable:
    """The table of alignment costs for the networks `rows` and `columns`.

    Only the diagonal band in which a best alignment can lie is filled. One block of rows is in
    memory at a time. An earlier block is computed again when it is asked for, so cells should be
    read from the last row to the first.
    """

    def __init__(self, rows: Network, columns: Network) -> None:
        self._rows = rows
        vocabulary: dict[str, int] = {}
        self._row_words = _number_tokens(rows, vocabulary, empty=-1)
        column_words = _number_tokens(columns, vocabulary, empty=-2)
        self._column_words = np.array(column_words, np.int32)
        has_fractions = any(not each.text for each in rows.tokens[1:] + columns.tokens[1:])
        self._columns = _Columns(columns, has_fractions=has_fractions)

        # A path that strays from the diagonals of the two corners pays a gap for each step out and
        # back, unless the token is irregular. No best path costs more than this known one.
        max_errors = Levenshtein.distance(
            [self._row_words[n] for n in rows.first_path()],
            [column_words[n] for n in columns.first_path()],
        )
        max_gaps = SUBSTITUTION_COST * max_errors / GAP_COST
        max_gaps += rows.num_irregular + columns.num_irregular
        surplus = len(columns) - len(rows)
        margin = math.ceil((max_gaps - abs(surplus)) / 2) + 1
        self._first_diagonal = min(0, surplus) - margin
        self._last_diagonal = max(0, surplus) + margin

        width = min(len(columns), self._last_diagonal - self._first_diagonal + 1)
        self._block_size = max(_CELLS_IN_A_BLOCK // width, math.isqrt(len(rows)))
        self._last_use = {each: n for n, before in enumerate(rows.previous) for each in before}
        self._last_use |= dict.fromkeys(rows.final, len(rows))
        self._checkpoints: list[_Rows] = []
        self._block: _Rows = {}
        for first in range(0, len(rows), self._block_size):
            needed = {n: row for n, row in self._block.items() if self._last_use[n] >= first}
            self._checkpoints.append(needed)
            self._fill_block(first // self._block_size)

    def cost(self, row: int, column: int) -> np.float32:
        """Return the cost of the cell at `row` and `column`, which is infinite outside the band."""
        band = self._band(row)
        if not band.start <= column < band.stop:
            return np.float32(np.inf)
        return self._block[row][column - band.start]

    def move_to(self, row: int) -> None:
        """Make the costs of `row` available, and of the rows that can stand right before it."""
        if row // self._block_size != self._block_number:
            self._fill_block(row // self._block_size)

    def _band(self, row: int) -> slice:
        first = max(0, row + self._first_diagonal)
        return slice(first, min(len(self._column_words), row + self._last_diagonal + 1))

    def _fill_block(self, number: int) -> None:
        self._block_number = number
        self._block = dict(self._checkpoints[number])
        first = number * self._block_size
        for row in range(first, min(first + self._block_size, len(self._rows))):
            self._block[row] = self._compute_row(row)

    def _compute_row(self, row: int) -> Costs:
        band = self._band(row)
        above = self._columns.new_row()
        if row == 0:
            above[0] = 0
            return self._columns.apply_gaps(above[band], band)
        for earlier in self._rows.previous[row]:
            cells = above[self._band(earlier)]
            np.minimum(cells, self._block[earlier], out=cells)
        differs = self._column_words[band] != self._row_words[row]
        paired = self._columns.min_before(above, band) + differs * np.float32(SUBSTITUTION_COST)
        unpaired = above[band] + np.float32(self._rows.tokens[row].gap_cost)
        return self._columns.apply_gaps(np.minimum(paired, unpaired), band)


class _Columns:
    """The steps along a row, for all tokens of the columns' network at once."""

    def __init__(self, network: Network, *, has_fractions: bool) -> None:
        size = len(network)
        self._gaps = np.array([each.gap_cost for each in network.tokens], np.float32)
        self._entry = np.array(network.entry)
        self._has_choices = network.max_choice_tokens > 0
        self._max_passes = network.max_choice_tokens
        if has_fractions and size <= _MAX_EXACTLY_ROUNDED:
            self._max_passes = size

        # A full row has spare cells at its end. The first is never reached, and stands before the
        # start. Each of the others holds the least of several tokens at which alternatives end.
        joins = list(dict.fromkeys(each for each in network.previous if len(each) > 1))
        spare = {ends: size + n for n, ends in enumerate([(), *joins])}
        self._source = np.array([x[0] if len(x) == 1 else spare[x] for x in network.previous])
        self._joined = np.array([end for ends in joins for end in ends], int)
        self._join_starts = np.array([0, *accumulate(map(len, joins))][:-1], int)
        self._first_join = size + 1
        self._infinite_row = np.full(size + len(spare), np.inf, np.float32)

        # These are the costs of leaving out all tokens from the start, and all up to the end.
        gaps = self._gaps.tolist()
        from_start = [0.0] * size
        for number in range(1, size):
            before = min(from_start[each] for each in network.previous[number])
            from_start[number] = before + gaps[number]
        to_end = [math.inf] * size
        for number in network.final:
            to_end[number] = 0.0
        for number in reversed(range(1, size)):
            for each in network.previous[number]:
                to_end[each] = min(to_end[each], gaps[number] + to_end[number])
        self._to_end = np.array(to_end)
        self._from_start_less_all = np.array(from_start) - to_end[0]

    def new_row(self) -> Costs:
        """Return a full row of infinite costs."""
        return self._infinite_row.copy()

    def min_before(self, full_row: Costs, band: slice) -> Costs:
        """Return, for each token of the band, the least cost among the tokens right before it."""
        if len(self._joined):
            minima = np.minimum.reduceat(full_row[self._joined], self._join_starts)
            full_row[self._first_join :] = minima
        return full_row.take(self._source[band])

    def apply_gaps(self, entered: Costs, band: slice) -> Costs:
        """Lower the costs with which a row is entered, where gaps along the row are cheaper."""
        # Unless two tokens are between the same braces, the gaps from one to the other cost the
        # first's way to the end plus the second's from the start, less the way through all. So
        # one running minimum finds the best run of gaps for every token.
        minima = np.minimum.accumulate(entered + self._to_end[band])
        if self._has_choices:
            entry = self._entry[band] - band.start
            minima = np.where(entry < 0, np.inf, minima.take(entry, mode="clip"))
        costs = np.minimum(entered, (minima + self._from_start_less_all[band]).astype(np.float32))
        # Single steps add the runs within braces, and round after each gap as sclite does.
        for _ in range(self._max_passes):
            full_row = self.new_row()
            full_row[band] = costs
            costs = np.minimum(entered, self.min_before(full_row, band) + self._gaps[band])
            if (costs == full_row[band]).all():
                break
        return costs


def _number_tokens(network: Network, vocabulary: dict[str, int], *, empty: int) -> list[int]:
    texts = (token.text for token in network.tokens)
    return [vocabulary.setdefault(text, len(vocabulary)) if text else empty for text in texts]
