"""Fitting the training text to a vocabulary that comes with the weights."""

from collections import Counter
from collections.abc import Callable

from asr_core.checkpoint.format import DESCRIPTION
from asr_core.config import RunConfig
from asr_core.data.manifest import Manifest
from asr_core.errors import Refused
from asr_core.models.vocabulary import follow_case
from asr_core.tokenizer import UNKNOWN, Tokenizer
from asr_core.trainer.startup.origin import Origin
from asr_core.trainer.startup.restore import wants_new_vocabulary

# Accents or punctuation that a head lacks make up about 3 % of a text; another alphabet far more.
_MAX_UNKNOWN_SHARE = 0.05
_MOST_LISTED = 20


def follow_vocabulary(
    cfg: RunConfig, origin: Origin, build_tokenizer: Callable[[], Tokenizer | None]
) -> None:
    """Put `cfg.text` in the case of a pretrained head's vocabulary, before data is prepared."""
    checkpoint = origin.checkpoint
    if checkpoint is None:
        if tokenizer := build_tokenizer():
            follow_case(cfg.text, tokenizer)
        return
    is_pretrained = checkpoint.has(DESCRIPTION) and bool(checkpoint.pieces)
    if is_pretrained and not wants_new_vocabulary(cfg.checkpoint, origin):
        follow_case(cfg.text, checkpoint.tokenizer)


def require_spelling(origin: Origin, train: Manifest, tokenizer: Tokenizer) -> None:
    """Refuse a new run whose vocabulary lacks much of the text. A large set is sampled."""
    if origin.goes_on:
        return
    counts = Counter("".join(word for text in train.some_texts() for word in text.split()))
    lacking = [x for x, _ in counts.most_common() if UNKNOWN in tokenizer.encode(x)]
    unknown = sum(counts[character] for character in lacking)
    if unknown <= _MAX_UNKNOWN_SHARE * counts.total():
        return
    owner = "model.pretrained"
    remedy = "model.head=new"
    if origin.checkpoint:
        owner = str(origin.checkpoint)
        remedy = "checkpoint.new_vocabulary=true (and model.head=new, if it is own)"
    raise Refused(
        f"The vocabulary of {owner} cannot spell {unknown / counts.total():.0%} of the training "
        f"text's characters, which would be trained as <unk>: {' '.join(lacking[:_MOST_LISTED])}. "
        f"Set {remedy} to learn your text's own characters, or bring the text in line with "
        "text.case, text.punctuation and text.replace."
    )
