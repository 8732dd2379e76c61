"""The `model` and `loss` settings of the conformer's optional methods."""

from dataclasses import dataclass, field
from functools import cached_property

from asr_core.decoding.config import DecodeConfig
from asr_core.errors import (
    Refused,
    require,
    require_choice,
    require_fraction,
    require_not_negative,
    require_positive,
)
from asr_core.features.config import FeatureConfig
from asr_core.features.extractor import FeatureExtractor, build_extractor
from asr_core.lattices.install import require_k2
from asr_core.layers.subsampling import FRAME_MS
from asr_core.models.base import SpeechModel
from asr_core.models.config import ModelConfig
from asr_core.models.hub import require_transformers
from asr_core.models.whisper.config import check_settings
from asr_core.models.zipformer.config import Architecture, ZipformerConfig
from asr_core.models.zipformer.model import Options
from asr_core.models.zipformer.start import ZipformerStart
from asr_core.tokenizer import TextConfig, Tokenizer

_SHORTEST_PRETRAINED_FRAME_MS = 20


@dataclass(kw_only=True)
class ConformerOptions(ModelConfig):
    """The base of a recipe's `model` settings, to which that adds the conformer's sizes.

    Attributes:
        shallow_start: Whether to initialise the model so that its input passes through the blocks
            almost unchanged, and the blank is favoured. On a small corpus, CTC then finds its
            alignments much sooner. A Zipformer's attention also starts on near frames.
        joiner_dim (channels): Above 0, the model has a transducer (RNN-T), whose decoder and joiner
            have this width.
        context_size (tokens): How many earlier tokens the transducer's stateless decoder sees.
        prune_range (tokens): How many places in the transcript the pruned RNN-T loss keeps for each
            frame.
        streaming: Whether attention works in chunks and the convolutions are causal, so that the
            model can decode live audio. It needs `features.normalize=none`.
        chunk_ms (milliseconds): The chunk sizes of a streaming model, in multiples of 40. Each
            update draws one of them, or the whole utterance.
        left_context_ms (milliseconds): How far a streaming model attends back before its chunk, in
            multiples of 40. Each update draws one of these, and decoding takes the longest.
    """

    shallow_start: bool = False
    joiner_dim: int = 0
    context_size: int = 2
    prune_range: int = 5
    streaming: bool = False
    chunk_ms: list[int] = field(default_factory=lambda: [320, 640, 1280])
    left_context_ms: list[int] = field(default_factory=lambda: [1280, 2560, 5120])
    zipformer: ZipformerConfig = field(default_factory=ZipformerConfig)

    families = (*ModelConfig.families, "zipformer")

    @property
    def is_zipformer(self) -> bool:
        """True if the library's Zipformer is trained in place of the conformer."""
        return self.family == "zipformer"

    def build_zipformer(self, num_bins: int, vocab_size: int) -> SpeechModel:
        """Build the Zipformer of the `zipformer` settings, or the one that `pretrained` names."""
        sizes = self.zipformer
        architecture = Architecture(
            stacks=sizes.stacks(),
            front_end_channels=sizes.front_end_channels,
            is_causal=self.streaming,
            has_ctc=True,
            decoder_dim=self.joiner_dim,
            joiner_dim=self.joiner_dim,
            context_size=self.context_size,
        )
        options = Options(
            self.chunk_ms,
            self.left_context_ms,
            dropout=self.dropout,
            prune_range=self.prune_range,
            freeze_updates=self.freeze_updates,
            warmup_steps=sizes.warmup_steps,
        )
        model = self._zipformer_start.build_model(architecture, options, num_bins, vocab_size)
        if self.shallow_start and not self.pretrained:
            model.start_shallow()
        return model

    @cached_property
    def _zipformer_start(self) -> ZipformerStart:
        return ZipformerStart(self.pretrained, self.head)

    def own_tokenizer(self, text: TextConfig) -> Tokenizer | None:
        if self.is_zipformer:
            return self._zipformer_start.build_tokenizer(self._start.data)
        return super().own_tokenizer(text)

    def own_features(self, features: FeatureConfig) -> FeatureExtractor:
        return build_extractor(features) if self.is_zipformer else super().own_features(features)

    @property
    def frame_rate(self) -> float | None:
        """The most frames that CTC can have in a second, for preparing data without the model."""
        if self.is_whisper:
            return None
        return 1000 // (_SHORTEST_PRETRAINED_FRAME_MS if self._needs_transformers else FRAME_MS)

    def check_against(self, features: FeatureConfig, decode: DecodeConfig) -> None:
        """Refuse settings that contradict each other, or the run's `features` or `decode`."""
        if self.is_whisper:
            check_settings(self.head, features, decode)
        elif self.is_zipformer:
            self._check_zipformer(features)
        elif bool(self.pretrained) != (features.kind == "waveform"):
            raise Refused(
                "model.pretrained and features.kind=waveform go together: add +exp=wav2vec2, or "
                "whichever of +exp=parakeet, w2v_bert, mms, whisper and zipformer suits the model."
            )
        if self._needs_transformers and (self.joiner_dim or self.streaming):
            raise Refused("model.joiner_dim and model.streaming are not for model.pretrained.")
        if self.streaming and features.normalize == "utterance":
            raise Refused("model.streaming needs features.normalize=none: a stream has no end.")
        if decode.method == "modified_beam" and not (self.joiner_dim or self.pretrained):
            raise Refused("decode.method=modified_beam needs a transducer: set model.joiner_dim.")
        may_stream = self.streaming or (self.is_zipformer and self.pretrained)
        sizes = self.chunk_ms if may_stream else []
        expected = f"null, or with model.streaming one of {self.chunk_ms}"
        require(decode.chunk_ms in (None, *sizes), "decode.chunk_ms", decode.chunk_ms, expected)

    def check_installed(self) -> None:
        """Refuse a pretrained model if the package that it needs is missing."""
        if self._needs_transformers:
            require_transformers()

    @property
    def _needs_transformers(self) -> bool:
        return bool(self.pretrained) and not self.is_zipformer

    def _check_zipformer(self, features: FeatureConfig) -> None:
        require(features.kind == "fbank", "features.kind", features.kind, "fbank for a Zipformer")
        is_as_trained = features.normalize == "none" or not self.pretrained
        require(is_as_trained, "features.normalize", features.normalize, "none, as in icefall")
        require(not self.lora_rank, "model.lora_rank", self.lora_rank, "0 for a Zipformer")
        require(not self.adapter_only, "model.adapter_only", "true", "false for a Zipformer")


