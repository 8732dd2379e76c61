"""Loading a finished model: a checkpoint, a file of fairseq's, or a CTC model for transformers."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from asr_core.checkpoint.format import Checkpoint, ImportedCheckpoint
from asr_core.checkpoint.other_folders import transformers_folder
from asr_core.checkpoint.store import open_checkpoint, warn_of_damage
from asr_core.checkpoint.tensors import load_for_use
from asr_core.errors import Refused
from asr_core.features.config import FeatureConfig
from asr_core.features.extractor import build_extractor
from asr_core.models.base import SpeechModel
from asr_core.models.source import LoadedModel, build_stored_model
from asr_core.models.wav2vec2 import hub, pretrained, vocabulary
from asr_core.models.wav2vec2.fairseq import FairseqFile, is_fairseq
from asr_core.models.wav2vec2.model import Wav2Vec2
from asr_core.tokenizer import TextConfig

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class StoredModel:
    """A verified checkpoint, or a file of fairseq's."""

    checkpoint: Checkpoint

    @property
    def name(self) -> str:
        """The name under which it is found again, even if its run has saved since."""
        return str(self.checkpoint.folder)

    @property
    def digest(self) -> str:
        return self.checkpoint.digest

    def load(self, *, trust_code: bool, weights: str | None) -> LoadedModel:
        loaded = build_stored_model(self.checkpoint, trust_code=trust_code)
        load_for_use(self.checkpoint, loaded.model, weights)
        loaded.model.eval()
        return loaded


@dataclass(frozen=True)
class TransformersModel:
    """A folder that `save_pretrained` has written, or a name on the Hugging Face hub."""

    name: str

    @property
    def digest(self) -> str:
        return hub.digest(self.name)

    def load(self, *, trust_code: bool, weights: str | None) -> LoadedModel:
        """No code of the model's is ever run, so `trust_code` makes no difference."""
        if weights is not None:
            raise Refused(
                f"{self.name} is a model for transformers, and has only one set of weights. Leave "
                "--weights out, or name the run that it was exported from."
            )
        description = hub.describe(self.name)
        tokenizer = vocabulary.tokenizer_of(self.name, TextConfig(case="keep"))
        model = Wav2Vec2(self.name, len(tokenizer), own_head=True)
        features = FeatureConfig(description["sampling_rate"], kind="waveform")
        text = vocabulary.text_rules(self.name, description["config"], tokenizer)
        return LoadedModel(model.eval(), tokenizer, text, build_extractor(features))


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
    if imported := open_imported(path):
        return imported
    checkpoint, damaged = open_checkpoint(path, "the model")
    warn_of_damage(damaged)
    return checkpoint


def find_model(model: str | Path) -> StoredModel | TransformersModel:
    """Find out what a path or a name stands for, without loading its weights."""
    path = Path(model).expanduser()
    if folder := transformers_folder(path):
        pretrained.require_transformers()
        return TransformersModel(str(folder))
    # A mistyped path within a folder that exists, such as exp/mien, is not sent to the hub.
    if _HUB_NAME.fullmatch(str(model)) and not os.path.lexists(path.parent):
        hub.require_model(str(model))
        pretrained.require_transformers()
        return TransformersModel(str(model))
    return StoredModel(open_model(path))


def load_model(
    model: str | Path, *, trust_code: bool = False, weights: str | None = None
) -> SpeechModel:
    """Return the model on the CPU, and in eval mode. The arguments are those of `Recognizer`."""
    return find_model(model).load(trust_code=trust_code, weights=weights).model
