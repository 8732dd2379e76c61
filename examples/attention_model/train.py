"""Train the attention model on manifests in any format. The same command again resumes."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from asr_core import corpora, data
from asr_core.launcher import launch
from asr_core.losses import Loss, attention_loss
from asr_core.trainer import RunConfig, start_training

from model import AttentionModel, ModelConfig, build_features, build_model


@dataclass
class Config(RunConfig):
    model: ModelConfig = field(default_factory=ModelConfig)


def read(cfg: Config, paths: list[str]) -> data.Listing:
    return corpora.read_corpus([Path(path) for path in paths], cfg.text, corpora.ReadOptions())


def prepare_data(cfg: Config) -> data.TrainingData:
    return data.prepare_training(
        cfg.data,
        cfg.tokenizer,
        train=read(cfg, cfg.data.train),
        dev=read(cfg, cfg.data.dev),
        augmentation=data.Augmentation(cfg.data.speeds, features=cfg.data.spec_augment.apply),
    )


def compute_loss(model: AttentionModel, batch: data.Batch) -> Loss:
    logits = model.decoder(batch.tokens, model(batch.features, batch.feature_lengths))
    total = attention_loss(logits, batch.tokens, batch.token_lengths, smoothing=0.1)
    return Loss(total, frames=int((batch.token_lengths + 1).sum()))


def train(cfg: Config) -> float:
    with start_training(
        cfg,
        prepare_data=partial(prepare_data, cfg),
        build_features=partial(build_features, cfg.model, cfg.features),
        build_model=partial(build_model, cfg.model, cfg.features.num_bins),
        compute_loss=compute_loss,
    ) as trainer:
        for update in trainer.updates():
            trainer.step(update)
            if trainer.validation_due:
                trainer.validate()
            if trainer.checkpoint_due:
                trainer.save()
    return trainer.best_score


if __name__ == "__main__":
    launch(train, Config)
