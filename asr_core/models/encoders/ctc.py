"""A pretrained encoder under a CTC head."""

import logging

import torch
from torch import Tensor, nn

from asr_core.errors import Refused
from asr_core.layers.dropout import Dropout
from asr_core.layers.encoding import Encoding
from asr_core.models.encoders import modules
from asr_core.models.encoders.description import has_own_features
from asr_core.models.encoders.export.for_sherpa import write_for_sherpa
from asr_core.models.encoders.fine_tuning import FineTuned, Tuning
from asr_core.models.encoders.heads import Head, choose_head
from asr_core.models.encoders.new_head import MIN_HEAD_LR, amplify_output, start_from_blanks
from asr_core.models.encoders.source import PretrainedSource, find_source
from asr_core.models.head_rows import copy_output_layer, rule_out
from asr_core.models.interfaces import ExportRequest
from asr_core.optim.groups import set_min_lr
from asr_core.tokenizer import BLANK, SOS_EOS, TextConfig

log = logging.getLogger(__name__)
# In a pause wav2vec2-base-960h gives its blank 0.8, and the unused one of <pad> and <s> 2e-9.
_MIN_BLANK_SHARE = 0.1
_MIN_BLANK_RATIO = 100


class CtcModel(FineTuned):
    """Any model of transformers' `AutoModelForCTC`, with its blank in row 0.

    Args:
        source: The architecture, and where its weights are.
        vocab_size: The number of the head's outputs.
        head: What is kept of the model's own head.
        tuning: How it is trained.
    """

    def __init__(
        self, source: PretrainedSource, vocab_size: int, head: Head, tuning: Tuning
    ) -> None:
        super().__init__(source, tuning)
        head_name = modules.ctc_head_name(source.skeleton) or ""
        self.dropout = Dropout(tuning.dropout)
        self.ctc_output = nn.Linear(getattr(source.skeleton, head_name).weight.size(1), vocab_size)
        built, missing = self._load(source, head)
        if head.rows and source.gives_weights:
            if missing:
                raise Refused(
                    f"{source.name} has no CTC head, since it lacks {min(missing)}, and so gives "
                    "no text. Restore that, or fine-tune the model with model.head=new."
                )
            own = getattr(built, head_name)
            copy_output_layer(self.ctc_output, own.weight.flatten(1), own.bias, head.rows)
            if head.rows[SOS_EOS] is not None:
                self._put_blank_first()
        elif not self._is_wav2vec2:  # wav2vec 2.0 waits under a random head, as in fairseq.
            start_from_blanks(self.ctc_output)
            if head_name == "ctc_head":
                rule_out(self.ctc_output, SOS_EOS)  # An export of word pieces has no row for it.
            if source.gives_weights:
                amplify_output(self)
                self.description["has_new_head"] = True
        if self.description.get("has_new_head"):
            set_min_lr(self.ctc_output, MIN_HEAD_LR)
        self.train()

    def forward(self, features: Tensor, lengths: Tensor) -> Encoding:
        """Encode padded `features` (batch, time, bins), of the given `lengths` (batch,)."""
        hidden = self.encode(features, lengths)
        logits = self.ctc_output(self.dropout(hidden))
        log_probs = logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
        return Encoding(log_probs, self.output_lengths(lengths), hidden)

    def export(self, request: ExportRequest) -> str:
        if request.format == "onnx" and self.description["config"]["model_type"] == "parakeet_ctc":
            return write_for_sherpa(self, request)
        return super().export(request)

    @torch.no_grad()
    def _put_blank_first(self) -> None:
        """Swap the rows of `<pad>` and `<s>` if the head gives `<s>` where nothing is said.

        fairseq's blank is `<s>`. The files of a converted model often name `<pad>` all the same,
        just as those of a model that transformers has trained, so only the weights can tell.
        """
        shares = self.ctc_output(self.encode_hiss())[0].softmax(-1).mean(0).tolist()
        if shares[SOS_EOS] > max(_MIN_BLANK_SHARE, _MIN_BLANK_RATIO * shares[BLANK]):
            log.info("The blank of the model's head is not the token that its files name.")
            for tensor in (self.ctc_output.weight, self.ctc_output.bias):
                tensor[[BLANK, SOS_EOS]] = tensor[[SOS_EOS, BLANK]]


class Wav2Vec2(CtcModel):
    """wav2vec 2.0, XLS-R, HuBERT or WavLM under a CTC head. It takes samples as (batch, time, 1).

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
        source = find_source(name)
        if has_own_features(source.description):
            raise Refused(
                f"{name} is {source.model_type}, which has features of its own. Build it with "
                "ModelConfig.build_pretrained and own_features, as today's recipes do."
            )
        keeps_head = own_head and source.gives_weights
        head = choose_head(source, "own", TextConfig()) if keeps_head else Head()
        tuning = Tuning(
            freeze_updates=freeze_updates,
            freeze_feature_extractor=freeze_feature_extractor,
            dropout=dropout,
            layer_drop=layer_drop,
            mask_time=mask_time,
            mask_channels=mask_channels,
            lora_rank=lora_rank,
        )
        super().__init__(source, vocab_size, head, tuning)
