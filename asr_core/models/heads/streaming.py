"""Running an encoder a chunk at a time, and searching its CTC or transducer head as it goes."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from asr_core.audio import Samples
from asr_core.decoding import transducer
from asr_core.decoding.beam import Beam, select_choices
from asr_core.decoding.prefixes import Prefixes
from asr_core.errors import Refused
from asr_core.features.extractor import FeatureExtractor, LogMelExtractor
from asr_core.features.streaming import FeatureStream
from asr_core.layers import Chunks, Encoding, Transducer, streaming
from asr_core.layers.subsampling import FRAME_MS, SUBSAMPLING
from asr_core.models.heads.search import beam_method, select_head
from asr_core.models.interfaces import SearchContext

_FIRST_FRAME_SECONDS = 0.015  # A frame's features begin so much later than its number says.
_MAX_DIFFERENCE = 5e-3  # relative; rounding stays below it, also in TF32


class EncoderStream:
    """An encoder that runs a chunk at a time, and gives what its masked pass gives."""

    def __init__(self, model: nn.Module, chunks: Chunks) -> None:
        self._model = model
        self._chunks = chunks
        self._device = next(model.parameters()).device
        self._step = streaming.Step(chunks, torch.zeros(1, dtype=torch.int64).to(self._device))
        self._pending: Tensor | None = None
        self._lookahead = streaming.get_chunking(model).lookahead

    @torch.no_grad()
    def __call__(self, features: Tensor, is_last: bool) -> list[Encoding]:
        """Return an encoding for each chunk that the (time, bins) `features` complete.

        If they are the last, as `is_last` says, a short chunk may follow.
        """
        pending = features if self._pending is None else torch.cat([self._pending, features])
        stride = SUBSAMPLING * self._chunks.size
        needed = stride + self._lookahead
        encodings = []
        while len(pending) >= needed or (is_last and self._has_frames(pending)):
            chunk = pending[:needed].to(self._device)
            pending = pending[stride:]
            step = self._step
            with streaming.stepping(step):
                encoding = self._model(chunk[None], torch.tensor([len(chunk)]))
            frames = int(encoding.lengths)  # A model may fill up a short chunk.
            log_probs = encoding.log_probs[:, :frames]
            encodings.append(Encoding(log_probs, encoding.lengths, encoding.hidden[:, :frames]))
            done = step.frames_before + self._chunks.size
            self._step = streaming.Step(self._chunks, done, dict(step.after))
        self._pending = pending.clone()
        return encodings

    def _has_frames(self, features: Tensor) -> bool:
        model: Any = self._model
        return bool(model.output_lengths(torch.tensor(len(features))))


@torch.no_grad()
def require_streaming_matches(
    model: nn.Module, extractor: FeatureExtractor, chunks: Chunks
) -> None:
    """Refuse a model that gives other results a chunk at a time than on the whole.

    An edited model may have a layer that mixes frames, and knows nothing of their past.

    Args:
        model: A model with a `chunking`.
        extractor: Its features.
        chunks: The chunks to try.
    """
    features = extractor.config
    if type(extractor) is not LogMelExtractor or features.normalize != "none":
        raise Refused("A model cannot stream unless it has features.normalize=none.")
    chunking = streaming.get_chunking(model)
    time = SUBSAMPLING * (2 * chunks.size + 1) + chunking.lookahead
    noise = 3 * torch.randn(time, features.num_bins, generator=torch.Generator().manual_seed(0)) - 6
    device = next(model.parameters()).device
    chosen = chunking.decode_chunks
    chunking.decode_chunks = chunks
    try:
        whole = model(noise[None].to(device), torch.tensor([time])).hidden
    finally:
        chunking.decode_chunks = chosen
    pieces = torch.cat([each.hidden for each in EncoderStream(model, chunks)(noise, True)], 1)
    if pieces.shape != whole.shape or (pieces - whole).norm() > _MAX_DIFFERENCE * whole.norm():
        raise Refused(
            "This model cannot stream: a chunk at a time it gives other results than on the whole. "
            "Only ConvSubsampling, RelativeAttention with its `chunks` and a causal "
            "ConvolutionModule may mix frames."
        )


@dataclass
class ChunkedSearch:
    """The `StreamingSearch` of an encoder with chunked attention."""

    features: FeatureStream
    encoder: EncoderStream
    head: Transducer | None  # None stands for the CTC head.
    beam: Beam

    def advance(self, samples: Samples, is_last: bool) -> Iterator[None]:
        beam = self.beam
        for encoding in self.encoder(self.features(samples, is_last), is_last):
            if self.head:
                transducer.advance(self.head, encoding, [beam])
            else:
                for choices in select_choices(encoding.log_probs[0], beam.size + 1):
                    beam.advance([choices] * len(beam.hypotheses))
            yield

    def frame_start(self, frame: int) -> float:
        return _FIRST_FRAME_SECONDS + frame * FRAME_MS / 1000


@dataclass
class ChunkedStreams:
    """Opens the streams of one model, which share its check and its language model."""

    model: nn.Module
    extractor: FeatureExtractor
    context: SearchContext

    def open(self, rate: int) -> ChunkedSearch:
        """Return the search for a new stream, whose audio has the sampling `rate`."""
        config = self.context.config
        head = select_head(self.model, config.method)
        if config.method in ("attention_rescoring", "hlg"):
            raise Refused(f"{config.method} cannot stream. Use {beam_method(self.model)}.")
        encoder = EncoderStream(self.model, self._chunks)
        size = 1 if config.is_greedy else config.beam
        start = head.decoder.start if head else ()
        beam = Beam(self._prefixes, size, config.search_weights, start, merges_repeats=not head)
        return ChunkedSearch(FeatureStream(self.extractor, rate), encoder, head, beam)

    @cached_property
    def _chunks(self) -> Chunks:
        chunking = streaming.get_chunking(self.model)
        chunks = chunking.decode_chunks or chunking.for_decoding(min(chunking.chunk_ms))
        require_streaming_matches(self.model, self.extractor, chunks)
        return chunks

    @cached_property
    def _prefixes(self) -> Prefixes:
        hotwords = self.context.hotwords
        words = self.context.language.words(hotwords.words if hotwords else ())
        return Prefixes(self.context.tokenizer, words, hotwords)
