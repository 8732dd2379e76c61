"""Using a trained model."""

from asr_core.inference.loading import load_model
from asr_core.inference.recognizer import Recognizer, Segment

__all__ = ["Recognizer", "Segment", "load_model"]
