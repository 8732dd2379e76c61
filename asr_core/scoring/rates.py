"""Which error rate suits a text: by words, by characters, or by both."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from asr_core.text.scripts import count_mixed, split_mixed

_A_FEW = 0.05  # so small a share of another script does not make a text mixed


class Rate(NamedTuple):
    name: str
    units: str
    split: Callable[[str], list[str]]

    @property
    def label(self) -> str:
        return self.name.upper()


def _characters(text: str) -> list[str]:
    return list("".join(text.split()))


WER = Rate("wer", "words", str.split)
CER = Rate("cer", "characters without spaces", _characters)
MER = Rate("mer", "characters of unspaced scripts and words of others", split_mixed)
RATES = {rate.name: rate for rate in (WER, CER, MER)}


def rate_for(references: Iterable[str]) -> Rate:
    """CER for Chinese, Japanese, Thai and the like, the mixed rate if they are mixed with words."""
    characters = words = 0
    for more_characters, more_words in map(count_mixed, references):
        characters, words = characters + more_characters, words + more_words
    if characters <= _A_FEW * (characters + words):
        return WER
    return CER if words <= _A_FEW * (characters + words) else MER
