"""The parts of a transducer (RNN-T) beside its encoder: a stateless decoder and a joiner."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from asr_core.errors import require
from asr_core.tokenizer import BLANK

NO_TOKEN = -1  # what comes before the blank with which every transcript begins
_GROUP_SIZE = 4
_INITIAL_SCALE = 0.25
_FLOATS_PER_NODE = 30  # at the peak of the loss's forward and backward pass


class StatelessDecoder(nn.Module):
    """A prediction network without state: an embedding, a grouped convolution and a ReLU.

    Args:
        vocab_size: The number of tokens.
        dim: The size of the embedding and of the output, a multiple of 4.
        context: The number of last tokens that it sees.
    """

    def __init__(self, vocab_size: int, dim: int, *, context: int = 2) -> None:
        super().__init__()
        require(dim % _GROUP_SIZE == 0, "model.joiner_dim", dim, f"a multiple of {_GROUP_SIZE}")
        require(context > 0, "model.context_size", context, "above 0")
        self.context = context
        self.start = (*[NO_TOKEN] * (context - 1), BLANK)
        self.embedding = nn.Embedding(vocab_size, dim)
        self.convolution = nn.Conv1d(dim, dim, context, groups=dim // _GROUP_SIZE, bias=False)

    def contexts(self, tokens: Tensor) -> Tensor:
        """Return the context before each of the `tokens` (batch, length), and before their end.

        The result is (batch, length + 1, context).
        """
        padded = F.pad(F.pad(tokens, (1, 0), value=BLANK), (self.context - 1, 0), value=NO_TOKEN)
        return padded.unfold(1, self.context, 1)

    def forward(self, contexts: Tensor) -> Tensor:
        """Map `contexts` (..., context) of tokens to (..., dim)."""
        x = self.embedding(contexts.clamp(min=0)) * (contexts != NO_TOKEN)[..., None]
        return self.combine(x)

    def combine(self, x: Tensor) -> Tensor:
        """Map the embeddings `x` (..., context, dim) of contexts to (..., dim)."""
        # A product is far quicker than a convolution that has one position.
        weight = self.convolution.weight.unflatten(0, (-1, _GROUP_SIZE))
        x = torch.einsum("...kgi,goik->...go", x.unflatten(-1, (-1, _GROUP_SIZE)), weight)
        return x.flatten(-2).relu()


class Joiner(nn.Module):
    """The network that joins a frame and a context into logits.

    The caller applies `from_encoder` and `from_decoder` first, so that each frame and each context
    is projected only once.

    Args:
        encoder_dim: The size of the encoder's output.
        decoder_dim: The size of the decoder's output.
        dim: The size in which the two are added.
        vocab_size: The number of tokens.
    """

    def __init__(self, encoder_dim: int, decoder_dim: int, dim: int, vocab_size: int) -> None:
        super().__init__()
        self.from_encoder = _scaled_linear(encoder_dim, dim)
        self.from_decoder = _scaled_linear(decoder_dim, dim)
        self.output = nn.Linear(dim, vocab_size)

    def forward(self, frames: Tensor, contexts: Tensor) -> Tensor:
        """Map projected `frames` and `contexts`, (..., dim) each, to (..., vocabulary)."""
        return self.output((frames + contexts).tanh_())


class Transducer(nn.Module):
    """A transducer head. A model that has one as its `transducer` is decoded with it.

    It reads `Encoding.hidden`. The layers `simple_encoder` and `simple_decoder` serve only the
    pruned loss.

    Args:
        decoder: The prediction network.
        joiner: The joiner.
        prune_range: The tokens that the pruned loss keeps for each frame.
    """

    def __init__(self, decoder: StatelessDecoder, joiner: Joiner, *, prune_range: int = 5) -> None:
        super().__init__()
        require(prune_range > 1, "model.prune_range", prune_range, "2 or more")
        self.decoder = decoder
        self.joiner = joiner
        self.prune_range = prune_range
        vocab_size = joiner.output.out_features
        self.simple_encoder = _scaled_linear(joiner.from_encoder.in_features, vocab_size)
        self.simple_decoder = _scaled_linear(joiner.from_decoder.in_features, vocab_size)

    def predict(self, contexts: Tensor) -> Tensor:
        """Map `contexts` (..., context) of tokens to the joiner's input, (..., dim)."""
        return self.joiner.from_decoder(self.decoder(contexts))

    def floats(self, frames: float, tokens: float) -> float:
        """Estimate how many floats the loss holds for one utterance.

        Args:
            frames: The encoder frames that the utterance is padded to.
            tokens: The tokens that it is padded to.
        """
        vocab_size, dim = self.joiner.output.weight.shape
        per_frame = self.prune_range * (3 * vocab_size + dim) + 2 * vocab_size
        per_token = 3 * vocab_size + (2 * self.decoder.context + 3) * dim
        return frames * per_frame + (tokens + 1) * (per_token + frames * _FLOATS_PER_NODE)


def get_transducer(model: nn.Module) -> Transducer | None:
    """Return the transducer head of `model`, or None if it has none."""
    head = getattr(model, "transducer", None)
    return head if isinstance(head, Transducer) else None


def _scaled_linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.mul_(_INITIAL_SCALE)
    return layer
