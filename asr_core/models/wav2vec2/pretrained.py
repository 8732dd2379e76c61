"""What `model.pretrained` names: a model for transformers, a fairseq file or a run of ours."""

import importlib.util
import json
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
from asr_core.models.saved import being_built_for, saved_file
from asr_core.models.wav2vec2 import hub, vocabulary
from asr_core.models.wav2vec2.fairseq import FairseqFile
from asr_core.system.oom import is_out_of_memory
from asr_core.tokenizer import TextConfig, Tokenizer

ENCODER = "wav2vec2."  # how the names of its tensors begin, also for HuBERT and WavLM
HEADS = ("ctc_output.", "quantizer.", "project_q.", "project_hid.")
ADAPTER = ".lora_"  # in the names of LoRA's tensors


def require_transformers() -> None:
    if importlib.util.find_spec("transformers") is None:
        raise Refused(
            "A pretrained model needs transformers. Run `pip install '.[wav2vec2]'` in a checkout "
            "of asr-core, or `pip install 'transformers>=5,<6'`."
        )


@dataclass
class Source:
    """An architecture, and where its weights are."""

    description: dict[str, Any]  # what a checkpoint keeps as DESCRIPTION
    name: str | None = None  # None: a checkpoint will supply the weights, or they start at random
    stored: Checkpoint | None = None  # None: the name is for transformers
    is_origin: bool = False  # if so, the trainer will take any head from it

    @property
    def family(self) -> str:
        """How the names of transformers' classes begin."""
        return hub.FAMILIES[self.description["config"]["model_type"]]

    def config(self, **settings: Any) -> Any:
        import transformers

        saved = {
            k: v for k, v in self.description["config"].items() if k != "gradient_checkpointing"
        }
        # Any mask_time_prob above 0 gives the model its vector for masked frames.
        ours = {"mask_time_prob": 0.05, "vocab_size": saved.get("vocab_size") or 32}
        with self._refusing():
            return getattr(transformers, f"{self.family}Config")(**saved | ours | settings)

    def build(self, head: str, config: Any) -> tuple[Any, set[str]]:
        """transformers' class of that ending; and the names of its head that got no weights."""
        import transformers

        kind = getattr(transformers, self.family + head)
        if self.name is None or torch.empty(0).is_meta:
            return kind(config), set()
        model, missing = (
            self._read(kind, config) if self.stored else hub.load(self.name, kind, config)
        )
        mask = f"{model.base_model_prefix}.masked_spec_embed"
        if mask in missing:  # dropped from some fine-tuned models
            nn.init.uniform_(model.base_model.masked_spec_embed)
        if lost := sorted(x for x in missing - {mask} if x.startswith(model.base_model_prefix)):
            raise Refused(
                f"{self.name} lacks {len(lost)} of its weights, such as {lost[0]}. Restore it."
            )
        return model, missing - {mask}

    def own_rows(self) -> list[int | None]:
        """For each of our tokens its row in the model's own CTC head, if it has one."""
        if self.stored:
            return list(range(len(self.stored.pieces)))
        return [row for _, row in vocabulary.read(self.name or "")]

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # transformers' checks raise all kinds
            if self.name is None or is_out_of_memory(error):
                raise
            cause = " ".join(str(error).split())[:300]
            raise Refused(f"{self.name} has settings that give no model: {cause}") from error

    def _read(self, kind: Any, config: Any) -> tuple[Any, set[str]]:
        assert self.stored
        saved = self.stored.shapes(MODEL)
        if any(ADAPTER in name for name in saved):
            raise Refused(
                f"{self.name} has LoRA's adapters. Merge them with `asr export`, and name that "
                "folder; or go on with them by checkpoint.finetune_from_model."
            )
        config.vocab_size = saved.get("ctc_output.bias", [config.vocab_size])[0]
        with self._refusing():
            model = kind(config)
        tensors = model.state_dict()
        for name, shape in saved.items():
            target = tensors.get(their_name(name, model))
            expected = None if target is None else tuple(target.shape)
            if shape != expected and not (name.startswith(HEADS) and expected is None):
                raise Refused(
                    f"{self.name} is not the {self.family} model that its settings describe: it "
                    f"has {name} of shape {shape}, where that has {expected or 'no such tensor'}."
                )
        names = {name: x for name in saved if (x := their_name(name, model)) in tensors}
        self.stored.read_into(MODEL, {name: tensors[x] for name, x in names.items()})
        return model, tensors.keys() - names.values()


def their_name(ours: str, model: Any) -> str:
    """That of one of our tensors in transformers' `model`."""
    return ours.replace(ENCODER, f"{model.base_model_prefix}.").replace("ctc_output.", "lm_head.")


def find(name: str) -> Source:
    """The checkpoint that the model is being built for wins over `name`."""
    require_transformers()
    if (origin := being_built_for()) and origin.is_file():
        file = FairseqFile(origin, verify=False)
        return Source(file.description, str(origin), file, is_origin=True)
    if saved := saved_file(DESCRIPTION):
        return Source(json.loads(saved), is_origin=True)
    if stored := _open_stored(name):
        return Source(json.loads(stored.attachments[DESCRIPTION]), name, stored)
    return Source(hub.describe(name), name)


def pretrained_tokenizer(name: str, text: TextConfig) -> Tokenizer:
    """Return the tokenizer of the model's own head, in the case of `text` if it can be."""
    if stored := _open_stored(name, text):
        if not stored.has(TOKENIZER):
            raise vocabulary.no_head(name)
        return stored.tokenizer
    return vocabulary.tokenizer_of(name, text)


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
