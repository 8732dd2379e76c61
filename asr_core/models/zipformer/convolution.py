"""The convolution module, centred or causal."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from asr_core.layers.convolution import convolve_depthwise
from asr_core.models.zipformer.frames import Frames
from asr_core.models.zipformer.parts import SWOOSH_R, scaled_linear
from asr_core.models.zipformer.shaping import Balancer, Whiten


class Convolution(nn.Module):
    """A gated linear unit, a depthwise convolution, SwooshR and a projection."""

    def __init__(self, dim: int, kernel_size: int, is_causal: bool) -> None:
        super().__init__()
        self.expand = nn.Linear(dim, 2 * dim)
        self.gate_balancer = Balancer(({0: 0.05, 8000: 0.025}, 1.0), (1.5, {0: 5.0, 8000: 10.0}))
        self.depthwise = (ChunkCausal if is_causal else Centred)(dim, kernel_size)
        self.balancer = Balancer(({0: 0.1, 8000: 0.05}, 1.0), ({0: 0.2, 20_000: 0.5}, 10.0))
        self.whiten = Whiten((7.5, 15.0))
        self.project = scaled_linear(dim, dim, 0.05)

    def forward(self, x: Tensor, frames: Frames) -> Tensor:
        x, gate = self.expand(x).chunk(2, 2)
        x = x * self.gate_balancer(gate, frames).sigmoid() * frames.valid.to(x.dtype)
        x = self.whiten(self.balancer(self.depthwise(x, frames), frames), frames)
        return SWOOSH_R.then(self.project, x)


class Centred(nn.Module):
    """A depthwise convolution that sees as far ahead as back."""

    def __init__(self, dim: int, kernel_size: int) -> None:
        super().__init__()
        self.whole = nn.Conv1d(dim, dim, kernel_size, groups=dim)

    def forward(self, x: Tensor, frames: Frames) -> Tensor:
        return convolve_depthwise(x, self.whole.weight, self.whole.bias)


class ChunkCausal(nn.Module):
    """A causal depthwise convolution, plus a centred one that stays within each chunk.

    The second is weighted by a frame's distances from the chunk's edges, where it lacks context.
    """

    def __init__(self, dim: int, kernel_size: int) -> None:
        super().__init__()
        self.causal = nn.Conv1d(dim, dim, (kernel_size + 1) // 2, groups=dim)
        nn.init.uniform_(self.causal.get_parameter("bias"), -0.1, 0.1)
        self.chunkwise = nn.Conv1d(dim, dim, kernel_size, groups=dim)
        self.edges = nn.Parameter(torch.zeros(2, dim, kernel_size))

    def forward(self, x: Tensor, frames: Frames) -> Tensor:
        within = self._convolve_chunks(x, frames) * self._edge_factors(frames)
        return (within + self._convolve_past(x, frames)).to(x.dtype)

    def _convolve_past(self, x: Tensor, frames: Frames) -> Tensor:
        reach = self.causal.kernel_size[0] - 1
        weight = F.pad(self.causal.weight, (0, reach))
        if not frames.step:
            return convolve_depthwise(x, weight, self.causal.bias)
        extended = frames.step.with_past("convolution", x, reach)
        return convolve_depthwise(extended, weight, self.causal.bias)[:, reach:]

    def _convolve_chunks(self, x: Tensor, frames: Frames) -> Tensor:
        weight = self.chunkwise.weight
        if frames.step or not frames.chunks:
            return convolve_depthwise(x, weight, self.chunkwise.bias)
        batch, time, dim = x.shape
        size = frames.chunks.size
        count = (time + size - 1) // size
        chunks = F.pad(x, (0, 0, 0, count * size - time)).reshape(batch * count, size, dim)
        chunks = convolve_depthwise(chunks, weight, self.chunkwise.bias)
        return chunks.reshape(batch, count * size, dim).narrow(1, 0, time)

    def _edge_factors(self, frames: Frames) -> Tensor:
        """Return (batch, time, dim). Beyond the kernel's width from both edges it is 1."""
        width = self.edges.size(2)
        from_start, to_end = frames.chunk_places
        at_start, at_end = F.pad(self.edges.transpose(1, 2), (0, 0, 1, 1)).unbind()
        after_start = F.embedding((1 + from_start).clamp(max=width + 1), at_start)
        return 1 + after_start + F.embedding((1 + width - to_end).clamp(0, width + 1), at_end)
