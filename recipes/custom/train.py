"""Train a model. The same command again resumes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from asr_core.data import Batch, TrainingData
from asr_core.errors import require_fraction
from asr_core.launcher import launch
from asr_core.layers import SpeechModel
from asr_core.losses import Loss, attention_loss, ctc_loss
from asr_core.models import conformer
from asr_core.models.whisper import WhisperConfig, WhisperLoss, with_joining
from asr_core.trainer import RunConfig, start_training

from data import DataConfig, training_data
from model import ModelConfig, build_features, build_model, build_tokenizer


@dataclass
class LossConfig(conformer.LossOptions):
    """The loss's weights. The base class has LF-MMI, the transducer and CR-CTC.

    Attributes:
        attention_weight (fraction): The attention decoder's share of the loss. CTC has the rest.
        label_smoothing (probability): The mass that the attention loss gives to wrong tokens.
    """

    attention_weight: float = 0.7
    label_smoothing: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        require_fraction("loss", self, "attention_weight", "label_smoothing")


@dataclass
class Config(RunConfig):
    data: DataConfig = field(default_factory=DataConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    whisper: WhisperConfig = field(default_factory=WhisperConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.model.check_against(self.features, self.decode)
        self.loss.check_against(self.model)

    def check_installed(self, stage: str) -> None:
        self.model.check_installed()
        self.loss.check_installed(stage, self.device)
        super().check_installed(stage)


def compute_loss(
    cfg: LossConfig, model: SpeechModel, batch: Batch, criterion: Callable[..., Tensor] = ctc_loss
) -> Loss:
    encoding = model(batch.features, batch.feature_lengths)
    ctc = criterion(encoding, batch.tokens, batch.token_lengths)
    loss = Loss(ctc, frames=int(encoding.lengths.sum()), encoding=encoding)
    decoder = getattr(model, "decoder", None)
    if decoder is not None and cfg.attention_weight:
        logits = decoder(batch.tokens, encoding)
        attention = attention_loss(
            logits, batch.tokens, batch.token_lengths, smoothing=cfg.label_smoothing
        )
        loss.total = (1 - cfg.attention_weight) * ctc + cfg.attention_weight * attention
        loss.parts = {cfg.kind: ctc, "attention": attention}
    return loss


def prepare_data(cfg: Config) -> TrainingData:
    data = training_data(cfg.data, cfg.text, cfg.tokenizer, cfg.model.frame_rate)
    cfg.model.fit_to(data, cfg.text)
    if cfg.model.is_whisper:
        return with_joining(cfg.whisper, data)
    return conformer.augment_for(cfg.loss, data)


def build_loss(cfg: Config, data: TrainingData) -> Callable[..., Loss]:
    if cfg.model.is_whisper:
        smoothing = cfg.loss.label_smoothing
        return WhisperLoss(cfg.whisper, cfg.text, data, smoothing=smoothing, seed=cfg.seed)
    own_loss = partial(compute_loss, cfg.loss)
    return conformer.build_objective(cfg.loss, own_loss, data, seed=cfg.seed)


def train(cfg: Config) -> float:
    with start_training(
        cfg,
        prepare_data=partial(prepare_data, cfg),
        build_model=partial(build_model, cfg.model, cfg.features.num_bins),
        build_loss=partial(build_loss, cfg),
        build_tokenizer=partial(build_tokenizer, cfg.model, cfg.text),
        build_features=partial(build_features, cfg.model, cfg.features),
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
