"""Whisper, from `transformers`, as a `SpeechModel`."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from asr_core.checkpoint.format import DESCRIPTION
from asr_core.layers.freezing import freeze
from asr_core.models import hub, lora
from asr_core.models.base import SpeechModel
from asr_core.models.interfaces import ExportRequest, Search, SearchContext
from asr_core.models.saved import being_built_for
from asr_core.models.whisper import network
from asr_core.models.whisper.description import build_config, describe
from asr_core.models.whisper.export import export_whisper
from asr_core.models.whisper.features import FRAME_SECONDS, SAMPLING_RATE, find_floors
from asr_core.models.whisper.padding import EXTRA_FRAMES, find_sinks
from asr_core.models.whisper.search import Encoded, WhisperSearch, rows_at_once

_ADAPTED_LAYERS = ["q_proj", "k_proj", "v_proj", "out_proj", "fc1", "fc2"]
_SPECIAL_INPUTS = 5  # the start, the language, the task and two timestamps
_TOKENS_PER_CHARACTER = 0.4
_FLOATS_PER_CHANNEL = 20  # About so many does a layer keep for the backward pass.
_COPIES_OF_LOGITS = 3


class Whisper(SpeechModel):
    """Whisper of any size. It takes the features of `WhisperFeatures`.

    Args:
        name: A name on the hub, or a transformers folder.
        trains: False spares the pass through the encoder that only training needs.
        freeze_updates: The number of first updates in which only the decoder is trained.
        freeze_convolutions: Whether the encoder's two convolutions are frozen for the whole run.
        dropout: The dropout rate of each layer's output.
        lora_rank: Above 0, adapters of this rank are trained in place of the model.
    """

    has_ctc = False
    sampling_rate = SAMPLING_RATE
    frame_seconds = FRAME_SECONDS
    default_beam = 5
    prefers_long_windows = True
    default_export_format = "transformers"

    def __init__(
        self,
        name: str,
        *,
        trains: bool = True,
        freeze_updates: int = 0,
        freeze_convolutions: bool = False,
        dropout: float = 0.0,
        lora_rank: int = 0,
    ) -> None:
        super().__init__()
        self.description = describe(name)
        self.freeze_updates = freeze_updates
        self._has_adapters = lora_rank > 0
        config = build_config(self.description)
        config.dropout = dropout
        self.max_seconds = config.max_source_positions * FRAME_SECONDS
        self.max_tokens = config.max_target_positions - _SPECIAL_INPUTS
        self.whisper = _load_modules(name, config)
        # They are found once, in the weights that a run starts from, and checkpoints keep them.
        if trains and "sinks" not in self.description and not torch.empty(0).is_meta:
            self.description["sinks"] = find_sinks(self.whisper.eval())
        encoder = self.whisper.model.encoder
        freeze(encoder.embed_positions)  # They are sinusoids, which loading leaves trainable.
        if freeze_convolutions:
            freeze(encoder.conv1)
            freeze(encoder.conv2)
        if lora_rank:
            lora.add_adapters(self.whisper, lora_rank, _ADAPTED_LAYERS)
        self.train()

    def forward(self, features: Tensor, lengths: Tensor) -> Encoded:
        """Encode the first 30 s of `features` (batch, time, bins), padded as stock runtimes do."""
        on_device = lengths.to(features.device, non_blocking=True)
        floors = find_floors(features, on_device)
        size = rows_at_once(features.device)
        parts = zip(features.split(size), on_device.split(size), floors.split(size), strict=True)
        hidden = torch.cat([self.encode(*part) for part in parts])
        return Encoded(hidden, features, lengths.tolist(), [None] * len(lengths))

    def encode(
        self, features: Tensor, lengths: Tensor, fills: Tensor, frames: network.Frames | None = None
    ) -> Tensor:
        """Run the encoder, with arguments as for `network.encode`."""
        is_frozen = self.current_step <= self.freeze_updates
        with torch.set_grad_enabled(torch.is_grad_enabled() and not is_frozen):
            return network.encode(self.whisper.model.encoder, features, lengths, fills, frames)

    def utterance_cost(self, seconds: float, characters: int) -> float:
        config = self.whisper.config
        per_frame = _FLOATS_PER_CHANNEL * config.d_model * config.encoder_layers
        per_token = _FLOATS_PER_CHANNEL * config.d_model * config.decoder_layers
        per_token += _COPIES_OF_LOGITS * config.vocab_size
        frames = EXTRA_FRAMES + _TOKENS_PER_CHARACTER * characters * per_token / per_frame
        return seconds + frames * FRAME_SECONDS

    def waiting_parameters(self) -> Iterable[nn.Parameter]:
        return self.whisper.model.encoder.parameters()

    def is_optional(self, name: str) -> bool:
        return self._has_adapters and lora.ADAPTER in name

    def attachments(self) -> dict[str, bytes]:
        return {DESCRIPTION: json.dumps(self.description, indent=2).encode()}

    @property
    def generation(self) -> dict[str, Any]:
        """The settings of generation, as transformers names them.

        A published model suppresses some symbols, and may not end at once. One that has been
        trained here may write what its transcripts have, and nothing where they are empty.
        """
        settings = dict(self.description["generation"])
        for key in ("suppress_tokens", "begin_suppress_tokens"):
            settings[key] = (self.current_step == 0 and settings.get(key)) or []
        config = self.whisper.config
        layers = range(config.decoder_layers // 2, config.decoder_layers)
        heads = range(config.decoder_attention_heads)
        listed = settings.get("alignment_heads")
        # A distilled model may still list the heads of its teacher.
        if not listed or not all(layer < layers.stop and head in heads for layer, head in listed):
            settings["alignment_heads"] = [[layer, head] for layer in layers for head in heads]
        return settings

    def with_languages(self, output: Encoded, languages: Sequence[str | None]) -> Encoded:
        return output._replace(languages=list(languages))

    def search(self, context: SearchContext) -> Search:
        return WhisperSearch(self, context)

    @property
    def beam_method(self) -> str:
        return "beam"

    def export(self, request: ExportRequest) -> str:
        return export_whisper(self.whisper, self.generation, request)


def _load_modules(name: str, config: Any) -> Any:
    """Return transformers' model, with the weights of `name` unless a checkpoint will give them."""
    import transformers

    model_class = transformers.WhisperForConditionalGeneration
    if being_built_for() or torch.empty(0).is_meta:
        return model_class(config)
    model, missing = hub.load(name, model_class, config)
    hub.refuse_missing_weights(name, missing)
    return model
