"""Finding the parts of any transformers model, and changing those that depend on the batch."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

CTC_HEADS = ("lm_head", "ctc_head")
TRANSDUCER_PARTS = ("encoder_projector", "decoder", "joint")
_FRONT_ENDS = ("feature_extractor", "subsampling")


def encoder_names(model: nn.Module) -> list[str]:
    """Return the names of the parts of transformers' `model` that do not belong to its head."""
    heads = (*CTC_HEADS, *TRANSDUCER_PARTS, "dropout")
    return [name for name, _ in model.named_children() if name not in heads]


def ctc_head_name(model: nn.Module) -> str | None:
    """Return the name of the CTC layer of transformers' `model`, or None if it has none."""
    return next((name for name in CTC_HEADS if hasattr(model, name)), None)


def find_convolutions(encoder: nn.Module) -> Any:
    """Return the convolutions that subsample the input of `encoder`, or None if it has none."""
    modules = encoder.named_modules()
    return next((each for name, each in modules if name.rpartition(".")[2] in _FRONT_ENDS), None)


def find_layers(encoder: nn.Module) -> str:
    """Return the name of the list of layers in `encoder`, which is its largest list."""
    sizes = {
        name: sum(parameter.numel() for parameter in each.parameters())
        for name, each in encoder.named_modules()
        if isinstance(each, nn.ModuleList) and not any(front in name for front in _FRONT_ENDS)
    }
    return max(sizes, key=sizes.__getitem__)


@contextmanager
def skipping(encoder: nn.Module, name: str, skipped: Collection[int]) -> Iterator[None]:
    """Run `encoder` without the `skipped` layers of its list `name`, within the block.

    transformers' own layer drop would draw anew for each micro-batch.
    """
    if not skipped:
        yield
        return
    layers: Any = encoder.get_submodule(name)
    kept = nn.ModuleList(each for n, each in enumerate(layers) if n not in skipped)
    encoder.set_submodule(name, kept)
    try:
        yield
    finally:
        encoder.set_submodule(name, layers)


class FrozenBatchNorm(nn.Module):
    """A BatchNorm that keeps its pretrained statistics, also in training mode.

    A live one normalises over the micro-batch, padding included, and moves its running statistics
    even in an attempt that then fails. The scale and the bias can still be trained.
    """

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, norm: nn.BatchNorm1d | nn.BatchNorm2d) -> None:
        super().__init__()
        self.weight = norm.weight
        self.bias = norm.bias
        self.eps = norm.eps
        for name, buffer in norm.named_buffers():
            self.register_buffer(name, buffer)

    def forward(self, x: Tensor) -> Tensor:
        """Normalise `x` (batch, channels, ...) by the stored statistics."""
        statistics = self.running_mean, self.running_var
        return F.batch_norm(x, *statistics, self.weight, self.bias, eps=self.eps)


def freeze_batch_norms(encoder: nn.Module) -> None:
    """Replace each BatchNorm of `encoder` that has stored statistics by a frozen one."""
    for name, each in list(encoder.named_modules()):
        if isinstance(each, nn.BatchNorm1d | nn.BatchNorm2d) and each.track_running_stats:
            encoder.set_submodule(name, FrozenBatchNorm(each))


class UnpaddedAdapter(nn.Module):
    """A mix-in for the adapter that halves w2v-BERT's rate, whose convolutions have no mask."""

    def forward(self, x: Tensor, attention_mask: Tensor | None = None, **options: Any) -> Tensor:
        """Adapt each row of `x` (batch, frames, dim) alone, up to the end of its mask."""
        adapt = super().forward
        if attention_mask is None:
            return adapt(x, **options)
        rows = zip(x, attention_mask.sum(1).tolist(), strict=True)
        adapted = [adapt(row[None, :length], **options)[0] for row, length in rows]
        return pad_sequence(adapted, batch_first=True)


def mix_in(module: nn.Module, *bases: type) -> None:
    """Put `bases` before the class of `module`, which keeps its name."""
    own_class: type = type(module)
    module.__class__ = _with_bases(*bases, own_class)


@cache
def _with_bases(*bases: type) -> type:
    return type(bases[-1].__name__, bases, {})
