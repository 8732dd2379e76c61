"""Speed perturbation, log-mel features and SpecAugment on the device, so that workers only decode.

The features are those that a worker would compute, but for rounding: the worker still draws the
random numbers. The heavy steps are in one fixed shape, and are compiled.

Those steps read each utterance's sizes from a `table`, which has these columns:

    0  the index of its first sample in the audio
    1  its number of samples after speed perturbation
    2  the resampler's factor down
    3  the resampler's factor up
    4  the index of its first resampling filter
    5  its number of frames
    6… the draws of SpecAugment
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
from asr_core.features.augment import Augmentation, apply_masks
from asr_core.features.config import FRAMES_PER_SECOND
from asr_core.features.extractor import FeatureExtractor, LogMelExtractor

# These two define lhotse's resampling filter.
_ZERO_CROSSINGS = 6
_ROLL_OFF = 0.99
_PRE_EMPHASIS = 0.97
_CUBIC = -0.75  # the parameter of torch's bicubic interpolation
_SAMPLED_ROWS = 20


class Slots(NamedTuple):
    """The layout of several utterances' features, in slots of four frames."""

    first: Tensor  # (utterances,): each one's first slot
    owner: Tensor  # (slots,); the spare ones belong to the last utterance, which is never real


def explain_unsupported(
    manifest: Manifest, extractor: FeatureExtractor, augmentation: Augmentation
) -> str | None:
    """Return the reason that the features must be computed in the workers, or None.

    Args:
        manifest: The set, of which a sample is checked for stored features.
        extractor: The run's feature extractor.
        augmentation: The set's augmentation.
    """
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
    """The computation of the features that the workers have deferred.

    Args:
        extractor: The log-mel extractor to imitate.
        augmentation: The speeds and the settings of SpecAugment.
        device: Where the features are computed.
        compile: Returns the compiled form of a function, and remembers it.
    """

    def __init__(
        self,
        extractor: FeatureExtractor,
        augmentation: Augmentation,
        device: torch.device,
        compile: Callable[[Callable[..., Any]], Callable[..., Any]],
    ) -> None:
        assert isinstance(extractor, LogMelExtractor)
        self._extractor = extractor
        self._spec_augment = augmentation.spec_augment
        self._device = device
        self._compile = compile
        self._window = extractor.fbank.wav2win._window.detach().to(device)
        self._mel = extractor.fbank._fb.detach().to(device)
        rate = extractor.config.sampling_rate
        source_rates = sorted({rate, *(round(rate * speed) for speed in augmentation.speeds)})
        filters, self._resampling_columns = _make_resampling_filters(source_rates, rate)
        self._filters = filters.to(device)

    @torch.no_grad()
    def __call__(self, examples: Examples, slots: Slots) -> Examples:
        """Return `examples` with features for samples. `slots` has a spare frame after each."""
        count = len(examples.ids)
        num_frames = examples.feature_lengths
        table = self._make_table(examples, len(slots.first))
        rows = self._compute_log_mel(examples.features.rows, table, slots)

        times = torch.arange(int(num_frames.max()) + 1, device=self._device)
        lengths = table[:count, 5:6]
        draws = table[:count, 6:]
        x = rows[(4 * slots.first[:count, None] + times).clamp_(max=len(rows) - 1)]
        padding = (times >= lengths)[:, :, None]
        x = x.masked_fill_(padding, 0)
        if self._extractor.config.normalize == "utterance":
            x = (x - x.sum(1, keepdim=True) / lengths[:, None]).masked_fill_(padding, 0)
            variances = x.square().sum((1, 2), keepdim=True) / (lengths[:, None] * x.size(2) - 1)
            x = x / variances.sqrt().clamp(min=1e-3)
        if self._spec_augment:
            if self._spec_augment.time_warp:
                x = _warp(x, lengths, draws[:, :1], draws[:, 1:2]).masked_fill_(padding, 0)
            x = apply_masks(x, lengths, draws[:, 2:], self._spec_augment.frequency_masks)
        features = Ragged(x.flatten(0, 1), len(times) * np.arange(count), num_frames.copy())
        return replace(examples, features=features, deferred=None)

    def _make_table(self, examples: Examples, num_rows: int) -> Tensor:
        deferred = examples.deferred
        assert deferred is not None
        resampling = [self._resampling_columns[rate] for rate in deferred["source_rate"].tolist()]
        columns = (
            examples.features.starts,
            deferred["num_samples"],
            resampling,
            deferred["num_frames"],
            deferred["mask_draws"],
        )
        values = np.column_stack(columns)
        array = np.zeros((num_rows, values.shape[1]), np.int64)
        array[:, 2:4] = 1  # The spare rows are divided by too.
        array[: len(values)] = values
        table = torch.from_numpy(array)
        if self._device.type == "cuda":
            table = table.pin_memory().to(self._device, non_blocking=True)
        return table

    def _compute_log_mel(self, audio: Tensor, table: Tensor, slots: Slots) -> Tensor:
        samples = audio.to(self._device, non_blocking=True)
        torch._dynamo.maybe_mark_dynamic(samples, 0)
        hop = self._extractor.config.sampling_rate // FRAMES_PER_SECOND
        samples = self._compile(resample)(samples, table, slots, self._filters, hop)
        sizes = hop, self._extractor.min_samples, self._extractor.fbank.fft_length
        spectra = torch.fft.rfft(self._compile(frame)(samples, table, slots, self._window, *sizes))
        rows: Tensor = self._compile(log_mel)(torch.view_as_real(spectra), self._mel)
        return rows


