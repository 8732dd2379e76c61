"""A vocabulary of letters in vocab.json, as wav2vec 2.0, MMS and w2v-BERT have it."""

from typing import Any, NamedTuple

from asr_core.errors import Refused
from asr_core.models import hub
from asr_core.models.vocabulary import SPECIAL_TOKEN, ordinary_symbols
from asr_core.tokenizer import FIRST_PIECE, WORD_START, TextConfig, Tokenizer


class Vocabulary(NamedTuple):
    """A pretrained head's tokens in our order, and the row of each in that head, if it has one."""

    tokenizer: Tokenizer
    rows: list[int | None]


def read_letters(
    name: str, config: dict[str, Any], text: TextConfig, language: str | None
) -> Vocabulary | None:
    """Return the vocabulary of the model `name`, or None if it has no such file.

    Args:
        name: A folder, or a name on the hub.
        config: Its config.json.
        text: The text rules, into whose case the letters are put if that loses no token.
        language: The key of one vocabulary, if the file has one for each language.
    """
    rows = hub.read_json(name, "vocab.json")
    if rows and language:
        rows = rows[language]
    if not rows or not all(isinstance(row, int) for row in rows.values()):
        return None
    tokens = _put_in_our_order(name, config, rows)
    symbols = [symbol for symbol, _ in tokens[FIRST_PIECE:]]
    recased = text.apply_case_to_symbols(symbols)
    is_lossless = all(text.apply_case(symbol) == symbol for symbol in ordinary_symbols(recased))
    leading_space = bool(config.get(hub.EXPORT_SETTINGS, {}).get("leading_space"))
    tokenizer = Tokenizer.from_symbols(
        recased if is_lossless else symbols, leading_space=leading_space
    )
    return Vocabulary(tokenizer, [row for _, row in tokens])


def _put_in_our_order(
    name: str, config: dict[str, Any], rows: dict[str, int]
) -> list[tuple[str, int | None]]:
    """Return the tokens with their rows, beginning with the blank, the start and the unknown."""
    settings = hub.read_json(name, "tokenizer_config.json") or {}

    def special(role: str, default: str) -> str:
        token = settings.get(f"{role}_token") or default
        return token["content"] if isinstance(token, dict) else token

    blank = special("pad", "<pad>")
    start = special("bos", "<s>")
    unknown = special("unk", "<unk>")
    names = {special("word_delimiter", "|"): WORD_START, special("eos", "</s>"): "</s>"}
    # The loss of transformers takes its blank from the model's config, not from the tokenizer's.
    blank_row = config.get("pad_token_id")
    declared = next((token for token, row in rows.items() if row == blank_row), "")
    if SPECIAL_TOKEN.fullmatch(declared) and declared not in (blank, unknown, *names):
        if declared == start:
            start = blank
        blank = declared
    if blank not in rows:
        raise Refused(f"The vocabulary of {name} lacks its blank, {blank}. Use model.head=new.")
    if start == blank:
        start = "<pad>" if blank == "<s>" else "<s>"
    first = [blank, start, unknown]
    rest = sorted(rows.keys() - set(first), key=rows.__getitem__)
    return [(names.get(token, token), rows.get(token)) for token in first + rest]


def no_head_refusal(name: str) -> Refused:
    """Return the refusal for the model `name`, which has no usable CTC head."""
    return Refused(
        f"{name} has no CTC head with a vocabulary of its own (vocab.json or tokenizer.json), so "
        "it gives no text. Fine-tune it with model.head=new."
    )
