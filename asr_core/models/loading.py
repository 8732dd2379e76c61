"""Loading a finished model: a checkpoint, another toolkit's file, or one for transformers."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from asr_core.checkpoint.format import Checkpoint, ImportedCheckpoint
from asr_core.checkpoint.other_folders import transformers_folder
from asr_core.checkpoint.store import open_checkpoint, warn_of_damage
from asr_core.checkpoint.tensors import load_for_inference
from asr_core.errors import Refused
from asr_core.models import hub
from asr_core.models.base import LoadedModel, SpeechModel
from asr_core.models.encoders.fairseq.file import FairseqFile, is_fairseq
from asr_core.models.encoders.loading import load_from_transformers
from asr_core.models.source import build_stored_model
from asr_core.models.whisper.loading import load_whisper
from asr_core.models.zipformer.icefall import IcefallModel as IcefallModel
from asr_core.models.zipformer.icefall_average import are_icefalls as are_icefalls
from asr_core.models.zipformer.icefall_average import average_epochs as average_epochs
from asr_core.models.zipformer.icefall_files import find_checkpoint
from asr_core.tokenizer import TextConfig

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?", re.ASCII)


@dataclass(frozen=True)
class StoredModel:
    """A verified checkpoint of ours, or an imported one."""

    checkpoint: Checkpoint

    @property
    def name(self) -> str:
        """The name under which it is found again, even if its run has saved since."""
        return str(self.checkpoint.folder)

    @property
    def digest(self) -> str:
        """A digest of its contents."""
        return self.checkpoint.digest

    def load(
        self, *, trust_code: bool, weights: str | None, language: str | None = None
    ) -> LoadedModel:
        """Load the model in eval mode. `trust_code` and `weights` are as for `load_model`.

        A checkpoint has the weights of one language at most, so `language` makes no difference.
        """
        loaded = build_stored_model(self.checkpoint, trust_code=trust_code)
        load_for_inference(self.checkpoint, loaded.model, weights)
        loaded.model.eval()
        loaded.model.set_step(self.checkpoint.step)
        return loaded


@dataclass(frozen=True)
class TransformersModel:
    """A folder that `save_pretrained` has written, or a name on the Hugging Face hub."""

    name: str

    @property
    def digest(self) -> str:
        """A digest of its files, or of its commit on the hub."""
        return hub.digest(self.name)

    def load(
        self, *, trust_code: bool, weights: str | None, language: str | None = None
    ) -> LoadedModel:
        """Load the model in eval mode, in the `language` if it is MMS, and refuse `weights`.

        No code of the model's is ever run, so `trust_code` makes no difference.
        """
        if weights is not None:
            raise Refused(
                f"{self.name} is a model for transformers, and has only one set of weights. Leave "
                "--weights out, or name the run that it was exported from."
            )
        if hub.read_config(self.name).get("model_type") == "whisper":
            return load_whisper(self.name)
        return load_from_transformers(self.name, language)


def open_imported(
    path: Path, text: TextConfig | None = None, *, of_any_model: bool = False
) -> ImportedCheckpoint | None:
    """Open `path` if it is another toolkit's checkpoint that a family can read.

    Args:
        path: Any path.
        text: The rules into whose case the vocabulary is put, if they are given.
        of_any_model: Refuse the checkpoint of a model that no family knows, and say why. By
            default it gives None, so that the caller can take its bare tensors.
    """
    if path.is_file() and is_fairseq(path, of_any_model=of_any_model):
        return FairseqFile(path, text)
    return None


def open_model(path: str | Path) -> Checkpoint:
    """Return the verified checkpoint at `path`, or the newest one of the run that is there."""
    path = Path(path).expanduser()
    imported = open_imported(path)
    if imported:
        return imported
    checkpoint, damaged = open_checkpoint(path, "the model")
    warn_of_damage(damaged)
    return checkpoint


def find_model(model: str | Path) -> StoredModel | TransformersModel | IcefallModel:
    """Find out what the path or name `model` stands for, without loading its weights."""
    path = Path(model).expanduser()
    zipformer = find_checkpoint(path)  # A published one may have a config.json too.
    if zipformer:
        return IcefallModel(zipformer)
    folder = transformers_folder(path)
    if folder:
        hub.require_transformers()
        return TransformersModel(str(folder))
    # A mistyped path within a folder that exists, such as exp/mien, is not sent to the hub.
    if _HUB_NAME.fullmatch(str(model)) and not os.path.lexists(path.parts[0]):
        hub.require_model(str(model))
        hub.require_transformers()
        return TransformersModel(str(model))
    return StoredModel(open_model(path))


def load_model(
    model: str | Path,
    *,
    trust_code: bool = False,
    weights: str | None = None,
    language: str | None = None,
) -> SpeechModel:
    """Return a trained model on the CPU and in eval mode.

    Args:
        model: A run, a checkpoint, an average or an export; or a transformers model's folder or
            name on the hub; or icefall's Zipformer, as a file or a folder.
        trust_code: Whether to run the model's source from the checkpoint, if it has been edited.
        weights: "ema" or "raw". By default it is the moving average, if there is one.
        language: The language to load, for a model of MMS's that has several.
    """
    return find_model(model).load(trust_code=trust_code, weights=weights, language=language).model
