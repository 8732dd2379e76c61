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
from asr_core.models.wav2vec2 import codebook
from asr_core.models.wav2vec2.pretraining import Latents, PretrainingModel
from asr_core.seeds import derive_seed

_LEAST_SPANS = 2


@dataclass
class ContrastiveConfig:
    """The `loss` settings of pretraining. The defaults are those of wav2vec 2.0 base."""

    mask_probability: float = 0.65  # the spans' lengths add up to this share, before they overlap
    mask_span: int = 10
    negatives: int = 100
    temperature: float = 0.1  # divides the cosines
    diversity_weight: float = 0.1
    feature_weight: float = 10.0
    gumbel_start: float = 2.0
    gumbel_floor: float = 0.5
    gumbel_decay: float = 0.999995  # at each update

    def __post_init__(self) -> None:
        require_positive("loss", self, "negatives", "temperature", "gumbel_start", "gumbel_floor")
        require_not_negative("loss", self, "diversity_weight", "feature_weight")
        require(self.mask_span >= 2, "loss.mask_span", self.mask_span, "2 or more")
        for name in ("mask_probability", "gumbel_decay"):
            value = getattr(self, name)
            require(0 < value <= 1, f"loss.{name}", value, "above 0 and at most 1")

    def gumbel_temperature(self, step: int) -> float:
        return max(self.gumbel_floor, self.gumbel_start * self.gumbel_decay ** max(0, step - 1))


class Draws(NamedTuple):
    """All that is random in the objective, but for dropout. Lists have an entry for each row."""

    masked: list[Tensor]  # (count,): the frames, in their order
    negatives: list[Tensor]  # (count, negatives): places in `masked`
    noise: list[Tensor] | None = None  # (count, codebooks, codes), for Gumbel's softmax
    skipped: tuple[int, ...] = ()  # layers


def contrastive_loss(
    cfg: ContrastiveConfig,
    seed: int,
    model: PretrainingModel,
    batch: Batch,
    usage: codebook.CodeUsage,
) -> Loss:
    """Sums over the masked frames. `usage` must be among the run's state, and be updated."""
    return loss_of(cfg, model, batch, draw(cfg, seed, model, batch), usage.mean)


def draw(cfg: ContrastiveConfig, seed: int, model: PretrainingModel, batch: Batch) -> Draws:
    """By seed, step and utterance. Each validation draws the same, and has no noise."""
    step, device = batch.step if model.training else 0, batch.features.device
    masked, negatives, noise = [], [], []
    frames = model.output_lengths(batch.feature_lengths).tolist()
    for name, count in zip(batch.ids, frames, strict=True):
        generator = _generator(derive_seed(seed, step, name, "masks"))
        masked.append(_masked_frames(cfg, count, generator))
        count = len(masked[-1])
        others = torch.randint(count - 1, (count, cfg.negatives), generator=generator)
        negatives.append(others + (others >= torch.arange(count)[:, None]))
        if model.training:
            generator = _generator(derive_seed(seed, step, name, "noise"), device)
            uniform = torch.rand(count, *model.codebook_shape, generator=generator, device=device)
            noise.append(-uniform.clamp_(min=1e-20).log_().neg_().log_())
    if not model.training:
        return Draws(masked, negatives)
    layers = len(model.wav2vec2.encoder.layers)
    chances = torch.rand(layers, generator=_generator(derive_seed(seed, step, "layers"))).tolist()
    rate = 0.0 if batch.is_probe else model.layer_drop  # a probe must meet the worst case
    return Draws(masked, negatives, noise, tuple(n for n, x in enumerate(chances) if x < rate))


