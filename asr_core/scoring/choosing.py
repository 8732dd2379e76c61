"""Choosing, of the wordings that a reference and a hypothesis allow, those that agree best."""

import re
from collections.abc import Callable, Iterable, Iterator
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
_UNKNOWN_WORD = "<unk>"  # in a hypothesis it is a wrong word, and no marker
_OPTIONAL_WORD = re.compile(r"(?<!\S)\((\S+)\)(?!\S)")


@dataclass
class Chooser:
    """Turns an utterance into a normalised transcript for each system.

    The notation is read first, and each stretch of text is normalised by itself. So no normaliser
    can take braces or the parentheses of an optional word for punctuation.
    """

    rate: Rate
    normalizer: Normalizer
    has_optional_words: bool = False
    removes_markers: bool = False

    def transcripts(self, utterance: Utterance) -> list[Transcript]:
        return [self._transcript(utterance, each) for each in utterance.hypotheses]

    def _transcript(self, utterance: Utterance, hypothesis: Wording | None) -> Transcript:
        normalize = partial(self.normalizer, language=utterance.language)
        problem = _MISSING if hypothesis is None else None
        sides = (utterance.reference, hypothesis or [])
        if self.removes_markers:
            sides = (_without_markers(sides[0]), _without_markers(sides[1], but=_UNKNOWN_WORD))
        texts = [self._only_text(side) for side in sides]
        if texts[0] is not None and texts[1] is not None:
            said = normalize(texts[0])
            heard = normalize(texts[1])
            return Transcript(utterance.id, said, heard, problem, utterance.speaker)
        tokenize = partial(self._tokens, normalize)
        pairs = best_path(*(Network(side, tokenize) for side in sides))
        said = _text_of(token for token, _ in pairs)
        heard = _text_of(token for _, token in pairs)
        alignment = [(first.text, second.text) for first, second in pairs]
        return Transcript(utterance.id, said, heard, problem, utterance.speaker, alignment)

    def _only_text(self, wording: Wording) -> str | None:
        """Return the text of a wording that leaves nothing to choose, and else None."""
        if not wording:
            return ""
        text = wording[0]
        if wording[1:] or not isinstance(text, str):
            return None
        return None if self.has_optional_words and _OPTIONAL_WORD.search(text) else text

    def _tokens(self, normalize: Callable[[str], str], text: str) -> Iterator[Token]:
        stretches = _OPTIONAL_WORD.split(text) if self.has_optional_words else [text]
        for number, stretch in enumerate(stretches):
            for word in normalize(stretch).split():
                for place, unit in enumerate(self.rate.split(word)):
                    yield Token(unit, starts_a_word=place == 0, is_optional=number % 2 == 1)


def _without_markers(wording: Wording, but: str | None = None) -> Wording:
    def speech(text: str) -> str:
        parts = markers.split(markers.without_html(text))
        kept = [part for place, part in enumerate(parts) if place % 2 == 0 or part == but]
        return markers.join_speech(kept)

    return [speech(part) if isinstance(part, str) else part for part in wording]


def _text_of(tokens: Iterable[Token]) -> str:
    parts = (f" {each.text}" if each.starts_a_word else each.text for each in tokens if each.text)
    return "".join(parts).lstrip()
