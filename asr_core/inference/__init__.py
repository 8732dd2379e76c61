"""Using a trained model."""

from asr_core.inference.recognizer import Recognizer, Segment

__all__ = ["Recognizer", "Segment"]
