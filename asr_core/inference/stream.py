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
from asr_core.inference.words import Word, drawn_out, emitted, spellings, text_of, words_of
from asr_core.models.interfaces import StreamingSearch
from asr_core.tokenizer import WORD_START, Tokenizer

_PATIENCE_FRAMES = 50  # a beam may doubt a word for so long; and so long a silence ends a word
_LONGEST_WORD = 200  # in tokens
_BLOCK_SECONDS = 10


class Partial(NamedTuple):
    """What a piece has brought. Each word is `settled` once, and never changes after that."""

    settled: list[Word]
    pending: list[Word]  # the best guess at all that follows them

    @property
    def text(self) -> str:
        return text_of(self.settled + self.pending)


class Stream:
    """`Recognizer.stream` makes one. Its state is bounded, so it is for the caller to keep words.

    How the audio is cut into pieces changes neither the words nor their times.
    """

    def __init__(self, rate: int, search: StreamingSearch, tokenizer: Tokenizer) -> None:
        self._rate = rate
        self._search = search
        self._beam = search.beam
        self._tokenizer = tokenizer
        self._surfaces = tokenizer.surfaces
        self._samples, self._has_ended = 0, False
        self._is_apart = True  # whether a space comes after what has been settled

    @property
    def seconds(self) -> float:
        """Of the audio so far."""
        return self._samples / self._rate

    def feed(self, samples: ArrayLike) -> Partial:
        """`samples` are (time,) or (time, channels), and of any length."""
        # The plain mean: a polarity that is judged piece by piece would depend on the pieces.
        mixed = as_channels(samples, is_piece=True).mean(0, dtype=np.float32)
        size = _BLOCK_SECONDS * self._rate
        settled = [
            word for x in np.split(mixed, range(size, len(mixed), size)) for word in self._hear(x)
        ]
        best = self._beam.hypotheses[0]
        return Partial(settled, self._words(best.prefix.tokens, best.emissions))

    def finish(self) -> Partial:
        """The audio has ended, so all that is left is settled."""
        settled = self._hear(np.zeros(0, np.float32), is_last=True)
        best = self._beam.candidates()[0]
        return Partial(settled + self._words(best.tokens, best.emissions), [])

    @torch.no_grad()
    def _hear(self, samples: Samples, *, is_last: bool = False) -> list[Word]:
        if self._has_ended:
            raise Refused("This stream has been finished. Open another.")
        self._samples, self._has_ended = self._samples + len(samples), is_last
        settled = []
        for _ in self._search.advance(samples, is_last):
            settled += self._settle()
        return settled

    def _settle(self) -> list[Word]:
        """The whole words on which the beam agrees, or over which it has had time enough."""
        beam = self._beam
        best, emissions = beam.hypotheses[0].prefix.tokens, beam.hypotheses[0].emissions
        columns = zip(*(each.prefix.tokens for each in beam.hypotheses), strict=False)
        agreed = sum(1 for _ in takewhile(lambda tokens: len(set(tokens)) == 1, columns))
        old = sum(each.frame < beam.frames - _PATIENCE_FRAMES for each in emissions)
        starts = [word.first for word in spellings([self._surfaces[x] for x in best])]
        count = max((first for first in starts if first < agreed or first <= old), default=0)
        if old == len(best) or old - count > _LONGEST_WORD:
            count = old
        settled = self._words(best, emissions, count)
        if count:
            self._is_apart = self._surfaces[best[count - 1]].endswith(WORD_START)
            beam.settle(count)
        return settled

    def _words(
        self, tokens: Sequence[int], emissions: Sequence[Emission], count: int | None = None
    ) -> list[Word]:
        """Those of the first `count` tokens. The next token limits how long the last one lasts."""
        surfaces = [self._surfaces[token] for token in tokens[:count]]
        time_of = self._search.frame_start
        words = emitted(words_of(self._tokenizer, tokens[:count]), emissions, time_of)
        if words and not (self._is_apart or surfaces[0].startswith(WORD_START)):
            words[0] = words[0]._replace(spaced=False)
        later = emissions[len(surfaces) : len(surfaces) + 1]
        return drawn_out(words, time_of(later[0].frame) if later else self.seconds)
