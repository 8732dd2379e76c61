"""Your own recordings, listed in a table or in another toolkit's manifest."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from asr_core import corpora, data
from asr_core.errors import Refused, require
from asr_core.tokenizer import TextConfig, TokenizerConfig


@dataclass
class DataConfig(data.DataConfig, corpora.ReadOptions):
    """The settings for a corpus that manifests list.

    Attributes:
        dev_fraction (fraction): Without `data.dev`, the share of the training utterances that is
            held out, up to about 2,000. Whole speakers are taken, unless they are unknown or too
            few.
    """

    corpus_dir: str = "."
    train: list[str] = field(default_factory=list)
    dev: list[str] = field(default_factory=list)
    test: list[str] = field(default_factory=list)
    dev_fraction: float = 0.1
    max_seconds: float | None = 40.0

    def __post_init__(self) -> None:
        super().__post_init__()
        share = self.dev_fraction
        require(0 < share <= 0.5, "data.dev_fraction", share, "above 0, and at most 0.5")
        if self.audio_dir:
            self.audio_dir = str(self.path(self.audio_dir))

    def check_parts(self) -> None:
        """Any may be empty here. `train` is checked when it is read."""

    def path(self, given: str) -> Path:
        return Path(self.corpus_dir, Path(given).expanduser()).expanduser().absolute()


def set_names(role: str, paths: list[str]) -> list[str]:
    """`dev` or `test` for a single path; else that and the file's name, or else a number."""
    if len(paths) <= 1:
        return [role]
    stems = [Path(path).name.partition(".")[0] for path in paths]
    counts = Counter(stems)
    return [f"{role}-{x if counts[x] == 1 else n}" for n, x in enumerate(stems, 1)]


def read(cfg: DataConfig, split: str, paths: list[str], text: TextConfig) -> data.Listing:
    """The folder of a whole corpus stands for its `split`."""
    return corpora.read_corpus([cfg.path(path) for path in paths], text, cfg, split=split)


def train_and_dev(cfg: DataConfig, text: TextConfig) -> tuple[data.Listing, data.Listing]:
    if not cfg.train:
        raise Refused("Say where your transcripts are, as in 'data.train=[my/train.csv]'.")
    train = read(cfg, "train", cfg.train, text)
    if cfg.dev:
        return train, read(cfg, "dev", cfg.dev, text)
    return corpora.split_dev(train, cfg.dev_fraction)


def training_data(
    cfg: DataConfig,
    text: TextConfig,
    tokenizer: TokenizerConfig | None,
    frame_rate: float | None = None,
) -> data.TrainingData:
    """The test sets are prepared too, so that what is wrong with them shows before training."""
    train, dev = train_and_dev(cfg, text)
    tests = _each(cfg, "test", cfg.test, text)
    augmentation = data.Augmentation(cfg.speeds, features=cfg.spec_augment.apply)
    prepared = data.prepare_training(
        cfg, tokenizer, train=train, dev=dev, augmentation=augmentation, frame_rate=frame_rate
    )
    for name, held_out in {"dev": prepared.dev, **tests}.items():
        data.warn_of_overlap(name, held_out, prepared.train)
        data.warn_of_characters(name, held_out, prepared.tokenizer)
    return prepared


def scored_sets(cfg: DataConfig, text: TextConfig) -> dict[str, data.Manifest]:
    dev = _each(cfg, "dev", cfg.dev, text)
    dev = dev or {"dev": data.prepare_set(cfg, "dev", train_and_dev(cfg, text)[1])}
    return dev | _each(cfg, "test", cfg.test, text)


def _each(
    cfg: DataConfig, role: str, paths: list[str], text: TextConfig
) -> dict[str, data.Manifest]:
    pairs = zip(set_names(role, paths), paths, strict=False)
    listings = {name: read(cfg, role, [path], text) for name, path in pairs}
    return {name: data.prepare_set(cfg, name, listing) for name, listing in listings.items()}
