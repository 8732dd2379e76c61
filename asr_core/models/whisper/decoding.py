"""Greedy search, sampling and beam search over one window."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from asr_core.decoding.hotwords import NO_MATCH, Hotwords, Match
from asr_core.models.whisper.codec import WhisperCodec
from asr_core.models.whisper.network import IncrementalDecoder
from asr_core.models.whisper.rules import TokenRules
from asr_core.tokenizer import FIRST_PIECE

_CANDIDATES_WITH_HOTWORDS = 50  # A bonus does not lift a token that ranks lower into the beam.
_MAX_BYTES_PER_CHARACTER = 4


class Request(NamedTuple):
    """What to decode for one window."""

    prompt: list[int]  # any earlier text, and the prefix
    max_tokens: int
    may_overflow: bool = False  # The decoder's size sets that limit, and speech may exceed it.


@dataclass
class Hypothesis:
    """The tokens of a window after its prompt, as ids of the model and without the end token."""

    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)  # also of the end token, if it has come
    no_speech: float = 0.0  # the probability that the window has none
    temperature: float = 0.0
    bonus: float = 0.0  # for its hotwords
    overflows: bool = False  # The guards have found it sound, but too long for the decoder.

    @property
    def has_ended(self) -> bool:
        """False if it was cut off at its limit of tokens."""
        return len(self.log_probs) > len(self.tokens)

    @property
    def mean_score(self) -> float:
        """The mean log probability of its tokens, with their share of the bonus."""
        return (sum(self.log_probs) + self.bonus) / len(self.log_probs)


class _Branch(NamedTuple):
    """A hypothesis within a beam."""

    tokens: list[int]
    log_probs: list[float]
    match: Match
    score: float  # the sum of `log_probs`, with the bonus for hotwords
    parent: int  # its place in the beam before its last token

    @property
    def has_ended(self) -> bool:
        return len(self.log_probs) > len(self.tokens)


@dataclass
class WindowDecoder:
    """The searches over windows that have been encoded."""

    whisper: Any  # transformers' model
    codec: WhisperCodec
    rules: TokenRules

    def detect_languages(self, hidden: Tensor) -> list[int]:
        """Return the token of the likeliest language for each window of the encoder's `hidden`."""
        decoder = IncrementalDecoder.start(self.whisper.model.decoder, hidden)
        output = decoder.advance(torch.full((len(hidden), 1), self.codec.start).to(hidden.device))
        languages = torch.tensor(list(self.codec.languages.values()))
        return languages[self._logits(output[:, 0]).cpu()[:, languages].argmax(1)].tolist()

    def sample(
        self, hidden: Tensor, requests: Sequence[Request], temperature: float = 0.0
    ) -> list[Hypothesis]:
        """Draw a hypothesis for each window, which is the same in any batch and at any time.

        Args:
            hidden: The encoder's output for the windows.
            requests: One for each. Their prompts differ in the language at most.
            temperature: With 0 this is greedy search.
        """
        decoder, logits, no_speech = self._start(hidden, [each.prompt for each in requests])
        timestamps = requests[0].prompt[-1] != self.codec.no_times
        hypotheses = [Hypothesis(no_speech=x, temperature=temperature) for x in no_speech]
        growing = list(zip(hypotheses, requests, strict=True))
        draw = random.Random(temperature).random
        while True:
            log_probs = self.rules.apply(logits, [each.tokens for each, _ in growing], timestamps)
            chosen = _choose(log_probs, temperature, draw())
            results = torch.cat([chosen.to(log_probs.dtype), log_probs.gather(1, chosen)], 1)
            rows = []
            for row, (token, log_prob) in enumerate(results.tolist()):
                hypothesis, request = growing[row]
                hypothesis.log_probs.append(log_prob)
                if token != self.codec.end:
                    hypothesis.tokens.append(int(token))
                    if len(hypothesis.tokens) < request.max_tokens:
                        rows.append(row)
            if not rows:
                return hypotheses
            if len(rows) < len(growing):
                growing = [growing[row] for row in rows]
                kept = torch.tensor(rows).to(hidden.device, non_blocking=True)
                decoder.keep(kept)
                chosen = chosen[kept]
            logits = self._logits(decoder.advance(chosen)[:, 0])

    def beam_search(
        self, hidden: Tensor, request: Request, size: int, hotwords: Hotwords | None
    ) -> Hypothesis:
        """Return the hypothesis with the best mean score that a beam finds for one window.

        Args:
            hidden: The encoder's output, with one row.
            request: The prompt and the limit of tokens.
            size: The number of hypotheses that are kept.
            hotwords: The phrases to favour, if any.
        """
        decoder, logits, (no_speech,) = self._start(hidden, [request.prompt])
        timestamps = request.prompt[-1] != self.codec.no_times
        count = max(size + 1, _CANDIDATES_WITH_HOTWORDS if hotwords else 0)
        beam = [_Branch([], [], NO_MATCH, 0.0, 0)]
        ended: list[_Branch] = []
        for _ in range(request.max_tokens):
            log_probs = self.rules.apply(logits, [each.tokens for each in beam], timestamps)
            values, tokens = log_probs.topk(min(count, log_probs.size(1)))
            candidates = torch.stack([tokens.to(values.dtype), values], 2).tolist()
            branches = [
                self._extend(beam[row], row, int(token), log_prob, hotwords)
                for row, own in enumerate(candidates)
                for token, log_prob in own
                if log_prob > -torch.inf
            ]
            branches.sort(key=lambda branch: -branch.score)
            ended += [branch for branch in branches[:size] if branch.has_ended]
            beam = [branch for branch in branches if not branch.has_ended][:size]
            if not beam or (ended and max(map(_mean_score, ended)) >= _mean_score(beam[0])):
                break
            step = torch.tensor([(each.parent, each.tokens[-1]) for each in beam])
            step = step.to(hidden.device, non_blocking=True)
            decoder.keep(step[:, 0])
            logits = self._logits(decoder.advance(step[:, 1:])[:, 0])
        best = max(ended + beam, key=_mean_score)
        return Hypothesis(best.tokens, best.log_probs, no_speech, bonus=best.match.earned)

    def _extend(
        self, branch: _Branch, row: int, token: int, log_prob: float, hotwords: Hotwords | None
    ) -> _Branch:
        is_end = token == self.codec.end
        tokens = branch.tokens if is_end else [*branch.tokens, token]
        match = branch.match
        score = branch.score + log_prob
        if hotwords:
            added = " "
            if token < self.codec.end:
                recent = [x for x in tokens[-_MAX_BYTES_PER_CHARACTER:] if x < self.codec.end]
                added = self.codec.surfaces_of([x + FIRST_PIECE for x in recent])[-1]
            match = hotwords.advance_by_text(match, added)
            if is_end:
                match = match._replace(pending=0.0)
            score += hotwords.lookahead(match) - hotwords.lookahead(branch.match)
        return _Branch(tokens, [*branch.log_probs, log_prob], match, score, row)

    def _start(
        self, hidden: Tensor, prompts: list[list[int]]
    ) -> tuple[IncrementalDecoder, Tensor, list[float]]:
        """Run `prompts`. Return the decoder, the next logits, and each chance of no speech."""
        decoder = IncrementalDecoder.start(self.whisper.model.decoder, hidden)
        output = decoder.advance(torch.tensor(prompts).to(hidden.device, non_blocking=True))
        start = prompts[0].index(self.codec.start)
        logits = self._logits(torch.stack([output[:, start], output[:, -1]]))
        return decoder, logits[1], logits[0].softmax(1)[:, self.codec.no_speech].tolist()

    def _logits(self, output: Tensor) -> Tensor:
        return self.whisper.proj_out(output).float()


def _choose(log_probs: Tensor, temperature: float, uniform: float) -> Tensor:
    """Return a token for each row, as (rows, 1): the best, or the one at the quantile `uniform`."""
    if not temperature:
        return log_probs.argmax(1, keepdim=True)
    totals = (log_probs / temperature).softmax(1).cumsum(1)
    return (totals < (1 - uniform) * totals[:, -1:]).sum(1, keepdim=True)


def _mean_score(branch: _Branch) -> float:
    return branch.score / len(branch.log_probs)
