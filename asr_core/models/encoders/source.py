"""What `model.pretrained` names: a model for transformers, a fairseq file or a run of ours."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from asr_core.checkpoint.format import CHECKSUMS, DESCRIPTION, MODEL, Checkpoint
from asr_core.checkpoint.other_folders import transformers_folder
from asr_core.checkpoint.store import open_checkpoint, warn_of_damage
from asr_core.errors import Refused
from asr_core.models import hub, lora
from asr_core.models.encoders import modules
from asr_core.models.encoders.description import (
    describe,
    find_model_class,
    has_own_features,
    read_saved,
)
from asr_core.models.encoders.fairseq.file import FairseqFile
from asr_core.models.saved import being_built_for, saved_file
from asr_core.system.oom import is_out_of_memory
from asr_core.tokenizer import TextConfig

HEADS = ("ctc_output.", "quantizer.", "project_q.", "project_hid.")


@dataclass
class PretrainedSource:
    """An architecture, and where its weights are."""

    description: dict[str, Any]  # what a checkpoint keeps as DESCRIPTION
    name: str | None = None  # None: a checkpoint will supply the weights, or they start at random
    stored: Checkpoint | None = None  # None: the name is for transformers
    is_origin: bool = False  # if so, the trainer will take any head from it

    @property
    def model_type(self) -> str:
        """transformers' name for the architecture, such as hubert."""
        return self.description["config"]["model_type"]

    @property
    def model_class(self) -> Any:
        """Its class in transformers, with a CTC or transducer head."""
        model_class = find_model_class(self.description["config"])
        if model_class is None:
            raise Refused(f"The installed transformers has no {self.model_type}. Upgrade it.")
        return model_class

    @property
    def gives_weights(self) -> bool:
        """True if `build` loads the weights that the model starts from."""
        return self.name is not None and not self.is_origin and not torch.empty(0).is_meta

    @cached_property
    def skeleton(self) -> Any:
        """transformers' model on the meta device, which shows its parts and their shapes."""
        config = self.config()
        with self._refusing(), torch.random.fork_rng(devices=[]), torch.device("meta"):
            model = self.model_class(config)
        if len(parts := modules.encoder_names(model)) != 1:
            raise Refused(
                f"{self.model_type} is no plain encoder under a head, and so cannot be run here: "
                f"beside its head it has {' and '.join(parts)}."
            )
        return model

    @property
    def is_transducer(self) -> bool:
        """True for an RNN-T or TDT model, and False for one with a CTC head."""
        return modules.ctc_head_name(self.skeleton) is None

    def config(self) -> Any:
        """Return a new copy of its config for transformers."""
        config_class = self.model_class.config_class
        settings = copy.deepcopy(self.description["config"])
        settings.pop("gradient_checkpointing", None)
        settings["vocab_size"] = (
            settings.get("vocab_size") or getattr(config_class, "vocab_size", 0) or 32
        )
        if hasattr(config_class, "mask_time_prob"):
            settings["mask_time_prob"] = 0.05  # Any above 0 gives it its vector for masked frames.
        with self._refusing():
            return config_class(**settings)

    def build(self, config: Any, model_class: Any = None) -> tuple[Any, set[str]]:
        """Build transformers' model with its weights, where it has any.

        Args:
            config: What the method `config` has returned, with any changes.
            model_class: Its class, if that is not the one with a CTC or transducer head.

        Returns:
            The model, and the names of the tensors in its head that got no weights.
        """
        model_class = model_class or self.model_class
        if self.name is None or torch.empty(0).is_meta:
            return model_class(config), set()
        (encoder,) = modules.encoder_names(self.skeleton)
        model, missing = (
            self._read(model_class, config)
            if self.stored
            else hub.load(self.name, model_class, config)
        )
        mask = f"{encoder}.masked_spec_embed"
        if mask in missing:  # dropped from some fine-tuned models
            nn.init.uniform_(model.get_parameter(mask))
        # Nothing reads the number of batches that a BatchNorm has seen.
        missing = {name for name in missing - {mask} if not name.endswith(".num_batches_tracked")}
        lost = [name for name in missing if self.is_transducer or name.startswith(f"{encoder}.")]
        hub.refuse_missing_weights(self.name, lost)
        return model, missing

    def to_transformers_name(self, name: str) -> str:
        """Return what our tensor `name` is called in transformers."""
        (encoder,) = modules.encoder_names(self.skeleton)
        head = modules.ctc_head_name(self.skeleton)
        parts = {"wav2vec2": encoder, "encoder": encoder, "ctc_output": head}
        part, _, rest = name.partition(".")
        return f"{parts.get(part, part)}.{rest}"

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # transformers' checks raise all kinds
            if self.name is None or is_out_of_memory(error):
                raise
            raise Refused(
                f"{self.name} has settings that give no model: {hub.one_line(error)}"
            ) from error

    def _read(self, model_class: Any, config: Any) -> tuple[Any, set[str]]:
        assert self.stored
        saved = self.stored.shapes(MODEL)
        if any(lora.ADAPTER in name for name in saved):
            raise Refused(
                f"{self.name} has LoRA's adapters. Merge them with `asr export`, and name that "
                "folder; or go on with them by checkpoint.finetune_from_model."
            )
        config.vocab_size = saved.get("ctc_output.bias", [config.vocab_size])[0]
        with self._refusing():
            model = model_class(config)
        tensors = model.state_dict()
        for name, shape in saved.items():
            target = tensors.get(self.to_transformers_name(name))
            expected = None if target is None else tuple(target.shape)
            if shape != expected and not (name.startswith(HEADS) and expected is None):
                raise Refused(
                    f"{self.name} is not the {self.model_type} model that its settings "
                    f"describe: it has {name} of shape {shape}, where that has "
                    f"{expected or 'no such tensor'}."
                )
        names = {name: self.to_transformers_name(name) for name in saved}
        names = {name: renamed for name, renamed in names.items() if renamed in tensors}
        self.stored.read_into(MODEL, {name: tensors[x] for name, x in names.items()})
        return model, tensors.keys() - names.values()


