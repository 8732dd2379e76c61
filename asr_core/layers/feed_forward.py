"""The conformer's feed-forward module."""

from torch import Tensor, nn
from torch.nn import functional as F

from asr_core.layers.dropout import Dropout


class FeedForward(nn.Module):
    """Two linear layers, with Swish and dropout between them.

    Args:
        dim: The size of the input and the output.
        hidden_dim: The size between the two layers.
        dropout: The rate of dropout.
    """

    def __init__(self, dim: int, hidden_dim: int, dropout: float) -> None:
        super().__init__()
        self.expand = nn.Linear(dim, hidden_dim)
        self.dropout = Dropout(dropout)
        self.project = nn.Linear(hidden_dim, dim)

    def forward(self, x: Tensor) -> Tensor:
        """Map `x` (..., dim) to the same shape."""
        return self.project(self.dropout(F.silu(self.expand(x))))
