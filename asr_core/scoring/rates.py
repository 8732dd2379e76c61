"""The error rates by words, by characters and by both, and the choice among them."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from asr_core.text.scripts import count_mixed, split_mixed

_MAX_STRAY_SHARE = 0.05  # So small a share of another script does not make a text mixed.


class Rate(NamedTuple):
    """A kind of error rate: its key in results, the name of its units, and how to split a text."""

    name: str
    units: str
    split: Callable[[str], list[str]]

    @property
    def label(self) -> str:
        """The name as reports print it, such as WER."""
        return self.name.upper()


def _split_characters(text: str) -> list[str]:
    return list("".join(text.split()))


WER = Rate("wer", "words", str.split)
CER = Rate("cer", "characters without spaces", _split_characters)
MER = Rate("mer", "characters of unspaced scripts and words of others", split_mixed)
RATES = {rate.name: rate for rate in (WER, CER, MER)}


def choose_rate(references: Iterable[str]) -> Rate:
    """Return the rate that suits the scripts of `references`.

    That is the CER for Chinese, Japanese, Thai and the like, the mixed error rate if they are mixed
    with words of other scripts, and otherwise the WER.
    """
    characters = 0
    words = 0
    for more_characters, more_words in map(count_mixed, references):
        characters += more_characters
        words += more_words
    if characters <= _MAX_STRAY_SHARE * (characters + words):
        return WER
    return CER if words <= _MAX_STRAY_SHARE * (characters + words) else MER
