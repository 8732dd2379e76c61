"""The Zipformer's small parts: its activations, its norm, its bypass and its downsampling."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from asr_core.models.zipformer.frames import Frames
from asr_core.models.zipformer.shaping import Bounded

_SLOPE = 0.08


class Swoosh(NamedTuple):
    """The activation softplus(x - `shift`) - 0.08 x - `offset`. It saves only its input."""

    shift: float
    offset: float

    def __call__(self, x: Tensor) -> Tensor:
        """Return the activation of `x`."""
        return _Activation.apply(x, self) if x.requires_grad else self.value(x)

    def then(self, linear: nn.Linear, x: Tensor, factors: Tensor | None = None) -> Tensor:
        """Return `linear` of the activation of `x`, after dropout's `factors` if there are any."""
        if not x.requires_grad:
            return linear(self.value(x, factors))
        weight = linear.weight.to(x.dtype)
        return _ActivationAndLinear.apply(x, self, factors, weight, linear.bias.to(x.dtype))

    def value(self, x: Tensor, factors: Tensor | None = None) -> Tensor:
        """Return the activation of `x` times the `factors`, outside autograd."""
        y = F.softplus(_widened(x) - self.shift).sub_(x, alpha=_SLOPE).sub_(self.offset)
        return (y if factors is None else y.mul_(factors)).to(x.dtype)

    def derivative(self, x: Tensor) -> Tensor:
        """Return the derivative at `x`, in at least float32."""
        return (_widened(x) - self.shift).sigmoid_().sub_(_SLOPE)


SWOOSH_L = Swoosh(4.0, 0.035)
SWOOSH_R = Swoosh(1.0, 0.313261687)


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


class _Activation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, swoosh: Swoosh) -> Tensor:
        ctx.save_for_backward(x)
        ctx.swoosh = swoosh
        return swoosh.value(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (x,) = ctx.saved_tensors
        return ctx.swoosh.derivative(x).mul_(gradient).to(x.dtype), None


class _ActivationAndLinear(torch.autograd.Function):
    """The activation is computed again for the backward pass, which halves what is saved."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, swoosh: Swoosh, factors: Tensor | None, weight: Tensor, bias: Tensor
    ) -> Tensor:
        ctx.save_for_backward(x, factors, weight)
        ctx.swoosh = swoosh
        return F.linear(swoosh.value(x, factors), weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, Tensor, Tensor]:
        x, factors, weight = ctx.saved_tensors
        rows = gradient.flatten(0, -2)
        d_weight = rows.T @ ctx.swoosh.value(x, factors).flatten(0, -2)
        d_x = ctx.swoosh.derivative(x).mul_((rows @ weight).view(x.shape))
        if factors is not None:
            d_x.mul_(factors)
        return d_x.to(x.dtype), None, None, d_weight, rows.sum(0)


@torch.no_grad()
def scaled_linear(inputs: int, outputs: int, scale: float, *, bias: bool = True) -> nn.Linear:
    """Return a linear layer whose first weights are `scale` times torch's."""
    layer = nn.Linear(inputs, outputs, bias)
    layer.weight.mul_(scale)
    if bias:
        layer.bias.uniform_(-0.1 * scale, 0.1 * scale)
    return layer


class BiasNorm(Bounded):
    """x exp(`scale`) / rms(x - `bias`), over the channels."""

    bounds = (-1.5, 1.5)

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(1.0))
        self.bias = nn.Parameter(1e-4 * torch.randn(dim))

    def forward(self, x: Tensor) -> Tensor:
        norms = torch.linalg.vector_norm(x - self.bias, dim=-1, keepdim=True)
        return x * (self.scale.exp() * len(self.bias) ** 0.5 / norms)


class Bypass(Bounded):
    """A mixture of what went into some modules and what came out, with a share for each channel."""

    bounds = ({0: 0.9, 20_000: 0.2}, 1.0)

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.full((dim,), 0.5))

    def forward(self, old: Tensor, new: Tensor, keep: Tensor | None = None) -> Tensor:
        """Mix `old` and `new`. An utterance for which `keep` is false gets `old` alone."""
        return torch.addcmul(old, new - old, self.scale if keep is None else self.scale * keep)


class Downsample(nn.Module):
    """A learnt mean of each `factor` frames. An utterance's last frame fills its last group."""

    def __init__(self, factor: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(factor))

    def forward(self, x: Tensor, frames: Frames) -> Tensor:
        """Map `x` (batch, time, dim) to (batch, time / factor, dim), rounded up."""
        factor = self.bias.size(0)
        groups = (frames.time + factor - 1) // factor
        shares = self.bias.softmax(0)
        places = torch.arange(factor, device=x.device)
        rests = (shares * (places >= places[:, None])).sum(1)  # from each place to the group's end
        numbers = factor * torch.arange(groups, device=x.device)[:, None] + places
        last = frames.lengths[:, None, None] - 1
        weights = shares * (numbers < last) + rests * (numbers == last)
        x = F.pad(x, (0, 0, 0, groups * factor - frames.time))
        return (x.reshape(x.size(0), groups, factor, x.size(2)) * weights[..., None]).sum(2)
