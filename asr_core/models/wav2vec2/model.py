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
_TIME_SPAN, _CHANNEL_SPAN = 10, 64
# In a pause wav2vec2-base-960h gives its blank 0.8, and the unused one of <pad> and <s> 2e-9.
_LEAST_BLANK_SHARE = 0.1
_LEAST_BLANK_RATIO = 100
_NEVER = -1e4  # the logit of a token of ours that the model's own head lacks


class Wav2Vec2(WaveformModel):
    """Takes samples as (batch, time, 1). `dropout` of 0 also turns masks and layer drop off.

    `mask_time` and `mask_channels` are about the shares of frames and of channels to mask. For
    the first `freeze_updates`, only the head is trained. With a `lora_rank`, adapters are trained
    in place of the transformer.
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
        source = pretrained.find(name)
        super().__init__(source.description)
        self.freeze_updates, self._has_adapters = freeze_updates, lora_rank > 0
        random = (layer_drop, mask_time, mask_channels) if dropout else (0.0, 0.0, 0.0)
        self._layer_drop, self._mask_time, self._mask_channels = random
        rates = dict.fromkeys(("hidden_dropout", "activation_dropout", "final_dropout"), dropout)
        config = source.config(**rates, attention_dropout=0.0, feat_proj_dropout=0.0)
        self.dropout, self.ctc_output = Dropout(dropout), nn.Linear(config.hidden_size, vocab_size)
        theirs, missing = source.build("ForCTC", config)
        takes_head = own_head and not (source.is_origin or self.ctc_output.weight.is_meta)
        if takes_head:
            if missing:
                raise vocabulary.no_head(name)
            self._take_head(theirs.lm_head, source.own_rows())
        if lora_rank:
            lora.add_adapters(theirs.base_model, lora_rank)
        self._adopt(theirs.base_model, trains_convolutions=not freeze_feature_extractor)
        if takes_head:
            self._put_blank_first()
        self.train()

    def waiting_parameters(self) -> Iterable[nn.Parameter]:
        return self.wav2vec2.parameters()

    def is_optional(self, name: str) -> bool:
        return super().is_optional(name) or (self._has_adapters and pretrained.ADAPTER in name)

    def forward(self, features: Tensor, lengths: Tensor) -> Encoding:
        frames, is_frozen = self.output_lengths(lengths), self.current_step <= self.freeze_updates
        # A memory probe must meet the worst case, in which no layer is dropped.
        self.wav2vec2.config.layerdrop = self._layer_drop * (self.current_step != PROBE_STEP)
        with torch.set_grad_enabled(torch.is_grad_enabled() and not is_frozen):
            x = self.wav2vec2.feature_projection(self._convolve(features, lengths))
            x = x[0] if isinstance(x, tuple) else x  # HuBERT's gives no pair
            hidden = self._attend(self._masked(x) if self.training else x, frames)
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
    def _take_head(self, head: nn.Linear, rows: list[int | None]) -> None:
        if len(rows) != self.ctc_output.out_features:
            raise Refused("The model's own head needs its own vocabulary. Use model.head=new.")
        for token, row in enumerate(rows):
            if row is None or row >= head.out_features:
                self.ctc_output.weight[token], self.ctc_output.bias[token] = 0.0, _NEVER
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
            hiss = 1e-3 * torch.randn(1, self.description["sampling_rate"], 1, generator=generator)
            encoding = self(hiss.to(self.ctc_output.weight), torch.tensor([hiss.size(1)]))
        shares = encoding.log_probs[0].exp().mean(0).tolist()
        if shares[SOS_EOS] > max(_LEAST_BLANK_SHARE, _LEAST_BLANK_RATIO * shares[BLANK]):
            log.info("The blank of the model's head is not the token that its files name.")
            for tensor in (self.ctc_output.weight, self.ctc_output.bias):
                tensor[[BLANK, SOS_EOS]] = tensor[[SOS_EOS, BLANK]]


def _spans(shape: tuple[int, int], share: float, width: int, device: torch.device) -> Tensor:
    """Each place starts a span of `width` with the chance `share` / `width`."""
    starts = (torch.rand(shape, device=device) < share / width).float()
    return F.max_pool1d(F.pad(starts, (width - 1, 0))[None], width, stride=1)[0] > 0
