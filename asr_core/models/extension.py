"""Extending a pretrained vocabulary by what a training text needs, or else replacing it."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any

from asr_core.data.manifest import Manifest
from asr_core.models.vocabulary import ordinary_symbols
from asr_core.tokenizer import FIRST_PIECE, UNKNOWN, WORD_START, Tokenizer, frames_needed

log = logging.getLogger(__name__)
# These are shares of the text's characters that the vocabulary lacks. Accents and punctuation make
# up about 3 %, and their letters are enough. Another alphabet makes up most of a text.
_MIN_SHARE_FOR_PIECES = 0.05
_MIN_SHARE_FOR_NEW_HEAD = 0.5
_MIN_SHARE_LOST = 0.01  # of the transcripts, which are too long for their frames
_SAMPLED_ROWS = 10_000
_MAX_LISTED = 20


class TextSample:
    """An even sample of a training set's transcripts.

    Args:
        train: The set.
        frame_seconds: The duration of the model's frames, or None if a frame has room for any
            number of tokens.
    """

    def __init__(self, train: Manifest, frame_seconds: float | None) -> None:
        rows = range(0, len(train), 1 + len(train) // _SAMPLED_ROWS)
        self.texts = [train.text(row) for row in rows]
        self._seconds = train.milliseconds[rows] / 1000
        self._frame_seconds = frame_seconds

    def share_too_long(self, tokenizer: Tokenizer) -> float:
        """Return the share of the transcripts that `tokenizer` makes too long for CTC."""
        if self._frame_seconds is None:
            return 0.0
        needed = [frames_needed(tokens) for tokens in tokenizer.encode_all(self.texts)]
        return float((self._seconds / self._frame_seconds < needed).mean())


def fit_to_text(
    own: Tokenizer, learnt: Tokenizer, sample: TextSample, *, may_replace: bool
) -> Tokenizer:
    """Return the tokenizer `own` with what it lacks for the text, or else the `learnt` one."""
    lacking = find_lacking(own, learnt)
    counts = Counter("".join(sample.texts).replace(" ", ""))
    share = sum(counts[character] for character in lacking) / max(1, counts.total())
    finding = "The model's vocabulary can spell the training text."
    if lacking:
        finding = (
            f"The model's vocabulary lacks {len(lacking)} characters, which are {share:.1%} of the "
            f"training text: {' '.join(lacking[:_MAX_LISTED])}."
        )
    added = lacking
    if share > _MIN_SHARE_FOR_PIECES and has_word_pieces(own):
        added = [piece for piece in learnt.pieces[FIRST_PIECE:] if set(piece) & set(lacking)]
    extended = extend(own, added)
    # The pieces of another language are short, and CTC would lose the faster utterances.
    too_long = sample.share_too_long(extended)
    is_too_fine = too_long > sample.share_too_long(learnt) + _MIN_SHARE_LOST
    if is_too_fine:
        finding += f" In its tokens, {too_long:.1%} of the transcripts are too long for CTC."
    if may_replace and (share > _MIN_SHARE_FOR_NEW_HEAD or is_too_fine):
        log.info(f"{finding} So the head has the text's own {len(learnt)} tokens.")
        return learnt
    outcome = f"extended by {len(extended) - len(own)} tokens" if added else "kept"
    log.info(f"{finding} The head is {outcome}.")
    return extended


def find_lacking(own: Tokenizer, learnt: Tokenizer) -> list[str]:
    """Return the characters that `own` cannot spell in the text that `learnt` was learnt from."""
    characters = [piece for piece in learnt.pieces if len(piece) == 1 and piece != WORD_START]
    return [character for character in characters if UNKNOWN in own.encode(character)]


def extend(tokenizer: Tokenizer, added: Sequence[str]) -> Tokenizer:
    """Return `tokenizer` with the `added` pieces after its own, which keep their ids."""
    proto = parse(tokenizer)
    known = set(tokenizer.pieces)
    lowest = min(tokenizer.scores)
    for rank, piece in enumerate(piece for piece in added if piece not in known):
        proto.pieces.add(piece=piece, score=lowest - 1 - rank)  # BPE merges in this order.
    return Tokenizer(proto.SerializeToString())


def has_word_pieces(tokenizer: Tokenizer) -> bool:
    """Return False if `tokenizer` spells with single letters, or nearly so."""
    symbols = ordinary_symbols(tokenizer.pieces)
    return any(WORD_START in symbol and len(symbol) > 1 for symbol in symbols)


def parse(tokenizer: Tokenizer) -> Any:
    """Return the SentencePiece model of `tokenizer` as a protocol buffer."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    return ModelProto.FromString(tokenizer.model)
