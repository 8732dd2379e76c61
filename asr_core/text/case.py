"""Upper and lower case that keep different words apart.

Python applies Unicode's mappings, but not those that SpecialCasing.txt gives for one language.
"""

import logging
import unicodedata
from functools import cache

import regex

log = logging.getLogger(__name__)
_DOTLESS_I, _DOTTED_I = "\N{LATIN SMALL LETTER DOTLESS I}", "\u0130"
_DOT = "\N{COMBINING DOT ABOVE}"
_SHARP_S = {ord("ß"): "\N{LATIN CAPITAL LETTER SHARP S}"}  # not SS: Maßen and Massen differ
_DOT_ON_AN_I = regex.compile(rf"(?<=\p{{Soft_Dotted}}[^\p{{ccc=0}}\p{{ccc=230}}]*){_DOT}")


def upper(text: str, language: str | None) -> str:
    if _has_two_is(text, language):
        text = text.replace("i" + _DOT, "i").replace("i", _DOTTED_I)
    elif language == "lt":  # its accented i keeps a dot, which the capital has not
        text = _DOT_ON_AN_I.sub("", unicodedata.normalize("NFD", text))
    return text.translate(_SHARP_S).upper()


def lower(text: str, language: str | None) -> str:
    if _has_two_is(text, language):
        text = text.replace("i" + _DOT, "i").replace(_DOTTED_I, "i").replace("I", _DOTLESS_I)
    elif language == "lt":  # so that a word is the same, whichever case it was written in
        text = _DOT_ON_AN_I.sub("", unicodedata.normalize("NFD", text))
    return text.lower()


def _has_two_is(text: str, language: str | None) -> bool:
    if language is None and (_DOTLESS_I in text or _DOTTED_I in text):
        _warn_of_two_is()
    return language in ("tr", "az")


@cache
def _warn_of_two_is() -> None:
    log.warning(
        f"The text has {_DOTLESS_I} or {_DOTTED_I}, and no language. If it is Turkish or Azeri, "
        "set text.language=tr or az (--language for `asr score`), or two letters become one."
    )
