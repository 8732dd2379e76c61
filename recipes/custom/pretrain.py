"""Pretrain wav2vec 2.0 on audio without transcripts. The same command again resumes."""

from dataclasses import dataclass, field
from functools import partial

from asr_core.corpora import read_corpus
from asr_core.data import TrainingData, prepare_untranscribed
from asr_core.errors import Refused, require_choice
from asr_core.launcher import launch
from asr_core.layers import PretrainingConfig, require_transformers
from asr_core.losses import CodeUsage, ContrastiveConfig, contrastive_loss
from asr_core.trainer import RunConfig, start_training

import data


@dataclass
class DataConfig(data.DataConfig):
    """The recipe's data settings, for audio without transcripts.

    Attributes:
        crop_seconds (seconds): A longer utterance is cropped to this length, at a place that is
            drawn anew in each epoch.
    """

    max_seconds: float | None = None
    crop_seconds: float = 15.6


@dataclass
class Config(RunConfig):
    data: DataConfig = field(default_factory=DataConfig)
    model: PretrainingConfig = field(default_factory=PretrainingConfig)
    loss: ContrastiveConfig = field(default_factory=ContrastiveConfig)

    def check_installed(self, stage: str) -> None:
        require_choice("features.kind", self.features.kind, ["waveform"])
        require_transformers()


def untranscribed(cfg: DataConfig) -> TrainingData:
    if not cfg.train:
        raise Refused("Say where your audio is, as in 'data.train=[my/recordings]'.")
    train = read_corpus(list(map(cfg.path, cfg.train)), None, cfg, split="train")
    dev = read_corpus(list(map(cfg.path, cfg.dev)), None, cfg, split="dev")
    return prepare_untranscribed(
        cfg,
        train=train,
        dev=dev if cfg.dev else None,
        crop_seconds=cfg.crop_seconds,
        dev_fraction=cfg.dev_fraction,
    )


def pretrain(cfg: Config) -> float:
    with start_training(
        cfg,
        prepare_data=partial(untranscribed, cfg.data),
        build_model=cfg.model.build,
        compute_loss=partial(contrastive_loss, cfg.loss, cfg.seed),
        build_state=lambda model: {"usage": CodeUsage(model)},
    ) as trainer:
        for update in trainer.updates():
            trainer.state["usage"].update(trainer.step(update))
            if trainer.validation_due:
                trainer.validate()
            if trainer.checkpoint_due:
                trainer.save()
    return trainer.best_score


if __name__ == "__main__":
    launch(pretrain, Config, defaults="pretrain.yaml")
