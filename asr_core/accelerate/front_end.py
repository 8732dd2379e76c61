"""Speed perturbation, log-mel features and SpecAugment on the device, so that workers only decode.

It gives the features that a worker would, but for rounding: the worker still draws the random
numbers. The heavy steps are in one fixed shape, and are compiled.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from asr_core.data.load.batch import Examples, Ragged
from asr_core.data.load.deferred import MARGIN
from asr_core.data.manifest import Manifest
from asr_core.features.augment import Augmentation, masked
from asr_core.features.config import FRAMES_PER_SECOND
from asr_core.features.extractor import FeatureExtractor, LogMelExtractor

_ZERO_CROSSINGS, _ROLL_OFF = 6, 0.99  # of lhotse's resampling filter
_PRE_EMPHASIS, _CUBIC = 0.97, -0.75
_SAMPLED_ROWS = 20


class Slots(NamedTuple):
    """Room for the features of several utterances, in slots of four frames."""

    first: Tensor  # (utterances,)
    owner: Tensor  # (slots,); the spare ones belong to the last utterance, which is never real


def why_not(
    manifest: Manifest, extractor: FeatureExtractor, augmentation: Augmentation
) -> str | None:
    """What keeps the front end in the workers, if anything does."""
    if type(extractor) is not LogMelExtractor:
        return "they are no log-mel features"
    if augmentation.waveform:
        return "noise is mixed in, or the recipe changes the waveform"
    if augmentation.features and not augmentation.spec_augment:
        return "the recipe has an augmentation of its own"
    rows = np.linspace(0, len(manifest) - 1, min(len(manifest), _SAMPLED_ROWS), dtype=int)
    if not all(manifest.cut(row).has_recording for row in rows):
        return "the corpus has stored features"
    return None


class FrontEnd:
    def __init__(
        self,
        extractor: FeatureExtractor,
        augmentation: Augmentation,
        device: torch.device,
        compile: Callable[[Callable[..., Any]], Callable[..., Any]],
    ) -> None:
        assert isinstance(extractor, LogMelExtractor)
        self._extractor = extractor
        self._settings = augmentation.spec_augment
        self._device, self._compile, rate = device, compile, extractor.config.sampling_rate
        self._window = extractor.fbank.wav2win._window.detach().to(device)
        self._mel = extractor.fbank._fb.detach().to(device)
        sources = sorted({rate, *(round(rate * speed) for speed in augmentation.speeds)})
        filters, self._steps = _resampling_filters(sources, rate)
        self._filters = filters.to(device)

    @torch.no_grad()
    def __call__(self, examples: Examples, slots: Slots) -> Examples:
        """`slots` has at least a frame to spare after each of the `examples`."""
        assert examples.left_to_do is not None
        audio, numbers, extractor = examples.features, examples.left_to_do, self._extractor
        count, frames = len(numbers), numbers[:, 0]
        # A row for each: its start, length, steps down and up, first filter, frames and draws.
        table = np.zeros((len(slots.first), 3 + numbers.shape[1]), np.int64)
        table[:, 2:4] = 1
        steps = [self._steps[source] for source in numbers[:, 2].tolist()]
        columns = audio.starts, numbers[:, 1], steps, frames, numbers[:, 3:]
        table[:count] = np.column_stack(columns)
        there = torch.from_numpy(table)
        if self._device.type == "cuda":
            there = there.pin_memory().to(self._device, non_blocking=True)

        samples = audio.rows.to(self._device, non_blocking=True)
        torch._dynamo.maybe_mark_dynamic(samples, 0)
        hop = extractor.config.sampling_rate // FRAMES_PER_SECOND
        samples = self._compile(resample)(samples, there, slots, self._filters, hop)
        sizes = hop, extractor.min_samples, extractor.fbank.fft_length
        spectra = torch.fft.rfft(self._compile(frame)(samples, there, slots, self._window, *sizes))
        rows = self._compile(log_mel)(torch.view_as_real(spectra), self._mel)

        times = torch.arange(int(frames.max()) + 1, device=self._device)
        lengths, drawn = there[:count, 5:6], there[:count, 6:]
        x = rows[(4 * slots.first[:count, None] + times).clamp_(max=len(rows) - 1)]
        padding = (times >= lengths)[:, :, None]
        x = x.masked_fill_(padding, 0)
        if extractor.config.normalize == "utterance":
            x = (x - x.sum(1, keepdim=True) / lengths[:, None]).masked_fill_(padding, 0)
            variances = x.square().sum((1, 2), keepdim=True) / (lengths[:, None] * x.size(2) - 1)
            x = x / variances.sqrt().clamp(min=1e-3)
        if settings := self._settings:
            if settings.time_warp:
                x = _warp(x, lengths, drawn[:, :1], drawn[:, 1:2]).masked_fill_(padding, 0)
            x = masked(x, lengths, drawn[:, 2:], settings.frequency_masks)
        features = Ragged(x.flatten(0, 1), len(times) * np.arange(count), frames.copy())
        return replace(examples, features=features, left_to_do=None)


def resample(audio: Tensor, table: Tensor, slots: Slots, filters: Tensor, hop: int) -> Tensor:
    """(slots, 4 * hop): each utterance at its speed, from its first slot on, and then zeros."""
    start, length, down, up, first_filter = table[slots.owner, :5, None].unbind(1)
    place = _places(slots, 4 * hop, 4 * hop)
    is_inside = place < length
    place = place * is_inside
    at = (start + place * down // up + (MARGIN + 1 - len(filters) // 2)).flatten()
    which, total = (first_filter + place % up).flatten(), audio.new_zeros(())
    for tap, weights in enumerate(filters):
        total = total + audio[tap:].index_select(0, at) * weights.index_select(0, which)
    return total.view_as(place).where(is_inside, 0.0)


def frame(
    samples: Tensor, table: Tensor, slots: Slots, window: Tensor, hop: int, least: int, size: int
) -> Tensor:
    """(4 * slots, size): Kaldi's windows, with each utterance mirrored at its ends."""
    length, width = table[slots.owner, 1:2].clamp(min=least), len(window)
    at = _places(slots, 4 * hop, 3 * hop + width) - (width - hop) // 2
    at = torch.where(at < 0, -at - 1, torch.where(at < length, at, 2 * length - 1 - at))
    at = at.clamp(min=0) + 4 * hop * slots.first[slots.owner, None].long()
    x = samples.flatten()[at.clamp(max=samples.numel() - 1)].unfold(1, width, hop).flatten(0, 1)
    x = x - x.mean(1, keepdim=True)
    x = x - _PRE_EMPHASIS * torch.cat([x[:, :1], x[:, :-1]], 1)
    return F.pad(x * window, (0, size - width))


