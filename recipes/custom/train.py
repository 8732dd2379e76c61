"""Train a model. The same command again resumes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from asr_core.data import Batch, TrainingData
from asr_core.errors import Refused, require_choice, require_fraction, require_positive
from asr_core.launcher import launch
from asr_core.layers import SpeechModel, require_transformers
from asr_core.losses import Loss, MmiLoss, attention_loss, ctc_loss, require_k2
from asr_core.trainer import RunConfig, start_training

from data import DataConfig, training_data
from model import ModelConfig, build_model


@dataclass
class LossConfig:
    kind: str = "ctc"  # or "mmi", which needs k2
    attention_weight: float = 0.7  # `kind` has the rest, or all if the model has no decoder
    label_smoothing: float = 0.1
    lattice_beam: float = 8.0  # of MMI's denominator
    den_scale: float = 0.9  # the rest is CTC, without which greedy decoding and validation fail

    def __post_init__(self) -> None:
        require_choice("loss.kind", self.kind, ("ctc", "mmi"))
        require_positive("loss", self, "lattice_beam", "den_scale")
        require_fraction("loss", self, "attention_weight", "label_smoothing")


@dataclass
class Config(RunConfig):
    data: DataConfig = field(default_factory=DataConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    loss: LossConfig = field(default_factory=LossConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.model.pretrained) != (self.features.kind == "waveform"):
            raise Refused(
                "model.pretrained and features.kind=waveform go together: add +exp=wav2vec2."
            )

    def check_installed(self, stage: str) -> None:
        if self.model.pretrained:
            require_transformers()
        if self.loss.kind == "mmi" and stage != "decode":
            require_k2("loss.kind=mmi", self.device)
        super().check_installed(stage)


def compute_loss(
    cfg: LossConfig, model: SpeechModel, batch: Batch, mmi: MmiLoss | None = None
) -> Loss:
    encoding = model(batch.features, batch.feature_lengths)
    aligned = (mmi or ctc_loss)(encoding, batch.tokens, batch.token_lengths)
    loss = Loss(aligned, frames=int(encoding.lengths.sum()))
    if (decoder := getattr(model, "decoder", None)) is not None and cfg.attention_weight:
        logits = decoder(batch.tokens, encoding)
        attention = attention_loss(
            logits, batch.tokens, batch.token_lengths, smoothing=cfg.label_smoothing
        )
        loss.total = (1 - cfg.attention_weight) * aligned + cfg.attention_weight * attention
        loss.parts = {cfg.kind: aligned, "attention": attention}
    return loss


def build_loss(cfg: LossConfig, data: TrainingData) -> Callable[[SpeechModel, Batch], Loss]:
    if cfg.kind == "ctc":
        return partial(compute_loss, cfg)
    mmi = MmiLoss(data, beam=cfg.lattice_beam, den_scale=cfg.den_scale)
    return partial(compute_loss, cfg, mmi=mmi)


def train(cfg: Config) -> float:
    with start_training(
        cfg,
        prepare_data=partial(
            training_data, cfg.data, cfg.text, cfg.tokenizer, cfg.model.frame_rate
        ),
        build_model=partial(build_model, cfg.model, cfg.features.num_bins),
        build_loss=partial(build_loss, cfg.loss),
        build_tokenizer=partial(cfg.model.own_tokenizer, cfg.text),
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
