"""Loading a Whisper model that comes without a run: from the hub, or from a folder."""

from asr_core.features.config import FeatureConfig
from asr_core.models import hub
from asr_core.models.base import LoadedModel
from asr_core.models.whisper.codec import load_codec
from asr_core.models.whisper.features import SAMPLING_RATE, WhisperFeatures
from asr_core.models.whisper.model import Whisper
from asr_core.tokenizer import TextConfig


def load_whisper(name: str) -> LoadedModel:
    """Load the model `name` in eval mode, with the language that it was saved with, if any."""
    codec = load_codec(name)
    model = Whisper(name, trains=False).eval()
    model.set_step(0)
    language = model.description["generation"].get("language")
    as_written = TextConfig(case="keep", language=language.strip("<|>") if language else None)
    text = hub.read_text_rules(name, model.description["config"]) or as_written
    features = WhisperFeatures(FeatureConfig(SAMPLING_RATE), model.whisper.config)
    return LoadedModel(model, codec, text, features)