def resample(audio: Tensor, table: Tensor, slots: Slots, filters: Tensor, hop: int) -> Tensor:
    """Return (slots, 4 * hop) samples: each utterance at its speed, followed by zeros.

    Args:
        audio: All utterances' samples, end to end, each with its margins.
        table: A row for each utterance.
        slots: Where each utterance goes.
        filters: The (taps, phases) filters for all speeds.
        hop: The number of samples from one frame to the next.
    """
    start, length, down, up, first_filter = table[slots.owner, :5, None].unbind(1)
    position = _sample_positions(slots, 4 * hop, 4 * hop)
    is_inside = position < length
    position = position * is_inside
    first_tap = (start + position * down // up + (MARGIN + 1 - len(filters) // 2)).flatten()
    phase = (first_filter + position % up).flatten()
    total = audio.new_zeros(())
    for tap, weights in enumerate(filters):
        total = total + audio[tap:].index_select(0, first_tap) * weights.index_select(0, phase)
    return total.view_as(position).where(is_inside, 0.0)


def frame(
    samples: Tensor,
    table: Tensor,
    slots: Slots,
    window: Tensor,
    hop: int,
    min_samples: int,
    fft_length: int,
) -> Tensor:
    """Return Kaldi's windows as (4 * slots, fft_length), with each utterance mirrored at its ends.

    Args:
        samples: The result of `resample`.
        table: A row for each utterance.
        slots: Where each utterance is.
        window: The window function.
        hop: The number of samples from one frame to the next.
        min_samples: A shorter utterance is padded with zeros to this length.
        fft_length: The length to which each window is padded.
    """
    length = table[slots.owner, 1:2].clamp(min=min_samples)
    width = len(window)
    index = _sample_positions(slots, 4 * hop, 3 * hop + width) - (width - hop) // 2
    index = torch.where(
        index < 0, -index - 1, torch.where(index < length, index, 2 * length - 1 - index)
    )
    index = index.clamp(min=0) + 4 * hop * slots.first[slots.owner, None].long()
    x = samples.flatten()[index.clamp(max=samples.numel() - 1)].unfold(1, width, hop).flatten(0, 1)
    x = x - x.mean(1, keepdim=True)
    x = x - _PRE_EMPHASIS * torch.cat([x[:, :1], x[:, :-1]], 1)
    return F.pad(x * window, (0, fft_length - width))


def log_mel(spectra: Tensor, mel: Tensor) -> Tensor:
    """Return the log energies of (frames, frequencies, 2) `spectra` in the filter bank `mel`."""
    power = spectra[..., 0].square() + spectra[..., 1].square()
    return (power @ mel).clamp(min=torch.finfo(torch.float32).eps).log()


def _sample_positions(slots: Slots, slot_size: int, count: int) -> Tensor:
    """Return (slots, count): where in its utterance the samples from each slot's start on are."""
    numbers = torch.arange(len(slots.owner), device=slots.owner.device) - slots.first[slots.owner]
    return numbers[:, None] * slot_size + torch.arange(count, device=numbers.device)


def _make_resampling_filters(
    source_rates: Sequence[int], rate: int
) -> tuple[Tensor, dict[int, list[int]]]:
    """Return windowed sincs as (taps, phases), and the table's columns 2 to 4 by source rate."""
    half_width = 1
    if len(source_rates) > 1:
        half_width = math.ceil(_ZERO_CROSSINGS * max(source_rates) / rate / _ROLL_OFF)
    taps = np.arange(1 - half_width, half_width + 1)
    filters: list[np.ndarray] = []
    columns = {}
    for source_rate in source_rates:
        divisor = math.gcd(source_rate, rate)
        down = source_rate // divisor
        up = rate // divisor
        columns[source_rate] = [down, up, sum(map(len, filters))]
        cutoff = 1.0 if source_rate == rate else _ROLL_OFF * min(1, rate / source_rate)
        t = (taps - (np.arange(up) * down % up / up)[:, None]) * cutoff
        t = t.clip(-_ZERO_CROSSINGS, _ZERO_CROSSINGS)
        filters.append(np.sinc(t) * np.cos(t * np.pi / _ZERO_CROSSINGS / 2) ** 2 * cutoff)
    return torch.from_numpy(np.concatenate(filters)).float().T.contiguous(), columns


def _warp(x: Tensor, lengths: Tensor, centre: Tensor, target: Tensor) -> Tensor:
    """Stretch the frames on both sides of `centre` by cubics, so that it moves to `target`."""
    times = torch.arange(x.size(1), device=x.device)
    is_before = times < target
    first = centre.where(~is_before, 0)
    size = centre.where(is_before, lengths - centre)
    scale = size / target.where(is_before, lengths - target)
    source = (times - target.where(~is_before, 0) + 0.5) * scale - 0.5
    neighbours = source.floor()[:, :, None] + torch.arange(-1, 3, device=x.device)
    distance = (source[:, :, None] - neighbours).abs()
    inner = ((_CUBIC + 2) * distance - _CUBIC - 3) * distance * distance + 1
    outer = _CUBIC * (((distance - 5) * distance + 8) * distance - 4)
    weights = inner.where(distance <= 1, outer)
    index = first[:, :, None] + neighbours.long().clamp_(min=0).clamp_(max=size[:, :, None] - 1)
    rows = torch.arange(len(x), device=x.device)[:, None, None]
    return (x[rows, index] * weights[..., None]).sum(2)
