"""The `data` settings that all recipes share. A recipe's subclass adds those of its corpus."""

from dataclasses import dataclass, field
from pathlib import Path

from asr_core.errors import require, require_not_negative, require_positive
from asr_core.features.augment import SpecAugmentConfig


@dataclass
class DataConfig:
    """The corpus, its filters, its augmentation and its loading.

    Attributes:
        corpus_dir: The folder of the corpus, which only the download writes to. In the custom
            recipe, relative paths to manifests start here.
        prepared_dir: The folder in which prepared sets, tokenizers and language models are cached.
            Jobs may share it.
        train: The corpus's parts, or the manifests, to train on. A single one needs no brackets.
        dev: The parts or manifests to validate on, which validation pools. Decoding scores each by
            itself, and chooses the weights of its search on them.
        test: The parts or manifests that only decoding scores.
        min_seconds (seconds): Shorter training utterances are left out. `null` sets no bound.
        max_seconds (seconds): Longer training utterances are left out. `null` sets no bound.
        augment: `false` turns off all augmentation: speed perturbation, SpecAugment, noise and
            reverberation.
        speeds (factors from 0.5 to 2): Speed perturbation. Each epoch uses each utterance at one of
            these speeds, drawn at random. `[1.0]` turns it off.
        num_workers (processes for each GPU): The data loader's workers, in training, validation and
            decoding. With 0 the rank reads its own audio. With `null` they get the rank's spare
            cores: 1 to 12 beside a GPU, and 0 to 2 on a CPU.
        io_retry_seconds (seconds): How long audio that gives an I/O error is tried again.
        weights (relative shares): The share of the training audio, by duration, that each entry of
            `data.train` gets. With `null` an epoch is one pass over each.
        max_empty (fraction): The largest share of the training utterances that may have an empty
            transcript. They are trained as silence. Above it, a new run is refused.
        max_left_out (fraction): The largest share of the training hours that may be lost to the
            duration filters, unreadable audio, or transcripts too long for their audio. Above it, a
            new run is refused. Unreadable audio without a stated duration counts as an average
            utterance.
        noise_dir: A folder of noise, music or babble, at any depth, to mix into the training audio.
        noise_probability (probability): The chance that an utterance gets such noise.
        noise_snr_db (dB): The lowest and the highest signal-to-noise ratio. Each utterance draws
            one between them.
        rir_dir: A folder of room impulse responses (RIRs), at any depth, with which the training
            audio is reverberated before it gets noise.
        rir_probability (probability): The chance that an utterance is reverberated.
    """

    corpus_dir: str = "data/${recipe}"
    prepared_dir: str = "data/prepared/${recipe}"
    train: list[str] = field(default_factory=lambda: ["train"])
    dev: list[str] = field(default_factory=lambda: ["dev"])
    test: list[str] = field(default_factory=lambda: ["test"])
    min_seconds: float | None = None
    max_seconds: float | None = None
    augment: bool = True
    speeds: list[float] = field(default_factory=lambda: [0.9, 1.0, 1.1])
    spec_augment: SpecAugmentConfig = field(default_factory=SpecAugmentConfig)
    num_workers: int | None = None
    io_retry_seconds: float = 15.0
    weights: list[float] | None = field(default=None, kw_only=True)
    max_empty: float = field(default=0.2, kw_only=True)
    max_left_out: float = field(default=0.2, kw_only=True)
    noise_dir: str | None = field(default=None, kw_only=True)
    noise_probability: float = field(default=0.5, kw_only=True)
    noise_snr_db: list[float] = field(default_factory=lambda: [5.0, 20.0], kw_only=True)
    rir_dir: str | None = field(default=None, kw_only=True)
    rir_probability: float = field(default=0.5, kw_only=True)

    def __post_init__(self) -> None:
        require_not_negative("data", self, "min_seconds", "num_workers", "io_retry_seconds")
        require_positive("data", self, "max_seconds")
        for name in ("max_empty", "max_left_out", "noise_probability", "rir_probability"):
            share = getattr(self, name)
            require(0 <= share <= 1, f"data.{name}", share, "a share from 0 to 1, such as 0.2")
        for name in ("train", "dev", "test"):
            parts = getattr(self, name)
            require(len(set(parts)) == len(parts), f"data.{name}", parts, "free of repeats")
        self.check_parts()
        is_valid = 0 < len(self.speeds) < 100 and all(0.5 <= speed <= 2 for speed in self.speeds)
        require(is_valid, "data.speeds", self.speeds, "a list of factors from 0.5 to 2")
        ratios = self.noise_snr_db
        is_range = len(ratios) == 2 and -100 <= ratios[0] <= ratios[1] <= 100
        require(is_range, "data.noise_snr_db", ratios, "the lowest and the highest, such as [5,20]")
        weights = self.weights
        if weights is not None:
            expected = f"a list of {len(self.train)}: a number for each entry of data.train"
            require(len(weights) == len(self.train), "data.weights", weights, expected)
            is_valid = all(0 <= weight < 1e30 for weight in weights) and sum(weights) > 0
            require(is_valid, "data.weights", weights, "numbers of 0 or more, and not all 0")

    def check_parts(self) -> None:
        """Refuse an empty `train` or `dev`. A recipe that needs no dev set overrides this."""
        for name in ("train", "dev"):
            parts = getattr(self, name)
            require(bool(parts), f"data.{name}", parts, "a list of one or more")

    @property
    def dev_name(self) -> str:
        """The name under which the dev set's results are reported."""
        return "+".join(Path(part).name for part in self.dev) or "dev"

    def keeps(self, seconds: float) -> bool:
        """Return True if a training utterance of so many `seconds` passes the filters."""
        return (self.min_seconds or 0) <= seconds <= (self.max_seconds or seconds)
