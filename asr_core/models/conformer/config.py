"""The `model` and `loss` settings of the conformer's optional methods."""

from dataclasses import dataclass, field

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
from asr_core.lattices.install import require_k2
from asr_core.layers.subsampling import FRAME_MS
from asr_core.models.config import ModelConfig
from asr_core.models.wav2vec2.pretrained import require_transformers

_WAV2VEC2_FRAME_MS = 20


@dataclass(kw_only=True)
class ConformerOptions(ModelConfig):
    """The base of a recipe's `model` settings, to which that adds the conformer's sizes."""

    shallow_start: bool = False  # See `ConformerBase.add_options`.
    joiner_dim: int = 0  # Above 0, there is a transducer (RNN-T) of this width.
    context_size: int = 2  # the tokens that the transducer's decoder sees
    prune_range: int = 5  # the tokens that the pruned loss keeps for each frame
    streaming: bool = False
    chunk_ms: list[int] = field(default_factory=lambda: [320, 640, 1280])
    left_context_ms: list[int] = field(default_factory=lambda: [1280, 2560, 5120])

    @property
    def frame_rate(self) -> float:
        """The encoder's frames in a second, for preparing data before the model is built."""
        return 1000 // (_WAV2VEC2_FRAME_MS if self.pretrained else FRAME_MS)

    def check_against(self, features: FeatureConfig, decode: DecodeConfig) -> None:
        """Refuse settings that contradict each other, or the run's `features` or `decode`."""
        if bool(self.pretrained) != (features.kind == "waveform"):
            raise Refused(
                "model.pretrained and features.kind=waveform go together: add +exp=wav2vec2."
            )
        if self.pretrained and (self.joiner_dim or self.streaming):
            raise Refused("model.joiner_dim and model.streaming are not for model.pretrained.")
        if self.streaming and features.normalize == "utterance":
            raise Refused("model.streaming needs features.normalize=none: a stream has no end.")
        if decode.method == "modified_beam" and not self.joiner_dim:
            raise Refused("decode.method=modified_beam needs a transducer: set model.joiner_dim.")
        sizes = self.chunk_ms if self.streaming else []
        expected = f"null, or with model.streaming one of {self.chunk_ms}"
        require(decode.chunk_ms in (None, *sizes), "decode.chunk_ms", decode.chunk_ms, expected)

    def check_installed(self) -> None:
        """Refuse a pretrained model if the package that it needs is missing."""
        if self.pretrained:
            require_transformers()


@dataclass(kw_only=True)
class LossOptions:
    """The base of a recipe's `loss` settings, which `build_objective` reads."""

    kind: str = "ctc"  # "mmi" puts LF-MMI in the place of CTC, and needs k2.
    lattice_beam: float = 8.0  # of the denominator of LF-MMI
    den_scale: float = 0.9  # The rest is CTC, without which greedy search and validation fail.
    ctc_weight: float = 0.2  # the weight of the recipe's loss beside a transducer's
    lm_scale: float = 0.25  # the decoder's own share in the transducer's simple loss
    modified: bool = False  # whether the transducer's loss allows only one token in a frame
    consistency_weight: float = 0.0  # Above 0, CTC must agree on two views of each utterance.
    time_masking: float = 2.5  # of those views, relative to data.spec_augment
    warmup_steps: int = 2000  # of the pruned loss and of the consistency loss

    def __post_init__(self) -> None:
        require_choice("loss.kind", self.kind, ("ctc", "mmi"))
        require_positive("loss", self, "lattice_beam", "den_scale")
        require_fraction("loss", self, "lm_scale")
        require_not_negative("loss", self, "ctc_weight", "consistency_weight")
        require_not_negative("loss", self, "time_masking", "warmup_steps")

    def warmup_factor(self, step: int) -> float:
        """Return how far the warm-up has come at `step`, from 0 to 1."""
        return step / self.warmup_steps if step < self.warmup_steps else 1.0

    def check_installed(self, stage: str, device: str) -> None:
        """Refuse LF-MMI without a k2 for `device`, unless the `stage` only decodes."""
        if self.kind == "mmi" and stage != "decode":
            require_k2("loss.kind=mmi", device)
