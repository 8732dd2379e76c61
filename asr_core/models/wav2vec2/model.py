"""wav2vec 2.0, XLSR, HuBERT or WavLM, from `transformers`, under a CTC head."""

import logging
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from asr_core.errors import Refused
from asr_core.layers.dropout import Dropout
from asr_core.layers.encoding import Encoding
from asr_core.layers.probing import PROBE_STEP
from asr_core.models import lora
from asr_core.models.wav2vec2 import pretrained, vocabulary
from asr_core.models.wav2vec2.backbone import WaveformModel
from asr_core.tokenizer import BLANK, SOS_EOS

log = logging.getLogger(__name__)
_ATTENTION_LAYERS = ["q_proj", "k_proj", "v_proj", "out_proj"]
_FEED_FORWARD_LAYERS = ["intermediate_dense", "output_dense"]
_TIME_SPAN = 10
_CHANNEL_SPAN = 64
# In a pause wav2vec2-base-960h gives its blank 0.8, and the unused one of <pad> and <s> 2e-9.
_MIN_BLANK_SHARE = 0.1
_MIN_BLANK_RATIO = 100
_IMPOSSIBLE_LOGIT = -1e4  # the logit of a token of ours that the model's own head lacks


class Wav2Vec2(WaveformModel):
    """A pretrained encoder under a CTC head. It takes samples as (batch, time, 1).

    Args:
        name: A name on the hub, a transformers folder, a file of fairseq's or a run of ours.
        vocab_size: The number of the head's outputs.
        own_head: Whether to start from the model's own CTC head, in place of a new one.
        freeze_updates: The number of first updates in which only the head is trained.
        freeze_feature_extractor: Whether the convolutions are frozen for the whole run.
        dropout: The dropout rate. 0 also turns the masks and layer drop off.
        layer_drop: The chance that a transformer layer is skipped.
        mask_time: About the share of frames to mask.
        mask_channels: About the share of channels to mask.
        lora_rank: Above 0, adapters of this rank are trained in place of the transformer.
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
        lora_rank: int = 0,
    ) -> None:
        source = pretrained.find_source(name)
        super().__init__(source.description)
        self.freeze_updates = freeze_updates
        self._has_adapters = lora_rank > 0
        self._layer_drop = layer_drop if dropout else 0.0
        self._mask_time = mask_time if dropout else 0.0
        self._mask_channels = mask_channels if dropout else 0.0
        rates = dict.fromkeys(("hidden_dropout", "activation_dropout", "final_dropout"), dropout)
        config = source.config(**rates, attention_dropout=0.0, feat_proj_dropout=0.0)
        self.dropout = Dropout(dropout)
        self.ctc_output = nn.Linear(config.hidden_size, vocab_size)
        built, missing = source.build("ForCTC", config)
        copies_head = own_head and not (source.is_origin or self.ctc_output.weight.is_meta)
        if copies_head:
            if missing:
                raise vocabulary.no_head_refusal(name)
            self._copy_head(built.lm_head, source.head_rows())
        if lora_rank:
            # WavLM's attention reads its projections' weights without calling them.
            attention = [] if config.model_type == "wavlm" else _ATTENTION_LAYERS
            lora.add_adapters(built.base_model, lora_rank, _FEED_FORWARD_LAYERS + attention)
        self._set_encoder(built.base_model, trains_convolutions=not freeze_feature_extractor)
        if copies_head:
            self._put_blank_first()
        self.train()

    def waiting_parameters(self) -> Iterable[nn.Parameter]:
        return self.wav2vec2.parameters()

    def is_optional(self, name: str) -> bool:
        return super().is_optional(name) or (self._has_adapters and lora.ADAPTER in name)

    def forward(self, features: Tensor, lengths: Tensor) -> Encoding:
        """Encode samples as (batch, time, 1), of the given `lengths` (batch,)."""
        frames = self.output_lengths(lengths)
        is_frozen = self.current_step <= self.freeze_updates
        # A memory probe must meet the worst case, in which no layer is dropped.
        is_probe = self.current_step == PROBE_STEP
        self.wav2vec2.config.layerdrop = 0.0 if is_probe else self._layer_drop
        with torch.set_grad_enabled(torch.is_grad_enabled() and not is_frozen):
            x = self.wav2vec2.feature_projection(self._run_convolutions(features, lengths))
            x = x[0] if isinstance(x, tuple) else x  # HuBERT's gives no pair
            hidden = self._run_transformer(self._apply_masks(x) if self.training else x, frames)
        logits = self.ctc_output(self.dropout(hidden))
        log_probs = logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
        return Encoding(log_probs, frames, hidden)

    def _apply_masks(self, x: Tensor) -> Tensor:
        """Mask frames and channels. The masks of transformers draw from NumPy's generator."""
        batch, frames, dim = x.shape
        if self._mask_time:
            spans = _spans((batch, frames), self._mask_time, _TIME_SPAN, x.device)
            x = torch.where(spans[:, :, None], self.wav2vec2.masked_spec_embed.to(x.dtype), x)
        if self._mask_channels:
            spans = _spans((batch, dim), self._mask_channels, _CHANNEL_SPAN, x.device)
            x = x.masked_fill(spans[:, None], 0.0)
        return x

    @torch.no_grad()
    def _copy_head(self, head: nn.Linear, rows: list[int | None]) -> None:
        if len(rows) != self.ctc_output.out_features:
            raise Refused("The model's own head needs its own vocabulary. Use model.head=new.")
        for token, row in enumerate(rows):
            if row is None or row >= head.out_features:
                self.ctc_output.weight[token] = 0.0
                self.ctc_output.bias[token] = _IMPOSSIBLE_LOGIT
            else:
                self.ctc_output.weight[token] = head.weight[row]
                self.ctc_output.bias[token] = head.bias[row]

    @torch.no_grad()
    def _put_blank_first(self) -> None:
        """Swap the rows of `<pad>` and `<s>` if the head gives `<s>` where nothing is said.

        fairseq's blank is `<s>`. The files of a converted model often name `<pad>` all the same,
        just as those of a model that transformers has trained, so only the weights can tell.
        """
        self.eval()
        with torch.random.fork_rng(devices=[]):  # transformers draws for layer drop even here
            generator = torch.Generator().manual_seed(0)
            noise = 1e-3 * torch.randn(1, self.description["sampling_rate"], 1, generator=generator)
            encoding = self(noise.to(self.ctc_output.weight), torch.tensor([noise.size(1)]))
        shares = encoding.log_probs[0].exp().mean(0).tolist()
        if shares[SOS_EOS] > max(_MIN_BLANK_SHARE, _MIN_BLANK_RATIO * shares[BLANK]):
            log.info("The blank of the model's head is not the token that its files name.")
            for tensor in (self.ctc_output.weight, self.ctc_output.bias):
                tensor[[BLANK, SOS_EOS]] = tensor[[SOS_EOS, BLANK]]


def _spans(shape: tuple[int, int], share: float, width: int, device: torch.device) -> Tensor:
    """Draw a mask in which each place starts a span of `width` by the chance share / width."""
    starts = (torch.rand(shape, device=device) < share / width).float()
    return F.max_pool1d(F.pad(starts, (width - 1, 0))[None], width, stride=1)[0] > 0
