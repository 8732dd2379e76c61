"""What a transducer has beside its encoder: a decoder without state, and a joiner."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from asr_core.errors import require
from asr_core.tokenizer import BLANK

NO_TOKEN = -1  # what comes before the blank with which every transcript begins
_GROUP = 4
_FIRST_SCALE = 0.25
_FLOATS_PER_NODE = 30  # at the peak of the loss's forward and backward pass


class StatelessDecoder(nn.Module):
    """Sees only the last `context` tokens: an embedding, a grouped convolution and a ReLU."""

    def __init__(self, vocab_size: int, dim: int, *, context: int = 2) -> None:
        super().__init__()
        require(dim % _GROUP == 0, "model.joiner_dim", dim, f"a multiple of {_GROUP}")
        require(context > 0, "model.context_size", context, "above 0")
        self.context, self.start = context, (*[NO_TOKEN] * (context - 1), BLANK)
        self.embedding = nn.Embedding(vocab_size, dim)
        self.convolution = nn.Conv1d(dim, dim, context, groups=dim // _GROUP, bias=False)

    def contexts(self, tokens: Tensor) -> Tensor:
        """(batch, length) -> (batch, length + 1, context): what comes before each, and the end."""
        begun = F.pad(F.pad(tokens, (1, 0), value=BLANK), (self.context - 1, 0), value=NO_TOKEN)
        return begun.unfold(1, self.context, 1)

    def forward(self, contexts: Tensor) -> Tensor:
        """(..., context) -> (..., dim)."""
        x = self.embedding(contexts.clamp(min=0)) * (contexts != NO_TOKEN)[..., None]
        # As a product, which is far quicker than a convolution that has one position.
        weight = self.convolution.weight.unflatten(0, (-1, _GROUP))
        x = torch.einsum("...kgi,goik->...go", x.unflatten(-1, (-1, _GROUP)), weight)
        return x.flatten(-2).relu()


class Joiner(nn.Module):
    """`from_encoder` and `from_decoder` come first, so that each frame and token pays once."""

    def __init__(self, encoder_dim: int, decoder_dim: int, dim: int, vocab_size: int) -> None:
        super().__init__()
        self.from_encoder = _quiet_linear(encoder_dim, dim)
        self.from_decoder = _quiet_linear(decoder_dim, dim)
        self.output = nn.Linear(dim, vocab_size)

    def forward(self, frames: Tensor, contexts: Tensor) -> Tensor:
        """The outputs of those two, (..., dim) -> logits (..., vocabulary)."""
        return self.output((frames + contexts).tanh_())


class Transducer(nn.Module):
    """A model that has one as its `transducer` is decoded with it, from `Encoding.hidden`.

    Its two layers of its own serve the loss alone, which keeps `prune_range` tokens for each frame.
    """

    def __init__(self, decoder: StatelessDecoder, joiner: Joiner, *, prune_range: int = 5) -> None:
        super().__init__()
        require(prune_range > 1, "model.prune_range", prune_range, "2 or more")
        self.decoder, self.joiner, self.prune_range = decoder, joiner, prune_range
        vocab_size = joiner.output.out_features
        self.simple_encoder = _quiet_linear(joiner.from_encoder.in_features, vocab_size)
        self.simple_decoder = _quiet_linear(joiner.from_decoder.in_features, vocab_size)

    def predict(self, contexts: Tensor) -> Tensor:
        """(..., context) -> (..., dim), for the joiner."""
        return self.joiner.from_decoder(self.decoder(contexts))

    def floats(self, frames: float, tokens: float) -> float:
        """About how many the loss holds for an utterance that is padded to this size."""
        vocab_size, dim = self.joiner.output.weight.shape
        per_frame = self.prune_range * (3 * vocab_size + dim) + 2 * vocab_size
        per_token = 3 * vocab_size + (2 * self.decoder.context + 3) * dim
        return frames * per_frame + (tokens + 1) * (per_token + frames * _FLOATS_PER_NODE)


def transducer_of(model: nn.Module) -> Transducer | None:
    found = getattr(model, "transducer", None)
    return found if isinstance(found, Transducer) else None


def _quiet_linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.mul_(_FIRST_SCALE)
    return layer
