"""What `model.pretrained` names: a model for transformers, a fairseq file or a run of ours."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from asr_core.checkpoint.format import CHECKSUMS, DESCRIPTION, MODEL, TOKENIZER, Checkpoint
from asr_core.checkpoint.other_folders import transformers_folder
from asr_core.checkpoint.store import open_checkpoint, warn_of_damage
from asr_core.errors import Refused
from asr_core.models import hub, lora
from asr_core.models.saved import being_built_for, saved_file
from asr_core.models.wav2vec2 import vocabulary
from asr_core.models.wav2vec2.description import CLASS_PREFIXES, describe, read_saved
from asr_core.models.wav2vec2.fairseq import FairseqFile
from asr_core.system.oom import is_out_of_memory
from asr_core.tokenizer import TextConfig, Tokenizer

ENCODER = "wav2vec2."  # how the names of its tensors begin, also for HuBERT and WavLM
HEADS = ("ctc_output.", "quantizer.", "project_q.", "project_hid.")


@dataclass
class PretrainedSource:
    """An architecture, and where its weights are."""

    description: dict[str, Any]  # what a checkpoint keeps as DESCRIPTION
    name: str | None = None  # None: a checkpoint will supply the weights, or they start at random
    stored: Checkpoint | None = None  # None: the name is for transformers
    is_origin: bool = False  # if so, the trainer will take any head from it

    @property
    def class_prefix(self) -> str:
        """The start of the names of its classes in transformers, such as Hubert."""
        return CLASS_PREFIXES[self.description["config"]["model_type"]]

    def config(self, **settings: Any) -> Any:
        """Return its config for transformers, with these `settings` on top."""
        import transformers

        saved = {
            k: v for k, v in self.description["config"].items() if k != "gradient_checkpointing"
        }
        # Any mask_time_prob above 0 gives the model its vector for masked frames.
        overrides = {"mask_time_prob": 0.05, "vocab_size": saved.get("vocab_size") or 32}
        with self._refusing():
            return getattr(transformers, f"{self.class_prefix}Config")(
                **saved | overrides | settings
            )

    def build(self, head: str, config: Any) -> tuple[Any, set[str]]:
        """Build the model with its weights, where it has any.

        Args:
            head: The end of the name of the class in transformers, such as ForCTC.
            config: What the method `config` has returned.

        Returns:
            The model, and the names of the tensors in its head that got no weights.
        """
        import transformers

        model_class = getattr(transformers, self.class_prefix + head)
        if self.name is None or torch.empty(0).is_meta:
            return model_class(config), set()
        model, missing = (
            self._read(model_class, config)
            if self.stored
            else hub.load(self.name, model_class, config)
        )
        mask = f"{model.base_model_prefix}.masked_spec_embed"
        if mask in missing:  # dropped from some fine-tuned models
            nn.init.uniform_(model.base_model.masked_spec_embed)
        lost = sorted(name for name in missing - {mask} if name.startswith(model.base_model_prefix))
        if lost:
            raise Refused(
                f"{self.name} lacks {len(lost)} of its weights, such as {lost[0]}. Restore it."
            )
        return model, missing - {mask}

    def head_rows(self) -> list[int | None]:
        """Return each of our tokens' row in the model's own CTC head, or None if it has none."""
        if self.stored:
            return list(range(len(self.stored.pieces)))
        return [row for _, row in vocabulary.read_tokens(self.name or "")]

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # transformers' checks raise all kinds
            if self.name is None or is_out_of_memory(error):
                raise
            cause = " ".join(str(error).split())[:300]
            raise Refused(f"{self.name} has settings that give no model: {cause}") from error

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
            target = tensors.get(to_transformers_name(name, model))
            expected = None if target is None else tuple(target.shape)
            if shape != expected and not (name.startswith(HEADS) and expected is None):
                raise Refused(
                    f"{self.name} is not the {self.class_prefix} model that its settings "
                    f"describe: it has {name} of shape {shape}, where that has "
                    f"{expected or 'no such tensor'}."
                )
        names = {name: to_transformers_name(name, model) for name in saved}
        names = {name: renamed for name, renamed in names.items() if renamed in tensors}
        self.stored.read_into(MODEL, {name: tensors[x] for name, x in names.items()})
        return model, tensors.keys() - names.values()


def to_transformers_name(name: str, model: Any) -> str:
    """Return what our tensor `name` is called in transformers' `model`."""
    return name.replace(ENCODER, f"{model.base_model_prefix}.").replace("ctc_output.", "lm_head.")


def find_source(name: str) -> PretrainedSource:
    """Find what `name` stands for. A checkpoint that the model is being built for wins over it."""
    hub.require_transformers()
    origin = being_built_for()
    if origin and origin.is_file():
        file = FairseqFile(origin, verify=False)
        return PretrainedSource(file.description, str(origin), file, is_origin=True)
    saved = saved_file(DESCRIPTION)
    if saved:
        return PretrainedSource(read_saved(saved, origin), is_origin=True)
    stored = _open_stored(name)
    if stored:
        return PretrainedSource(read_saved(stored.attachments[DESCRIPTION], name), name, stored)
    return PretrainedSource(describe(name), name)


def pretrained_tokenizer(name: str, text: TextConfig) -> Tokenizer:
    """Return the tokenizer of a pretrained model's own head.

    Args:
        name: What `model.pretrained` takes.
        text: The text rules, into whose case the vocabulary is put if that loses no token.
    """
    stored = _open_stored(name, text)
    if stored:
        if not stored.has(TOKENIZER):
            raise vocabulary.no_head_refusal(name)
        return stored.tokenizer
    return vocabulary.build_tokenizer(name, text)


def _open_stored(name: str, text: TextConfig | None = None) -> Checkpoint | None:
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
