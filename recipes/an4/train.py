"""Train a model. The same command again resumes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from asr_core.data import Batch, TrainingData, TwoViews, for_two_views
from asr_core.errors import (
    Refused,
    require,
    require_choice,
    require_fraction,
    require_not_negative,
    require_positive,
)
from asr_core.launcher import launch
from asr_core.layers import SpeechModel, require_transformers
from asr_core.losses import (
    Loss,
    MmiLoss,
    attention_loss,
    consistency_loss,
    ctc_loss,
    require_k2,
    transducer_loss,
)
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
    ctc_weight: float = 0.2  # of all the above, beside a transducer
    lm_scale: float = 0.25  # the decoder's own share in the transducer's simple loss
    modified: bool = False  # whether its loss allows only one token in a frame
    consistency_weight: float = 0.0  # above 0, CTC must agree on two views of each utterance
    time_masking: float = 2.5  # of those views, relative to data.spec_augment
    warmup_steps: int = 2000  # of the pruned loss and of consistency

    def __post_init__(self) -> None:
        require_choice("loss.kind", self.kind, ("ctc", "mmi"))
        require_positive("loss", self, "lattice_beam", "den_scale")
        require_fraction("loss", self, "attention_weight", "label_smoothing", "lm_scale")
        require_not_negative("loss", self, "ctc_weight", "consistency_weight")
        require_not_negative("loss", self, "time_masking", "warmup_steps")

    def warmth(self, step: int) -> float:
        return step / self.warmup_steps if step < self.warmup_steps else 1.0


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
        if self.model.pretrained and (self.model.joiner_dim or self.model.streaming):
            raise Refused("model.joiner_dim and model.streaming are not for model.pretrained.")
        if self.model.streaming and self.features.normalize == "utterance":
            raise Refused("model.streaming needs features.normalize=none: a stream has no end.")
        if self.decode.method == "modified_beam" and not self.model.joiner_dim:
            raise Refused("decode.method=modified_beam needs a transducer: set model.joiner_dim.")
        sizes, chunk_ms = self.model.chunk_ms if self.model.streaming else [], self.decode.chunk_ms
        expected = f"null, or with model.streaming one of {self.model.chunk_ms}"
        require(chunk_ms in (None, *sizes), "decode.chunk_ms", chunk_ms, expected)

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
    loss = Loss(aligned, frames=int(encoding.lengths.sum()), encoding=encoding)
    if (decoder := getattr(model, "decoder", None)) is not None and cfg.attention_weight:
        logits = decoder(batch.tokens, encoding)
        attention = attention_loss(
            logits, batch.tokens, batch.token_lengths, smoothing=cfg.label_smoothing
        )
        loss.total = (1 - cfg.attention_weight) * aligned + cfg.attention_weight * attention
        loss.parts = {cfg.kind: aligned, "attention": attention}
    if transducer := getattr(model, "transducer", None):
        known = transducer, encoding, batch.tokens, batch.token_lengths
        both = transducer_loss(*known, lm_scale=cfg.lm_scale, modified=cfg.modified)
        loss.total = both.mixed(cfg.warmth(batch.step)) + cfg.ctc_weight * loss.total
        loss.parts |= {cfg.kind: aligned, **both._asdict()}
    return loss


def with_consistency(
    cfg: LossConfig,
    compute: Callable[..., Loss],
    views: TwoViews,
    model: SpeechModel,
    batch: Batch,
    **state: object,
) -> Loss:
    """Validation has one view, without masks."""
    if not model.training:
        return compute(model, batch, **state)
    first, second = (compute(model, view, **state) for view in views(batch))
    mean, apart = first.mean_with(second), consistency_loss(first.encoding, second.encoding)
    mean.parts = (mean.parts or {cfg.kind: mean.total}) | {"consistency": apart}
    mean.total = mean.total + cfg.consistency_weight * cfg.warmth(batch.step) * apart
    return mean


def build_loss(cfg: LossConfig, data: TrainingData, seed: int = 0) -> Callable[..., Loss]:
    compute = partial(compute_loss, cfg)
    if cfg.kind == "mmi":
        mmi = MmiLoss(data, beam=cfg.lattice_beam, den_scale=cfg.den_scale)
        compute = partial(compute, mmi=mmi)
    if not cfg.consistency_weight:
        return compute
    views = TwoViews(data.augmentation, seed, time_masking=cfg.time_masking)
    return partial(with_consistency, cfg, compute, views)


def prepare_data(cfg: Config) -> TrainingData:
    data = training_data(cfg.data, cfg.text, cfg.tokenizer)
    return for_two_views(data) if cfg.loss.consistency_weight else data


def train(cfg: Config) -> float:
    with start_training(
        cfg,
        prepare_data=partial(prepare_data, cfg),
        build_model=partial(build_model, cfg.model, cfg.features.num_bins),
        build_loss=partial(build_loss, cfg.loss, seed=cfg.seed),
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
