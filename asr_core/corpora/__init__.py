"""Reading corpora in the formats that people have them in."""

from asr_core.corpora.entry import ReadOptions
from asr_core.corpora.listing import read_corpus
from asr_core.corpora.split import split_dev

__all__ = ["ReadOptions", "read_corpus", "split_dev"]
