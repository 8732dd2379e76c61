"""Greedy and beam search for a transducer that has an LSTM, and perhaps durations.

The frames are 80 ms long, so unlike a conformer's searches these allow several tokens in one.
"""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from asr_core.decoding.beam import select_choices
from asr_core.decoding.candidates import Candidate, Emission, Weights
from asr_core.decoding.prefixes import Prefix, Prefixes, log_add, rank_candidates
from asr_core.errors import require
from asr_core.models.encoders.transducer.network import Frames, Network, State
from asr_core.models.interfaces import Search, SearchContext
from asr_core.tokenizer import BLANK, Tokenizer

_MARGIN = 16.0  # A hypothesis that is so many nats behind one that has come as far is dropped.
_DURATION_MARGIN = 4.0  # A duration that is so many nats less likely than the best is not tried.


def build_search(network: Network, context: SearchContext) -> Search:
    """Return the search that `context` asks for, or refuse one that needs another head."""
    config = context.config
    is_known = config.method in ("greedy", "modified_beam")
    require(is_known, "decode.method", config.method, "greedy or modified_beam for this transducer")
    hotwords = context.hotwords
    words = context.language.words(hotwords.words if hotwords else ())
    prefixes = Prefixes(context.tokenizer, words, hotwords)

    def search(frames: Frames, weights: Sequence[Weights]) -> list[list[Candidate]]:
        if config.is_greedy:
            found = [[best] for best in greedy_search(network, frames, context.tokenizer)]
        else:
            rows = zip(frames.hidden, frames.lengths.tolist(), strict=True)
            found = [
                _Beam(network, prefixes, config.beam, weights[0], x[:n]).search() for x, n in rows
            ]
        # The model may write capitals and punctuation. It is scored by the references' rules.
        normalize = context.text.normalize
        return [[each._replace(text=str(normalize(each.text))) for each in row] for row in found]

    return search


def greedy_search(network: Network, frames: Frames, tokenizer: Tokenizer) -> list[Candidate]:
    """Take the likeliest token and duration at each step, for a whole batch at once."""
    device = frames.hidden.device
    lengths = frames.lengths.to(device)
    rows = torch.arange(len(lengths), device=device)
    durations = torch.tensor(network.durations, device=device)
    times = torch.zeros_like(lengths)
    tokens_in_frame = torch.zeros_like(lengths)
    predictions, state = network.predict(torch.full_like(rows, BLANK)[:, None])
    steps = []
    while (is_active := times < lengths).any():
        current = frames.hidden[rows, times.clamp(max=frames.hidden.size(1) - 1)]
        logits, duration_logits = network.join(current, predictions[:, 0])
        log_probs, tokens = logits.float().log_softmax(1).max(1)
        emits = is_active & (tokens != BLANK)
        advance = torch.zeros_like(times)
        if duration_logits is not None:
            advance = durations[duration_logits.argmax(1)]
        must_advance = ~emits | (tokens_in_frame + 1 >= network.max_tokens_per_frame)
        advance = torch.maximum(advance, must_advance.long())
        step = [tokens.where(emits, BLANK), times, log_probs, advance]
        steps.append(torch.stack([each.double() for each in step], 1))
        tokens_in_frame = torch.where(advance > 0, 0, tokens_in_frame + 1)
        times = times + advance
        if emits.any():
            new_predictions, (hidden, cell) = network.predict(tokens[:, None], state)
            predictions = new_predictions.where(emits[:, None, None], predictions)
            state = hidden.where(emits[:, None], state[0]), cell.where(emits[:, None], state[1])
    paths = torch.stack(steps, 1).tolist() if steps else [[] for _ in lengths]
    return [_to_candidate(path, tokenizer) for path in paths]


def _to_candidate(steps: list[list[float]], tokenizer: Tokenizer) -> Candidate:
    """Collect the tokens that stand for text from greedy steps of (token, frame, score, frames)."""
    spoken = [step for step in steps if tokenizer.surfaces[int(step[0])]]
    tokens = tuple(int(token) for token, *_ in spoken)
    emissions = tuple(Emission(int(frame), x, max(1, int(span))) for _, frame, x, span in spoken)
    score = sum(each.log_prob for each in emissions)
    return Candidate(tokenizer.decode(tokens), score, tokens=tokens, emissions=emissions)


class _Hypothesis(NamedTuple):
    prefix: Prefix
    score: float  # acoustic, summed over the alignments that have led here
    emissions: tuple[Emission, ...]

    @property
    def rank(self) -> float:
        return self.score + self.prefix.bias


