"""A trained model, from nothing but a checkpoint's folder."""

from pathlib import Path

from asr_core.checkpoint import source
from asr_core.layers import SpeechModel
from asr_core.stored.store import open_model


def load_model(
    model: str | Path, *, trust_code: bool = False, weights: str | None = None
) -> SpeechModel:
    """On the CPU, and in eval mode. The arguments are those of `Recognizer`."""
    return source.load_model(open_model(model), trust_code=trust_code, weights=weights).eval()
