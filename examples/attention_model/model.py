"""An attention encoder-decoder, with features and a search of its own, and no CTC head."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from asr_core import layers
from asr_core.errors import require_choice
from asr_core.features import FeatureConfig, FeatureExtractor
from asr_core.models import Candidate, Search, SearchContext
from asr_core.tokenizer import SOS_EOS, Tokenizer


@dataclass
class ModelConfig:
    dim: int = 96
    heads: int = 4
    layers: int = 2
    dropout: float = 0.1


class LogSpectrogram(FeatureExtractor):
    """The lowest `features.num_bins` bins of a 25 ms Fourier transform, every 10 ms."""

    def compute(self, audio: Tensor) -> Tensor:
        size = self.config.sampling_rate // 40
        hop = self.config.sampling_rate // 100
        window = torch.hann_window(size)
        spectrum = torch.stft(audio, size, hop, window=window, return_complex=True)
        return (spectrum[: self.config.num_bins].abs().T + 1e-4).log()


class Encoded(NamedTuple):
    hidden: Tensor  # (batch, frames, dim)
    lengths: Tensor  # (batch,)


class AttentionModel(layers.SpeechModel):
    has_ctc = False

    def __init__(self, cfg: ModelConfig, num_bins: int, vocab_size: int) -> None:
        super().__init__()
        sizes = {"heads": cfg.heads, "hidden_dim": 4 * cfg.dim, "layers": cfg.layers}
        self.subsampling = layers.ConvSubsampling(num_bins, cfg.dim // 4, cfg.dim)
        self.encoder = nn.GRU(cfg.dim, cfg.dim, cfg.layers, batch_first=True)
        self.decoder = layers.AttentionDecoder(vocab_size, cfg.dim, dropout=cfg.dropout, **sizes)

    def output_lengths(self, lengths: Tensor) -> Tensor:
        return self.subsampling.output_lengths(lengths)

    def forward(self, features: Tensor, lengths: Tensor) -> Encoded:
        x = self.subsampling(features)
        # The GRU only looks back, so the padding after an utterance does not change it.
        return Encoded(x + self.encoder(x)[0], self.output_lengths(lengths))

    def search(self, context: SearchContext) -> Search:
        require_choice("decode.method", context.config.method, ["greedy"])
        return lambda encoded, weights: self._greedy_search(encoded, context.tokenizer)

    def _greedy_search(self, encoded: Encoded, tokenizer: Tokenizer) -> list[list[Candidate]]:
        """Take the likeliest token until the end, but no more tokens than there are frames."""
        limits = encoded.lengths.to(encoded.hidden.device)
        tokens = limits.new_zeros(len(limits), 0)
        scores = torch.zeros(len(limits), device=limits.device)
        has_ended = limits == 0
        while not has_ended.all():
            log_probs, best = self.decoder(tokens, encoded)[:, -1].log_softmax(-1).max(-1)
            scores += log_probs.masked_fill(has_ended, 0.0)
            tokens = torch.cat([tokens, best.masked_fill(has_ended, SOS_EOS)[:, None]], dim=1)
            has_ended |= (best == SOS_EOS) | (limits == tokens.size(1))
        rows = [tuple(token for token in row if token != SOS_EOS) for row in tokens.tolist()]
        pairs = zip(rows, scores.tolist(), strict=True)
        return [[Candidate(tokenizer.decode(row), score, tokens=row)] for row, score in pairs]


def build_features(cfg: ModelConfig, features: FeatureConfig) -> FeatureExtractor:
    return LogSpectrogram(features)


def build_model(cfg: ModelConfig, num_bins: int, vocab_size: int) -> AttentionModel:
    return AttentionModel(cfg, num_bins, vocab_size)
