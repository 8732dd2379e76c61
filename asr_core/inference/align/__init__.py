"""Finding the lines of a transcript in a long recording."""

from asr_core.inference.align.placing import align
from asr_core.inference.align.result import Alignment, Line, Row
from asr_core.inference.align.written import read_transcript

__all__ = ["Alignment", "Line", "Row", "align", "read_transcript"]
