"""fairseq's checkpoints of wav2vec 2.0 and its relatives, shown as if they were ours."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from asr_core.checkpoint import pickles
from asr_core.checkpoint.format import (
    DESCRIPTION,
    DROP_OPTIMIZER,
    MODEL,
    TOKENIZER,
    ImportedCheckpoint,
)
from asr_core.checkpoint.pickles import LazyTensor
from asr_core.errors import Refused
from asr_core.models.encoders.fairseq.settings import Settings, Unsupported, plain
from asr_core.models.encoders.fairseq.tensors import (
    StoredTensor,
    convert_adam_state,
    from_fairseq_name,
)
from asr_core.storage import files
from asr_core.storage.lines import read_lines
from asr_core.text import TextConfig
from asr_core.tokenizer import WORD_START, Tokenizer

_WAV2VEC = re.compile(rb"feature_extractor\.conv_layers\.0\.0\.weight")
_ANY_MODEL = re.compile(rb"optimizer_history|" + _WAV2VEC.pattern)
_PICKLE_BYTES = 1 << 22
_SPECIALS = ["<s>", "<pad>", "</s>", "<unk>"]  # the first is the blank
_SPECIAL_ROWS = [0, 1, 3, 2]  # fairseq's rows for our first four tokens
_PROJECTION = "wav2vec2.feature_projection.projection"


def is_fairseq(path: Path, *, of_any_model: bool = False) -> bool:
    """Tell whether `path` is fairseq's checkpoint of this family, or with `of_any_model` of any.

    It goes by the names at the file's start, so that one which is cut short is known too.
    """
    with path.open("rb") as file:
        return bool((_ANY_MODEL if of_any_model else _WAV2VEC).search(file.read(_PICKLE_BYTES)))


class FairseqFile(ImportedCheckpoint):
    """A checkpoint file of fairseq's, under our names and keys.

    Args:
        path: The file, which is then its `folder`.
        text: The rules into whose case the letters are put, if they are given.
        verify: Whether to check the whole file for damage first.
    """

    toolkit = "fairseq"

    def __init__(self, path: Path, text: TextConfig | None = None, *, verify: bool = True) -> None:
        super().__init__(path)
        self._text = text
        self._saved = pickles.read_outline(path, verify=verify)
        try:
            if not (isinstance(self._saved, dict) and isinstance(self._saved.get("model"), dict)):
                raise Unsupported("no checkpoint of fairseq's")
            self._settings = Settings.of(self._saved.get("cfg") or self._saved.get("args"))
            self.description = self._settings.description()
            self._stored_weights: dict[str, LazyTensor] = {
                from_fairseq_name(name): each for name, each in self._saved["model"].items()
            }
            self.state = self._read_state()
            self.options = self._read_options()
            self.shapes(MODEL)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise pickles.damaged_file_error(path, f"{type(error).__name__}: {error}") from error
        except Unsupported as reason:
            raise Refused(
                f"{path} cannot be used: it is {reason}. Of fairseq's models, those of wav2vec 2.0 "
                "(with XLSR and XLS-R), HuBERT and WavLM can be read, also with a CTC head."
            ) from None

    def find_damage(self, *, in_tensors: bool = True) -> str | None:
        return None  # opening it has refused any

    def describe_model(self) -> str:
        config = self.description["config"]
        values = sum(map(math.prod, self.shapes(MODEL).values()))
        return (
            f"{config['model_type']}: {config['num_hidden_layers']} layers of width "
            f"{config['hidden_size']}, {values:,} values"
        )

    def require_features(self, kind: str) -> None:
        if kind != "waveform":
            raise Refused(
                f"{self} is a model of the wav2vec 2.0 family, from fairseq. Add +exp=wav2vec2 to "
                "fine-tune it, or go on pretraining it with pretrain.py."
            )

    def _read_state(self) -> dict[str, Any]:
        """Return its progress. Its position in the data and its scores mean nothing here."""
        last = (self._saved.get("optimizer_history") or [{}])[-1]
        extra = self._saved.get("extra_state") or {}
        step = int(last.get("num_updates") or 0)
        epoch = max(0, (extra.get("train_iterator") or {}).get("epoch", 1) - 1)
        meters = {"wall_seconds": float(extra.get("previous_training_time") or 0)}
        return {
            "progress": {"step": step},
            "schedule": {"steps": step, "epoch": epoch},
            "meters": meters | {"since_step": step},
            "best": {},
        }

    @cached_property
    def config(self) -> dict[str, Any]:
        """The settings that its weights and its optimizer state depend on."""
        audio = {"kind": "waveform", "normalize": "none"}
        return {
            "features": audio | {"sampling_rate": self.description["sampling_rate"]},
            "optim": {"name": "adamw"},
            "text": {},
        }

    def _read_options(self) -> dict[str, Any]:
        """Return the settings that it was trained with, under our keys."""
        amsgrad = (
            {"optim.amsgrad": self._first_param_group["amsgrad"]}
            if "amsgrad" in self._first_param_group
            else {}
        )
        return self._settings.as_our_keys() | amsgrad

    @property
    def last_rate(self) -> float | None:
        rate = self._first_param_group.get("lr")
        return rate if isinstance(rate, float) else None

    @cached_property
    def digest(self) -> str:
        return files.sha256(self.folder)

    def has(self, name: str) -> bool:
        return name in (MODEL, DESCRIPTION) or (name == TOKENIZER and self._settings.is_fine_tuned)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if not self.has(TOKENIZER):
            raise Refused(f"{self} has not been fine-tuned, so it gives no text.")
        symbols = ["</s>", *(WORD_START if x == "|" else x for x in self._symbols[4:])]
        return Tokenizer.from_symbols(
            self._text.apply_case_to_symbols(symbols) if self._text else symbols
        )

    @property
    def attachments(self) -> dict[str, bytes]:
        return {DESCRIPTION: json.dumps(self.description).encode()}

    def shapes(self, name: str) -> dict[str, tuple[int, ...]]:
        return {key: tuple(each.shape) for key, each in self._tensors(name).items()}

    def read_each(self, name: str, keys: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
        for key in keys:
            saved = self._tensors(name)[key]
            tensor = saved.read() if isinstance(saved, LazyTensor) else saved
            if not tensor.isfinite().all():
                raise Refused(f"{self} is damaged: {key} is not finite. Take another file.")
            if key.startswith("ctc_output.") and tensor.dim():
                tensor = tensor[[*_SPECIAL_ROWS, *range(len(_SPECIAL_ROWS), len(tensor))]]
            yield key, tensor

    def _tensors(self, name: str) -> dict[str, StoredTensor]:
        return self._weights if name == MODEL else self._moments

    @cached_property
    def _weights(self) -> dict[str, StoredTensor]:
        config = self.description["config"]
        weights = dict[str, StoredTensor](self._stored_weights)
        if self._settings.is_fine_tuned or config["model_type"] != "wav2vec2":  # unused leftovers
            weights = {k: x for k, x in weights.items() if k.startswith(("wav2vec2.", "ctc_"))}
        dim = config["hidden_size"]
        if dim == config["conv_dim"][-1]:  # fairseq then has no projection.
            weights.setdefault(f"{_PROJECTION}.weight", torch.eye(dim))
            weights.setdefault(f"{_PROJECTION}.bias", torch.zeros(dim))
        return weights

    @cached_property
    def _moments(self) -> dict[str, StoredTensor]:
        saved = self._saved.get("last_optimizer_state")
        if not saved:
            return {}
        try:
            return convert_adam_state(saved, self._stored_weights)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            problem = f"The optimizer state in {self} cannot be used: {error}."
            raise Refused(f"{problem} {DROP_OPTIMIZER}") from error

    @property
    def _first_param_group(self) -> dict[str, Any]:
        return ((self._saved.get("last_optimizer_state") or {}).get("param_groups") or [{}])[0]

    @cached_property
    def _symbols(self) -> list[str]:
        """Its dictionary. Older files lack one, and come with a file to put beside them."""
        inside = plain(self._saved.get("task_state") or {}).get("target_dictionary") or {}
        beside = self.folder.with_name(f"dict.{self._settings.task.get('labels') or 'ltr'}.txt")
        if not inside and not beside.is_file():
            raise Refused(f"{self} does not hold its dictionary. Put that beside it, as {beside}.")
        symbols = inside.get("symbols") or [
            *_SPECIALS,
            *(line.split()[0] for _, line in read_lines(beside)),
        ]
        outputs = self.shapes(MODEL).get("ctc_output.bias", (0,))[0]
        if len(set(symbols)) != outputs or len(symbols) != outputs:
            raise Refused(
                f"{self} has {outputs} outputs, but {'its dictionary' if inside else beside} gives "
                f"{len(set(symbols))} different ones in {len(symbols)}, counting the special "
                "four. Take the dictionary that it was trained with."
            )
        return symbols
