"""Recognising audio as it comes, piece by piece."""

from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike

from asr_core.audio import Samples
from asr_core.decoding.candidates import Emission
from asr_core.errors import Refused
from asr_core.inference.arrays import as_channels
from asr_core.inference.words import (
    Word,
    extend_words,
    group_words,
    join_words,
    time_by_emissions,
)
from asr_core.models.interfaces import StreamingSearch
from asr_core.tokenizer import WORD_START, Tokenizer

# A token is settled after so many frames, even if the beam disagrees or no next word has begun.
_PATIENCE_FRAMES = 50
_MAX_WORD_TOKENS = 200
_BLOCK_SECONDS = 10


class Partial(NamedTuple):
    """The result of one piece of audio.

    Attributes:
        settled: The words that have become final. Each is given once, and never changes.
        pending: The best guess at the words after those, which a later piece may change.
    """

    settled: list[Word]
    pending: list[Word]

    @property
    def text(self) -> str:
        """The text of the settled and the pending words."""
        return join_words(self.settled + self.pending)


class Stream:
    """A streaming recognition in progress, as `Recognizer.stream` opens it.

    Its memory is bounded, so the caller must keep the settled words. How the audio is cut into
    pieces changes neither the words nor their times.
    """

    def __init__(self, rate: int, search: StreamingSearch, tokenizer: Tokenizer) -> None:
        self._rate = rate
        self._search = search
        self._beam = search.beam
        self._tokenizer = tokenizer
        self._surfaces = tokenizer.surfaces
        self._num_samples = 0
        self._has_ended = False
        self._settled_ends_in_space = True

    @property
    def seconds(self) -> float:
        """The duration of the audio that has been fed."""
        return self._num_samples / self._rate

    def feed(self, samples: ArrayLike) -> Partial:
        """Recognise the next piece of audio.

        Args:
            samples: (time,) or (time, channels), of any length.
        """
        # The channels are simply averaged: judging their polarity would depend on the pieces.
        mono = as_channels(samples, is_piece=True).mean(0, dtype=np.float32)
        block_size = _BLOCK_SECONDS * self._rate
        settled = []
        for block in np.split(mono, range(block_size, len(mono), block_size)):
            settled += self._advance(block)
        best = self._beam.hypotheses[0]
        return Partial(settled, self._timed_words(best.prefix.tokens, best.emissions))

    def finish(self) -> Partial:
        """End the audio, and return all remaining words as settled."""
        settled = self._advance(np.zeros(0, np.float32), is_last=True)
        best = self._beam.candidates()[0]
        return Partial(settled + self._timed_words(best.tokens, best.emissions), [])

    @torch.no_grad()
    def _advance(self, samples: Samples, *, is_last: bool = False) -> list[Word]:
        if self._has_ended:
            raise Refused("This stream has been finished. Open another.")
        self._num_samples = self._num_samples + len(samples)
        self._has_ended = is_last
        settled = []
        for _ in self._search.advance(samples, is_last):
            settled += self._settle()
        return settled

    def _settle(self) -> list[Word]:
        """Remove from the beam the complete words that it agrees on, or that are overdue."""
        beam = self._beam
        tokens = beam.hypotheses[0].prefix.tokens
        emissions = beam.hypotheses[0].emissions
        columns = zip(*(each.prefix.tokens for each in beam.hypotheses), strict=False)
        agreed = len(list(takewhile(lambda column: len(set(column)) == 1, columns)))
        overdue = sum(each.frame < beam.frames - _PATIENCE_FRAMES for each in emissions)
        starts = [word.first for word in group_words([self._surfaces[token] for token in tokens])]
        count = max((start for start in starts if start < agreed or start <= overdue), default=0)
        if overdue == len(tokens) or overdue - count > _MAX_WORD_TOKENS:
            count = overdue
        settled = self._timed_words(tokens, emissions, count)
        if count:
            self._settled_ends_in_space = self._surfaces[tokens[count - 1]].endswith(WORD_START)
            beam.settle(count)
        return settled

    def _timed_words(
        self, tokens: Sequence[int], emissions: Sequence[Emission], count: int | None = None
    ) -> list[Word]:
        """Return the words of the first `count` tokens. The next token ends the last word."""
        surfaces = [self._surfaces[token] for token in tokens[:count]]
        frame_start = self._search.frame_start
        words = time_by_emissions(self._tokenizer, tokens[:count], emissions, frame_start)
        if words and not (self._settled_ends_in_space or surfaces[0].startswith(WORD_START)):
            words[0] = words[0]._replace(spaced=False)
        if len(surfaces) < len(emissions):
            return extend_words(words, frame_start(emissions[len(surfaces)].frame))
        return extend_words(words, self.seconds)
