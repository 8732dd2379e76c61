"""wav2vec 2.0's objective: tell each masked frame's code from those of the utterance's others."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from asr_core.data.load.batch import Batch
from asr_core.errors import require, require_not_negative, require_positive
from asr_core.layers.positions import padding_mask
from asr_core.losses.loss import Loss, Metric
from asr_core.models.encoders.pretraining import codebook
from asr_core.models.encoders.pretraining.model import Latents, PretrainingModel
from asr_core.seeds import derive_seed

_MIN_SPANS = 2


@dataclass
class ContrastiveConfig:
    """The `loss` settings of pretraining. The defaults are those of wav2vec 2.0 base.

    Attributes:
        mask_probability (fraction): The masked spans' lengths add up to this share of an utterance,
            before they overlap. It is fairseq's `mask_prob`.
        mask_span (frames of 20 ms): The length of a masked span, fairseq's `mask_length`.
        negatives (frames): The distractors for each masked frame, drawn from the utterance's other
            masked frames. It is fairseq's `num_negatives`.
        temperature (divisor): What the cosine similarities are divided by, fairseq's `logit_temp`.
        diversity_weight (factor): The weight of the codebook diversity loss, the first of fairseq's
            `loss_weights`.
        feature_weight (factor): The weight of the L2 penalty on the convolutions' output, the
            second of fairseq's `loss_weights`.
        gumbel_start (temperature): The Gumbel softmax's temperature at step 0, the first of
            fairseq's `latent_temp`.
        gumbel_floor (temperature): The lowest value to which that temperature decays.
        gumbel_decay (factor for each update): The decay of that temperature.
    """

    mask_probability: float = 0.65
    mask_span: int = 10
    negatives: int = 100
    temperature: float = 0.1
    diversity_weight: float = 0.1
    feature_weight: float = 10.0
    gumbel_start: float = 2.0
    gumbel_floor: float = 0.5
    gumbel_decay: float = 0.999995

    def __post_init__(self) -> None:
        require_positive("loss", self, "negatives", "temperature", "gumbel_start", "gumbel_floor")
        require_not_negative("loss", self, "diversity_weight", "feature_weight")
        require(self.mask_span >= 2, "loss.mask_span", self.mask_span, "2 or more")
        for name in ("mask_probability", "gumbel_decay"):
            value = getattr(self, name)
            require(0 < value <= 1, f"loss.{name}", value, "above 0 and at most 1")

    def gumbel_temperature(self, step: int) -> float:
        """Return the temperature of the quantiser's softmax at `step`."""
        return max(self.gumbel_floor, self.gumbel_start * self.gumbel_decay ** max(0, step - 1))


class Draws(NamedTuple):
    """The random draws of the objective, apart from dropout. A list has an entry for each row."""

    masked: list[Tensor]  # (count,): the frames, in their order
    negatives: list[Tensor]  # (count, negatives): places in `masked`
    noise: Tensor | None = None  # (rows, most masked, codebooks, codes), for Gumbel's softmax
    skipped: tuple[int, ...] = ()  # layers


def contrastive_loss(
    cfg: ContrastiveConfig,
    seed: int,
    model: PretrainingModel,
    batch: Batch,
    usage: codebook.CodeUsage,
) -> Loss:
    """Return wav2vec 2.0's loss, as sums over the masked frames.

    Args:
        cfg: The `loss` settings.
        seed: The run's seed.
        model: The model.
        batch: The micro-batch.
        usage: The use of codes so far. It must be in the run's state, and be updated each step.
    """
    return loss_for_draws(cfg, model, batch, draw(cfg, seed, model, batch), usage.mean)


def draw(cfg: ContrastiveConfig, seed: int, model: PretrainingModel, batch: Batch) -> Draws:
    """Draw the masks, the negatives, the noise and the dropped layers.

    They follow from the `seed`, the step and the utterance, so no split of `batch` changes them.
    While `model` is in eval mode they are always the same, and have no noise. `cfg` has the sizes.
    """
    step = batch.step if model.training else 0
    device = batch.features.device
    masked = []
    negatives = []
    frames = model.output_lengths(batch.feature_lengths).tolist()
    for name, count in zip(batch.ids, frames, strict=True):
        generator = _generator(derive_seed(seed, step, name, "masks"))
        masked.append(_masked_frames(cfg, count, generator))
        count = len(masked[-1])
        others = torch.randint(count - 1, (count, cfg.negatives), generator=generator)
        negatives.append(others + (others >= torch.arange(count)[:, None]))
    if not model.training:
        return Draws(masked, negatives)
    seeds = [derive_seed(seed, step, name, "noise") for name in batch.ids]
    noise = _gumbel_noise(seeds, list(map(len, masked)), model.codebook_shape, device)
    layers = len(model.wav2vec2.encoder.layers)
    chances = torch.rand(layers, generator=_generator(derive_seed(seed, step, "layers"))).tolist()
    rate = 0.0 if batch.is_probe else model.layer_drop  # a probe must meet the worst case
    return Draws(masked, negatives, noise, tuple(n for n, x in enumerate(chances) if x < rate))


