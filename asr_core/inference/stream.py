"""Recognising audio as it comes, piece by piece."""

from collections.abc import Sequence
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike

from asr_core.audio import Samples
from asr_core.data.features import FeatureExtractor
from asr_core.decoding import transducer
from asr_core.decoding.beam import Beam, choices_of
from asr_core.decoding.candidates import Emission
from asr_core.decoding.hotwords import Hotwords
from asr_core.decoding.language import Language
from asr_core.decoding.prefixes import Prefixes
from asr_core.decoding.search import beam_method, head_for
from asr_core.errors import Refused
from asr_core.inference.arrays import as_channels, whole_rate
from asr_core.inference.hearing import EncoderStream, FeatureStream, check_streams
from asr_core.inference.words import Word, drawn_out, emitted, spellings, text_of
from asr_core.layers import Chunks, Encoding, SpeechModel, Transducer
from asr_core.layers.streaming import FRAME_MS, chunking_of
from asr_core.tokenizer import WORD_START

_FIRST_FRAME_SECONDS = 0.015  # a frame's features begin so much later than its number says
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


class Streams:
    """What the streams of one recogniser share."""

    def __init__(
        self,
        model: SpeechModel,
        extractor: FeatureExtractor,
        language: Language,
        hotwords: Hotwords,
    ) -> None:
        self._model, self._extractor = model, extractor
        self._language, self._hotwords = language, hotwords

    def open(self, rate: int) -> "Stream":
        rate = whole_rate(rate)
        config, head = self._language.config, head_for(self._model, self._language.config.method)
        if config.method in ("attention_rescoring", "hlg"):
            raise Refused(f"{config.method} cannot stream. Use {beam_method(self._model)}.")
        encoder = EncoderStream(self._model, self._chunks)
        size, context = 1 if config.is_greedy else config.beam, head.decoder.start if head else ()
        beam = Beam(self._prefixes, size, config.search_weights, context, merges_repeats=not head)
        features, surfaces = FeatureStream(self._extractor, rate), self._language.tokenizer.surfaces
        return Stream(rate, features, encoder, head, beam, surfaces)

    @cached_property
    def _chunks(self) -> Chunks:
        chunking = chunking_of(self._model)
        chunks = chunking.chosen or chunking.of(min(chunking.chunk_ms))
        check_streams(self._model, self._extractor.config, chunks)
        return chunks

    @cached_property
    def _prefixes(self) -> Prefixes:
        words = self._language.words(self._hotwords.words)
        return Prefixes(self._language.tokenizer, words, self._hotwords)


class Stream:
    """`Recognizer.stream` makes one. Its state is bounded, so it is for the caller to keep words.

    How the audio is cut into pieces changes neither the words nor their times.
    """

    def __init__(
        self,
        rate: int,
        features: FeatureStream,
        encoder: EncoderStream,
        head: Transducer | None,
        beam: Beam,
        surfaces: list[str],
    ) -> None:
        self._rate, self._features, self._encoder = rate, features, encoder
        self._head, self._beam, self._surfaces = head, beam, surfaces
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
        for encoding in self._encoder(self._features(samples, is_last), is_last):
            self._search(encoding)
            settled += self._settle()
        return settled

    def _search(self, encoding: Encoding) -> None:
        beam = self._beam
        if self._head:
            transducer.advance(self._head, encoding, [beam])
            return
        for choices in choices_of(encoding.log_probs[0], beam.size + 1):
            beam.advance([choices] * len(beam.hypotheses))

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
        words = emitted(spellings(surfaces), emissions, _time)
        if words and not (self._is_apart or surfaces[0].startswith(WORD_START)):
            words[0] = words[0]._replace(spaced=False)
        later = emissions[len(surfaces) : len(surfaces) + 1]
        return drawn_out(words, _time(later[0].frame) if later else self.seconds)


def _time(frame: int) -> float:
    return _FIRST_FRAME_SECONDS + frame * FRAME_MS / 1000
