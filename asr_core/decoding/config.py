"""The `decode` settings."""

import math
import re
from dataclasses import dataclass
from numbers import Integral

from asr_core.decoding.candidates import Weights
from asr_core.errors import require, require_choice, require_not_negative, require_positive

# `greedy` reads a model's transducer if it has one. `modified_beam` needs that, and the rest CTC.
METHODS = ("greedy", "ctc_greedy", "prefix_beam", "modified_beam", "attention_rescoring", "hlg")
STAGES = ("lm", "lexicon", "graph")
MAX_BEAM = 1000  # Time and memory grow with the beam.


@dataclass
class DecodeConfig:
    """The settings under `decode`, which docs/decoding.md describes."""

    method: str = "greedy"
    checkpoint: str = "last"  # or "best", or a path
    average: int = 1
    lm: str | None = None  # "train", or an ARPA file
    lm_order: int = 3
    lexicon: str | None = None  # "lm", or a file of words
    beam: int = 20
    search_beam: float = 20.0
    lattice_beam: float = 8.0
    max_active_states: int = 10_000
    lm_weight: float | None = None  # None: chosen on the dev sets
    word_bonus: float | None = None
    attention_weight: float | None = None
    stop_after: str | None = None
    weights: str | None = None  # "ema" or "raw"; None: the moving average, if there is one
    name: str | None = None  # added to the names of the output folders
    chunk_ms: int | None = None  # one that a streaming model was trained with; None: offline
    ctc_weight: float | None = None  # of CTC's score for the candidates of modified_beam

    def __post_init__(self) -> None:
        require_choice("decode.method", self.method, METHODS)
        require_positive("decode", self, "average", "search_beam", "lattice_beam")
        require_positive("decode", self, "max_active_states", "chunk_ms")
        require_not_negative("decode", self, "lm_weight", "attention_weight", "ctc_weight")
        is_usable = isinstance(self.beam, Integral) and 1 <= self.beam <= MAX_BEAM
        require(is_usable, "decode.beam", self.beam, f"a whole number from 1 to {MAX_BEAM}")
        require(1 <= self.lm_order <= 9, "decode.lm_order", self.lm_order, "from 1 to 9")
        require(math.isfinite(self.word_bonus or 0), "decode.word_bonus", self.word_bonus, "finite")
        if self.weights is not None:
            require_choice("decode.weights", self.weights, ("ema", "raw"))
        is_plain = self.name is None or bool(re.fullmatch(r"[\w.+-]+", self.name))
        require(is_plain, "decode.name", self.name, "letters, digits and the signs _ . + -")
        if self.stop_after is not None:
            require_choice("decode.stop_after", self.stop_after, STAGES)

    @property
    def is_greedy(self) -> bool:
        """True if the method takes each frame's best token, with no beam or language model."""
        return self.method in ("greedy", "ctc_greedy")

    @property
    def lm_source(self) -> str | None:
        """The language model that the method uses, if any. HLG cannot do without one."""
        return self._choose_source(self.lm, hlg_default="train")

    @property
    def lexicon_source(self) -> str | None:
        """The lexicon that the method uses, if any. HLG takes the language model's by default."""
        return self._choose_source(self.lexicon, hlg_default="lm")

    @property
    def search_weights(self) -> Weights:
        """The weights that are set, and for the others the values from which tuning starts."""
        given = {name: getattr(self, name) for name in Weights._fields}
        return Weights(**{name: value for name, value in given.items() if value is not None})

    @property
    def free_weights(self) -> list[str]:
        """The names of the weights to tune on the dev sets: used by the method, and not set."""
        used = ["lm_weight", "word_bonus"] if self.lm_source else []
        if self.method == "attention_rescoring":
            used.append("attention_weight")
        if self.method == "modified_beam":
            used.append("ctc_weight")
        return [name for name in used if getattr(self, name) is None]

    def _choose_source(self, given: str | None, hlg_default: str) -> str | None:
        if self.is_greedy:
            return None
        if given:
            return given
        return hlg_default if self.method == "hlg" else None
