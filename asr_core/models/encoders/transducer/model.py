"""A pretrained encoder under its own RNN-T or TDT head."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from asr_core.data import Batch
from asr_core.errors import Refused
from asr_core.losses.loss import Loss
from asr_core.losses.tdt import tdt_losses
from asr_core.models.encoders.fine_tuning import FineTuned, Tuning
from asr_core.models.encoders.heads import Head
from asr_core.models.encoders.source import PretrainedSource
from asr_core.models.encoders.transducer.network import Frames, State
from asr_core.models.encoders.transducer.search import build_search
from asr_core.models.head_rows import copy_output_layer, copy_rows, rule_out
from asr_core.models.interfaces import Search, SearchContext
from asr_core.tokenizer import BLANK, SOS_EOS


class TransducerModel(FineTuned):
    """Parakeet's RNN-T or TDT, with its blank in row 0. The arguments are those of `CtcModel`.

    A new vocabulary replaces only the embedding and the tokens' output layer. The LSTM, the
    projections and the durations' layer stay pretrained.
    """

    has_ctc = False
    aligns_by_transcript = True
    may_skip_speech = True

    def __init__(
        self, source: PretrainedSource, vocab_size: int, head: Head, tuning: Tuning
    ) -> None:
        super().__init__(source, tuning)
        built, _ = self._load(source, head)
        config = built.config
        self.durations: Sequence[int] = list(getattr(config, "durations", ()))
        self.max_tokens_per_frame: int = config.max_symbols_per_step
        if self.durations and not {0, 1} <= set(self.durations):
            raise Refused(f"A TDT model's durations must include 0 and 1, not {self.durations}.")
        self.encoder_projector = built.encoder_projector
        self.decoder = built.decoder
        self.activation = built.joint.activation
        own_embedding = self.decoder.embedding.weight
        own_output = built.joint.head
        own_size, dim = own_embedding.shape
        self.decoder.embedding = nn.Embedding(vocab_size, dim)
        self.token_output = nn.Linear(dim, vocab_size)
        rule_out(self.token_output, SOS_EOS)
        self.duration_output = nn.Linear(dim, len(self.durations)) if self.durations else None
        with torch.no_grad():
            # The blank's embedding begins every transcript.
            self.decoder.embedding.weight[BLANK] = own_embedding[config.blank_token_id]
            if self.duration_output:
                self.duration_output.weight.copy_(own_output.weight[own_size:])
                self.duration_output.bias.copy_(own_output.bias[own_size:])
        if head.rows and source.gives_weights:
            copy_rows(self.decoder.embedding.weight, own_embedding, head.rows)
            own = own_output.weight[:own_size], own_output.bias[:own_size]
            copy_output_layer(self.token_output, *own, head.rows)
        self.train()

    def forward(self, features: Tensor, lengths: Tensor) -> Frames:
        """Encode padded `features` (batch, time, bins), of the given `lengths` (batch,)."""
        hidden = self.encoder_projector(self.encode(features, lengths))
        return Frames(hidden, self.output_lengths(lengths))

    def predict(self, tokens: Tensor, state: State | None = None) -> tuple[Tensor, State]:
        """Read `tokens` (batch, length), and return (batch, length, dim) and the new state."""
        with torch.autocast(tokens.device.type, enabled=False):  # Not every LSTM kernel has bf16.
            output, new_state = self.decoder.lstm(self.decoder.embedding(tokens), state)
        return self.decoder.decoder_projector(output), new_state

    def join(self, frames: Tensor, predictions: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the logits of the tokens and of any durations, for inputs that broadcast."""
        x = self.activation(frames + predictions)
        return self.token_output(x), self.duration_output(x) if self.duration_output else None

    def own_loss(self, batch: Batch) -> Loss:
        """Return the negative log-likelihood of `batch`, summed over its utterances."""
        frames = self(batch.features, batch.feature_lengths)
        predictions, _ = self.predict(F.pad(batch.tokens, (1, 0), value=BLANK))
        losses = tdt_losses(
            frames.hidden,
            predictions,
            self.join,
            batch.tokens,
            lengths=frames.lengths.tolist(),
            token_lengths=batch.token_lengths.tolist(),
            vocab_size=self.token_output.out_features,
            durations=self.durations,
        )
        return Loss(losses.sum(), frames=int(frames.lengths.sum()))

    def search(self, context: SearchContext) -> Search:
        return build_search(self, context)

    @property
    def beam_method(self) -> str:
        return "modified_beam"