class _Beam:
    """The beam search through one utterance's `frames` (time, dim).

    A hypothesis waits for the frame that its last duration has led to. So the `size` best are only
    chosen among those that have covered the same audio.
    """

    def __init__(
        self, network: Network, prefixes: Prefixes, size: int, weights: Weights, frames: Tensor
    ) -> None:
        self._network = network
        self._prefixes = prefixes
        self._size = size
        self._weights = weights
        self._frames = frames
        self._waiting: dict[int, dict[Prefix, _Hypothesis]] = defaultdict(dict)
        self._predicted: dict[Prefix, tuple[Tensor, State]] = {}

    def search(self) -> list[Candidate]:
        """Return the candidates, best first."""
        root = self._prefixes.empty()
        start = torch.tensor([[BLANK]], device=self._frames.device)
        self._predicted[root] = self._network.predict(start)
        self._add(0, _Hypothesis(root, 0.0, ()))
        for time in range(len(self._frames)):
            for left in reversed(range(self._network.max_tokens_per_frame)):
                hypotheses = self._take(time)
                if not hypotheses:
                    break
                self._expand(hypotheses, time, may_stay=left > 0)
            self._forget_predictions()
        ended = self._take(len(self._frames))
        found = self._prefixes.candidates((each.prefix, each.score) for each in ended)
        timed = [
            candidate._replace(emissions=hypothesis.emissions[: len(candidate.tokens)])
            for candidate, hypothesis in zip(found, ended, strict=True)
        ]
        return rank_candidates(timed, self._weights)

    def _take(self, time: int) -> list[_Hypothesis]:
        """Remove the hypotheses that wait for the frame `time`, and return the best of them."""
        ranks = [each.rank for waiting in self._waiting.values() for each in waiting.values()]
        limit = max(ranks, default=0.0) - _MARGIN
        near = [each for each in self._waiting.pop(time, {}).values() if each.rank >= limit]
        return heapq.nlargest(self._size, near, lambda each: each.rank)

    def _add(self, time: int, new: _Hypothesis) -> None:
        waiting = self._waiting[min(time, len(self._frames))]
        same = waiting.get(new.prefix)
        if same:
            better = new if new.score > same.score else same
            new = better._replace(score=log_add(new.score, same.score))
        waiting[new.prefix] = new

    def _expand(self, hypotheses: list[_Hypothesis], time: int, *, may_stay: bool) -> None:
        predictions = self._predict([each.prefix for each in hypotheses])
        logits, duration_logits = self._network.join(self._frames[time], predictions)
        choices = select_choices(logits.float().log_softmax(1), self._size + 1)
        durations = self._likely_durations(duration_logits, len(hypotheses))
        for old, tokens, spans in zip(hypotheses, choices, durations, strict=True):
            for token, log_prob in tokens:
                if token == BLANK:
                    for span, span_score in spans:
                        score = old.score + log_prob + span_score
                        self._add(time + max(1, span), old._replace(score=score))
                    continue
                if not self._prefixes.surfaces[token]:
                    continue
                prefix = self._prefixes.child(old.prefix, token, self._weights)
                if prefix is None:
                    continue
                for span, span_score in spans:
                    emissions = (*old.emissions, Emission(time, log_prob, max(1, span)))
                    new = _Hypothesis(prefix, old.score + log_prob + span_score, emissions)
                    self._add(time + (span if may_stay else max(1, span)), new)

    def _likely_durations(self, logits: Tensor | None, count: int) -> list[list[tuple[int, float]]]:
        """Return for each of `count` hypotheses the durations to try, with their scores."""
        if logits is None:
            return [[(0, 0.0)]] * count
        return [
            [
                (duration, score)
                for duration, score in zip(self._network.durations, row, strict=True)
                if score >= max(row) - _DURATION_MARGIN
            ]
            for row in logits.float().log_softmax(1).tolist()
        ]

    def _predict(self, prefixes: list[Prefix]) -> Tensor:
        """Return the prediction network's (count, dim), which is computed for new prefixes."""
        new = [prefix for prefix in prefixes if prefix not in self._predicted]
        if new:
            hiddens, cells = zip(*(self._predicted[x.parent or x][1] for x in new), strict=True)
            tokens = torch.tensor([[prefix.token] for prefix in new], device=self._frames.device)
            state = torch.cat(hiddens, 1), torch.cat(cells, 1)
            outputs, (hidden, cell) = self._network.predict(tokens, state)
            parts = zip(new, outputs.split(1), hidden.split(1, 1), cell.split(1, 1), strict=True)
            self._predicted |= {prefix: (x, (h, c)) for prefix, x, h, c in parts}
        return torch.cat([self._predicted[prefix][0] for prefix in prefixes])[:, 0]

    def _forget_predictions(self) -> None:
        """Keep only the LSTM's states that a waiting hypothesis has, or will be computed from."""
        alive = {prefix for waiting in self._waiting.values() for prefix in waiting}
        needed = alive | {prefix.parent for prefix in alive}
        self._predicted = {key: x for key, x in self._predicted.items() if key in needed}
