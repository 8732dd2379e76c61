"""Train a conformer. The same command again resumes."""

from dataclasses import dataclass, field
from functools import partial

from asr_core.data import Batch
from asr_core.errors import require
from asr_core.launcher import launch
from asr_core.losses import Loss, attention_loss, ctc_loss
from asr_core.trainer import RunConfig, start_training

from data import DataConfig, training_data
from model import Conformer, ModelConfig


@dataclass
class LossConfig:
    attention_weight: float = 0.7  # CTC has the rest, or all if the model has no decoder
    label_smoothing: float = 0.1

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            require(0 <= value < 1, f"loss.{name}", value, "from 0 to below 1")


@dataclass
class Config(RunConfig):
    data: DataConfig = field(default_factory=DataConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    loss: LossConfig = field(default_factory=LossConfig)


def compute_loss(cfg: LossConfig, model: Conformer, batch: Batch) -> Loss:
    encoding = model(batch.features, batch.feature_lengths)
    frames = int(encoding.lengths.sum())
    ctc = ctc_loss(encoding, batch.tokens, batch.token_lengths)
    if model.decoder is None or cfg.attention_weight == 0:
        return Loss(ctc, frames)
    logits = model.decoder(batch.tokens, encoding)
    attention = attention_loss(
        logits, batch.tokens, batch.token_lengths, smoothing=cfg.label_smoothing
    )
    total = (1 - cfg.attention_weight) * ctc + cfg.attention_weight * attention
    return Loss(total, frames, {"ctc": ctc, "attention": attention})


def train(cfg: Config) -> float:
    with start_training(
        cfg,
        prepare_data=partial(training_data, cfg.data, cfg.text, cfg.tokenizer),
        build_model=partial(Conformer, cfg.model, cfg.features.num_bins),
        compute_loss=partial(compute_loss, cfg.loss),
    ) as trainer:
        for update in trainer.updates():
            trainer.step(update)
            if trainer.validation_due:
                trainer.validate()
            if trainer.checkpoint_due:
                trainer.save()
    return trainer.best_wer


if __name__ == "__main__":
    launch(train, Config)
