"""Fine-tuning an encoder under any head: what is trained, and what is drawn at random."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from asr_core.errors import Refused
from asr_core.layers.freezing import freeze
from asr_core.layers.probing import PROBE_STEP
from asr_core.models import lora
from asr_core.models.encoders import modules, probe
from asr_core.models.encoders.backbone import Backbone
from asr_core.models.encoders.heads import Head
from asr_core.models.encoders.source import PretrainedSource
from asr_core.models.encoders.vocabulary.languages import ADAPTER_LAYER, load_language
from asr_core.seeds import derive_seed

_TIME_SPAN = 10
_CHANNEL_SPAN = 64


@dataclass(frozen=True)
class Tuning:
    """How an encoder is trained. The fields are the `model` settings of the same names."""

    freeze_updates: int = 0
    freeze_feature_extractor: bool = True
    dropout: float = 0.1
    layer_drop: float = 0.0
    mask_time: float = 0.0
    mask_channels: float = 0.0
    lora_rank: int = 0
    adapter_only: bool = False


class FineTuned(Backbone):
    """A pretrained encoder. A subclass calls `_load`, and puts a head on it.

    Args:
        source: The architecture, and where its weights are.
        tuning: How it is trained.
    """

    def __init__(self, source: PretrainedSource, tuning: Tuning) -> None:
        super().__init__(source.description)
        self.freeze_updates = tuning.freeze_updates
        self._tuning = tuning
        # A model without layer drop of its own may have layers that change the frame rate.
        can_drop = any(hasattr(each, "layerdrop") for each in _with_parts(source.config()))
        self._layer_drop = tuning.layer_drop if tuning.dropout and can_drop else 0.0
        # Each start and each rank builds the model under the same seed, which follows the run's.
        self._seed = torch.initial_seed()

    def waiting_parameters(self) -> Iterable[nn.Parameter]:
        return self.network.parameters()

    def is_optional(self, name: str) -> bool:
        return super().is_optional(name) or (self._tuning.lora_rank > 0 and lora.ADAPTER in name)

    def encode(self, features: Tensor, lengths: Tensor) -> Tensor:
        is_frozen = self.current_step <= self.freeze_updates
        with (
            torch.set_grad_enabled(torch.is_grad_enabled() and not is_frozen),
            modules.skipping(self.network, self._layers_name, self._draw_skipped_layers()),
        ):
            return super().encode(features, lengths)

    def _draw_skipped_layers(self) -> list[int]:
        """Draw the layers that this update skips, alike in all its micro-batches and ranks."""
        # A memory probe must meet the worst case, in which no layer is dropped.
        if not (self.training and self._layer_drop) or self.current_step == PROBE_STEP:
            return []
        # The first one stays, since WavLM's computes the positions for all.
        layers = range(1, len(self.network.get_submodule(self._layers_name)))
        limit = self._layer_drop * 2**63
        seed = derive_seed(self._seed, self.current_step, "layer drop")
        return [n for n in layers if derive_seed(seed, n) < limit]

    def _load(self, source: PretrainedSource, head: Head) -> tuple[Any, set[str]]:
        """Take the encoder of `source`, and return the results of `PretrainedSource.build`."""
        tuning = self._tuning
        built, missing = source.build(self._config_for_training(source))
        if head.language and source.gives_weights:
            load_language(built, source.name or "", head.language)
            self.description["language"] = head.language.code
        (name,) = modules.encoder_names(built)
        encoder = getattr(built, name)
        if tuning.lora_rank:
            lora.add_adapters(encoder, tuning.lora_rank, _lora_targets(encoder))
        if tuning.adapter_only:
            _train_adapters_alone(encoder, source.name, has_lora=tuning.lora_rank > 0)
        self._set_encoder(encoder, trains_convolutions=not tuning.freeze_feature_extractor)
        if tuning.dropout and hasattr(encoder, "masked_spec_embed"):
            masks = partial(_apply_masks, tuning, encoder.masked_spec_embed)
            encoder.encoder.register_forward_pre_hook(masks)
        if source.gives_weights and not source.stored and "runs_singly" not in self.description:
            self.description["runs_singly"] = probe.needs_single_runs(self, source.name or "")
        return built, missing

    def _config_for_training(self, source: PretrainedSource) -> Any:
        """Return transformers' config with our dropout, and without its own masks or layer drop."""
        config = source.config()
        dropout = self._tuning.dropout
        for part in _with_parts(config):
            for name, rate in list(vars(part).items()):
                if "dropout" in name and isinstance(rate, float) and rate:
                    setattr(part, name, dropout)
            part.layerdrop = 0.0
            part.apply_spec_augment = False
        if self._is_wav2vec2:  # These are the places of fairseq's dropout in fine-tuning.
            config.hidden_dropout = config.activation_dropout = dropout
            config.attention_dropout = config.feat_proj_dropout = 0.0
        return config


def _with_parts(config: Any) -> list[Any]:
    """Return transformers' `config` and those within it, such as that of the encoder."""
    return [config, *(getattr(config, name) for name in config.sub_configs)]


def _lora_targets(encoder: Any) -> list[str]:
    """Return the names of the linear layers within the layers of `encoder`."""
    layers = modules.find_layers(encoder)
    left_out = {ADAPTER_LAYER}
    if encoder.config.model_type == "wavlm":
        left_out.add("attention")  # It reads its projections' weights without calling them.
    return [
        name
        for name, each in encoder.get_submodule(layers).named_modules(prefix=layers)
        if isinstance(each, nn.Linear) and left_out.isdisjoint(name.split("."))
    ]


def _train_adapters_alone(encoder: nn.Module, name: str | None, *, has_lora: bool) -> None:
    adapters = [each for key, each in encoder.named_modules() if key.endswith(ADAPTER_LAYER)]
    if not adapters:
        raise Refused(
            f"{name or 'This model'} has no adapters for languages, as facebook/mms-1b-all has. "
            "Set model.adapter_only=false to train it whole."
        )
    if not has_lora:
        freeze(encoder)
    for adapter in adapters:
        adapter.requires_grad_(True)


def _apply_masks(
    tuning: Tuning, embedding: Tensor, transformer: nn.Module, inputs: tuple[Any, ...]
) -> tuple[Any, ...]:
    """Mask frames and channels of the input of `transformer`, as a hook before its forward pass.

    The masks of transformers draw from NumPy's generator, and fail on a short utterance.
    """
    x, *others = inputs
    batch, frames, dim = x.shape
    if transformer.training and tuning.mask_time:
        spans = _spans((batch, frames), tuning.mask_time, _TIME_SPAN, x.device)
        x = torch.where(spans[:, :, None], embedding.to(x.dtype), x)
    if transformer.training and tuning.mask_channels:
        spans = _spans((batch, dim), tuning.mask_channels, _CHANNEL_SPAN, x.device)
        x = x.masked_fill(spans[:, None], 0.0)
    return x, *others


def _spans(shape: tuple[int, int], share: float, width: int, device: torch.device) -> Tensor:
    """Draw a mask in which each place starts a span of `width` by the chance share / width."""
    starts = (torch.rand(shape, device=device) < share / width).float()
    return F.max_pool1d(F.pad(starts, (width - 1, 0))[None], width, stride=1)[0] > 0
