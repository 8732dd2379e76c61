"""icefall's checkpoints of the Zipformer, read without icefall and without running their code."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from asr_core.checkpoint import pickles
from asr_core.checkpoint.foreign import without_wrappers
from asr_core.checkpoint.tensors import format_names, model_tensors
from asr_core.errors import Refused
from asr_core.features.config import FeatureConfig
from asr_core.features.extractor import build_extractor
from asr_core.layers.subsampling import FRAME_MS
from asr_core.models.base import LoadedModel
from asr_core.models.head_rows import copy_rows
from asr_core.models.vocabulary import case_for
from asr_core.models.zipformer.config import Architecture
from asr_core.models.zipformer.icefall_files import find_vocabulary
from asr_core.models.zipformer.icefall_names import our_name, read_architecture, read_numbers
from asr_core.models.zipformer.model import VOCABULARY_TENSORS, Options, Zipformer
from asr_core.storage import files
from asr_core.tokenizer import TextConfig, Tokenizer

# icefall's defaults, in frames of 20 ms. -1 stands for the whole utterance.
_CHUNKS = [16, 32, 64, -1]
_LEFT_CONTEXTS = [64, 128, 256, -1]
_ONE_TOKEN_CONVOLUTION = "transducer.decoder.convolution.weight"


class IcefallFile:
    """A pretrained.pt, an epoch-N.pt or a checkpoint-N.pt, which is verified as it is opened.

    Attributes:
        settings: Those of its options that are plain values. A pretrained.pt has none.
        architecture: That of its weights.
        num_bins: The size of its feature frames.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        saved = pickles.read_outline(path, verify=True)
        self._saved = saved if isinstance(saved, dict) and "model" in saved else {"model": saved}
        plain = bool | int | float | str
        self.settings = {key: x for key, x in self._saved.items() if isinstance(x, plain)}
        try:
            stored = self.stored_tensors("model")
            _require_second_zipformer(path, stored)
            self._tensors = {ours: x for name, x in stored.items() if (ours := our_name(name))}
            shapes = {name: tuple(each.shape) for name, each in self._tensors.items()}
            self.architecture: Architecture = read_architecture(shapes, self.settings)
            head = "ctc_output" if self.architecture.has_ctc else "transducer.joiner.output"
            self.vocab_size = shapes[f"{head}.bias"][0]
            bands = shapes["front_end.output.weight"][1] // shapes["front_end.third.bias"][0]
        except KeyError as error:
            raise Refused(f"{path} is no whole Zipformer: it has nothing for {error}.") from error
        except (AttributeError, IndexError, TypeError, ValueError) as error:
            raise Refused(f"{path} cannot be read as a Zipformer: {error}.") from error
        self.num_bins = int(self.settings.get("feature_dim", 4 * bands + 4))

    def __str__(self) -> str:
        return str(self.path)

    def stored_tensors(self, entry: str) -> dict[str, pickles.LazyTensor]:
        """Return any tensors of the `entry` "model" or "model_avg", under icefall's names."""
        return {without_wrappers(name): x for name, x in (self._saved.get(entry) or {}).items()}

    @cached_property
    def vocabulary(self) -> tuple[Path, Tokenizer]:
        """The file of its tokens, and its tokenizer."""
        return find_vocabulary(self.path, str(self.settings.get("bpe_model", "")), self.vocab_size)

    @torch.no_grad()
    def load_into(self, model: Zipformer, rows: Sequence[int | None]) -> None:
        """Copy the weights into `model`, which has this architecture.

        Args:
            model: The model to fill.
            rows: For each of its tokens the file's row, or None for a new token. With no rows at
                all, the layers that depend on the vocabulary stay as they are.
        """
        targets = model_tensors(model)
        if _ONE_TOKEN_CONVOLUTION in targets.keys() - self._tensors.keys():
            weight = targets.pop(_ONE_TOKEN_CONVOLUTION)  # For one token, icefall has none.
            weight.view(-1, weight.size(1), weight.size(1)).copy_(torch.eye(weight.size(1)))
        unmatched = sorted(targets.keys() ^ self._tensors.keys())
        if unmatched:
            raise Refused(
                f"{self} is a changed Zipformer, perhaps with adapters: only one of it and the "
                f"usual model has {format_names(unmatched)}."
            )
        for name, tensor in self._read_each():
            target = targets[name]
            has_rows = name in VOCABULARY_TENSORS
            expected = (self.vocab_size, *target.shape[1:]) if has_rows else target.shape
            if tensor.shape[: len(expected)] != expected or tensor.numel() != math.prod(expected):
                raise Refused(f"{self} is a changed Zipformer: its {name} is {list(tensor.shape)}.")
            if not has_rows:
                target.copy_(tensor.reshape(expected))
            elif rows:
                copy_rows(target, tensor.float(), rows)

    def _read_each(self) -> Iterator[tuple[str, Tensor]]:
        for name, stored in self._tensors.items():
            tensor = stored.read()
            if not tensor.isfinite().all():
                raise Refused(f"{self} has diverged: its {name} is not finite. Take another file.")
            yield name, tensor


def _require_second_zipformer(path: Path, names: dict[str, Any]) -> None:
    if any(".bypass_mid." in name for name in names):
        return
    if any(name.startswith("encoder.encoder_embed.") for name in names):
        raise Refused(
            f"{path} is the older Zipformer, of icefall's pruned_transducer_stateless7 recipes. It "
            "is another model, and only that of the recipes named zipformer can be read."
        )
    raise Refused(f"{path} is not the Zipformer of icefall's recipes named zipformer.")


@dataclass(frozen=True)
class IcefallModel:
    """One of icefall's checkpoints, as a finished model."""

    path: Path

    @property
    def name(self) -> str:
        """The name under which it is found again."""
        return str(self.path)

    @property
    def digest(self) -> str:
        """A digest of its weights and its vocabulary."""
        vocabulary, _ = IcefallFile(self.path).vocabulary
        parts = files.sha256(self.path) + files.sha256(vocabulary)
        return hashlib.sha256(parts.encode()).hexdigest()

    def load(
        self, *, trust_code: bool, weights: str | None, language: str | None = None
    ) -> LoadedModel:
        """Load the model in eval mode, and refuse `weights`.

        Neither `trust_code` nor `language` makes a difference.
        """
        if weights is not None:
            raise Refused(
                f"{self.name} is icefall's. Leave --weights out. For the average over some of its "
                "epochs, run `asr average`."
            )
        file = IcefallFile(self.path)
        _, tokenizer = file.vocabulary
        chunks = read_numbers(file.settings, "chunk_size") or _CHUNKS
        left = read_numbers(file.settings, "left_context_frames") or _LEFT_CONTEXTS
        options = Options(_in_ms(chunks) or _in_ms(_CHUNKS), _in_ms(left) or _in_ms(_LEFT_CONTEXTS))
        model = Zipformer(file.architecture, options, file.num_bins, file.vocab_size)
        file.load_into(model, range(file.vocab_size))
        if model.can_stream and min(chunks) > 0:  # It has never heard a whole utterance at once.
            model.set_chunk_ms(max(options.chunk_ms))
        text = TextConfig()
        text.case = case_for(text, tokenizer)
        extractor = build_extractor(FeatureConfig(num_bins=file.num_bins))
        return LoadedModel(model.eval(), tokenizer, text, extractor)


def _in_ms(frames: Sequence[int]) -> list[int]:
    return [FRAME_MS // 2 * each for each in frames if each > 0]
