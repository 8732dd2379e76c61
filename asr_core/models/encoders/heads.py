"""Choosing what a new run keeps of a pretrained head: all, nothing, or the rows that serve."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from asr_core.checkpoint.format import TOKENIZER
from asr_core.data import TrainingData
from asr_core.errors import Refused
from asr_core.models.encoders.source import PretrainedSource, find_source
from asr_core.models.encoders.vocabulary import letters, pieces
from asr_core.models.encoders.vocabulary.languages import Language, choose_language
from asr_core.tokenizer import (
    BLANK,
    FIRST_PIECE,
    UNKNOWN,
    WORD_START,
    TextConfig,
    Tokenizer,
)

log = logging.getLogger(__name__)
_IMPOSSIBLE_LOGIT = -1e4
# These are shares of the text's characters that the vocabulary lacks. Accents and punctuation make
# up about 3 %, and their letters are enough. Another alphabet makes up most of a text.
_MIN_SHARE_FOR_PIECES = 0.05
_MIN_SHARE_FOR_NEW_HEAD = 0.5
_MAX_LISTED = 20


@dataclass(frozen=True)
class Head:
    """The vocabulary of a new run, and its place in the pretrained head.

    Attributes:
        tokenizer: The run's tokenizer, or None for the one that is learnt from the text.
        rows: Each token's row in the pretrained head, or None for a token that this lacks. It is
            empty if nothing is kept.
        language: The language of an MMS model.
        tokens_per_second: The mean in the training set, if that is known.
    """

    tokenizer: Tokenizer | None = None
    rows: Sequence[int | None] = ()
    language: Language | None = None
    tokens_per_second: float = 0.0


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
    texts = list(data.train.sample_texts())
    if tokenizer is None:
        log.info(f"The head is new, with {len(data.tokenizer)} tokens from the training text.")
    elif choice != "own":
        own_rows = dict(zip(tokenizer.pieces, rows, strict=True))
        tokenizer = _fit_to_text(tokenizer, data.tokenizer, texts, may_replace=choice == "auto")
        rows = [own_rows.get(piece) for piece in tokenizer.pieces]
    tokens = sum(map(len, (tokenizer or data.tokenizer).encode_all(texts))) / len(texts)
    return Head(tokenizer, rows, language, tokens * len(data.train) / (3600 * data.train.hours))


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


def _fit_to_text(
    own: Tokenizer, learnt: Tokenizer, texts: list[str], *, may_replace: bool
) -> Tokenizer:
    """Return the tokenizer `own` with what it lacks for `texts`, or else the `learnt` one."""
    learnt_pieces = learnt.pieces[FIRST_PIECE:]
    # The learnt tokenizer has each character of the whole set, and `texts` may be a sample.
    lacking = [x for x in learnt_pieces if len(x) == 1 and UNKNOWN in own.encode(x)]
    lacking = [x for x in lacking if x != WORD_START]
    if not lacking:
        log.info("The model's own head can spell the training text, and is kept.")
        return own
    counts = Counter("".join(texts).replace(" ", ""))
    share = sum(counts[letter] for letter in lacking) / max(1, counts.total())
    finding = (
        f"The model's vocabulary lacks {len(lacking)} characters, which are {share:.1%} of the "
        f"training text: {' '.join(lacking[:_MAX_LISTED])}."
    )
    if may_replace and share > _MIN_SHARE_FOR_NEW_HEAD:
        log.info(f"{finding} So the head has the text's own {len(learnt)} tokens.")
        return learnt
    added = lacking
    if share > _MIN_SHARE_FOR_PIECES and pieces.has_word_pieces(own):
        added = [piece for piece in learnt_pieces if not set(piece).isdisjoint(lacking)]
    extended = pieces.extend(own, added)
    log.info(f"{finding} So the head is extended by {len(extended) - len(own)} tokens.")
    return extended


@torch.no_grad()
def copy_rows(target: Tensor, own: Tensor, rows: Sequence[int | None]) -> None:
    """Fill each row of `target` with the row of `own` that `rows` names for it.

    A new token gets the mean of the rows beside the blank's. Its logit is then the mean logit, so
    the model's output stays what it was until training raises that.
    """
    if len(rows) != len(target):
        raise Refused("The model's own head needs its own vocabulary. Use model.head=new.")
    mean = own[torch.arange(len(own)) != rows[BLANK]].mean(0, keepdim=True)
    places = [len(own) if row is None else min(row, len(own)) for row in rows]
    target.copy_(torch.cat([own, mean])[places])


def copy_output_layer(
    layer: nn.Linear, weight: Tensor, bias: Tensor, rows: Sequence[int | None]
) -> None:
    """Fill `layer` from a pretrained `weight` and `bias`, as `copy_rows` does."""
    copy_rows(layer.weight, weight, rows)
    copy_rows(layer.bias, bias, rows)
    for token, row in enumerate(rows[:FIRST_PIECE]):
        if row is None or row >= len(weight):
            rule_out(layer, token)


@torch.no_grad()
def rule_out(layer: nn.Linear, token: int) -> None:
    """Make the output `layer` never give `token`."""
    layer.weight[token] = 0.0
    layer.bias[token] = _IMPOSSIBLE_LOGIT
