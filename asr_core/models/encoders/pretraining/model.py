"""wav2vec 2.0 with the quantiser and the projections that its own objective needs."""

import logging
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from asr_core.checkpoint.format import DESCRIPTION
from asr_core.errors import (
    Refused,
    require,
    require_choice,
    require_fraction,
    require_not_negative,
    require_positive,
)
from asr_core.layers.dropout import Dropout
from asr_core.models import hub
from asr_core.models.encoders import modules
from asr_core.models.encoders.backbone import Backbone
from asr_core.models.encoders.description import has_own_features
from asr_core.models.encoders.source import PretrainedSource, find_source
from asr_core.models.saved import being_built_for, saved_file

log = logging.getLogger(__name__)
_POSITION_GROUPS = 16
_MIN_FRAMES = 4  # Two are masked, so that each has a negative, and two are their context.
_SIZES = ("dim", "heads", "hidden_dim", "layers", "conv_channels", "position_kernel")
_QUANTISER_SIZES = ("codebooks", "codes", "final_dim")


@dataclass(kw_only=True)
class PretrainingConfig:
    """The `model` settings of pretraining.

    The default sizes are those of wav2vec 2.0 base. A pretrained model or a checkpoint has its own.

    Attributes:
        pretrained: A model whose weights start the run at step 0: a name on the Hugging Face hub, a
            folder, a run or a fairseq file. One that lacks its quantiser gets a new one, with a
            warning.
        dropout (probability): The dropout rate. 0 also turns layer drop off.
        layer_drop (probability): The chance of skipping each layer in an update, fairseq's
            `encoder_layerdrop`.
        feature_grad_scale (factor): The scale of the convolutions' gradient, fairseq's
            `feature_grad_mult`. 0 freezes them.
        style: `base`, or `large` for layer norms in the convolutions and before each block.
        dim (channels): The width of the transformer.
        heads (heads): The attention heads of each layer.
        hidden_dim (channels): The width of the feed-forward layers.
        layers (layers): The depth of the transformer.
        conv_channels (channels): The width of the convolutional feature extractor.
        position_kernel (frames of 20 ms): The kernel size of the convolutional position embedding.
        codebooks (codebooks): The number of the quantiser's groups.
        codes (codes): The entries of each codebook.
        final_dim (channels): The width in which outputs and codes are compared.
    """

    pretrained: str | None = None
    dropout: float = 0.1
    layer_drop: float = 0.05
    feature_grad_scale: float = 0.1
    style: str = "base"
    dim: int = 768
    heads: int = 12
    hidden_dim: int = 3072
    layers: int = 12
    conv_channels: int = 512
    position_kernel: int = 128
    codebooks: int = 2
    codes: int = 320
    final_dim: int = 256

    def __post_init__(self) -> None:
        require_choice("model.style", self.style, ("base", "large"))
        require_fraction("model", self, "dropout", "layer_drop")
        require_not_negative("model", self, "feature_grad_scale")
        require_positive("model", self, *_SIZES, *_QUANTISER_SIZES)
        dim = self.dim
        expected = f"a multiple of {_POSITION_GROUPS} and of model.heads={self.heads}"
        require(dim % self.heads == dim % _POSITION_GROUPS == 0, "model.dim", dim, expected)
        expected = f"a multiple of model.codebooks={self.codebooks}"
        require(self.final_dim % self.codebooks == 0, "model.final_dim", self.final_dim, expected)

    def build(self, vocab_size: int = 0) -> "PretrainingModel":
        """Build the model. `vocab_size` is unused, but `start_training` passes it."""
        return PretrainingModel(self)


class Latents(NamedTuple):
    """The outputs of the encoder at each of its stages."""

    convolved: Tensor  # (batch, frames, channels), before the layer norm
    targets: Tensor  # the same after it, and never masked
    hidden: Tensor  # (batch, frames, dim)
    lengths: Tensor  # (batch,), on the CPU


class Quantised(NamedTuple):
    """The quantiser's choice for each frame."""

    vectors: Tensor  # (..., final_dim)
    codes: Tensor  # (..., codebooks): those that were chosen
    logits: Tensor  # (..., codebooks, codes), without the noise


