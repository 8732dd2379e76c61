"""The `decode` settings."""

import math
import re
from dataclasses import dataclass
from numbers import Integral

from asr_core.decoding.candidates import Weights
from asr_core.errors import require, require_choice, require_not_negative, require_positive

# `greedy` reads a model's transducer if it has one. `modified_beam` needs that, `beam` is
# Whisper's, and the rest need CTC.
METHODS = (
    "greedy",
    "beam",
    "ctc_greedy",
    "prefix_beam",
    "modified_beam",
    "attention_rescoring",
    "hlg",
)
STAGES = ("lm", "lexicon", "graph")
MAX_BEAM = 1000  # Time and memory grow with the beam.


@dataclass
class DecodeConfig:
    """Which checkpoint `decode.py` takes, and how it searches.

    Attributes:
        method: The search: `greedy`, `ctc_greedy`, `prefix_beam`, `modified_beam`,
            `attention_rescoring` or `hlg`. Whisper has `greedy` and `beam`.
        checkpoint: `last`, `best` by `train.best_by`, or the path of a checkpoint.
        average (checkpoints): Decode the mean of so many of the last or the best checkpoints. Given
            to training too, it raises `checkpoint.keep_last` or `checkpoint.keep_best` to match. It
            does not apply if `decode.checkpoint` is a path.
        lm: The n-gram language model for shallow fusion: an ARPA file, which may be pruned and
            compressed but not binary; or `train`, to estimate one from the training text. `hlg`
            takes `null` as `train`.
        lm_order (words): The order of the model that `decode.lm=train` estimates. It has modified
            Kneser-Ney smoothing, and is not pruned.
        lexicon: The only words that may come out: a file, of which the first column is read; or
            `lm`, for the language model's words. `null` allows any word, but `hlg` takes it as
            `lm`.
        beam (hypotheses): The beam size: how many prefixes are kept at each frame, from 1 to 1,000.
        search_beam (nats): The beam with which `hlg` prunes during its search.
        lattice_beam (nats): The beam with which `hlg` prunes its lattices.
        max_active_states (states): The most states that `hlg` keeps at each frame. Lower it to save
            memory.
        lm_weight (factor): The weight of the language model's log probability, against an acoustic
            weight of 1. With `null` it is chosen on the dev sets.
        word_bonus (nats for each word): The word insertion bonus. With `null` it is chosen on the
            dev sets.
        attention_weight (factor): The weight of the attention decoder's score in
            `attention_rescoring`. With `null` it is chosen on the dev sets.
        stop_after: End after making the `lm`, the `lexicon` or the `graph`, without decoding. Each
            is cached in `data.prepared_dir`.
        weights: `ema` for the moving average of `train.ema_decay`, or `raw` for the trained
            weights. `null` takes the average if there is one.
        name: A label that keeps two results of one method apart, in the folder `METHOD__NAME`.
        chunk_ms (milliseconds): Decode a streaming model in chunks of this size, one of
            `model.chunk_ms`. The results go to a folder such as `greedy__320ms`. `null` decodes
            offline.
        ctc_weight (factor): The weight of CTC's score for the candidates of `modified_beam`. With
            `null` it is chosen on the dev sets.
    """

    method: str = "greedy"
    checkpoint: str = "last"
    average: int = 1
    lm: str | None = None
    lm_order: int = 3
    lexicon: str | None = None
    beam: int = 20
    search_beam: float = 20.0
    lattice_beam: float = 8.0
    max_active_states: int = 10_000
    lm_weight: float | None = None
    word_bonus: float | None = None
    attention_weight: float | None = None
    stop_after: str | None = None
    weights: str | None = None
    name: str | None = None
    chunk_ms: int | None = None
    ctc_weight: float | None = None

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
