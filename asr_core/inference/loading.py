"""Loading a finished model: a checkpoint, a file of fairseq's, or a CTC model for transformers."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from asr_core.checkpoint import source
from asr_core.data.features import FeatureConfig
from asr_core.errors import Refused
from asr_core.layers import SpeechModel, Wav2Vec2, hub, pretrained, vocabulary
from asr_core.stored.format import Checkpoint
from asr_core.stored.other_folders import transformers_folder
from asr_core.stored.store import open_model
from asr_core.tokenizer import TextConfig, Tokenizer

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


class LoadedModel(NamedTuple):
    """A model on the CPU and in eval mode, with all that it takes to get text from audio."""

    model: SpeechModel
    tokenizer: Tokenizer
    text: TextConfig
    features: FeatureConfig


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
        model = source.load_model(self.checkpoint, trust_code=trust_code, weights=weights)
        config = self.checkpoint.config
        return LoadedModel(
            model.eval(),
            self.checkpoint.tokenizer,
            TextConfig(**config["text"]),
            FeatureConfig(**config["features"]),
        )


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
        return LoadedModel(model.eval(), tokenizer, text, features)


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
    found = find_model(model)
    if isinstance(found, StoredModel):  # a pretraining run has no tokenizer
        return source.load_model(found.checkpoint, trust_code=trust_code, weights=weights).eval()
    return found.load(trust_code=trust_code, weights=weights).model
