"""Tokens: SentencePiece pieces or characters."""

import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import sentencepiece

from asr_core.errors import Refused, require, require_choice
from asr_core.text import TextConfig as TextConfig  # Recipes import it from here.

BLANK = 0
"""The id of the blank of CTC and of a transducer."""
SOS_EOS = 1
"""The id that starts and ends a sentence for an attention decoder."""
UNKNOWN = 2
"""The id of what the vocabulary cannot spell."""
FIRST_PIECE = 3
"""The first id that stands for text."""
WORD_START = "\u2581"
"""The sign that SentencePiece writes for a space."""


@dataclass
class TokenizerConfig:
    """The SentencePiece tokenizer that is learnt from the training text.

    Attributes:
        kind: `unigram` or `bpe` for subwords, or `char` for characters.
        vocab_size (tokens): The size of the vocabulary. Too little text gives a smaller one, with a
            warning. `char` ignores it.
    """

    kind: str = "unigram"
    vocab_size: int = 5000

    def __post_init__(self) -> None:
        require_choice("tokenizer.kind", self.kind, ("unigram", "bpe", "char"))
        size = self.vocab_size
        require(size > FIRST_PIECE, "tokenizer.vocab_size", size, f"above {FIRST_PIECE}")


class Tokenizer:
    """A SentencePiece model in which 0 is the blank, 1 is sos/eos and 2 is unknown.

    Args:
        model: The bytes of the serialised model, as in a `bpe.model` file.
    """

    def __init__(self, model: bytes) -> None:
        self.model = model
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=model)

    @classmethod
    def train(cls, texts: Iterable[str], config: TokenizerConfig) -> "Tokenizer":
        """Learn pieces from `texts` as `config` says. Too little text gives fewer of them."""
        model = io.BytesIO()
        # SentencePiece would report an error in reading, or a stop signal, as a fault of its own.
        interruptions: list[BaseException] = []

        def escaped() -> Iterator[str]:
            try:
                # It would skip a marker that is spelt like its own piece, and lack its letters.
                for text in texts:
                    yield text.replace("<unk>", "<unk >")
            except BaseException as error:
                interruptions.append(error)
                raise

        sentencepiece.set_random_generator_seed(0)
        try:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=escaped(),
                model_writer=model,
                model_type=config.kind,
                vocab_size=100_000 if config.kind == "char" else config.vocab_size,
                hard_vocab_limit=False,
                character_coverage=1.0,
                normalization_rule_name="identity",
                input_sentence_size=2_000_000,
                max_sentence_length=1 << 16,
                pad_id=BLANK,
                pad_piece="<blk>",
                bos_id=SOS_EOS,
                bos_piece="<sos/eos>",
                eos_id=-1,
                unk_id=UNKNOWN,
                unk_surface="<unk>",
                num_threads=1,  # The pieces depend on the number of threads.
                minloglevel=2,
            )
        except (RuntimeError, ValueError) as error:
            if interruptions and not isinstance(interruptions[0], GeneratorExit):
                raise interruptions[0] from None
            raise Refused(
                f"Cannot learn a {config.kind} tokenizer of tokenizer.vocab_size="
                f"{config.vocab_size}. The training set needs some text, and the vocabulary needs "
                f"room for all its characters. SentencePiece says: {str(error).split('] ')[-1]}"
            ) from error
        return cls(model.getvalue())

    @classmethod
    def from_symbols(cls, symbols: Sequence[str], *, leading_space: bool = False) -> "Tokenizer":
        """Build a tokenizer that has exactly the pieces `symbols` after the special ones.

        A space is a piece of its own. With `leading_space`, one comes before the first word too.
        """
        from sentencepiece.sentencepiece_model_pb2 import ModelProto

        model = ModelProto()
        kinds = ModelProto.SentencePiece
        special = {"<blk>": kinds.CONTROL, "<sos/eos>": kinds.CONTROL, "<unk>": kinds.UNKNOWN}
        for piece, kind in special.items():
            model.pieces.add(piece=piece, type=kind)
        for piece in symbols:  # With equal scores, the spelling with the fewest pieces wins.
            kind = kinds.CONTROL if piece == "</s>" else kinds.NORMAL
            model.pieces.add(piece=piece, score=-1.0, type=kind)
        model.trainer_spec.unk_surface = "<unk>"
        model.normalizer_spec.add_dummy_prefix = leading_space
        return cls(model.SerializeToString())

    def __len__(self) -> int:
        """Return the size of the vocabulary, with the three special tokens."""
        return int(self._processor.get_piece_size())

    @property
    def pieces(self) -> list[str]:
        """The text of each token by its id, with `WORD_START` for a space."""
        return [self._processor.id_to_piece(token) for token in range(len(self))]

    @property
    def scores(self) -> list[float]:
        """SentencePiece's score of each token by its id: a log-probability in a unigram model."""
        return [self._processor.get_score(token) for token in range(len(self))]

    @cached_property
    def surfaces(self) -> list[str]:
        """The pieces, but empty for those that stand for no text, such as the blank."""
        is_control = self._processor.is_control
        return ["" if is_control(token) else piece for token, piece in enumerate(self.pieces)]

    def surfaces_of(self, tokens: Sequence[int]) -> list[str]:
        """Return the text that each of `tokens` adds to those before it."""
        return [self.surfaces[token] for token in tokens]

    @property
    def has_leading_space(self) -> bool:
        """True if a text's tokens begin with a space, as they do for every learnt tokenizer."""
        return self.split("a")[0].startswith(WORD_START)

    def encode(self, text: str) -> list[int]:
        """Return the token ids of a text.

        Args:
            text: A normalised transcript. What the pieces cannot spell becomes `UNKNOWN`.
        """
        return list(self._processor.encode(text))

    def encode_all(self, texts: list[str]) -> list[list[int]]:
        """Return the token ids of each of `texts`, in one call to SentencePiece."""
        return list(self._processor.encode(texts, num_threads=1)) if texts else []

    def split(self, text: str) -> list[str]:
        """Return the part of `text` that each of its tokens stands for, also an unknown one."""
        return list(self._processor.encode(text, out_type=str))

    def decode(self, tokens: Sequence[int]) -> str:
        """Return the text of tokens, with single spaces between its words.

        Args:
            tokens: The token ids. Blanks and sos/eos give no text, and `UNKNOWN` gives `<unk>`.
        """
        return " ".join(self._processor.decode(list(tokens)).split())


