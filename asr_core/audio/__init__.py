"""Audio files of any format, and the one way in which their samples become a model's input."""

from asr_core.audio.header import Header, Route, Unreadable
from asr_core.audio.reading import ERRORS, blocks, claim, load_ffmpeg, read, survey
from asr_core.audio.samples import Samples, mono, polarities, resample
from asr_core.audio.source import SUFFIXES, Source

__all__ = [
    "ERRORS",
    "SUFFIXES",
    "Header",
    "Route",
    "Samples",
    "Source",
    "Unreadable",
    "blocks",
    "claim",
    "load_ffmpeg",
    "mono",
    "polarities",
    "read",
    "resample",
    "survey",
]
