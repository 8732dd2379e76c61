"""LibriSpeech: its parts, its transcripts and its augmentation."""

from dataclasses import dataclass, field
from pathlib import Path

from asr_core import data
from asr_core.errors import Refused, require, require_choice
from asr_core.tokenizer import TextConfig, TokenizerConfig

_HELD_OUT = {"dev": ["dev-clean", "dev-other"], "test": ["test-clean", "test-other"]}
SUBSETS = {
    "mini": {"train": ["train-clean-5"], "dev": ["dev-clean-2"], "test": ["dev-clean-2"]},
    "100h": {"train": ["train-clean-100"], **_HELD_OUT},
    "960h": {"train": ["train-clean-100", "train-clean-360", "train-other-500"], **_HELD_OUT},
}
_FROM_SUBSET = "<subset>"


@dataclass
class DataConfig(data.DataConfig):
    """LibriSpeech's settings.

    Attributes:
        subset: `960h`, `100h` or `mini`. It gives the parts for whichever of `data.train`,
            `data.dev` and `data.test` is not set. Mini LibriSpeech has no test set, so its dev set
            stands in.
        download_url: Where the corpus is downloaded from. Change it to use a mirror.
        musan_dir: If it is set, MUSAN's noise, music and speech are mixed into the training audio
            at 10 to 20 dB SNR. The corpus is downloaded there if need be.
        musan_probability (probability): The chance that an utterance gets such noise.
    """

    corpus_dir: str = "data/LibriSpeech"
    subset: str | None = None
    train: list[str] = field(default_factory=lambda: [_FROM_SUBSET])
    dev: list[str] = field(default_factory=lambda: [_FROM_SUBSET])
    test: list[str] = field(default_factory=lambda: [_FROM_SUBSET])
    min_seconds: float | None = 0.5
    max_seconds: float | None = 40.0
    download_url: str = "https://www.openslr.org/resources"
    musan_dir: str | None = None
    musan_probability: float = 0.5

    def __post_init__(self) -> None:
        if self.subset is not None:
            require_choice("data.subset", self.subset, SUBSETS)
            for name, parts in SUBSETS[self.subset].items():
                if getattr(self, name) == [_FROM_SUBSET]:
                    setattr(self, name, list(parts))
        chance = self.musan_probability
        require(0 <= chance <= 1, "data.musan_probability", chance, "from 0 to 1")
        super().__post_init__()


def read_parts(cfg: DataConfig, parts: list[str], text: TextConfig) -> list[data.Utterance]:
    """A part holds <speaker>/<chapter>/, with audio files and a list of `id words` lines."""
    utterances: list[data.Utterance] = []
    for part, folder in enumerate(Path(cfg.corpus_dir, name) for name in parts):
        if not folder.is_dir():
            raise data.missing_corpus(folder, "the parts in data.train, data.dev and data.test")
        before = len(utterances)
        for path in sorted(folder.glob("*/*/[!.]*.trans.txt")):
            for where, line in data.read_lines(path):
                name, *words = line.split()
                if not words:
                    raise Refused(f"{where} has no transcript. A line is an id and its words.")
                audio = path.with_name(f"{name}.flac")
                speaker = path.parent.parent.name
                said = text.normalize(" ".join(words))
                utterances.append(data.Utterance(name, audio, said, speaker, part=part))
        if len(utterances) == before:
            raise Refused(
                f"{folder} is empty: it has no transcripts in <speaker>/<chapter>/*.trans.txt. "
                "Unpack the part there, or choose another."
            )
    return sorted(utterances, key=lambda utterance: utterance.id)


def training_data(
    cfg: DataConfig, text: TextConfig, tokenizer: TokenizerConfig | None
) -> data.TrainingData:
    train = read_parts(cfg, cfg.train, text)
    dev = read_parts(cfg, cfg.dev, text)
    noise = None
    if cfg.musan_dir and cfg.augment:
        chance = cfg.musan_probability
        noise = data.NoiseMixer(Path(cfg.musan_dir), probability=chance, snr_db=(10, 20))
    augmentation = data.Augmentation(cfg.speeds, waveform=noise, features=cfg.spec_augment.apply)
    return data.prepare_training(cfg, tokenizer, train=train, dev=dev, augmentation=augmentation)


def scored_sets(cfg: DataConfig, text: TextConfig) -> dict[str, data.Manifest]:
    parts = dict.fromkeys(cfg.dev + cfg.test)
    return {part: data.prepare_set(cfg, part, read_parts(cfg, [part], text)) for part in parts}
