"""The optional parts of a recipe's conformer."""

import torch
from torch import Tensor, nn

from asr_core.layers import Chunking, Chunks, ConvSubsampling, Joiner, StatelessDecoder, Transducer
from asr_core.models.base import SpeechModel
from asr_core.models.conformer.config import ConformerOptions
from asr_core.models.heads.start import favour_blank


class ConformerBase(SpeechModel):
    """The base of a recipe's conformer. A subclass builds three members, and calls `add_options`.

    Attributes:
        subsampling: The `ConvSubsampling` at the input.
        blocks: The encoder's blocks.
        ctc_output: The linear layer of the CTC head.
    """

    subsampling: ConvSubsampling
    blocks: nn.ModuleList
    ctc_output: nn.Linear

    def add_options(self, cfg: ConformerOptions, hidden_dim: int) -> None:
        """Add the transducer, chunked attention and the shallow start, where `cfg` asks for them.

        The shallow start is initial weights that let the audio through to the output, and that
        favour the blank. On a small corpus, CTC then finds its alignments in hundreds of updates,
        not thousands.

        Args:
            cfg: The `model` settings.
            hidden_dim: The width of the feed-forward layers, for estimating memory.
        """
        vocab_size, dim = self.ctc_output.weight.shape
        self.transducer: Transducer | None = None
        if cfg.joiner_dim:
            self.transducer = Transducer(
                StatelessDecoder(vocab_size, cfg.joiner_dim, context=cfg.context_size),
                Joiner(dim, cfg.joiner_dim, cfg.joiner_dim, vocab_size),
                prune_range=cfg.prune_range,
            )
        self.chunking: Chunking | None = None
        if cfg.streaming:
            self.chunking = Chunking(cfg.chunk_ms, cfg.left_context_ms)
        # This is about what the blocks hold of each frame for the backward pass.
        self._floats_per_frame = len(self.blocks) * (25 * dim + 5 * hidden_dim)
        if cfg.shallow_start:
            self._start_shallow()

    def current_chunks(self) -> Chunks | None:
        """Return the chunks in which this pass attends, or None for the whole utterance."""
        return self.chunking.chunks(self.current_step, self.training) if self.chunking else None

    def output_lengths(self, lengths: Tensor) -> Tensor:
        return self.subsampling.output_lengths(lengths)

    def token_cost(self, seconds: float, tokens: int) -> float:
        """Return the transducer's memory for `seconds` and `tokens`, relative to the blocks'."""
        if self.transducer is None:
            return 0.0
        frame_rate = 1 / self.frame_seconds
        floats = self.transducer.floats(frame_rate * seconds, tokens)
        return floats / (frame_rate * self._floats_per_frame)

    @torch.no_grad()
    def _start_shallow(self) -> None:
        # The biases stay: without them masked frames would reach LayerNorm as zero vectors.
        for layer in self.subsampling.children():
            nn.init.kaiming_normal_(layer.get_parameter("weight"))
        for name, parameter in self.blocks.named_parameters():
            if ".project." in name:  # This is the last layer of a residual branch.
                parameter.mul_(0.1)
        favour_blank(self)