def loss_for_draws(
    cfg: ContrastiveConfig,
    model: PretrainingModel,
    batch: Batch,
    draws: Draws,
    mean_usage: Tensor | None,
) -> Loss:
    """Return the loss for given draws.

    Args:
        cfg: The `loss` settings.
        model: The model.
        batch: The micro-batch.
        draws: What `draw` has returned.
        mean_usage: The mean softmax at which the diversity is taken. None takes that of this
            batch, as fairseq does.
    """
    device = batch.features.device
    counts = torch.tensor(list(map(len, draws.masked)))
    places = pad_sequence(draws.masked, batch_first=True).to(device, non_blocking=True)
    negatives = pad_sequence(draws.negatives, batch_first=True).to(device, non_blocking=True)
    is_real = ~padding_mask(counts, places)
    total = int(counts.sum())
    frames = int(model.output_lengths(batch.feature_lengths).max())
    masked = is_real.new_zeros(len(counts), frames + 1).scatter_(
        1, places.where(is_real, frames), 1
    )
    latents = model(batch.features, batch.feature_lengths, masked[:, :-1], draws.skipped)

    def at_masked(x: Tensor) -> Tensor:
        return x.gather(1, places[:, :, None].expand(-1, -1, x.size(2)))

    def summed(x: Tensor) -> Tensor:
        return x.where(is_real.view(*is_real.shape, *[1] * (x.dim() - 2)), 0).sum((0, 1))

    temperature = cfg.gumbel_temperature(batch.step)
    vectors, codes, logits = model.quantise(at_masked(latents.targets), draws.noise, temperature)
    predictions = model.project_hid(at_masked(latents.hidden))
    scores, is_equal = candidates(predictions, vectors, codes, negatives)
    scores = scores / cfg.temperature
    distinct = scores.masked_fill(is_equal, -math.inf)
    usage = summed(logits.softmax(-1))
    parts = {
        "contrastive": summed(-distinct.log_softmax(-1)[:, :, 0]),
        "diversity": codebook.diversity(
            usage, total, usage / total if mean_usage is None else mean_usage
        ),
        "feature": _feature_penalty(latents, counts),
    }
    weights = 1.0, cfg.diversity_weight, cfg.feature_weight
    loss = torch.stack([w * x for w, x in zip(weights, parts.values(), strict=True)]).sum()

    with torch.no_grad():
        bits = (math.log(scores.size(2)) + scores.log_softmax(-1)[:, :, 0]) / math.log(2)
        is_correct = distinct[:, :, 0] > distinct[:, :, 1:].amax(-1)
        chosen = summed(F.one_hot(logits.argmax(-1), logits.size(-1)))
    metrics = {
        "accuracy": Metric(summed(is_correct), total, higher_is_better=True),
        "information": Metric(summed(bits), total, higher_is_better=True),
        **codebook.metrics(usage, chosen, total),
        "equal_negatives": Metric(summed(is_equal).sum(), total * negatives.size(2)),
        "gumbel_temperature": Metric(temperature),
    }
    return Loss(loss, total, parts, metrics)


def candidates(
    predictions: Tensor, vectors: Tensor, codes: Tensor, negatives: Tensor
) -> tuple[Tensor, Tensor]:
    """Compare each prediction with its own target, and then with its negatives.

    Taking all pairs within an utterance needs far less memory than a copy of each negative would.

    Args:
        predictions: (batch, count, dim), for the masked frames.
        vectors: Their quantised targets, in the same shape.
        codes: The targets' codes, as (batch, count, codebooks).
        negatives: (batch, count, negatives), as places among the masked frames.

    Returns:
        The cosines, and which negatives have the target's codes, as (batch, count, 1 + negatives).
    """
    own = torch.arange(negatives.size(1), device=negatives.device).expand(negatives.shape[:2])
    index = torch.cat([own[:, :, None], negatives], 2)
    wide = torch.promote_types(predictions.dtype, torch.float32)
    with torch.autocast(predictions.device.type, enabled=False):
        predictions, vectors = (
            F.normalize(x.to(wide), dim=-1, eps=1e-8) for x in (predictions, vectors)
        )
        cosines = (predictions @ vectors.mT).gather(2, index)
    is_equal = (codes[:, :, None] == codes[:, None]).all(-1).gather(2, index)
    is_equal[:, :, 0] = False
    return cosines, is_equal


def _feature_penalty(latents: Latents, counts: Tensor) -> Tensor:
    """Return each utterance's mean square feature, counted once for each of its masked frames."""
    x = latents.convolved
    squares = x.to(torch.promote_types(x.dtype, torch.float32)).square().mean(-1)
    sums = squares.masked_fill(padding_mask(latents.lengths, x), 0).sum(1)
    return (sums * (counts.to(sums.dtype) / latents.lengths).to(x.device, non_blocking=True)).sum()


def _masked_frames(cfg: ContrastiveConfig, frames: int, generator: torch.Generator) -> Tensor:
    """Draw spans with distinct starts, which may overlap. Their number is rounded at random."""
    span = min(cfg.mask_span, frames // 2)
    count = int(cfg.mask_probability * frames / span + float(torch.rand((), generator=generator)))
    starts = torch.randperm(frames - span, generator=generator)[: max(_MIN_SPANS, count)]
    return (starts[:, None] + torch.arange(span)).unique()


def _gumbel_noise(
    seeds: list[int], counts: list[int], shape: tuple[int, ...], device: torch.device
) -> Tensor:
    """Return (rows, most counts, *shape), with each row drawn from its seed in a single launch."""
    uniform = torch.full((len(counts), max(counts), *shape), 0.5, device=device)
    generator = torch.Generator(device)
    for row, seed, count in zip(uniform, seeds, counts, strict=True):
        row[:count].uniform_(generator=generator.manual_seed(seed))
    return uniform.clamp_(min=1e-20).log_().neg_().log_().neg_()


def _generator(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)
