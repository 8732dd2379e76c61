"""Whisper's loss: the cross-entropy of its decoder, summed over the tokens."""

import logging
import random

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from asr_core.data import Batch, Manifest, TrainingData
from asr_core.data.manifest import get_utterance_info
from asr_core.errors import Refused
from asr_core.losses.loss import Loss
from asr_core.models.whisper import network
from asr_core.models.whisper.codec import WhisperCodec
from asr_core.models.whisper.config import WhisperConfig
from asr_core.models.whisper.features import find_floors
from asr_core.models.whisper.model import Whisper
from asr_core.models.whisper.padding import sample_frames
from asr_core.models.whisper.targets import IGNORED, Target, TargetFormat
from asr_core.seeds import derive_seed
from asr_core.tokenizer import TextConfig

log = logging.getLogger(__name__)
# transformers pads a clip with silence, and openai's decoder and faster-whisper with features of 0.
_ZERO_PADDING_SHARE = 0.5


class WhisperLoss:
    """The loss of a Whisper model for a batch. Its `frames` are the tokens that it is over.

    What it draws follows from the seed, the step and the utterances of a window, so no split of a
    batch changes it. Validation has no timestamps, and whole windows.

    Args:
        cfg: The `whisper` settings.
        text: The text rules, whose language is that of utterances without their own.
        data: The training data, from `with_joining`.
        smoothing: The probability mass of label smoothing.
        seed: The run's seed.
    """

    def __init__(
        self,
        cfg: WhisperConfig,
        text: TextConfig,
        data: TrainingData,
        *,
        smoothing: float = 0.0,
        seed: int = 0,
    ) -> None:
        if not isinstance(data.tokenizer, WhisperCodec):
            raise Refused("Whisper keeps its own tokenizer. Drop checkpoint.new_vocabulary.")
        self._cfg = cfg
        self._codec = data.tokenizer
        self._default_language = text.language
        self._smoothing = smoothing
        self._seed = seed
        self._check_languages(data.train, data.dev)

    def __call__(self, model: Whisper, batch: Batch, **state: object) -> Loss:
        """Return the summed loss of `model` for `batch`. A recipe's `state` plays no part."""
        seeds = [derive_seed(self._seed, batch.step, name, "whisper") for name in batch.ids]
        draws = [random.Random(seed).random for seed in seeds]
        config = model.whisper.config
        form = TargetFormat(self._codec, config.max_source_positions, config.max_target_positions)
        targets = []
        for timeline, language, draw in zip(batch.timelines, batch.languages, draws, strict=True):
            timestamps = model.training and draw() < self._cfg.timestamps
            targets.append(form.build(timeline, self._language(language), timestamps=timestamps))
        device = batch.features.device
        frames = None
        if model.training:
            sinks = model.description["sinks"]
            frames = sample_frames(
                batch.feature_lengths.tolist(), seeds, form.window_frames, sinks, device
            )
            lengths = batch.feature_lengths.to(device, non_blocking=True)
            is_zero = torch.tensor([draw() < _ZERO_PADDING_SHARE for draw in draws])
            floors = find_floors(batch.features, lengths)
            fills = floors.masked_fill(is_zero.to(device, non_blocking=True), 0.0)
            hidden = model.encode(batch.features, lengths, fills, frames)
        else:
            hidden = model(batch.features, batch.feature_lengths).hidden
        inputs, places, labels = _collate(targets, device)
        bias = frames.bias if frames else None
        output = network.decode(model.whisper.model.decoder, inputs, hidden, bias)
        logits = model.whisper.proj_out(output.flatten(0, 1).index_select(0, places))
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        total = F.cross_entropy(logits, labels, reduction="sum", label_smoothing=self._smoothing)
        return Loss(total, frames=len(labels))

    def _language(self, own: str | None) -> int | None:
        token = self._codec.choose_language(own, self._default_language)
        if token is None and self._codec.is_multilingual:
            raise Refused(
                "Whisper must be told the language of each utterance. Set text.language, as in "
                "text.language=en, or give each row of the manifest a language."
            )
        return token

    def _check_languages(self, *sets: Manifest) -> None:
        """Refuse a language that is missing or unknown before training starts."""
        default = self._default_language
        cuts = (cut for each in sets for cut in each.entries())
        languages = {get_utterance_info(cut).language for cut in cuts}
        tokens = {self._language(language) for language in languages}
        for language in filter(None, languages):
            if not self._codec.has_language(language):
                log.warning(f"Whisper has no token for {language}, which is trained as {default}.")
        if default and tokens != {self._language(None)}:
            log.warning(
                f"Not all utterances are in text.language={default}, which `asr transcribe` and "
                "exports will assume. Give them the language, or auto."
            )


def _collate(targets: list[Target], device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Return the padded inputs, and the flat places and the labels of those that have a loss."""
    shape = len(targets), max(len(each.inputs) for each in targets)
    inputs = np.zeros(shape, np.int64)
    labels = np.full(shape, IGNORED, np.int64)
    for row, target in enumerate(targets):
        inputs[row, : len(target.inputs)] = target.inputs
        labels[row, : len(target.labels)] = target.labels
    places = np.flatnonzero(labels != IGNORED)

    def to_device(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(device, non_blocking=True)

    return to_device(inputs), to_device(places), to_device(labels.flat[places])
