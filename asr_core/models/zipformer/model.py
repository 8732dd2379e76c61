"""The whole Zipformer, with its CTC head and its transducer."""

import json
import math
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from asr_core.checkpoint.format import DESCRIPTION
from asr_core.errors import require
from asr_core.layers import (
    Chunking,
    Chunks,
    Encoding,
    Joiner,
    StatelessDecoder,
    Transducer,
    streaming,
)
from asr_core.layers.subsampling import FRAME_MS, SUBSAMPLING
from asr_core.models.base import SpeechModel
from asr_core.models.heads.onnx.export import write_onnx
from asr_core.models.heads.start import favour_blank
from asr_core.models.interfaces import ExportRequest
from asr_core.models.zipformer import front_end
from asr_core.models.zipformer.attention import AttentionWeights
from asr_core.models.zipformer.config import Architecture
from asr_core.models.zipformer.draws import WARMUP_COUNT, Draws
from asr_core.models.zipformer.encoder import Encoder
from asr_core.models.zipformer.export import ZipformerOnline
from asr_core.models.zipformer.frames import Frames, Named
from asr_core.models.zipformer.shaping import Balancer, Bounded, limit_ranges
from asr_core.tokenizer import BLANK

_PRETRAINED_COUNT = 100_000  # All schedules have ended by then.
VOCABULARY_TENSORS = (
    "transducer.decoder.embedding.weight",
    *(
        f"{layer}.{kind}"
        for layer in (
            "ctc_output",
            "transducer.joiner.output",
            "transducer.simple_encoder",
            "transducer.simple_decoder",
        )
        for kind in ("weight", "bias")
    ),
)


@dataclass(frozen=True)
class Options:
    """The `model` settings that leave the tensors' shapes as they are."""

    chunk_ms: Sequence[int]
    left_context_ms: Sequence[int]
    dropout: float = 0.0
    prune_range: int = 5
    freeze_updates: int = 0
    warmup_steps: int | None = None  # None stands for a model that has been trained before.


