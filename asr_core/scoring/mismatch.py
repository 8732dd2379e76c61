"""Noticing that only one side has case or punctuation, which makes nearly every word wrong."""

from dataclasses import dataclass

import regex

from asr_core.scoring.alignment import Transcript

_PUNCTUATION = regex.compile(r"\p{Terminal_Punctuation}(?!\p{Nd})")


@dataclass
class _Habits:
    """What one side's texts have shown so far."""

    has_words: bool = False
    has_capitals: bool = False
    has_small_letters: bool = False
    has_punctuation: bool = False

    def add(self, text: str) -> None:
        self.has_words |= bool(text)
        self.has_capitals |= text != text.lower()
        self.has_small_letters |= text != text.upper()
        self.has_punctuation |= bool(_PUNCTUATION.search(text))


class Mismatch:
    """Compares how the references and one system's hypotheses are written."""

    def __init__(self) -> None:
        self._said = _Habits()
        self._heard = _Habits()
        self._has_error_of_case = False

    def add(self, transcript: Transcript) -> None:
        self._said.add(transcript.reference)
        self._heard.add(transcript.hypothesis)
        if not self._has_error_of_case:
            said = set(transcript.reference.split())
            heard = set(transcript.hypothesis.split())
            missed = {word.casefold() for word in said - heard}
            self._has_error_of_case = any(word.casefold() in missed for word in heard - said)

    @property
    def remedies(self) -> list[str]:
        """The options that would put both sides alike."""
        said = self._said
        heard = self._heard
        options = []
        differs_in_capitals = said.has_capitals != heard.has_capitals
        differs_in_small_letters = said.has_small_letters != heard.has_small_letters
        if self._has_error_of_case and (differs_in_capitals or differs_in_small_letters):
            options.append("--case lower")
        if heard.has_words and said.has_punctuation != heard.has_punctuation:
            options.append("--punctuation remove")
        return options