class PretrainingModel(Backbone):
    """wav2vec 2.0 for the contrastive objective, from the `model` settings in `cfg`.

    Its tensors have the names of transformers' `Wav2Vec2ForPreTraining`.
    """

    has_ctc = False

    def __init__(self, cfg: PretrainingConfig) -> None:
        source = _find_or_describe(cfg)
        if source.model_type != "wav2vec2" or has_own_features(source.description):
            raise Refused(
                f"{source.name} is {source.model_type}. Only plain wav2vec 2.0 has this objective, "
                "and other models can only be fine-tuned here."
            )
        import transformers

        super().__init__(source.description)
        config = source.config()
        config.hidden_dropout = config.attention_dropout = config.feat_proj_dropout = cfg.dropout
        config.activation_dropout = config.layerdrop = 0.0
        built, missing = source.build(config, transformers.Wav2Vec2ForPreTraining)
        if missing:
            log.warning(f"{source.name} has no quantiser, so that and its projections start fresh.")
        self._set_encoder(built.wav2vec2, trains_convolutions=cfg.feature_grad_scale > 0)
        self.quantizer = built.quantizer
        self.dropout = Dropout(cfg.dropout)
        self.project_q = built.project_q
        self.project_hid = built.project_hid
        self.layer_drop = cfg.layer_drop if cfg.dropout else 0.0
        self._feature_grad_scale = cfg.feature_grad_scale
        self.train()

    @property
    def codebook_shape(self) -> tuple[int, int]:
        """The number of codebooks, and of the codes in each."""
        return self.quantizer.num_groups, self.quantizer.num_vars

    def frames_needed(self, token_lengths: Tensor, repeats: Tensor) -> Tensor:
        return torch.full_like(token_lengths, _MIN_FRAMES)

    def forward(
        self,
        features: Tensor,
        lengths: Tensor,
        masked: Tensor | None = None,
        skipped: Collection[int] = (),
    ) -> Latents:
        """Encode a batch.

        Args:
            features: The samples, as (batch, time, 1).
            lengths: The number of samples in each row.
            masked: True for the (batch, frames) that are hidden from the transformer.
            skipped: The transformer layers to drop.
        """
        convolved = self._run_convolutions(features, lengths)
        frames = self.output_lengths(lengths)
        if convolved.requires_grad:
            convolved.register_hook(lambda gradient: gradient * self._feature_grad_scale)
        x, normalised = self.wav2vec2.feature_projection(convolved)
        if masked is not None:
            x = torch.where(masked[:, :, None], self.wav2vec2.masked_spec_embed.to(x.dtype), x)
        with modules.skipping(self.wav2vec2, self._layers_name, skipped):
            return Latents(convolved, normalised, self._run_transformer(x, frames), frames)

    def quantise(self, targets: Tensor, noise: Tensor | None, temperature: float) -> Quantised:
        """Choose a code from each codebook.

        The forward pass of transformers is not used: it draws its own noise, and its entropy can
        be NaN.

        Args:
            targets: The convolutional features, as (..., channels).
            noise: Gumbel noise as (..., codebooks, codes), with which the choice has a gradient.
            temperature: That of the Gumbel softmax.
        """
        logits = self.quantizer.weight_proj(self.dropout(targets)).unflatten(
            -1, self.codebook_shape
        )
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        noisy = logits if noise is None else (logits + noise) / temperature
        codes = noisy.argmax(-1)
        choice = F.one_hot(codes, logits.size(-1)).to(logits.dtype)
        if noise is not None:
            soft = noisy.softmax(-1)
            choice = choice + (soft - soft.detach())
        book = self.quantizer.codevectors[0].unflatten(0, self.codebook_shape)
        vectors = torch.einsum("...gv,gvd->...gd", choice, book).flatten(-2)
        return Quantised(self.project_q(vectors), codes, logits)


def _find_or_describe(cfg: PretrainingConfig) -> PretrainedSource:
    origin = being_built_for()
    if cfg.pretrained or saved_file(DESCRIPTION) or (origin and origin.is_file()):
        return find_source(cfg.pretrained or "")
    hub.require_transformers()
    is_large = cfg.style == "large"
    config: dict[str, Any] = {
        "model_type": "wav2vec2",
        "hidden_size": cfg.dim,
        "num_attention_heads": cfg.heads,
        "intermediate_size": cfg.hidden_dim,
        "num_hidden_layers": cfg.layers,
        "conv_dim": [cfg.conv_channels] * 7,
        "conv_bias": is_large,
        "feat_extract_norm": "layer" if is_large else "group",
        "do_stable_layer_norm": is_large,
        "num_conv_pos_embeddings": cfg.position_kernel,
        "num_conv_pos_embedding_groups": _POSITION_GROUPS,
        "num_codevector_groups": cfg.codebooks,
        "num_codevectors_per_group": cfg.codes,
        "codevector_dim": cfg.final_dim,
        "proj_codevector_dim": cfg.final_dim,
    }
    return PretrainedSource({"config": config, "sampling_rate": 16_000, "normalize": is_large})
