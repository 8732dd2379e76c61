"""Choosing, of the wordings that a reference and a hypothesis allow, those that agree best."""

import re
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from asr_core.scoring.alignment import Transcript
from asr_core.scoring.best_path import best_path
from asr_core.scoring.joining import Utterance
from asr_core.scoring.network import Network, Token
from asr_core.scoring.normalizing import Normalizer
from asr_core.scoring.rates import Rate
from asr_core.scoring.wording import Wording
from asr_core.text import markers

_MISSING = "no line in the hypotheses"
_UNKNOWN_WORD = "<unk>"  # In a hypothesis it is a wrong word, and no marker.
_OPTIONAL_WORD = re.compile(r"(?<!\S)\((\S+)\)(?!\S)")


@dataclass
class TranscriptBuilder:
    """A converter from an utterance to a normalised transcript for each system.

    The notation is read first, and each stretch of text is normalised by itself. So no normaliser
    can take braces or the parentheses of an optional word for punctuation.

    Attributes:
        rate: The rate in whose units alternatives are chosen.
        normalizer: The rules for both sides.
        has_optional_words: Whether a word in parentheses may be left out, as with sclite's `-D`.
        removes_markers: Whether markers such as `[noise]` are removed from both sides.
    """

    rate: Rate
    normalizer: Normalizer
    has_optional_words: bool = False
    removes_markers: bool = False

    def transcripts(self, utterance: Utterance) -> list[Transcript]:
        """Return the transcript of `utterance` for each system, in their order."""
        return [self._build_transcript(utterance, each) for each in utterance.hypotheses]

    def _build_transcript(self, utterance: Utterance, hypothesis: Wording | None) -> Transcript:
        normalize = partial(self.normalizer, language=utterance.language)
        problem = _MISSING if hypothesis is None else None
        reference = utterance.reference
        hypothesis = hypothesis or []
        if self.removes_markers:
            reference = _remove_markers(reference)
            hypothesis = _remove_markers(hypothesis, keep=(_UNKNOWN_WORD,))
        ref = self._only_text(reference)
        hyp = self._only_text(hypothesis)
        if ref is not None and hyp is not None:
            return Transcript(
                utterance.id, normalize(ref), normalize(hyp), problem, utterance.speaker
            )
        tokenize = partial(self._tokenize, normalize)
        pairs = best_path(Network(reference, tokenize), Network(hypothesis, tokenize))
        ref = _join_tokens(token for token, _ in pairs)
        hyp = _join_tokens(token for _, token in pairs)
        alignment = [(first.text, second.text) for first, second in pairs]
        return Transcript(utterance.id, ref, hyp, problem, utterance.speaker, alignment)

    def _only_text(self, wording: Wording) -> str | None:
        """Return the text of a wording that leaves nothing to choose, and else None."""
        if not wording:
            return ""
        text = wording[0]
        if wording[1:] or not isinstance(text, str):
            return None
        return None if self.has_optional_words and _OPTIONAL_WORD.search(text) else text

    def _tokenize(self, normalize: Callable[[str], str], text: str) -> Iterator[Token]:
        stretches = _OPTIONAL_WORD.split(text) if self.has_optional_words else [text]
        for number, stretch in enumerate(stretches):
            for word in normalize(stretch).split():
                for place, unit in enumerate(self.rate.split(word)):
                    yield Token(unit, starts_a_word=place == 0, is_optional=number % 2 == 1)


def _remove_markers(wording: Wording, keep: Container[str] = ()) -> Wording:
    return [
        markers.remove(markers.strip_html(part), keep=keep) if isinstance(part, str) else part
        for part in wording
    ]


def _join_tokens(tokens: Iterable[Token]) -> str:
    parts = (f" {each.text}" if each.starts_a_word else each.text for each in tokens if each.text)
    return "".join(parts).lstrip()
