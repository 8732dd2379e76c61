"""Audio files of any format, and the one way in which their samples become a model's input."""

from asr_core.audio.header import Header, Route, Undecodable, Unreadable, is_fault_of_the_file
from asr_core.audio.reading import blocks, claim, load_ffmpeg, read, survey
from asr_core.audio.samples import Samples, Weights, mono, polarities, resample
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
    "blocks",
    "claim",
    "is_fault_of_the_file",
    "load_ffmpeg",
    "mono",
    "polarities",
    "read",
    "resample",
    "survey",
]