@dataclass(kw_only=True)
class LossOptions:
    """The base of a recipe's `loss` settings, which `build_objective` reads.

    Attributes:
        kind: `ctc`, or `mmi` for LF-MMI in its place, which needs k2. Either is mixed with the
            attention loss if the model has a decoder.
        lattice_beam (nats): The beam that prunes the denominator lattices of LF-MMI.
        den_scale (factor): The weight of LF-MMI's denominator. 0.9 is nine parts MMI and one part
            CTC. At 1 nothing ties a frame's best token to the transcript, so greedy search and
            validation can fail.
        ctc_weight (factor): Beside a transducer, the weight of the CTC head's loss, with any
            attention decoder's share in it. Word times and confidences come from that head, so keep
            it above 0.
        lm_scale (fraction): The decoder's own share in each score of the transducer's simple loss.
        modified: Whether the transducer's loss allows at most one token in a frame, as the searches
            do. Choose it with `model.context_size=1`, where the regular loss cannot make a repeated
            token likelier than the blank.
        consistency_weight (factor): Above 0, consistency-regularised CTC (CR-CTC): each utterance
            is run twice with different masks, and the two outputs must agree. About a fifth of
            CTC's weight suits it.
        time_masking (factor): How many times as much time masking each view of CR-CTC gets as
            `data.spec_augment` gives.
        warmup_steps (updates): The pruned transducer loss and the consistency loss rise to their
            full weight over so many updates.
    """

    kind: str = "ctc"
    lattice_beam: float = 8.0
    den_scale: float = 0.9
    ctc_weight: float = 0.2
    lm_scale: float = 0.25
    modified: bool = False
    consistency_weight: float = 0.0
    time_masking: float = 2.5
    warmup_steps: int = 2000

    def __post_init__(self) -> None:
        require_choice("loss.kind", self.kind, ("ctc", "mmi"))
        require_positive("loss", self, "lattice_beam", "den_scale")
        require_fraction("loss", self, "lm_scale")
        require_not_negative("loss", self, "ctc_weight", "consistency_weight")
        require_not_negative("loss", self, "time_masking", "warmup_steps")

    def warmup_factor(self, step: int) -> float:
        """Return how far the warm-up has come at `step`, from 0 to 1."""
        return step / self.warmup_steps if step < self.warmup_steps else 1.0

    def check_against(self, model: ModelConfig) -> None:
        """Refuse a loss that needs CTC if the `model` is Whisper."""
        if model.is_whisper and (self.kind == "mmi" or self.consistency_weight):
            raise Refused(
                "loss.kind=mmi and loss.consistency_weight need CTC, and Whisper has none."
            )

    def check_installed(self, stage: str, device: str) -> None:
        """Refuse LF-MMI without a k2 for `device`, unless the `stage` only decodes."""
        if self.kind == "mmi" and stage != "decode":
            require_k2("loss.kind=mmi", device)
