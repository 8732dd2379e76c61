"""Forced alignment: the likeliest CTC path that spells a given text.

A path's cost is the log probability that it loses against the greedy path.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from asr_core.decoding.band import Band, Integers, find_band
from asr_core.decoding.greedy import find_token_starts
from asr_core.decoding.spool import Spool
from asr_core.tokenizer import BLANK, UNKNOWN

Floats = NDArray[np.floating]
MAX_FRAME_COST = 12.0  # for a frame, so that one bad frame cannot outweigh a line
MAX_SKIPPABLE_LINE_TOKENS = 150  # in tokens, since the band must always hold a whole line
_TOP_TOKENS = 16
_WILDCARD_COSTS = 0.05, 1.0  # of a blank frame, and of any other
_BLOCK_FRAMES = 256
_SKIPPED = 4  # in a move, beside the number of states that it advances by


class Scores(NamedTuple):
    """A model's output, cut to each frame's top tokens to make it small for any vocabulary."""

    tokens: NDArray[np.int32]  # (frames, top + 1): the likeliest, best first, and then the blank
    log_probs: NDArray[np.float32]  # of those tokens

    @classmethod
    def from_batch(cls, log_probs: Tensor, lengths: list[int]) -> list["Scores"]:
        """Split `log_probs` (batch, frames, vocabulary) into utterances of `lengths` frames."""
        best = log_probs.topk(min(_TOP_TOKENS, log_probs.size(-1)))
        tokens = np.insert(best.indices.int().cpu().numpy(), best.indices.size(-1), BLANK, -1)
        blanks = log_probs[..., BLANK, None].float().cpu().numpy()
        values = np.concatenate([best.values.float().cpu().numpy(), blanks], -1)
        return [cls(tokens[n, :size], values[n, :size]) for n, size in enumerate(lengths)]

    @property
    def costs(self) -> Floats:
        """The log probability that each of `tokens` loses against its frame's best, with a cap."""
        return (self.log_probs[:, :1] - self.log_probs).clip(max=MAX_FRAME_COST)

    def min_cost(self, is_allowed: NDArray[np.bool_]) -> Floats:
        """Return each frame's lowest cost among the `tokens` where `is_allowed` is true."""
        return np.where(is_allowed, self.costs, MAX_FRAME_COST).min(axis=1)

    def blocks(self) -> Iterator["Scores"]:
        """Yield the frames in blocks that are small enough to expand to the whole vocabulary."""
        for start in range(0, len(self.tokens), _BLOCK_FRAMES):
            frames = slice(start, start + _BLOCK_FRAMES)
            yield Scores(self.tokens[frames], self.log_probs[frames])


class DeviationCosts(NamedTuple):
    """The costs of departing from the text, as negative log probabilities."""

    other_speech: float = 1.0  # for each frame between two lines that is not blank
    unspoken: float = 4.0  # for each token of a line that is passed over
    # These two keep a line's words together. More would give up one with a pause after each word.
    waiting: float = 0.01  # for each blank frame within a line
    pausing: float = 4.0  # for each of the `pauses` within a line
    pauses: Sequence[int] = ()  # the frames that follow a pause, in order
    optional: Sequence[int] = ()  # the lines that may be passed over at no cost


class Path(NamedTuple):
    """An alignment: the frames of each token, and how well each frame fits."""

    frames: Integers  # (tokens, 2): each one's first frame and its end, or -1 if it is passed over
    costs: Floats  # (frames,)
    log_probs: Floats  # (frames,)

    @classmethod
    def uniform(cls, frames: int, tokens: int) -> "Path":
        """Spread `tokens` evenly over `frames` at the highest cost, for a text that has no path."""
        firsts = np.arange(tokens) * frames // tokens
        costs = np.full(frames, MAX_FRAME_COST)
        return cls(np.column_stack([firsts, firsts + 1]), costs, -costs)


def greedy_tokens(scores: Iterable[Scores]) -> tuple[Integers, Integers]:
    """Return the tokens of the greedy path through `scores`, and the frame at which each begins."""
    best = np.concatenate([part.tokens[:, 0].astype(np.int64) for part in scores])
    frames = np.flatnonzero(find_token_starts(best))
    return best[frames], frames


def force_align(
    scores: Sequence[Scores] | Spool[Scores],
    lines: Sequence[Sequence[int]],
    looseness: DeviationCosts | None = None,
) -> Path | None:
    """Find the likeliest path that spells the lines.

    Args:
        scores: The frames, in one or more parts that follow each other.
        lines: The tokens of each line; none may be empty. The unknown one stands for any speech.
        looseness: With it, lines may be passed over, and other speech may lie between them.

    Returns:
        None if the scores are not finite, or without a `looseness` if the frames are too few.
    """
    tokens = np.array([token for line in lines for token in line], np.int64)
    # The states are a blank, a token, a blank and so on. Those around a line are its gaps.
    gaps = 2 * np.cumsum([0, *map(len, lines)])
    labels = np.full(2 * len(tokens) + 1, BLANK)
    labels[1::2] = tokens
    highest = labels.max(initial=UNKNOWN)
    frame_count = 0
    for part in scores:
        highest = part.tokens.max(initial=highest)
        frame_count += len(part.tokens)
    gap = 1 + highest  # a label that no token has
    labels[gaps] = gap
    band = find_band(*greedy_tokens(scores), tokens, frame_count)
    skips = None
    if looseness:
        prices = looseness.unspoken * np.diff(gaps) / 2
        prices[list(looseness.optional)] = 0
        skips = np.cumsum([0, *prices])
    moves = _search(_costs_by_label(scores, gap, looseness), labels, gaps, band, skips)
    if moves is None:
        return None
    states = _trace_back(moves, gaps, band)[1:-1]
    token_states = np.arange(1, len(labels), 2)
    first = states.searchsorted(token_states, "left")
    end = states.searchsorted(token_states, "right")
    frames = np.where((first < end)[:, None], np.column_stack([first, end]), -1)
    return Path(frames, *_score_path(scores, np.where(states % 2, labels[states], BLANK)))