class Zipformer(SpeechModel):
    """An encoder whose stacks run at 50 frames a second and less. Its output has 25.

    Args:
        architecture: Its sizes and its heads.
        options: How it is trained, and the chunks of a causal one.
        num_bins: The size of a feature frame.
        vocab_size: The number of tokens.
    """

    def __init__(
        self, architecture: Architecture, options: Options, num_bins: int, vocab_size: int
    ) -> None:
        super().__init__()
        self.architecture = architecture
        self._options = options
        self.freeze_updates = options.freeze_updates
        self._seed = torch.initial_seed()  # It seeds the first weights, so it is the run's.
        stacks = architecture.stacks
        self.front_end = front_end.FrontEnd(
            num_bins, architecture.front_end_channels, stacks[0].dim
        )
        self.encoder = Encoder(stacks, architecture.is_causal)
        self.has_ctc = architecture.has_ctc
        self.aligns_by_transcript = not self.has_ctc
        self.ctc_output = nn.Linear(self.encoder.dim, vocab_size) if self.has_ctc else None
        self.transducer: Transducer | None = None
        if architecture.joiner_dim:
            decoder_dim = architecture.decoder_dim
            self.transducer = Transducer(
                BalancedDecoder(vocab_size, decoder_dim, context=architecture.context_size),
                Joiner(self.encoder.dim, decoder_dim, architecture.joiner_dim, vocab_size),
                prune_range=options.prune_range,
            )
        self.chunking = self._build_chunking() if architecture.is_causal else None
        for name, module in self.named_modules():
            if isinstance(module, Named):
                module.name = name
        self._bounded = [each for each in self.modules() if isinstance(each, Bounded)]

    def forward(self, features: Tensor, lengths: Tensor) -> Encoding:
        """Encode padded `features` (batch, time, bins), of the given `lengths` (batch,).

        Without a CTC head, the result's `log_probs` are of no tokens.
        """
        frames = self._describe_input(features, lengths)
        lengths = self.output_lengths(lengths)
        if frames.step:  # A stream's last chunks may be short.
            size = frames.step.chunks.size
            missing = SUBSAMPLING * size + front_end.LOOKAHEAD - features.size(1)
            features = F.pad(features, (0, 0, 0, missing))
            lengths = lengths.clamp(max=size)
        is_frozen = self.training and self.current_step <= self.freeze_updates
        with torch.no_grad() if is_frozen else nullcontext():
            hidden = self.encoder(*self.front_end(features, frames))
        if self.ctc_output is None:
            return Encoding(hidden[:, :, :0], lengths, hidden)
        dropped = frames.draws.drop_elements("ctc", hidden) if frames.draws else hidden
        logits = self.ctc_output(dropped)
        log_probs = logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
        return Encoding(log_probs, lengths, hidden)

    @torch.no_grad()
    def start_shallow(self) -> None:
        """Change the first weights to ones with which a small corpus is aligned much sooner."""
        self.front_end.amplify()
        for module in self.encoder.modules():
            if isinstance(module, AttentionWeights):
                module.prefer_near_frames()
        favour_blank(self)

    def output_lengths(self, lengths: Tensor) -> Tensor:
        return (front_end.output_lengths(lengths) + 1) // 2

    def frames_needed(self, token_lengths: Tensor, repeats: Tensor) -> Tensor:
        # Without CTC a repeat needs no blank, but the searches emit one token a frame at most.
        return (token_lengths + (repeats if self.has_ctc else 0)).clamp(min=1)

    def token_cost(self, seconds: float, tokens: int) -> float:
        """Return the transducer's memory for `seconds` and `tokens`, relative to the encoder's."""
        if self.transducer is None:
            return 0.0
        # This is about what the encoder holds of each frame for the backward pass.
        per_frame = 20 * self.front_end.bands * self.architecture.front_end_channels[-1]
        for each in self.architecture.stacks:
            per_frame += 2 * each.layers * (35 * each.dim + 3 * each.hidden_dim) // each.factor
        frame_rate = 1 / self.frame_seconds
        return self.transducer.floats(frame_rate * seconds, tokens) / (frame_rate * per_frame)

    def set_step(self, step: int) -> None:
        super().set_step(step)
        if self.transducer and isinstance(self.transducer.decoder, BalancedDecoder):
            self.transducer.decoder.draws = self._draws()

    def adjust_gradients(self) -> None:
        limit_ranges(self._bounded, self._draws())

    def waiting_parameters(self) -> Iterable[nn.Parameter]:
        return [*self.front_end.parameters(), *self.encoder.parameters()]

    @torch.no_grad()
    def calm_random_weights(self) -> None:
        # No module has a norm in front, and attention does not divide its scores.
        for name, param in self.encoder.named_parameters():
            if name.endswith((".scale", ".weight")):
                param.mul_(0.4)

    def attachments(self) -> dict[str, bytes]:
        if self._options.warmup_steps:  # The settings say all of a model that began afresh.
            return {}
        return {DESCRIPTION: json.dumps(self.architecture.to_description(), indent=2).encode()}

    def export(self, request: ExportRequest) -> str:
        if request.format != "onnx":
            return super().export(request)
        return write_onnx(self, request, "zipformer2", ZipformerOnline)

    def _draws(self) -> Draws:
        step = self.current_step
        warmup_steps = self._options.warmup_steps
        count = WARMUP_COUNT * (step - 1) / warmup_steps if warmup_steps else _PRETRAINED_COUNT
        return Draws(self._seed, step, count, self.fp16_loss_scale)

    def _describe_input(self, features: Tensor, lengths: Tensor) -> Frames:
        """Return the layout of the features, with chunks in the front end's frames."""
        lengths = lengths.to(features.device, non_blocking=True)
        draws = None
        if self.training:
            draws = self._draws()
            if self._options.dropout:
                draws.start_dropping(self._options.dropout, features, lengths)
        frames = Frames(lengths, features.size(1), draws)
        step = streaming.current()
        if step:
            chunks = _in_front_end_frames(step.chunks)
            return replace(frames, chunks=chunks, step=step, before=2 * step.frames_before)
        drawn = self.chunking and self.chunking.chunks(self.current_step, self.training)
        return replace(frames, chunks=_in_front_end_frames(drawn)) if drawn else frames

    def _build_chunking(self) -> Chunking:
        chunk_ms = self._options.chunk_ms
        unit = FRAME_MS // 2 * math.lcm(2, *(each.factor for each in self.architecture.stacks))
        is_whole = all(each % unit == 0 for each in chunk_ms)
        require(is_whole, "model.chunk_ms", chunk_ms, f"multiples of {unit} for this Zipformer")
        return Chunking(chunk_ms, self._options.left_context_ms, lookahead=front_end.LOOKAHEAD)


def _in_front_end_frames(chunks: Chunks) -> Chunks:
    """Return `chunks` at 50 frames a second, with a left context of whole chunks as in icefall."""
    return Chunks(2 * chunks.size, 2 * chunks.size * max(1, chunks.left // chunks.size))


class BalancedDecoder(StatelessDecoder):
    """The stateless decoder, with a `Balancer` on its embeddings and one on its output."""

    def __init__(self, vocab_size: int, dim: int, *, context: int) -> None:
        super().__init__(vocab_size, dim, context=context)
        self.draws: Draws | None = None
        self.embedding_balancer = Balancer((0.0, 1.0), (0.5, 1.0), 0.05)
        self.output_balancer = Balancer((0.0, 1.0), (0.5, 1.0), 0.05)

    def forward(self, contexts: Tensor) -> Tensor:
        """Map `contexts` (..., context) to (..., dim). In training they are whole transcripts'."""
        if not (self.training and contexts.dim() == 3):
            return super().forward(contexts)
        tokens = contexts[:, :, -1]
        frames = Frames(1 + (tokens != BLANK).sum(1), tokens.size(1), self.draws)
        x = self.embedding_balancer(self.embedding(tokens), frames)
        x = F.pad(x, (0, 0, self.context - 1, 0)).unfold(1, self.context, 1).mT
        return self.output_balancer(self.combine(x), frames)
