"""wav2vec 2.0 and XLSR, from `transformers`, under a CTC head."""

import json
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from asr_core.errors import Refused
from asr_core.layers import pretrained
from asr_core.layers.dropout import Dropout
from asr_core.layers.positions import padding_mask
from asr_core.layers.recompute import Recomputable
from asr_core.layers.speech_model import PROBE_STEP, Encoding, SpeechModel
from asr_core.layers.waveform_encoder import PaddedEncoder, encode_singly, encode_together

_TIME_SPAN, _CHANNEL_SPAN = 10, 64
_NEVER = -1e4  # the logit of a token of ours that the model's own head lacks


class Wav2Vec2(SpeechModel):
    """Takes samples as (batch, time, 1). `dropout` of 0 also turns masks and layer drop off.

    `mask_time` and `mask_channels` are about the shares of frames and of channels to mask. For
    the first `freeze_updates`, only the head is trained.
    """

    def __init__(
        self,
        name: str,
        vocab_size: int,
        *,
        own_head: bool = False,
        freeze_updates: int = 0,
        freeze_feature_extractor: bool = True,
        dropout: float = 0.1,
        layer_drop: float = 0.0,
        mask_time: float = 0.0,
        mask_channels: float = 0.0,
    ) -> None:
        super().__init__()
        pretrained.require_transformers()
        self.description, is_saved = pretrained.describe(name)
        self.sampling_rate, self.freeze_updates = self.description["sampling_rate"], freeze_updates
        random = (layer_drop, mask_time, mask_channels) if dropout else (0.0, 0.0, 0.0)
        self._layer_drop, self._mask_time, self._mask_channels = random
        config = _config(self.description["config"], dropout)
        self.dropout, self.ctc_output = Dropout(dropout), nn.Linear(config.hidden_size, vocab_size)
        if is_saved or self.ctc_output.weight.is_meta:  # no weights are wanted
            from transformers import Wav2Vec2Model

            self.wav2vec2 = Wav2Vec2Model(config)
        else:
            self.wav2vec2 = self._load(name, config, own_head)
        extractor = self.wav2vec2.feature_extractor
        self.wav2vec2.freeze_feature_encoder()  # which also spares the audio's gradient
        extractor.requires_grad_(not freeze_feature_extractor)
        extractor.__class__ = _with_bases(extractor.__class__, Recomputable, PaddedEncoder)
        for layer in self.wav2vec2.encoder.layers:
            layer.__class__ = _with_bases(layer.__class__, Recomputable)
        self.train()

    def attachments(self) -> dict[str, bytes]:
        return {pretrained.DESCRIPTION: json.dumps(self.description, indent=2).encode()}

    def output_lengths(self, lengths: Tensor) -> Tensor:
        config = self.wav2vec2.config
        for kernel, stride in zip(config.conv_kernel, config.conv_stride, strict=True):
            lengths = (lengths - kernel) // stride + 1
        return lengths.clamp(min=0)

    def forward(self, features: Tensor, lengths: Tensor) -> Encoding:
        frames, is_frozen = self.output_lengths(lengths), self.current_step <= self.freeze_updates
        # A memory probe must meet the worst case, in which no layer is dropped.
        self.wav2vec2.config.layerdrop = self._layer_drop * (self.current_step != PROBE_STEP)
        with torch.set_grad_enabled(torch.is_grad_enabled() and not is_frozen):
            encode = encode_singly if features.is_cpu else encode_together
            encoder, normalize = self.wav2vec2.feature_extractor, self.description["normalize"]
            x = encode(encoder, features[:, :, 0], lengths, normalize)
            x, _ = self.wav2vec2.feature_projection(x)
            if self.training:
                x = self._masked(x)
            valid = ~padding_mask(frames.clamp(min=1), x)
            hidden = self.wav2vec2.encoder(x, attention_mask=valid)[0]
        logits = self.ctc_output(self.dropout(hidden))
        log_probs = logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
        return Encoding(log_probs, frames, hidden)

    def _masked(self, x: Tensor) -> Tensor:
        """transformers' own masks would draw from NumPy, which the trainer does not seed."""
        batch, frames, dim = x.shape
        if self._mask_time:
            spans = _spans((batch, frames), self._mask_time, _TIME_SPAN, x.device)
            x = torch.where(spans[:, :, None], self.wav2vec2.masked_spec_embed.to(x.dtype), x)
        if self._mask_channels:
            spans = _spans((batch, dim), self._mask_channels, _CHANNEL_SPAN, x.device)
            x = x.masked_fill(spans[:, None], 0.0)
        return x

    @torch.no_grad()
    def _load(self, name: str, config: Any, own_head: bool) -> Any:
        from transformers import Wav2Vec2ForCTC

        with pretrained.loading(name):
            loaded, report = Wav2Vec2ForCTC.from_pretrained(
                pretrained.location(name),
                config=config,
                dtype=torch.float32,
                output_loading_info=True,
            )
        missing = set(report["missing_keys"])
        if "wav2vec2.masked_spec_embed" in missing:  # dropped from some fine-tuned models
            nn.init.uniform_(loaded.wav2vec2.masked_spec_embed)
        if lost := sorted(x for x in missing if not x.startswith("lm_head.") and "masked" not in x):
            raise Refused(
                f"{name} lacks {len(lost)} of its weights, such as {lost[0]}. Restore it."
            )
        if own_head:
            if "lm_head.weight" in missing:
                raise pretrained.no_head(name)
            self._take_head(loaded.lm_head, [row for _, row in pretrained.own_vocabulary(name)])
        return loaded.wav2vec2

    def _take_head(self, head: nn.Linear, rows: list[int | None]) -> None:
        if len(rows) != self.ctc_output.out_features:
            raise Refused("The model's own head needs its own vocabulary. Use model.head=new.")
        for token, row in enumerate(rows):
            if row is None or row >= head.out_features:
                self.ctc_output.weight[token], self.ctc_output.bias[token] = 0.0, _NEVER
            else:
                self.ctc_output.weight[token] = head.weight[row]
                self.ctc_output.bias[token] = head.bias[row]


def _config(saved: dict[str, Any], dropout: float) -> Any:
    from transformers import Wav2Vec2Config

    rates = {"hidden_dropout": dropout, "activation_dropout": dropout, "final_dropout": dropout}
    rates |= {"attention_dropout": 0.0, "feat_proj_dropout": 0.0}
    # Any mask_time_prob above 0 gives the model its vector for masked frames.
    ours = {"mask_time_prob": 0.05, "vocab_size": saved.get("vocab_size") or 32}
    return Wav2Vec2Config(
        **{k: v for k, v in saved.items() if k != "gradient_checkpointing"} | rates | ours
    )


@cache
def _with_bases(kind: type[nn.Module], *bases: type[nn.Module]) -> type[nn.Module]:
    return type(kind.__name__, (*bases, kind), {})


def _spans(shape: tuple[int, int], share: float, width: int, device: torch.device) -> Tensor:
    """Each place starts a span of `width` with the chance `share` / `width`."""
    starts = (torch.rand(shape, device=device) < share / width).float()
    return F.max_pool1d(F.pad(starts, (width - 1, 0))[None], width, stride=1)[0] > 0
