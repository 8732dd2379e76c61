"""Noticing that only one side has case or punctuation, which makes nearly every word wrong."""

from dataclasses import dataclass

import regex

from asr_core.scoring.alignment import Transcript

_PUNCTUATION = regex.compile(r"\p{Terminal_Punctuation}(?!\p{Nd})")


@dataclass
class _Style:
    """The features that one side's texts have shown so far."""

    has_words: bool = False
    has_capitals: bool = False
    has_small_letters: bool = False
    has_punctuation: bool = False

    def add(self, text: str) -> None:
        self.has_words |= bool(text)
        self.has_capitals |= text != text.lower()
        self.has_small_letters |= text != text.upper()
        self.has_punctuation |= bool(_PUNCTUATION.search(text))


class StyleMismatch:
    """A comparison of how the references and one system's hypotheses are written."""

    def __init__(self) -> None:
        self._reference = _Style()
        self._hypothesis = _Style()
        self._has_case_error = False

    def add(self, transcript: Transcript) -> None:
        """Note the case and the punctuation of both sides of `transcript`."""
        self._reference.add(transcript.reference)
        self._hypothesis.add(transcript.hypothesis)
        if not self._has_case_error:
            ref = set(transcript.reference.split())
            hyp = set(transcript.hypothesis.split())
            missed = {word.casefold() for word in ref - hyp}
            self._has_case_error = any(word.casefold() in missed for word in hyp - ref)

    @property
    def remedies(self) -> list[str]:
        """The options that would put both sides alike."""
        ref = self._reference
        hyp = self._hypothesis
        options = []
        differs_in_capitals = ref.has_capitals != hyp.has_capitals
        differs_in_small_letters = ref.has_small_letters != hyp.has_small_letters
        if self._has_case_error and (differs_in_capitals or differs_in_small_letters):
            options.append("--case lower")
        if hyp.has_words and ref.has_punctuation != hyp.has_punctuation:
            options.append("--punctuation remove")
        return options
