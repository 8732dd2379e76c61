"""Removing punctuation, but for the signs that are spoken or that belong to a word.

Which belong to a word follows Unicode's word boundaries (UAX #29), by the property Word_Break.
"""

import regex

from asr_core.text.scripts import UNSPACED

_LETTER = r"[\p{WB=ALetter}\p{WB=Hebrew_Letter}]"
_AFTER_LETTER = rf"(?<={_LETTER}\p{{M}}*)"
_BEFORE_LETTER = rf"(?={_LETTER})"
_AFTER_HEBREW = r"(?<=\p{WB=Hebrew_Letter}\p{M}*)"
_WITHIN_A_WORD = "|".join(
    [
        r"\p{WB=ALetter}",  # Such as Hebrew's geresh.
        # Such as Catalan's middle dot. Not a full stop, after which a space may be missing.
        rf"{_AFTER_LETTER}[\p{{WB=MidLetter}}--\p{{Terminal_Punctuation}}]{_BEFORE_LETTER}",
        r"(?<=\p{Nd})[\p{WB=MidNum}\p{WB=MidNumLet}\p{WB=Numeric}](?=\p{Nd})",
        r"(?<=[\p{L}\p{M}\p{N}\p{S}])'(?=[\p{L}\p{M}\p{N}\p{S}])",
        rf"{_AFTER_HEBREW}(?:'|\"(?=\p{{WB=Hebrew_Letter}}))",  # A keyboard gives the geresh so.
        # Burmese has whole words among its punctuation, and Tibetan a dot after each syllable.
        r"[\p{Script=Myanmar}--\p{Terminal_Punctuation}]",
        r"[\N{TIBETAN MARK INTERSYLLABIC TSHEG}\N{TIBETAN MARK DELIMITER TSHEG BSTAR}]",
    ]
)
# Unicode counts these as punctuation, in their plain, Arabic and full-width forms. Signs such as
# + = $ and the true minus are symbols to it, and so stay anyway.
SPOKEN_SIGNS = "%&#@*§‰‱\u066a\u0609\uff05\uff06\uff03\uff20\uff0a"
_DASH = r"[\-\N{EN DASH}\N{FULLWIDTH HYPHEN-MINUS}]"
_SPOKEN = "|".join(
    [
        f"[{SPOKEN_SIGNS}]",
        # A minus, but neither the hyphen of COVID-19 nor the dash of 10-20 or 5%-10%.
        rf"(?<![\w\p{{Pd}}\p{{Pe}}\p{{Sc}}%°.--{UNSPACED}]){_DASH}(?=\p{{Sc}}?\p{{Nd}})",
        rf"(?<=(?<!\w)\p{{Sc}}){_DASH}(?=\p{{Nd}})",
        rf"(?<=\p{{Nd}} ?){_DASH}(?= ?\p{{Nd}}[\p{{Nd}}\p{{Sm}} .,*/\-]{{0,40}}=)",  # 5 - 3 = 2
        r"(?<=\p{Nd})[/\N{FULLWIDTH SOLIDUS}](?=\p{Nd})",
    ]
)
_STAYS = f"{_WITHIN_A_WORD}|{_SPOKEN}"
_BETWEEN_WORDS = regex.compile(rf"(?V1)(?=\p{{P}})(?!{_STAYS}).|\u200b")
_BETWEEN_NORDIC_WORDS = regex.compile(  # EU:n, S:t
    rf"(?V1)(?=\p{{P}})(?!{_STAYS}|{_AFTER_LETTER}:{_BEFORE_LETTER}).|\u200b"
)
# These leave no gap: what cannot be seen, and the marks that Armenian puts on a stressed vowel.
_WITHOUT_A_GAP = regex.compile(
    r"[\p{Bidi_Control}\N{SOFT HYPHEN}\N{WORD JOINER}\N{ZERO WIDTH NO-BREAK SPACE}"
    r"\N{ARMENIAN EMPHASIS MARK}\N{ARMENIAN EXCLAMATION MARK}\N{ARMENIAN QUESTION MARK}]"
)
_APOSTROPHES = {0x2018: "'", 0x2019: "'"}


def remove(text: str, language: str | None) -> str:
    """Replace the punctuation in `text` with spaces, by the rules of the `language` code if any."""
    between = _BETWEEN_NORDIC_WORDS if language in ("fi", "sv") else _BETWEEN_WORDS
    return between.sub(" ", simplify(text))


def simplify(text: str) -> str:
    """Return `text` with straight apostrophes, and without the signs that leave no gap."""
    return _WITHOUT_A_GAP.sub("", text).translate(_APOSTROPHES)
