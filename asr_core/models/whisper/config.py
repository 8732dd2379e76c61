"""The `whisper` settings, and what Whisper needs of the others."""

from dataclasses import dataclass, replace

from asr_core.data import TrainingData
from asr_core.decoding.config import DecodeConfig
from asr_core.errors import Refused, require
from asr_core.features.augment import Joining
from asr_core.features.config import FeatureConfig
from asr_core.models.whisper.features import SAMPLING_RATE


@dataclass
class WhisperConfig:
    """What Whisper is trained on beside single utterances, so that it forgets nothing.

    Attributes:
        joined (fraction): About the share of the audio that is joined into windows of up to 30 s.
            They keep the model's long-form decoding.
        timestamps (probability): The chance that an utterance or a window is trained with
            timestamps. A window that ends within an utterance always is.
        earlier_text (probability): The chance that a joined window, or one of noise, is prompted
            with the text before it, as in long-form decoding.
        non_speech (windows for each utterance): How many windows of synthetic noise or silence are
            added. They keep the model from inventing text where nothing is said.
    """

    joined: float = 0.5
    timestamps: float = 0.5
    earlier_text: float = 0.5
    non_speech: float = 0.02

    def __post_init__(self) -> None:
        for name in ("joined", "timestamps", "earlier_text", "non_speech"):
            value = getattr(self, name)
            require(0 <= value <= 1, f"whisper.{name}", value, "from 0 to 1")


def with_joining(cfg: WhisperConfig, data: TrainingData) -> TrainingData:
    """Return `data` whose utterances are joined, and mixed with noise, as `cfg` says."""
    joining = Joining(cfg.joined, cfg.earlier_text, cfg.non_speech)
    return replace(data, augmentation=replace(data.augmentation, joining=joining))


def check_settings(head: str, features: FeatureConfig, decode: DecodeConfig) -> None:
    """Refuse a model's `head`, `features` or `decode` settings that Whisper cannot have."""
    require(
        head in ("own", "auto"), "model.head", head, "own for Whisper, which can spell any text"
    )
    for key, value, expected in (
        ("features.kind", features.kind, "fbank"),
        ("features.normalize", features.normalize, "none"),
        ("features.sampling_rate", features.sampling_rate, SAMPLING_RATE),
    ):
        require(value == expected, key, value, f"{expected} for Whisper, as +exp=whisper sets it")
    check_search(decode)


def check_search(decode: DecodeConfig) -> None:
    """Refuse `decode` settings that ask for a search which Whisper lacks."""
    method = decode.method
    require(method in ("greedy", "beam"), "decode.method", method, "greedy or beam for Whisper")
    if decode.lm or decode.lexicon:
        raise Refused(
            "Whisper's decoder is its language model, so it takes no decode.lm or decode.lexicon. "
            "To favour some words, give `asr transcribe` --hotwords."
        )
