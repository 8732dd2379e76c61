"""Model families, one to a folder, and what a new one needs. See `SpeechModel` for its methods."""

from asr_core.decoding.candidates import Candidate, Emission
from asr_core.models.interfaces import ExportRequest, Search, SearchContext
from asr_core.models.saved import saved_tokenizer

__all__ = [
    "Candidate",
    "Emission",
    "ExportRequest",
    "Search",
    "SearchContext",
    "saved_tokenizer",
]
