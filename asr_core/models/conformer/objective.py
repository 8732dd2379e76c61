"""Adding LF-MMI, the transducer's loss and consistency regularisation to a recipe's loss."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from asr_core.data import Batch, TrainingData, TwoViews, for_two_views
from asr_core.layers.transducer import get_transducer
from asr_core.losses import Loss, MmiLoss, consistency_loss, transducer_loss
from asr_core.models.base import SpeechModel
from asr_core.models.conformer.config import LossOptions

ComputeLoss = Callable[..., Loss]


def augment_for(cfg: LossOptions, data: TrainingData) -> TrainingData:
    """Return `data` with the augmentation that the `loss` settings in `cfg` need."""
    return for_two_views(data) if cfg.consistency_weight else data


def build_objective(
    cfg: LossOptions, compute_loss: ComputeLoss, data: TrainingData, *, seed: int = 0
) -> ComputeLoss:
    """Return the recipe's loss together with the terms that the model and `cfg` ask for.

    Args:
        cfg: The `loss` settings.
        compute_loss: The recipe's loss. It takes the model, a batch and the recipe's state, and
            returns a `Loss` with its `encoding`. LF-MMI is passed to it as `criterion`.
        data: The training data, from `augment_for`.
        seed: The run's seed, for the masks of the two views.
    """
    if cfg.kind == "mmi":
        mmi = MmiLoss(data, beam=cfg.lattice_beam, den_scale=cfg.den_scale)
        compute_loss = partial(compute_loss, criterion=mmi)
    compute_loss = partial(_with_transducer, cfg, compute_loss)
    if not cfg.consistency_weight:
        return compute_loss
    views = TwoViews(data.augmentation, seed, time_masking=cfg.time_masking)
    return partial(_with_consistency, cfg, compute_loss, views)


def _with_transducer(
    cfg: LossOptions, compute_loss: ComputeLoss, model: SpeechModel, batch: Batch, **state: object
) -> Loss:
    if cfg.kind == "mmi" or cfg.consistency_weight:
        model.require_ctc("each of loss.kind=mmi and loss.consistency_weight")
    own_loss = model.own_loss(batch)
    if own_loss is not None:
        return own_loss
    transducer = get_transducer(model)
    if transducer is None:
        return compute_loss(model, batch, **state)
    loss = compute_loss(model, batch, **state) if model.has_ctc else _encode(model, batch)
    assert loss.encoding is not None, "A transducer needs the recipe's Loss to have its encoding."
    losses = transducer_loss(
        transducer,
        loss.encoding,
        batch.tokens,
        batch.token_lengths,
        lm_scale=cfg.lm_scale,
        modified=cfg.modified,
    )
    loss.parts = (_parts_of(cfg, loss) if model.has_ctc else {}) | losses._asdict()
    loss.total = losses.mixed(cfg.warmup_factor(batch.step)) + cfg.ctc_weight * loss.total
    return loss


def _encode(model: SpeechModel, batch: Batch) -> Loss:
    """Return a loss of 0 with the encoding, for a transducer that has no CTC head beside it."""
    encoding = model(batch.features, batch.feature_lengths)
    return Loss(encoding.hidden.new_zeros(()), int(encoding.lengths.sum()), encoding=encoding)


def _with_consistency(
    cfg: LossOptions,
    compute_loss: ComputeLoss,
    views: TwoViews,
    model: SpeechModel,
    batch: Batch,
    **state: object,
) -> Loss:
    if not model.training:  # Validation has one view, without masks.
        return compute_loss(model, batch, **state)
    first, second = (compute_loss(model, view, **state) for view in views(batch))
    mean = first.mean_with(second)
    divergence = consistency_loss(first.encoding, second.encoding)
    mean.parts = _parts_of(cfg, mean) | {"consistency": divergence}
    mean.total = mean.total + cfg.consistency_weight * cfg.warmup_factor(batch.step) * divergence
    return mean


def _parts_of(cfg: LossOptions, loss: Loss) -> dict[str, Tensor]:
    """Return the parts to log. A loss of one term has none, until another term joins it."""
    return loss.parts or {cfg.kind: loss.total}