def find_source(name: str, text: TextConfig | None = None) -> PretrainedSource:
    """Find what `name` stands for. A checkpoint that the model is being built for wins over it.

    The vocabulary of a file of fairseq's is put in the case of `text`.
    """
    hub.require_transformers()
    origin = being_built_for()
    if origin and origin.is_file():
        file = FairseqFile(origin, verify=False)
        return PretrainedSource(file.description, str(origin), file, is_origin=True)
    saved = saved_file(DESCRIPTION)
    if saved:
        return PretrainedSource(read_saved(saved, origin), is_origin=True)
    stored = _open_stored(name, text)
    if stored is None:
        return PretrainedSource(describe(name), name)
    description = read_saved(stored.attachments[DESCRIPTION], name)
    if has_own_features(description):
        raise Refused(
            f"model.pretrained={name} is a run or a checkpoint. Name the folder that `asr export` "
            "makes of it, or keep its vocabulary and start with checkpoint.finetune_from_model."
        )
    return PretrainedSource(description, name, stored)


def _open_stored(name: str, text: TextConfig | None) -> Checkpoint | None:
    path = Path(name).expanduser()
    home = path.parent if path.is_file() else path
    is_a_run = any(x.exists() for x in (path / "checkpoints", path / "status.json"))
    if transformers_folder(path) == path:
        return None
    if (home / CHECKSUMS).exists() or (is_a_run and not (path / "config.json").exists()):
        checkpoint, damaged = open_checkpoint(path, "model.pretrained")
        warn_of_damage(damaged)
        if not checkpoint.has(DESCRIPTION):
            raise Refused(
                f"model.pretrained={name} is no run of wav2vec 2.0. To start from another model, "
                "use its own experiment with checkpoint.finetune_from_model."
            )
        return checkpoint
    return FairseqFile(path, text) if path.is_file() or path.suffix == ".pt" else None
