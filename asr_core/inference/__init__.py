"""Using a trained model."""

from asr_core.inference.align import Alignment, Line, Row
from asr_core.inference.align.audit import Finding
from asr_core.inference.export import export_model
from asr_core.inference.recognizer import Recognizer
from asr_core.inference.stream import Partial, Stream
from asr_core.inference.transcript import Segment, Transcript
from asr_core.inference.words import Word
from asr_core.models.loading import load_model

__all__ = [
    "Alignment",
    "Finding",
    "Line",
    "Partial",
    "Recognizer",
    "Row",
    "Segment",
    "Stream",
    "Transcript",
    "Word",
    "export_model",
    "load_model",
]
