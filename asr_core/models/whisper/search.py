"""Whisper's search: a window at a time under the guards, and long-form decoding beyond one."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from asr_core.decoding.candidates import Candidate, Emission, Weights
from asr_core.features.config import FRAMES_PER_SECOND
from asr_core.layers.probing import PROBE_STEP
from asr_core.models.interfaces import SearchContext
from asr_core.models.whisper import network
from asr_core.models.whisper.codec import WhisperCodec
from asr_core.models.whisper.config import check_search
from asr_core.models.whisper.decoding import Hypothesis, Request, WindowDecoder
from asr_core.models.whisper.features import STRIDE
from asr_core.models.whisper.guards import guard, is_steady
from asr_core.models.whisper.rules import TokenRules
from asr_core.models.whisper.word_times import read_attention, time_tokens
from asr_core.tokenizer import FIRST_PIECE

# More tokens than these are a loop, even in a script that is spelt in bytes.
_TOKENS_PER_SECOND = 50
_SPARE_TOKENS = 20
_MAX_TRUSTED_TEMPERATURE = 0.5  # Text that was drawn at a higher one does not prompt what follows.


class Encoded(NamedTuple):
    """What `Whisper.forward` returns for a batch."""

    hidden: Tensor  # (batch, frames, channels), of each row's first window
    features: Tensor  # (batch, time, bins), from which any further windows are encoded
    lengths: list[int]  # in feature frames
    languages: list[str | None]


class _Model(Protocol):
    whisper: Any  # transformers' model
    current_step: int

    @property
    def generation(self) -> dict[str, Any]: ...


@dataclass
class _Text:
    """The text of an utterance so far, as ids of the model."""

    tokens: list[int] = field(default_factory=list)
    log_prob: float = 0.0
    emissions: list[Emission] = field(default_factory=list)


def rows_at_once(device: torch.device) -> int:
    """Return how many windows are run together on `device`. Each takes the memory of 30 s."""
    return 8 if device.type == "cpu" else 64


class WhisperSearch:
    """A `Search` that gives one candidate for each utterance, in the form of the references.

    Args:
        model: The model, whose settings of generation change once it is trained.
        context: The method, the tokenizer, the text rules with the language, and the hotwords.
    """

    def __init__(self, model: _Model, context: SearchContext) -> None:
        check_search(context.config)
        assert isinstance(context.tokenizer, WhisperCodec)
        self._model = model
        self._whisper = whisper = model.whisper
        self._context = context
        self._codec = context.tokenizer
        self._window = STRIDE * whisper.config.max_source_positions  # in feature frames
        self._positions = whisper.config.max_target_positions
        self._codec.choose_language(None, context.text.language)  # It refuses an unknown one.

    def __call__(self, output: Encoded, weights: Sequence[Weights]) -> list[list[Candidate]]:
        """Search the batch of `output`. There is no other score, so the `weights` play no part."""
        device = output.hidden.device
        size = self._whisper.config.vocab_size
        rules = TokenRules(self._codec, self._model.generation, size, device)
        decoder = WindowDecoder(self._whisper, self._codec, rules)
        texts = []
        for first in range(0, len(output.lengths), rows_at_once(device)):
            part = slice(first, first + rows_at_once(device))
            texts += self._search_rows(decoder, Encoded._make(each[part] for each in output))
        return [[self._to_candidate(*each)] for each in zip(texts, output.languages, strict=True)]

    def _search_rows(self, decoder: WindowDecoder, rows: Encoded) -> list[_Text]:
        default = self._context.text.language
        languages = [self._codec.choose_language(own, default) for own in rows.languages]
        if self._codec.is_multilingual and None in languages:
            detected = decoder.detect_languages(rows.hidden)
            languages = [given or found for given, found in zip(languages, detected, strict=True)]
        texts = [_Text() for _ in languages]
        short = [
            row
            for row, length in enumerate(rows.lengths)
            if length <= self._window and not is_steady(rows.features[row, :length])
        ]
        requests = [
            self._request(self._codec.prefix(languages[row], timestamps=False), rows.lengths[row])
            for row in short
        ]
        found = self._decode(decoder, rows.hidden[short], requests) if short else []
        long = [row for row, length in enumerate(rows.lengths) if length > self._window]
        for row, hypothesis in zip(short, found, strict=True):
            if hypothesis and hypothesis.overflows:
                long.append(row)
            elif hypothesis:
                hidden = rows.hidden[row : row + 1]
                self._add(texts[row], hypothesis, hidden, languages[row], 0, rows.lengths[row])
        for row in long:
            features = rows.features[row, : rows.lengths[row]]
            texts[row] = self._decode_long(decoder, features, languages[row])
        return texts

    def _decode_long(self, decoder: WindowDecoder, features: Tensor, language: int | None) -> _Text:
        """Decode window after window, each from the end of the last segment that was finished."""
        codec = self._codec
        text = _Text()
        earlier: list[int] = []
        start = 0
        size = self._window
        while start < len(features):
            window = features[None, start : start + size]
            length = window.size(1)
            if is_steady(window[0]):
                start += length
                continue
            lengths = torch.tensor([length]).to(window.device)
            hidden = network.encode(self._whisper.model.encoder, window, lengths, 0 * lengths)
            prompt = [codec.earlier, *earlier[1 - self._positions // 2 :]] if earlier else []
            prompt += codec.prefix(language, timestamps=True)
            (hypothesis,) = self._decode(decoder, hidden, [self._request(prompt, length)])
            if hypothesis:
                count, end = _find_finished(hypothesis, codec.first_time)
                if hypothesis.overflows and end is None:  # Not even one segment has had room.
                    size = size if earlier else length // 2
                    earlier = []
                    continue
                del hypothesis.tokens[count:]
                length = min(length, STRIDE * end) if end else length
                self._add(text, hypothesis, hidden, language, start, length)
                is_trusted = hypothesis.temperature <= _MAX_TRUSTED_TEMPERATURE
                earlier = earlier + hypothesis.tokens if is_trusted else []
            start += length
        return text

    def _request(self, prompt: list[int], length: int) -> Request:
        plausible = _SPARE_TOKENS + _TOKENS_PER_SECOND * length // FRAMES_PER_SECOND
        room = self._positions - len(prompt)
        may_overflow = room < plausible and length > FRAMES_PER_SECOND
        return Request(prompt, min(plausible, room), may_overflow)

    def _decode(
        self, decoder: WindowDecoder, hidden: Tensor, requests: list[Request]
    ) -> list[Hypothesis | None]:
        """Return the hypothesis of each window, or None for one without speech."""
        config = self._context.config
        windows = list(zip(hidden.split(1), requests, strict=True))
        if config.is_greedy:
            found = decoder.sample(hidden, requests)
        else:
            hotwords = self._context.hotwords
            found = [decoder.beam_search(*each, config.beam, hotwords) for each in windows]

        if self._model.current_step == PROBE_STEP:  # Retries would take no more memory.
            return [*found]

        def sample(row: Tensor, request: Request, temperature: float) -> Hypothesis:
            return decoder.sample(row, [request], temperature)[0]

        return [
            guard(first, partial(sample, row, request), self._codec, request.may_overflow)
            for first, (row, request) in zip(found, windows, strict=True)
        ]

    def _add(
        self,
        text: _Text,
        hypothesis: Hypothesis,
        hidden: Tensor,
        language: int | None,
        start: int,
        length: int,
    ) -> None:
        """Add the words of a window, which lie within `length` feature frames from `start`."""
        places = [n for n, token in enumerate(hypothesis.tokens) if token < self._codec.end]
        tokens = [hypothesis.tokens[place] for place in places]
        text.tokens += tokens
        text.log_prob += sum(hypothesis.log_probs)
        if not (tokens and self._context.needs_times):
            return
        prefix = self._codec.prefix(language, timestamps=False)
        heads = self._model.generation["alignment_heads"]
        frames = max(1, length // STRIDE)
        attention = read_attention(
            self._whisper.model.decoder, heads, hidden, prefix + tokens, frames
        )
        spans = time_tokens(attention[:, len(prefix) - 1 :])
        for place, (first, count) in zip(places, spans, strict=True):
            emission = Emission(start // STRIDE + first, hypothesis.log_probs[place], count)
            text.emissions.append(emission)

    def _to_candidate(self, text: _Text, language: str | None) -> Candidate:
        tokens = tuple(token + FIRST_PIECE for token in text.tokens)
        written = str(self._context.text.normalize(self._codec.decode(tokens), language))
        return Candidate(written, text.log_prob, tokens=tokens, emissions=tuple(text.emissions))


def _find_finished(hypothesis: Hypothesis, first_time: int) -> tuple[int, int | None]:
    """Return how many tokens of a window's `hypothesis` to keep, and the frame from which to go on.

    That frame is None if the whole window is done. Two timestamps in a row close a segment and
    open the next, so an output that does not end by closing one is cut at the last such pair.
    """
    tokens = hypothesis.tokens
    is_time = [token >= first_time for token in tokens]
    pairs = [place for place, both in enumerate(pairwise(is_time)) if all(both)]
    if not pairs or (is_time[-2:] == [False, True] and not hypothesis.overflows):
        return len(tokens), None
    return pairs[-1] + 1, tokens[pairs[-1]] - first_time
