"""Building a run's Zipformer: afresh, from icefall's checkpoint, or for a checkpoint of ours."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from asr_core.checkpoint.format import DESCRIPTION
from asr_core.checkpoint.other_folders import describe, is_ours
from asr_core.data import TrainingData
from asr_core.errors import Refused, require
from asr_core.models.extension import TextSample, fit_to_text
from asr_core.models.saved import being_built_for, saved_file
from asr_core.models.zipformer.config import Architecture
from asr_core.models.zipformer.icefall import IcefallFile
from asr_core.models.zipformer.icefall_files import find_checkpoint
from asr_core.models.zipformer.model import Options, Zipformer
from asr_core.tokenizer import Tokenizer


class ZipformerStart:
    """The link between the calls in which the trainer asks for the tokenizer and for the model.

    Only a run's first start reads the pretrained file. Later ones build all from their checkpoint.

    Args:
        name: The value of model.pretrained.
        choice: The value of model.head.
    """

    def __init__(self, name: str | None, choice: str) -> None:
        self._name = name
        self._choice = choice
        self._rows: Sequence[int | None] = ()

    def build_tokenizer(self, data: TrainingData | None) -> Tokenizer | None:
        """Return the pretrained tokenizer, fitted to any `data`, or None for that of the text."""
        if not self._name or self._choice == "new":
            return None
        _, own = self._file.vocabulary
        tokenizer = own
        if data and data.tokenizer and self._choice != "own":
            sample = TextSample(data.train, Zipformer.frame_seconds)
            tokenizer = fit_to_text(own, data.tokenizer, sample, may_replace=self._choice == "auto")
        rows = {piece: row for row, piece in enumerate(own.pieces)}
        self._rows = [rows.get(piece) for piece in tokenizer.pieces]
        return tokenizer

    def build_model(
        self, architecture: Architecture, options: Options, num_bins: int, vocab_size: int
    ) -> Zipformer:
        """Build the model. A pretrained one has its own `architecture`, and is past its warm-up."""
        saved = _read_saved_architecture()
        if not (saved or self._name):
            return Zipformer(architecture, replace(options, freeze_updates=0), num_bins, vocab_size)
        if being_built_for() and not saved:
            raise Refused(
                f"{being_built_for()} did not begin with a pretrained Zipformer, and its weights "
                f"would replace those of model.pretrained={self._name}. Set another exp_dir."
            )
        own = saved or self._file.architecture
        is_possible = own.is_causal or not architecture.is_causal
        require(is_possible, "model.streaming", "true", "false for a model that is not causal")
        model = Zipformer(own, replace(options, warmup_steps=None), num_bins, vocab_size)
        if not saved:
            expected = f"{self._file.num_bins}, as for {self._file}"
            require(num_bins == self._file.num_bins, "features.num_bins", num_bins, expected)
            if not next(model.parameters()).is_meta:
                self._file.load_into(model, self._rows)
        return model

    @cached_property
    def _file(self) -> IcefallFile:
        path = Path(self._name or "").expanduser()
        found = find_checkpoint(path)
        if found:
            return IcefallFile(found)
        if is_ours(path):
            raise Refused(
                f"model.pretrained={self._name} is a run of asr-core. Start from it with its own "
                "preset, and with checkpoint.finetune_from_model in place of model.pretrained."
            )
        raise Refused(
            f"model.pretrained={self._name} is no Zipformer of icefall's: a file such as "
            f"pretrained.pt or epoch-30.pt, or a folder with one. {describe(path)}"
        )


def _read_saved_architecture() -> Architecture | None:
    """Return that of the checkpoint which is being loaded, if its run began pretrained."""
    description = json.loads(saved_file(DESCRIPTION) or "{}")
    return Architecture.from_description(description)
