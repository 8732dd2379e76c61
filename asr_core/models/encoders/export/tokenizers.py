"""Our tokenizer as one of transformers. Each function also puts the vocabulary into a config."""

import tempfile
from pathlib import Path
from typing import Any

from asr_core.errors import Refused
from asr_core.models.extension import has_word_pieces, parse
from asr_core.storage import files
from asr_core.tokenizer import BLANK, FIRST_PIECE, SOS_EOS, UNKNOWN, WORD_START, Tokenizer


def convert_letters(tokenizer: Tokenizer, config: Any, language: str | None) -> Any:
    """Return wav2vec 2.0's tokenizer in our order of tokens, under any `language` of MMS."""
    import transformers

    if has_word_pieces(tokenizer):
        raise Refused(
            f"transformers has no word pieces for {config.model_type}. Train with "
            "tokenizer.kind=char."
        )
    pieces = tokenizer.pieces[FIRST_PIECE:]
    space = " " if "|" in pieces else "|"
    tokens = ["<pad>", "<s>", "<unk>", *(space if x == WORD_START else x for x in pieces)]
    end = "</s>" if "</s>" in tokens else None
    config.vocab_size = len(tokens)
    config.pad_token_id = BLANK
    config.bos_token_id = SOS_EOS
    config.eos_token_id = tokens.index(end) if end else None
    rows = {token: row for row, token in enumerate(tokens)}
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "vocab.json")
        files.write_json(path, {language: rows} if language else rows)
        return transformers.Wav2Vec2CTCTokenizer(
            path, eos_token=end, word_delimiter_token=space, target_lang=language
        )


def convert_pieces(tokenizer: Tokenizer, config: Any) -> tuple[Any, list[int]]:
    """Return Parakeet's tokenizer, and our id of each of its tokens.

    As in NeMo the unknown token comes first and the blank last, so a kept head keeps its ids.
    """
    import tokenizers
    import transformers

    order = [UNKNOWN, *range(FIRST_PIECE, len(tokenizer)), BLANK]
    pieces = tokenizer.pieces
    is_transducer = hasattr(config, "max_symbols_per_step")
    # Its processor takes a model without a <blank> for one with CTC.
    blank = "<blank>" if is_transducer or "<pad>" in pieces else "<pad>"
    names = [*(pieces[token] for token in order[:-1]), blank]
    scores = tokenizer.scores
    scored = {name: scores[token] for name, token in zip(names, order, strict=True)}
    specification = parse(tokenizer).trainer_spec
    model: tokenizers.models.Model
    if specification.model_type == specification.BPE:
        rows = {name: row for row, name in enumerate(names)}
        model = tokenizers.models.BPE(rows, _find_merges(scored), unk_token="<unk>", fuse_unk=True)
    else:
        model = tokenizers.models.Unigram(list(scored.items()), unk_id=0)
    backend = tokenizers.Tokenizer(model)
    prepends = "always" if tokenizer.has_leading_space else "never"
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme=prepends)
    backend.decoder = tokenizers.decoders.Metaspace()
    surfaces = tokenizer.surfaces
    backend.add_special_tokens([pieces[token] for token in order[1:-1] if not surfaces[token]])
    config.vocab_size = len(names)
    config.pad_token_id = len(names) - 1
    if hasattr(config, "blank_token_id"):
        config.blank_token_id = config.pad_token_id
    converted = transformers.ParakeetTokenizer(
        tokenizer_object=backend, unk_token="<unk>", pad_token=blank
    )
    return converted, order


def _find_merges(scored: dict[str, float]) -> list[tuple[str, str]]:
    """Return each way to join two pieces into a third, in the order of the results' scores."""
    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(scored, key=lambda piece: -scored[piece])
        for cut in range(1, len(piece))
        if piece[:cut] in scored and piece[cut:] in scored
    ]
