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
_LONGEST_MEAN_WORD = 5  # characters, in Thai; words of Chinese have about 2
_LETTER = regex.compile(r"\p{L}")


def set_apart(text: str, mark: str = " ") -> str:
    """With `mark` on both sides of each character of an unspaced script."""
    return text if text.isascii() else mark.join(_AROUND_CHARACTERS.split(text))


def split_mixed(text: str) -> list[str]:
    """Each character of an unspaced script by itself, and the words of all other scripts."""
    return set_apart(text).split()


def word_spans(text: str) -> list[tuple[int, int]]:
    """Where the parts of `split_mixed` are, but that a character keeps its marks."""
    return [each.span() for each in _UNIT.finditer(text)]


def count_mixed(text: str) -> tuple[int, int]:
    """The characters of unspaced scripts, and the words of others. Numbers are neither."""
    rest, characters = (text, 0) if text.isascii() else _CHARACTER.subn(" ", text)
    return characters, sum(1 for word in rest.split() if _LETTER.search(word))


def lacks_word_spaces(texts: Iterable[str]) -> bool:
    """Whether what stands between the spaces is rather phrases than words."""
    sizes = [size for text in texts for word in text.split() if (size := count_mixed(word)[0])]
    return sum(sizes) > _LONGEST_MEAN_WORD * len(sizes)
