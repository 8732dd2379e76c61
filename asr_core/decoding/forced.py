"""Forced alignment: the likeliest CTC path that spells a given text.

A path's cost is the log probability that it loses against the greedy path.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from asr_core.decoding.band import Band, Integers, find_band
from asr_core.decoding.greedy import begins_a_token
from asr_core.tokenizer import BLANK, UNKNOWN

Floats = NDArray[np.floating]
MOST_COST = 12.0  # of a frame, so that one stubborn frame cannot outweigh a line
LONGEST_LOOSE_LINE = 150  # in tokens; the band must always have room for a whole one
_KEPT_TOKENS = 16
_WILDCARD_COSTS = 0.05, 1.0  # of a blank frame, and of any other
_BLOCK = 256
_SKIPPED = 4  # in a move, beside the number of states that it advances by


class Scores(NamedTuple):
    """A model's output, in a size that does not depend on the vocabulary."""

    tokens: NDArray[np.int32]  # (frames, kept): the likeliest, best first, and then the blank
    log_probs: NDArray[np.float32]  # the same

    @classmethod
    def of_batch(cls, log_probs: Tensor, lengths: list[int]) -> list["Scores"]:
        """From (batch, frames, vocabulary)."""
        best = log_probs.topk(min(_KEPT_TOKENS, log_probs.size(-1)))
        tokens = np.insert(best.indices.int().cpu().numpy(), best.indices.size(-1), BLANK, -1)
        blanks = log_probs[..., BLANK, None].float().cpu().numpy()
        values = np.concatenate([best.values.float().cpu().numpy(), blanks], -1)
        return [cls(tokens[n, :size], values[n, :size]) for n, size in enumerate(lengths)]

    def greedy(self) -> tuple[Integers, Integers]:
        """Its tokens, and the frame at which each begins."""
        best = self.tokens[:, 0].astype(np.int64)
        frames = np.flatnonzero(begins_a_token(best))
        return best[frames], frames

    @property
    def costs(self) -> Floats:
        return (self.log_probs[:, :1] - self.log_probs).clip(max=MOST_COST)


class Looseness(NamedTuple):
    """What it costs to depart from the text."""

    other_speech: float = 1.0  # for each frame between two lines that is no blank
    unspoken: float = 4.0  # for each token of a line that is passed over
    # These two keep a line's words together. More would give up one with a pause after each word.
    waiting: float = 0.01  # for each blank frame within a line
    pausing: float = 4.0  # for each of the `pauses` within a line
    pauses: Sequence[int] = ()  # the frames before which audio has been left out


class Path(NamedTuple):
    frames: Integers  # (tokens, 2): each one's first frame and its end, or -1 if it is passed over
    costs: Floats  # (frames,)
    log_probs: Floats  # (frames,)

    @classmethod
    def even(cls, frames: int, tokens: int) -> "Path":
        """For a text that has no path."""
        firsts, costs = np.arange(tokens) * frames // tokens, np.full(frames, MOST_COST)
        return cls(np.column_stack([firsts, firsts + 1]), costs, -costs)


def force(
    scores: Scores, lines: Sequence[Sequence[int]], looseness: Looseness | None = None
) -> Path | None:
    """None if the scores are not finite, or without a `looseness` if the frames are too few.

    No line may be empty. The unknown token stands for any speech.
    """
    tokens = np.array([token for line in lines for token in line], np.int64)
    # The states are a blank, a token, a blank and so on. Those around a line are its gaps.
    gaps = 2 * np.cumsum([0, *map(len, lines)])
    labels = np.full(2 * len(tokens) + 1, BLANK)
    labels[1::2] = tokens
    labels[gaps] = gap = 1 + max(scores.tokens.max(initial=UNKNOWN), labels.max())
    band = find_band(*scores.greedy(), tokens, len(scores.tokens))
    skips = looseness and looseness.unspoken * gaps / 2
    moves = _search(_costs_by_label(scores, gap, looseness), labels, gaps, band, skips)
    if moves is None:
        return None
    states = _trace_back(moves, gaps, band)[1:-1]
    first, end = (states.searchsorted(np.arange(1, len(labels), 2), x) for x in ("left", "right"))
    spelt = np.where(states % 2, labels[states], BLANK)
    costs = np.where(scores.tokens == spelt[:, None], scores.costs, MOST_COST).min(axis=1)
    costs = np.where(spelt == UNKNOWN, scores.costs[:, -1].clip(*_WILDCARD_COSTS), costs)
    frames = np.where((first < end)[:, None], np.column_stack([first, end]), -1)
    return Path(frames, costs, scores.log_probs[:, 0] - costs)


