"""A vocabulary of word pieces in tokenizer.json, as Parakeet has it, as a SentencePiece model.

Such files were converted from SentencePiece, so the way back gives the same tokens. Checkpoints,
lexicons and hotwords then need nothing of transformers.
"""

import json
import re
from typing import Any

from asr_core.errors import Refused
from asr_core.models import hub
from asr_core.models.encoders.vocabulary.letters import Vocabulary
from asr_core.models.extension import parse
from asr_core.models.vocabulary import SPECIAL_TOKEN
from asr_core.tokenizer import FIRST_PIECE, WORD_START, Tokenizer

_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_SPACES = (WORD_START, " ", "|")


def read_pieces(name: str, config: Any) -> Vocabulary | None:
    """Return the vocabulary of the model `name` with this transformers `config`, if it has one."""
    import tokenizers

    definition = hub.read_json(name, "tokenizer.json")
    if definition is None:
        return None
    try:
        backend = tokenizers.Tokenizer.from_str(json.dumps(definition))
    except Exception as error:  # The library raises plain exceptions.
        raise Refused(f"The tokenizer.json of {name} is damaged: {hub.one_line(error)}") from error
    definition = json.loads(backend.to_str())  # This has today's form, whatever the file's age.
    model = definition["model"]
    rows = {token: row for token, row in backend.get_vocab().items() if row < config.vocab_size}
    _require_plain_pieces(name, definition, rows)
    blank = getattr(config, "blank_token_id", config.pad_token_id)
    unknown = model.get("unk_id", rows.get(model.get("unk_token") or "<unk>"))
    if blank not in range(config.vocab_size):
        raise Refused(f"The blank of {name}, {blank}, is no row of its head. Use model.head=new.")
    tokens = [x for x in sorted(rows, key=rows.__getitem__) if rows[x] not in (blank, unknown)]
    tokens = [token for token in tokens if token not in ("<blk>", "<sos/eos>", "<unk>")]
    space = next((x for x in _SPACES if any(token.startswith(x) for token in tokens)), WORD_START)
    split = backend.pre_tokenizer.pre_tokenize_str("a") if backend.pre_tokenizer else [("a",)]
    first = backend.normalizer.normalize_str("a") if backend.normalizer else "a"
    leading_space = split[0][0].startswith(space) or first.startswith(space)
    symbols = [token.replace(space, WORD_START) for token in tokens]
    proto = parse(Tokenizer.from_symbols(symbols, leading_space=leading_space))
    if model["type"] == "BPE":
        proto.trainer_spec.model_type = proto.trainer_spec.BPE
    scores = _read_scores(model)
    lowest = min(scores.values(), default=0.0) - 1
    for piece, token in zip(proto.pieces[FIRST_PIECE:], tokens, strict=True):
        piece.score = scores.get(token, lowest)
        if SPECIAL_TOKEN.fullmatch(token):  # Tokens such as <|nospeech|> stand for no text.
            piece.type = piece.CONTROL
    tokenizer = Tokenizer(proto.SerializeToString())
    return Vocabulary(tokenizer, [blank, None, unknown, *(rows[token] for token in tokens)])


def _read_scores(model: dict[str, Any]) -> dict[str, float]:
    """Return SentencePiece's scores. For BPE, the piece of an earlier merge has a higher one."""
    if model["type"] == "Unigram":
        return dict(model["vocab"])
    merged = dict.fromkeys("".join(pair) for pair in model.get("merges", []))
    return {piece: -float(rank) for rank, piece in enumerate(merged)}


def _require_plain_pieces(name: str, definition: dict[str, Any], rows: dict[str, int]) -> None:
    model = definition["model"]
    has_bytes = "ByteLevel" in json.dumps(definition["decoder"]) or any(map(_BYTE.fullmatch, rows))
    if has_bytes or model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise Refused(
            f"The tokens of {name} are bytes or WordPiece's. A head can only be kept with letters "
            "or SentencePiece's pieces, so fine-tune this model with model.head=new."
        )
