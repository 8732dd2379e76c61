"""The conformer's convolution module, without BatchNorm."""

from torch import Tensor, nn
from torch.nn import functional as F


class ConvolutionModule(nn.Module):
    """Pointwise, GLU, depthwise, LayerNorm if `norm`, Swish, pointwise."""

    def __init__(self, dim: int, kernel_size: int, *, norm: bool = False) -> None:
        super().__init__()
        self.expand = nn.Linear(dim, 2 * dim)
        self.depthwise = nn.Conv1d(dim, dim, kernel_size, padding=kernel_size // 2, groups=dim)
        self.norm = nn.LayerNorm(dim) if norm else nn.Identity()
        self.project = nn.Linear(dim, dim)

    def forward(self, x: Tensor, padding: Tensor) -> Tensor:
        """`x` (batch, time, dim) and `padding` (batch, time) -> (batch, time, dim)."""
        x = F.glu(self.expand(x)).masked_fill(padding[:, :, None], 0.0)
        return self.project(F.silu(self.norm(self._convolve(x))))

    def _convolve(self, x: Tensor) -> Tensor:
        conv = self.depthwise
        if x.device.type != "cpu":
            return conv(x.transpose(1, 2)).transpose(1, 2)
        # Seen as an image one pixel high, x is already channels-last: the CPU's fast layout.
        image = x[:, None].permute(0, 3, 1, 2)
        padding = (0, conv.kernel_size[0] // 2)
        image = F.conv2d(image, conv.weight[:, :, None], conv.bias, 1, padding, 1, conv.groups)
        return image[:, :, 0].transpose(1, 2)
