"""Using a trained model: transcription, streaming, alignment and export.

`Recognizer` is the way in. `offline` transcribes whole recordings, `stream` takes audio as it
comes, `align` times a given text and audits a corpus, and `export` writes a model for other
programs. Audio enters through `recordings`, `arrays` and `windows`, and results leave through
`words`, `transcript`, `subtitles` and `table`.
"""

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
