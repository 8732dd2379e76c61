"""Scripts that are written without spaces, such as Chinese, Japanese and Thai."""

from collections.abc import Iterable

import regex

# A line may break inside their text (Line_Break SA), or before any character.
UNSPACED = (
    r"[[\p{lb=SA}\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{sc=Yi}\p{sc=Tibetan}]"
    r"&&[\p{L}\p{M}\p{Nl}]--\p{Block=Combining_Diacritical_Marks}]"
)
_CHARACTER = regex.compile(rf"(?V1){UNSPACED}")
_AROUND_CHARACTERS = regex.compile(rf"(?V1)({UNSPACED})")
_UNIT = regex.compile(rf"(?V1)(?={UNSPACED})\X|(?:(?!{UNSPACED})\S)+")
_MAX_MEAN_WORD_LENGTH = 5  # This many characters suit Thai. Words of Chinese have about 2.
_LETTER = regex.compile(r"\p{L}")


def space_out_characters(text: str, mark: str = " ") -> str:
    """Return `text` with `mark` on both sides of each character of an unspaced script."""
    return text if text.isascii() else mark.join(_AROUND_CHARACTERS.split(text))


def split_mixed(text: str) -> list[str]:
    """Split `text` into single characters of unspaced scripts, and words of all other scripts."""
    return space_out_characters(text).split()


def word_spans(text: str) -> list[tuple[int, int]]:
    """Return the start and the end of each unit of `text`.

    The units are those of `split_mixed`, except that a character keeps its combining marks.
    """
    return [each.span() for each in _UNIT.finditer(text)]


def count_mixed(text: str) -> tuple[int, int]:
    """Count the characters of unspaced scripts in `text`, and the words of other scripts.

    Numbers count as neither.
    """
    rest, characters = (text, 0) if text.isascii() else _CHARACTER.subn(" ", text)
    return characters, sum(1 for word in rest.split() if _LETTER.search(word))


def lacks_word_spaces(texts: Iterable[str]) -> bool:
    """Return whether the spaces in `texts` separate phrases rather than words."""
    counts = (count_mixed(word)[0] for text in texts for word in text.split())
    sizes = [count for count in counts if count]
    return sum(sizes) > _MAX_MEAN_WORD_LENGTH * len(sizes)