def loss_of(
    cfg: ContrastiveConfig,
    model: PretrainingModel,
    batch: Batch,
    draws: Draws,
    usual: Tensor | None,
) -> Loss:
    """The diversity is taken at the `usual` use of codes; if None, as by fairseq at the batch's."""
    device, counts = batch.features.device, torch.tensor(list(map(len, draws.masked)))
    places, negatives = (
        pad_sequence(each, batch_first=True).to(device, non_blocking=True) for each in draws[:2]
    )
    is_real, total = ~padding_mask(counts, places), int(counts.sum())
    frames = int(model.output_lengths(batch.feature_lengths).max())
    masked = is_real.new_zeros(len(counts), frames + 1).scatter_(
        1, places.where(is_real, frames), 1
    )
    latents = model(batch.features, batch.feature_lengths, masked[:, :-1], draws.skipped)

    def at_masked(x: Tensor) -> Tensor:
        return x.gather(1, places[:, :, None].expand(-1, -1, x.size(2)))

    def summed(x: Tensor) -> Tensor:
        return x.where(is_real.view(*is_real.shape, *[1] * (x.dim() - 2)), 0).sum((0, 1))

    noise = pad_sequence(draws.noise, batch_first=True) if draws.noise else None
    temperature = cfg.gumbel_temperature(batch.step)
    vectors, codes, logits = model.quantise(at_masked(latents.targets), noise, temperature)
    guesses = model.project_hid(at_masked(latents.hidden))
    scores, is_equal = candidates(guesses, vectors, codes, negatives)
    scores = scores / cfg.temperature
    distinct = scores.masked_fill(is_equal, -math.inf)
    use = summed(logits.softmax(-1))
    parts = {
        "contrastive": summed(-distinct.log_softmax(-1)[:, :, 0]),
        "diversity": codebook.diversity(use, total, use / total if usual is None else usual),
        "feature": _feature_penalty(latents, counts),
    }
    weights = 1.0, cfg.diversity_weight, cfg.feature_weight
    loss = torch.stack([w * x for w, x in zip(weights, parts.values(), strict=True)]).sum()

    with torch.no_grad():
        bits = (math.log(scores.size(2)) + scores.log_softmax(-1)[:, :, 0]) / math.log(2)
        is_right = distinct[:, :, 0] > distinct[:, :, 1:].amax(-1)
        chosen = summed(F.one_hot(logits.argmax(-1), logits.size(-1)))
    metrics = {
        "accuracy": Metric(summed(is_right), total, higher_is_better=True),
        "information": Metric(summed(bits), total, higher_is_better=True),
        **codebook.metrics(use, chosen, total),
        "equal_negatives": Metric(summed(is_equal).sum(), total * negatives.size(2)),
        "gumbel_temperature": Metric(temperature),
    }
    return Loss(loss, total, parts, metrics)


def candidates(
    guesses: Tensor, vectors: Tensor, codes: Tensor, negatives: Tensor
) -> tuple[Tensor, Tensor]:
    """Each guess's cosine with its own vector and then its negatives; and which have its codes.

    Both are (batch, count, 1 + negatives). All pairs within an utterance take far less memory than
    a copy of each negative would.
    """
    own = torch.arange(negatives.size(1), device=negatives.device).expand(negatives.shape[:2])
    index = torch.cat([own[:, :, None], negatives], 2)
    wide = torch.promote_types(guesses.dtype, torch.float32)
    with torch.autocast(guesses.device.type, enabled=False):
        guesses, vectors = (F.normalize(x.to(wide), dim=-1, eps=1e-8) for x in (guesses, vectors))
        cosines = (guesses @ vectors.mT).gather(2, index)
    is_equal = (codes[:, :, None] == codes[:, None]).all(-1).gather(2, index)
    is_equal[:, :, 0] = False
    return cosines, is_equal


def _feature_penalty(latents: Latents, counts: Tensor) -> Tensor:
    """Each utterance's own mean square, once for each of its masked frames."""
    x = latents.convolved
    squares = x.to(torch.promote_types(x.dtype, torch.float32)).square().mean(-1)
    sums = squares.masked_fill(padding_mask(latents.lengths, x), 0).sum(1)
    return (sums * (counts.to(sums.dtype) / latents.lengths).to(x.device, non_blocking=True)).sum()


def _masked_frames(cfg: ContrastiveConfig, frames: int, generator: torch.Generator) -> Tensor:
    """Spans with distinct starts, which may overlap. Their number is rounded at random."""
    span = min(cfg.mask_span, frames // 2)
    count = int(cfg.mask_probability * frames / span + float(torch.rand((), generator=generator)))
    starts = torch.randperm(frames - span, generator=generator)[: max(_LEAST_SPANS, count)]
    return (starts[:, None] + torch.arange(span)).unique()


def _generator(seed: int, device: torch.device | str = "cpu") -> torch.Generator:
    return torch.Generator(device).manual_seed(seed)