def _score_path(scores: Iterable[Scores], path: Integers) -> tuple[Floats, Floats]:
    """Return the cost and the log probability of each frame's token in `path`."""
    costs = np.empty(len(path), np.float32)
    log_probs = np.empty(len(path), np.float32)
    start = 0
    for part in scores:
        span = slice(start, start + len(part.tokens))
        wildcard = part.costs[:, -1].clip(*_WILDCARD_COSTS)
        exact = part.min_cost(part.tokens == path[span, None])
        costs[span] = np.where(path[span] == UNKNOWN, wildcard, exact)
        log_probs[span] = part.log_probs[:, 0] - costs[span]
        start = span.stop
    return costs, log_probs


def _costs_by_label(
    scores: Iterable[Scores], gap: int, looseness: DeviationCosts | None
) -> Iterator[Floats]:
    """Yield each frame's cost by label, with a row before and after that allows only a gap."""
    outside = np.where(np.arange(gap + 1) == gap, 0.0, np.inf)
    yield outside
    pauses = np.array(looseness.pauses if looseness else (), np.int64)
    start = 0
    for block in (block for part in scores for block in part.blocks()):
        rows = np.full((len(block.tokens), gap + 1), MAX_FRAME_COST)
        np.put_along_axis(rows, block.tokens, block.costs, axis=1)
        rows[:, UNKNOWN] = rows[:, BLANK].clip(*_WILDCARD_COSTS)
        rows[:, gap] = rows[:, BLANK]
        if looseness:
            rows[:, gap] = rows[:, gap].clip(max=looseness.other_speech)
            rows[:, BLANK] += looseness.waiting
            low, high = pauses.searchsorted([start, start + len(rows)])
            rows[pauses[low:high] - start, :gap] += looseness.pausing
        start += len(rows)
        yield from rows
    yield outside


def _search(
    rows: Iterator[Floats], labels: Integers, gaps: Integers, band: Band, skips: Floats | None
) -> Spool[NDArray[np.int8]] | None:
    """Run Viterbi, and return the best move into each state of the band, by block of frames.

    `skips` is the cumulative cost of skipping to each gap. The result is None if there is no path.
    """
    may_jump = (np.arange(len(labels)) % 2 == 1) & (labels != np.roll(labels, 2))
    barriers = np.where(may_jump, 0.0, np.inf)
    totals = np.full(2 + len(labels), np.inf)  # The cost of state s is at s + 2.
    totals[2] = 0.0
    moves = Spool[NDArray[np.int8]]()
    previous_low = 0
    for start in range(0, len(band.low), _BLOCK_FRAMES):
        edges = np.column_stack([side[start : start + _BLOCK_FRAMES] for side in band])
        limits = np.hstack([edges, gaps.searchsorted(edges)]).tolist()
        block = []
        for (low, high, first_gap, last_gap), row in zip(limits, rows, strict=False):
            stay = totals[low + 2 : high + 2]
            step = totals[low + 1 : high + 1]
            jump = totals[low:high] + barriers[low:high]
            move = (step < stay).astype(np.int8)
            best = np.minimum(stay, step)
            move[jump < best] = 2
            best = np.minimum(best, jump) + row[labels[low:high]]
            if skips is not None:
                places = gaps[first_gap:last_gap] - low
                skip_costs = skips[first_gap:last_gap]
                net_costs = best[places] - skip_costs
                cheapest = np.minimum.accumulate(net_costs)
                move[places[cheapest < net_costs]] = _SKIPPED
                best[places] = cheapest + skip_costs
            totals[previous_low + 2 : low + 2] = np.inf
            totals[low + 2 : high + 2] = best
            previous_low = low
            block.append(move)
        moves.append(np.concatenate(block))
    return moves if totals[-1] < np.inf else None


def _trace_back(moves: Spool[NDArray[np.int8]], gaps: Integers, band: Band) -> Integers:
    """Return the state of each frame on the best path."""
    frame = len(band.low)
    states = np.empty(frame, np.int64)
    state = int(gaps[-1])
    for block in reversed(moves):
        offset = len(block)
        while offset:
            frame -= 1
            low = int(band.low[frame])
            offset -= int(band.high[frame]) - low
            while block[offset + state - low] == _SKIPPED:
                state = int(gaps[gaps.searchsorted(state) - 1])
            states[frame] = state
            state -= int(block[offset + state - low])
    return states