class TextCodec(Tokenizer):
    """A model family's own tokenizer, whose rules are not SentencePiece's.

    A subclass implements `encode`, `decode` and `serialize`. Its ids keep the meaning of the first
    three, so a foreign vocabulary is shifted by `FIRST_PIECE`.

    Args:
        pieces: The distinct text of each token from `FIRST_PIECE` on, with `WORD_START` for a
            space. Word times, and the comparison of two vocabularies, go by these.
    """

    def __init__(self, pieces: Sequence[str]) -> None:
        super().__init__(Tokenizer.from_symbols(pieces).model)

    def encode(self, text: str) -> list[int]:
        """Return the tokens of `text`, with `UNKNOWN` for what it cannot spell."""
        raise NotImplementedError

    def decode(self, tokens: Sequence[int]) -> str:
        """Return the text of `tokens`, with single spaces between its words."""
        raise NotImplementedError

    def serialize(self) -> bytes:
        """Return all that it takes to build this again, which each checkpoint then holds.

        `asr_core.models.saved_tokenizer` gives it back when the model is loaded.
        """
        raise NotImplementedError

    def encode_all(self, texts: list[str]) -> list[list[int]]:
        return [self.encode(text) for text in texts]

    def split(self, text: str) -> list[str]:
        return [self._processor.id_to_piece(token) for token in self.encode(text)]


def frames_needed(tokens: Sequence[int]) -> int:
    """Return the fewest frames in which CTC can emit `tokens`, and at least 1.

    CTC needs a frame for each token, and one for a blank between equal neighbours.
    """
    return max(1, len(tokens) + count_repeats(tokens))


def count_repeats(tokens: Sequence[int]) -> int:
    """Count the `tokens` that equal the one before them."""
    return sum(left == right for left, right in pairwise(tokens))