def _costs_by_label(scores: Scores, gap: int, looseness: Looseness | None) -> Iterator[Floats]:
    """A row for each frame, and one before and after them in which only a gap is possible."""
    outside = np.where(np.arange(gap + 1) == gap, 0.0, np.inf)
    yield outside
    costs, tolls = scores.costs, np.zeros((len(scores.tokens), 1))
    if looseness:
        tolls[list(looseness.pauses)] = looseness.pausing
    for start in range(0, len(costs), _BLOCK):
        tokens = scores.tokens[start : start + _BLOCK]
        rows = np.full((len(tokens), gap + 1), MOST_COST)
        np.put_along_axis(rows, tokens, costs[start : start + _BLOCK], axis=1)
        rows[:, UNKNOWN] = rows[:, BLANK].clip(*_WILDCARD_COSTS)
        rows[:, gap] = rows[:, BLANK]
        if looseness:
            rows[:, gap] = rows[:, gap].clip(max=looseness.other_speech)
            rows[:, BLANK] += looseness.waiting
            rows[:, :gap] += tolls[start : start + _BLOCK]
        yield from rows
    yield outside


def _search(
    rows: Iterator[Floats], labels: Integers, gaps: Integers, band: Band, skips: Floats | None
) -> list[NDArray[np.int8]] | None:
    """The best move into each state of the band. `skips` is what it costs to skip to each gap."""
    may_jump = (np.arange(len(labels)) % 2 == 1) & (labels != np.roll(labels, 2))
    barriers = np.where(may_jump, 0.0, np.inf)
    totals = np.full(2 + len(labels), np.inf)  # that of state s is at s + 2
    totals[2], moves, was_low = 0.0, [], 0
    limits = np.column_stack([*band, gaps.searchsorted(band.low), gaps.searchsorted(band.high)])
    for row, limit in zip(rows, limits, strict=True):
        low, high, first_gap, last_gap = limit.tolist()
        stay, step = totals[low + 2 : high + 2], totals[low + 1 : high + 1]
        jump = totals[low:high] + barriers[low:high]
        move, best = (step < stay).astype(np.int8), np.minimum(stay, step)
        move[jump < best] = 2
        best = np.minimum(best, jump) + row[labels[low:high]]
        if skips is not None:
            places, paid = gaps[first_gap:last_gap] - low, skips[first_gap:last_gap]
            own = best[places] - paid
            least = np.minimum.accumulate(own)
            move[places[least < own]] = _SKIPPED
            best[places] = least + paid
        totals[was_low + 2 : low + 2], was_low = np.inf, low
        totals[low + 2 : high + 2] = best
        moves.append(move)
    return moves if totals[-1] < np.inf else None


def _trace_back(moves: list[NDArray[np.int8]], gaps: Integers, band: Band) -> Integers:
    states, state = np.empty(len(moves), np.int64), int(gaps[-1])
    for frame in reversed(range(len(moves))):
        while (move := int(moves[frame][state - band.low[frame]])) == _SKIPPED:
            state = int(gaps[gaps.searchsorted(state) - 1])
        states[frame], state = state, state - move
    return states
