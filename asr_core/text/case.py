"""Upper and lower case that keep different words apart.

Python applies Unicode's mappings, but not those that SpecialCasing.txt gives for one language.
"""

import logging
import unicodedata
from functools import cache

import regex

log = logging.getLogger(__name__)
_DOTLESS_I = "\N{LATIN SMALL LETTER DOTLESS I}"
_DOTTED_I = "\u0130"
_DOT = "\N{COMBINING DOT ABOVE}"
# Python's upper case of ß is SS, which would make one word of Maßen and Massen.
_SHARP_S = {ord("ß"): "\N{LATIN CAPITAL LETTER SHARP S}"}
_DOT_ON_AN_I = regex.compile(rf"(?<=\p{{Soft_Dotted}}[^\p{{ccc=0}}\p{{ccc=230}}]*){_DOT}")


def upper(text: str, language: str | None) -> str:
    """Return `text` in upper case, by the rules of the `language` code if there is one."""
    if _uses_dotless_i(text, language):
        text = text.replace("i" + _DOT, "i").replace("i", _DOTTED_I)
    elif language == "lt":  # Lithuanian's accented i keeps a dot, which the capital lacks.
        text = _DOT_ON_AN_I.sub("", unicodedata.normalize("NFD", text))
    return text.translate(_SHARP_S).upper()


def lower(text: str, language: str | None) -> str:
    """Return `text` in lower case, by the rules of the `language` code if there is one."""
    if _uses_dotless_i(text, language):
        text = text.replace("i" + _DOT, "i").replace(_DOTTED_I, "i").replace("I", _DOTLESS_I)
    elif language == "lt":  # A word must be the same, whichever case it was written in.
        text = _DOT_ON_AN_I.sub("", unicodedata.normalize("NFD", text))
    return text.lower()


def _uses_dotless_i(text: str, language: str | None) -> bool:
    """Return whether the language has two letters i. Warn if the text has, and no language."""
    if language is None and (_DOTLESS_I in text or _DOTTED_I in text):
        _warn_of_dotless_i()
    return language in ("tr", "az")


@cache
def _warn_of_dotless_i() -> None:
    log.warning(
        f"The text has {_DOTLESS_I} or {_DOTTED_I}, and no language. If it is Turkish or Azeri, "
        "set text.language=tr or az (--language for `asr score`), or two letters become one."
    )
