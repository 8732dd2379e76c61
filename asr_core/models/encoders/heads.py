"""Choosing what a new run keeps of a pretrained head: all, nothing, or the rows that serve."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from asr_core.checkpoint.format import TOKENIZER
from asr_core.data import TrainingData
from asr_core.errors import Refused
from asr_core.models.encoders import modules
from asr_core.models.encoders.features import build_features
from asr_core.models.encoders.frames import FrameCounter
from asr_core.models.encoders.source import PretrainedSource, find_source
from asr_core.models.encoders.vocabulary import letters, pieces
from asr_core.models.encoders.vocabulary.languages import Language, choose_language
from asr_core.models.extension import TextSample, fit_to_text
from asr_core.tokenizer import (
    TextConfig,
    Tokenizer,
)

log = logging.getLogger(__name__)
_MAX_SHARE_TOO_LONG = 0.25  # of the transcripts, for their frames


@dataclass(frozen=True)
class Head:
    """The vocabulary of a new run, and its place in the pretrained head.

    Attributes:
        tokenizer: The run's tokenizer, or None for the one that is learnt from the text.
        rows: Each token's row in the pretrained head, or None for a token that this lacks. It is
            empty if nothing is kept.
        language: The language of an MMS model.
    """

    tokenizer: Tokenizer | None = None
    rows: Sequence[int | None] = ()
    language: Language | None = None


def choose_head(
    source: PretrainedSource, choice: str, text: TextConfig, data: TrainingData | None = None
) -> Head:
    """Carry out model.head=`choice` for the model of `source`.

    Args:
        source: The pretrained model.
        choice: `auto`, `own`, `extend` or `new`.
        text: The text rules, with the language. Letters are put in their case if that loses none.
        data: The training data. Until that is known, any head that may be kept is kept whole.
    """
    language = choose_language(source, text.language, choice)
    own = None
    if choice != "new" and not (language and language.is_new):
        own = _read_vocabulary(source, text, language, is_required=choice != "auto")
    tokenizer, rows = own or (None, [])
    if data is None or data.tokenizer is None:
        return Head(tokenizer, rows, language)
    if language and language.is_new:
        log.warning(f"The model lacks the language {language.code}, so its adapter starts fresh.")
    elif language:
        log.info(f"The model's adapter and vocabulary are those of {language.code}.")
    (name,) = modules.encoder_names(source.skeleton)
    encoder = getattr(source.skeleton, name)
    frame_seconds = FrameCounter(encoder, build_features(source.description)).seconds
    sample = TextSample(data.train, None if source.is_transducer else frame_seconds)
    if tokenizer is None:
        log.info(f"The head is new, with {len(data.tokenizer)} tokens from the training text.")
    elif choice != "own":
        own_rows = dict(zip(tokenizer.pieces, rows, strict=True))
        tokenizer = fit_to_text(tokenizer, data.tokenizer, sample, may_replace=choice == "auto")
        rows = [own_rows.get(piece) for piece in tokenizer.pieces]
    chosen = tokenizer or data.tokenizer
    too_long = sample.share_too_long(chosen)
    if too_long > _MAX_SHARE_TOO_LONG:
        remedy = "" if chosen is data.tokenizer else "model.head=new and "
        raise Refused(
            f"{too_long:.0%} of the training transcripts have too many tokens for this model's "
            f"{1 / frame_seconds:g} frames a second. Check that they fit their audio. For "
            f"longer tokens, set {remedy}tokenizer.kind=bpe, or raise tokenizer.vocab_size."
        )
    return Head(tokenizer, rows, language)


def pretrained_tokenizer(name: str, text: TextConfig) -> Tokenizer:
    """Return the tokenizer of a pretrained model's own head.

    Args:
        name: What `model.pretrained` takes.
        text: The text rules, into whose case the vocabulary is put if that loses no token.
    """
    tokenizer = choose_head(find_source(name, text), "own", text).tokenizer
    assert tokenizer
    return tokenizer


def _read_vocabulary(
    source: PretrainedSource, text: TextConfig, language: Language | None, *, is_required: bool
) -> letters.Vocabulary | None:
    name = source.name or ""
    config = source.description["config"]
    # A model that was only pretrained may still come with the vocabulary of a later one.
    saved_as = config.get("architectures") or [source.model_class.__name__]
    found = None
    if source.stored:
        if source.stored.has(TOKENIZER):
            found = letters.Vocabulary(source.stored.tokenizer, [*range(len(source.stored.pieces))])
    elif is_required or any(each.endswith(("CTC", "RNNT", "TDT")) for each in saved_as):
        # The likelier file is asked for first, since a cache may not know that the other is absent.
        if not hasattr(source.skeleton, "lm_head"):
            found = pieces.read_pieces(name, source.config())
        found = found or letters.read_letters(name, config, text, language and language.code)
        if found is None and "architectures" in config:
            raise letters.no_head_refusal(name)
    if found is None and is_required:
        raise letters.no_head_refusal(name)
    return found
