"""The base class of all models: what training, decoding, inference and export ask of one."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from asr_core.data import Batch
from asr_core.decoding.config import DecodeConfig
from asr_core.errors import Refused
from asr_core.features.extractor import FeatureExtractor
from asr_core.layers import streaming
from asr_core.layers.probing import PROBE_STEP
from asr_core.layers.subsampling import FRAME_MS
from asr_core.layers.transducer import get_transducer
from asr_core.losses.loss import Loss
from asr_core.models.heads.onnx.export import write_onnx
from asr_core.models.heads.search import beam_method, build_search
from asr_core.models.heads.streaming import ChunkedStreams
from asr_core.models.interfaces import ExportRequest, Search, SearchContext, StreamFactory
from asr_core.tokenizer import TextConfig, Tokenizer

_ATTENTION_SECONDS = 30.0  # At about this length, attention takes as much as all the rest.
_SECONDS_PER_CHARACTER = 0.005


class SpeechModel(nn.Module):
    """A model, together with how it is searched, streamed and exported.

    The defaults suit an encoder with a CTC head. They also use the members `transducer`, `decoder`
    and `chunking` of a model that has them. Another family overrides what does not hold for it.

    Attributes:
        has_ctc: Whether `forward` returns an `Encoding`, or another tuple with its fields, as it
            does by default. Alignment and the audit need that, or the next.
        aligns_by_transcript: Whether alignment and the audit compare a text with the words that
            the search finds, which must then have `emissions`. By default it is False.
        frame_seconds: The duration of an encoder frame, by default 0.04.
        max_seconds: The longest utterance that it can train on, or None for any. A longer one is
            set aside in training, but its search is still given it.
        max_tokens: The longest transcript that it can train on, likewise.
        freeze_updates: The number of first updates in which `waiting_parameters` are frozen.
        current_step: The step that `set_step` was last given.
        fp16_loss_scale: The factor on the loss in the backward pass, which is 1 in any other
            precision. A module that adds a term of its own to a gradient must multiply that by it.
    """

    has_ctc = True
    aligns_by_transcript = False
    freeze_updates = 0
    sampling_rate: int | None = None
    frame_seconds = FRAME_MS / 1000
    max_seconds: float | None = None
    max_tokens: int | None = None
    default_beam = DecodeConfig.beam  # for a `Recognizer` that is given none
    prefers_long_windows = False  # If so, a long recording is not cut at each of its pauses.
    may_skip_speech = False  # If so, a stretch of sound that gets no words is decoded again.
    default_export_format = "plain"
    current_step = PROBE_STEP
    fp16_loss_scale = 1.0

    def forward(self, features: Tensor, lengths: Tensor) -> Any:
        """Encode padded `features` (batch, time, bins) of the given `lengths` (batch,)."""
        raise NotImplementedError

    def own_loss(self, batch: Batch) -> Loss | None:
        """Return the loss of `batch` if the model brings its own, which replaces the recipe's."""
        return None

    def output_lengths(self, lengths: Tensor) -> Tensor:
        """Return the number of encoder frames for each of `lengths`, which count feature frames."""
        return lengths

    def frames_needed(self, token_lengths: Tensor, repeats: Tensor) -> Tensor:
        """Return the fewest encoder frames for each transcript, as (batch,).

        An utterance with fewer is set aside.

        Args:
            token_lengths: The number of tokens in each transcript.
            repeats: How many of those equal the token before them.
        """
        if not self.has_ctc:
            return torch.ones_like(token_lengths)
        return (token_lengths + repeats).clamp(min=1)

    def utterance_cost(self, seconds: float, characters: int) -> float:
        """Estimate the memory of an utterance padded to `seconds` and `characters`, in any unit."""
        return attention_cost(seconds, characters)

    def token_cost(self, seconds: float, tokens: int) -> float:
        """Estimate what `tokens` add to the `utterance_cost` of `seconds`, in the same unit.

        If they add nothing, tokens are never counted.
        """
        return 0.0

    def set_step(self, step: int) -> None:
        """Take note of the `step` of the next batch. This is called before each forward pass."""
        self.current_step = step

    def adjust_gradients(self) -> None:
        """Change the signs of an update's gradients in place, once they are summed over all ranks.

        This is for a rule that would give another result on each micro-batch. The norm by which
        the gradient is clipped has been taken before.
        """

    def waiting_parameters(self) -> Iterable[nn.Parameter]:
        """Return the parameters that get no gradient during the first `freeze_updates`."""
        return ()

    def is_optional(self, name: str) -> bool:
        """Return True if the tensor `name` may be in only one of this model and its source.

        The source is the checkpoint that it is fine-tuned from.
        """
        return False

    def calm_random_weights(self) -> None:
        """Scale the random weights with which a resume checks that the model is unchanged.

        Override this if they make the model so chaotic that rounding alone changes its output.
        """

    def attachments(self) -> dict[str, bytes]:
        """Return files for each checkpoint, which `saved_file` gives back to rebuild the model."""
        return {}

    def search(self, context: SearchContext) -> Search:
        """Build the search that validation, `decode.py` and `Recognizer` run on its output.

        Args:
            context: The `decode` settings, the tokenizer, the language model and the hotwords.
                Validation asks for the method `greedy`. Refuse a method that is not implemented.
        """
        return build_search(self, context)

    def with_languages(self, output: Any, languages: Sequence[str | None]) -> Any:
        """Return what to search for a batch whose utterances have these `languages`.

        Args:
            output: What `forward` has returned, which by default is searched as it is.
            languages: Each utterance's own language from its manifest, or None.
        """
        return output

    @property
    def can_search(self) -> bool:
        """True if the model gives text, as a classifier does not."""
        has_own_search = type(self).search is not SpeechModel.search
        return has_own_search or self.has_ctc or get_transducer(self) is not None

    @property
    def beam_method(self) -> str:
        """The `decode.method` for a language model or hotwords, where none is named."""
        return beam_method(self)

    def ctc_log_probs(self, output: Any) -> tuple[Tensor, Tensor] | None:
        """Return CTC's (batch, frames, vocabulary) and their lengths, or None without CTC.

        Args:
            output: What `forward` has returned.
        """
        return (output.log_probs, output.lengths) if self.has_ctc else None

    def require_ctc(self, purpose: str) -> None:
        """Refuse a model without CTC, naming the `purpose` that needs it."""
        if not self.has_ctc:
            raise Refused(f"This model has no CTC output, and {purpose} needs one.")

    @property
    def can_stream(self) -> bool:
        """True if `stream` works."""
        return streaming.can_stream(self)

    def set_chunk_ms(self, chunk_ms: int | None) -> None:
        """Encode whole recordings as a stream with chunks of `chunk_ms` would, if that is set."""
        streaming.choose_chunks(self, chunk_ms)

    def stream(self, context: SearchContext, extractor: FeatureExtractor) -> StreamFactory:
        """Return the function that opens a stream. It is built once, for all of them.

        Args:
            context: As for `search`.
            extractor: The model's features.
        """
        return ChunkedStreams(self, extractor, context).open

    def export(self, request: ExportRequest) -> str:
        """Write the model into `request.folder`, or refuse `request.format`.

        Returns:
            The end of the sentence "Wrote it for ...", which names what loads it.
        """
        if request.format != "onnx":
            raise Refused(
                f"{request.source} has no export for {request.format}. Choose the format "
                f"{self.default_export_format} or onnx."
            )
        return write_onnx(self, request)


class LoadedModel(NamedTuple):
    """A model on the CPU, with all that it takes to get text from audio."""

    model: SpeechModel
    tokenizer: Tokenizer | None  # A classifier and a pretraining run have none.
    text: TextConfig
    extractor: FeatureExtractor


def attention_cost(seconds: float, characters: int) -> float:
    """Estimate the memory of attention over `seconds` of audio and a text of `characters`.

    The unit is about one second of short audio. Only ratios matter, since the limits are learnt.
    """
    length = seconds + _SECONDS_PER_CHARACTER * characters
    return length * (1 + length / _ATTENTION_SECONDS)
