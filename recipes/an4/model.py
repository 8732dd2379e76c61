"""The conformer, with CTC and optionally a decoder and a transducer; or a pretrained model."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from asr_core import layers
from asr_core.tokenizer import BLANK


@dataclass
class ModelConfig(layers.ModelConfig):
    """The base class has `dropout`, and the settings of a `pretrained` model."""

    dim: int = 512
    heads: int = 8
    hidden_dim: int = 2048
    layers: int = 12
    kernel_size: int = 31
    subsampling_channels: int = 512
    conv_norm: bool = False
    attention_locality: float = 0.0
    shallow_start: bool = False
    decoder_layers: int = 6
    joiner_dim: int = 0  # above 0, there is a transducer of this width
    context_size: int = 2  # the tokens that its decoder sees
    prune_range: int = 5
    streaming: bool = False
    chunk_ms: list[int] = field(default_factory=lambda: [320, 640, 1280])
    left_context_ms: list[int] = field(default_factory=lambda: [1280, 2560, 5120])

    @property
    def frame_rate(self) -> float:
        """The encoder's frames in a second."""
        return 50 if self.pretrained else 25


class ConformerBlock(layers.Recomputable):
    """A pre-norm macaron block: attention and convolution between two half feed-forwards."""

    def __init__(self, cfg: ModelConfig) -> None:
        super().__init__()
        dim = cfg.dim
        self.first_half = layers.FeedForward(dim, cfg.hidden_dim, cfg.dropout)
        self.attention = layers.RelativeAttention(dim, cfg.heads, locality=cfg.attention_locality)
        self.convolution = layers.ConvolutionModule(
            dim, cfg.kernel_size, norm=cfg.conv_norm, causal=cfg.streaming
        )
        self.second_half = layers.FeedForward(dim, cfg.hidden_dim, cfg.dropout)
        self.norms = nn.ModuleList(nn.LayerNorm(dim) for _ in range(5))
        self.dropout = layers.Dropout(cfg.dropout)

    def forward(
        self, x: Tensor, positions: Tensor, padding: Tensor, chunks: layers.Chunks | None = None
    ) -> Tensor:
        x = x + 0.5 * self.dropout(self.first_half(self.norms[0](x)))
        x = x + self.dropout(self.attention(self.norms[1](x), positions, padding, chunks))
        x = x + self.dropout(self.convolution(self.norms[2](x), padding))
        x = x + 0.5 * self.dropout(self.second_half(self.norms[3](x)))
        return self.norms[4](x)


class Conformer(layers.SpeechModel):
    def __init__(self, cfg: ModelConfig, num_bins: int, vocab_size: int) -> None:
        super().__init__()
        self.subsampling = layers.ConvSubsampling(num_bins, cfg.subsampling_channels, cfg.dim)
        self.blocks = nn.ModuleList(ConformerBlock(cfg) for _ in range(cfg.layers))
        self.norm = nn.LayerNorm(cfg.dim)
        self.dropout = layers.Dropout(cfg.dropout)
        self.ctc_output = nn.Linear(cfg.dim, vocab_size)
        self.decoder: layers.AttentionDecoder | None = None
        if cfg.decoder_layers:
            self.decoder = layers.AttentionDecoder(
                vocab_size,
                cfg.dim,
                heads=cfg.heads,
                hidden_dim=cfg.hidden_dim,
                layers=cfg.decoder_layers,
                dropout=cfg.dropout,
            )
        self.transducer: layers.Transducer | None = None
        if cfg.joiner_dim:
            self.transducer = layers.Transducer(
                layers.StatelessDecoder(vocab_size, cfg.joiner_dim, context=cfg.context_size),
                layers.Joiner(cfg.dim, cfg.joiner_dim, cfg.joiner_dim, vocab_size),
                prune_range=cfg.prune_range,
            )
        self.chunking = (
            layers.Chunking(cfg.chunk_ms, cfg.left_context_ms) if cfg.streaming else None
        )
        self._floats_per_frame = cfg.layers * (25 * cfg.dim + 5 * cfg.hidden_dim)
        if cfg.shallow_start:
            self._start_shallow()

    @torch.no_grad()
    def _start_shallow(self) -> None:
        """Initial weights that let the audio through to the output, and that favour the blank.

        On a small corpus, CTC then finds its alignments in hundreds of updates, not thousands.
        """
        # The biases stay: without them masked frames would reach LayerNorm as zero vectors.
        for layer in self.subsampling.children():
            nn.init.kaiming_normal_(layer.get_parameter("weight"))
        for name, parameter in self.blocks.named_parameters():
            if ".project." in name:  # the last layer of each residual branch
                parameter.mul_(0.1)
        self.ctc_output.bias[BLANK] = 3.0
        if transducer := self.transducer:
            transducer.joiner.output.bias[BLANK] = transducer.simple_decoder.bias[BLANK] = 6.0

    def output_lengths(self, lengths: Tensor) -> Tensor:
        return self.subsampling.output_lengths(lengths)

    def token_cost(self, seconds: float, tokens: int) -> float:
        """The transducer's memory, in the seconds of audio for which the blocks take as much."""
        floats = self.transducer.floats(25 * seconds, tokens) if self.transducer else 0
        return floats / (25 * self._floats_per_frame)

    def forward(self, features: Tensor, lengths: Tensor) -> layers.Encoding:
        x = self.dropout(self.subsampling(features))
        lengths = self.output_lengths(lengths)
        positions, padding = layers.relative_positions(x), layers.padding_mask(lengths, x)
        chunks = self.chunking.chunks(self.current_step, self.training) if self.chunking else None
        for block in self.blocks:
            x = block(x, positions, padding, chunks)
        hidden = self.norm(x)
        logits = self.ctc_output(self.dropout(hidden))
        log_probs = logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
        return layers.Encoding(log_probs, lengths, hidden)


def build_model(cfg: ModelConfig, num_bins: int, vocab_size: int) -> layers.SpeechModel:
    if cfg.pretrained:
        return cfg.build_pretrained(vocab_size)
    return Conformer(cfg, num_bins, vocab_size)
