"""Audio files of any format, and the one way in which their samples become a model's input."""

from asr_core.audio.header import Header, Route, Undecodable, Unreadable, is_file_error
from asr_core.audio.reading import load_ffmpeg, read, read_blocks, read_header, scan
from asr_core.audio.samples import Samples, Weights, detect_polarities, resample, to_mono
from asr_core.audio.source import Source
from asr_core.storage.suffixes import SUFFIXES

__all__ = [
    "SUFFIXES",
    "Header",
    "Route",
    "Samples",
    "Source",
    "Undecodable",
    "Unreadable",
    "Weights",
    "detect_polarities",
    "is_file_error",
    "load_ffmpeg",
    "read",
    "read_blocks",
    "read_header",
    "resample",
    "scan",
    "to_mono",
]