def log_mel(spectra: Tensor, mel: Tensor) -> Tensor:
    power = spectra[..., 0].square() + spectra[..., 1].square()
    return (power @ mel).clamp(min=torch.finfo(torch.float32).eps).log()


def _places(slots: Slots, size: int, count: int) -> Tensor:
    """(slots, count): the samples from each slot on, by their places in its utterance."""
    numbers = torch.arange(len(slots.owner), device=slots.owner.device) - slots.first[slots.owner]
    return numbers[:, None] * size + torch.arange(count, device=numbers.device)


def _resampling_filters(sources: Sequence[int], rate: int) -> tuple[Tensor, dict[int, list[int]]]:
    """Windowed sincs (taps, phases); and by source its steps down and up, and its first phase."""
    reach = math.ceil(_ZERO_CROSSINGS * max(sources) / rate / _ROLL_OFF) if len(sources) > 1 else 1
    taps, filters, steps = np.arange(1 - reach, reach + 1), list[np.ndarray](), {}
    for source in sources:
        down, up = (each // math.gcd(source, rate) for each in (source, rate))
        steps[source] = [down, up, sum(map(len, filters))]
        cutoff = 1.0 if source == rate else _ROLL_OFF * min(1, rate / source)
        t = (taps - (np.arange(up) * down % up / up)[:, None]) * cutoff
        t = t.clip(-_ZERO_CROSSINGS, _ZERO_CROSSINGS)
        filters.append(np.sinc(t) * np.cos(t * np.pi / _ZERO_CROSSINGS / 2) ** 2 * cutoff)
    return torch.from_numpy(np.concatenate(filters)).float().T.contiguous(), steps


def _warp(x: Tensor, lengths: Tensor, centre: Tensor, moved: Tensor) -> Tensor:
    """Stretch the frames before and after `centre` so that it comes to `moved`, by cubics."""
    times = torch.arange(x.size(1), device=x.device)
    is_before = times < moved
    first, size = centre.where(~is_before, 0), centre.where(is_before, lengths - centre)
    scale = size / moved.where(is_before, lengths - moved)
    source = (times - moved.where(~is_before, 0) + 0.5) * scale - 0.5
    near = source.floor()[:, :, None] + torch.arange(-1, 3, device=x.device)
    apart = (source[:, :, None] - near).abs()
    inner = ((_CUBIC + 2) * apart - _CUBIC - 3) * apart * apart + 1
    weights = inner.where(apart <= 1, _CUBIC * (((apart - 5) * apart + 8) * apart - 4))
    index = first[:, :, None] + near.long().clamp_(min=0).clamp_(max=size[:, :, None] - 1)
    rows = torch.arange(len(x), device=x.device)[:, None, None]
    return (x[rows, index] * weights[..., None]).sum(2)
