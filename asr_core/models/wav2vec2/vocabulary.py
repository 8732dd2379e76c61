"""The vocabulary of a pretrained CTC head: its tokens, their case and its blank."""

from typing import Any

from asr_core.errors import Refused
from asr_core.models import hub
from asr_core.models.vocabulary import SPECIAL_TOKEN, case_for, ordinary_symbols
from asr_core.tokenizer import FIRST_PIECE, WORD_START, TextConfig, Tokenizer


def read_tokens(name: str) -> list[tuple[str, int | None]]:
    """Return our tokens in order, each with its row in the CTC head of `name` or else None."""
    rows = hub.read_json(name, "vocab.json")
    if not rows or not all(isinstance(row, int) for row in rows.values()):
        raise no_head_refusal(name)
    settings = hub.read_json(name, "tokenizer_config.json") or {}

    def special(role: str, default: str) -> str:
        token = settings.get(f"{role}_token") or default
        return token["content"] if isinstance(token, dict) else token

    blank = special("pad", "<pad>")
    start = special("bos", "<s>")
    unknown = special("unk", "<unk>")
    names = {special("word_delimiter", "|"): WORD_START, special("eos", "</s>"): "</s>"}
    # The loss of transformers takes its blank from the model's config, not from the tokenizer's.
    blank_row = (hub.read_json(name, "config.json") or {}).get("pad_token_id")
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
        f"{name} has no CTC head with one vocabulary of its own, so it gives no text. Fine-tune it "
        "with model.head=new."
    )


def build_tokenizer(name: str, text: TextConfig) -> Tokenizer:
    """Build the tokenizer of the model `name`, in the case of `text` if that loses no token."""
    symbols = [symbol for symbol, _ in read_tokens(name)][FIRST_PIECE:]
    recased = text.apply_case_to_symbols(symbols)
    is_lossless = all(text.apply_case(symbol) == symbol for symbol in ordinary_symbols(recased))
    config = hub.read_json(name, "config.json") or {}
    leading_space = bool(config.get(hub.EXPORT_SETTINGS, {}).get("leading_space"))
    return Tokenizer.from_symbols(recased if is_lossless else symbols, leading_space=leading_space)


def read_text_rules(name: str, config: dict[str, Any], tokenizer: Tokenizer) -> TextConfig:
    """Return the text rules that our export has stored, or else those of the vocabulary's case.

    Args:
        name: The model's name, for messages.
        config: Its config.json.
        tokenizer: Its tokenizer.
    """
    text = hub.read_text_rules(name, config) or TextConfig()
    text.case = case_for(text, tokenizer)
    return text
