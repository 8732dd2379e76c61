"""Fitting the text rules to the case in which a pretrained vocabulary spells."""

import logging
import re
from collections.abc import Iterable

from asr_core.tokenizer import TextCodec, TextConfig, Tokenizer

log = logging.getLogger(__name__)
SPECIAL_TOKEN = re.compile(r"<.+>|\[.+\]")


def follow_case(text: TextConfig, tokenizer: Tokenizer) -> None:
    """Set `text.case` to the case that the pretrained `tokenizer` spells in.

    Some vocabularies cannot be put in another case: Greek has two small sigmas and one capital.
    A `TextCodec` has rules of its own, so the text stays as it is.
    """
    case = text.case if isinstance(tokenizer, TextCodec) else case_for(text, tokenizer)
    if case != text.case:
        log.info(f"The text follows the model's vocabulary: text.case={case}, not {text.case}.")
        text.case = case


def case_for(text: TextConfig, tokenizer: Tokenizer) -> str:
    """Return the case of the letters of `tokenizer`, or that of `text` if it keeps any case."""
    letters = set("".join(ordinary_symbols(tokenizer.pieces)))
    capitals = sum(letter != letter.lower() for letter in letters)
    small = sum(letter != letter.upper() for letter in letters)
    if text.case == "keep" or capitals + small == 0:
        return text.case
    if capitals > 2 * small:
        return "upper"
    if small > 2 * capitals:
        return "lower"
    # A vocabulary with both cases has few pieces in capitals, which are the default.
    return "lower" if text.case == "lower" else "keep"


def ordinary_symbols(symbols: Iterable[str]) -> list[str]:
    """Return the `symbols` that are not special tokens, such as <pad> or [UNK]."""
    return [symbol for symbol in symbols if not SPECIAL_TOKEN.fullmatch(symbol)]
