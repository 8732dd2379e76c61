"""What a model family is given, and returns, to search, to stream and to export."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from asr_core.audio import Samples
from asr_core.checkpoint.format import no_tokenizer_error
from asr_core.decoding.beam import Beam
from asr_core.decoding.candidates import Candidate, Weights
from asr_core.decoding.config import DecodeConfig
from asr_core.decoding.hotwords import Hotwords
from asr_core.decoding.language import LanguageResources
from asr_core.features.extractor import FeatureExtractor
from asr_core.tokenizer import TextConfig, Tokenizer

Search: TypeAlias = Callable[[Any, Sequence[Weights]], list[list[Candidate]]]
"""A function from what `forward` returns for a batch to the candidates of each utterance.

It also takes a list of weights. The first guide the search, and the others may be tried on its
candidates.
"""


@dataclass(frozen=True)
class SearchContext:
    """The inputs of a search, apart from the model.

    Attributes:
        config: The `decode` settings.
        tokenizer: The model's tokenizer.
        text: The rules of the references, with the language that is spoken if that is known.
        hotwords: The phrases to favour, or None.
        needs_times: Whether the candidates' `emissions` are used. They may be left out otherwise.
    """

    language: LanguageResources  # the n-gram model, the lexicon and the graph
    hotwords: Hotwords | None = None
    needs_times: bool = False

    @property
    def config(self) -> DecodeConfig:
        """The `decode` settings."""
        return self.language.config

    @property
    def tokenizer(self) -> Tokenizer:
        """The model's tokenizer."""
        return self.language.tokenizer

    @property
    def text(self) -> TextConfig:
        """The text rules."""
        return self.language.text

    @classmethod
    def greedy(cls, tokenizer: Tokenizer, text: TextConfig | None = None) -> "SearchContext":
        """Return the context of plain greedy search over `tokenizer`, under the rules `text`."""
        config = DecodeConfig(method="greedy")
        return cls(LanguageResources(config, tokenizer, text or TextConfig()))


class StreamingSearch(Protocol):
    """The search through one stream of audio. The caller settles the words of its beam."""

    beam: Beam

    def advance(self, samples: Samples, is_last: bool) -> Iterator[None]:
        """Take the next `samples`, and yield after each chunk that the beam has passed.

        Args:
            samples: One channel of audio, of any length.
            is_last: Whether the stream ends here, so that a short last chunk is searched too.
        """

    def frame_start(self, frame: int) -> float:
        """Return the time in seconds at which the encoder's `frame` begins."""


StreamFactory: TypeAlias = Callable[[int], StreamingSearch]  # It takes the audio's sampling rate.


@dataclass(frozen=True)
class ExportRequest:
    """The folder, the format and the options that `asr export` gives a model.

    Attributes:
        format: The format that was asked for.
        folder: An empty folder to write to, which is published if the export succeeds.
        source: The checkpoint's path or the model's name, for messages.
        extractor: The model's features.
        tokenizer: The model's tokenizer, if it has one.
        text: The rules that normalised its transcripts.
        int8: Whether to write a quantised model too.
        chunk_ms: The chunk size of a streaming export, or None.
    """

    format: str
    folder: Path
    source: str
    extractor: FeatureExtractor
    tokenizer: Tokenizer | None
    text: TextConfig
    int8: bool = False
    chunk_ms: int | None = None

    def require_tokenizer(self) -> Tokenizer:
        """Return the tokenizer, or refuse a model that has none."""
        if self.tokenizer is None:
            raise no_tokenizer_error(self.source)
        return self.tokenizer
