"""Standing in for a model and its decoders, while a recipe's loss runs as plain Python.

The loss passes and gets padded tensors as ever. In between they are packed for a graph.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from asr_core.accelerate.compiler import Compiler
from asr_core.accelerate.graphed import Graphed
from asr_core.accelerate.layout import Layout
from asr_core.errors import Ended
from asr_core.kernels import transducer
from asr_core.kernels.ctc import ctc
from asr_core.kernels.spans import Spans
from asr_core.layers import AttentionDecoder, ConvSubsampling, Encoding, packing
from asr_core.layers.deferred import Deferred, Deferring
from asr_core.layers.packing import Unsupported
from asr_core.models.base import SpeechModel
from asr_core.system.oom import is_out_of_memory

_ROWS, _LOGITS, _LENGTHS = "rows", "logits", "lengths"


def check_model(model: SpeechModel) -> None:
    """Refuse what can be seen without running it."""
    modules = dict(model.named_modules())
    lengths = torch.arange(7, 100)
    is_subsampled = any(isinstance(each, ConvSubsampling) for each in modules.values())
    if not is_subsampled or not model.output_lengths(lengths).equal((lengths - 3) // 4):
        raise Unsupported(f"{type(model).__name__} does not get its frames from ConvSubsampling")
    decoders = tuple(f"{name}." for name, x in modules.items() if isinstance(x, AttentionDecoder))
    for name, module in modules.items():
        if type(module) is nn.Dropout and module.p and not name.startswith(decoders):
            raise Unsupported(f"{name} is torch's Dropout, where layers.Dropout is needed")


class Stages:
    """Each call that a loss makes is recorded when it first comes. Dropping this frees them all."""

    def __init__(self, model: SpeechModel, layout: Layout, compiler: Compiler) -> None:
        self._model, self._layout, self._compiler = model, layout, compiler
        self._decoders = [x for x in model.modules() if isinstance(x, AttentionDecoder)]
        self._recorded: dict[Any, _Stage] = {}
        self._calls: Counter[nn.Module] = Counter()
        self._params = list(model.parameters())
        self._frozen_for: Any = None
        self.recordings = 0

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        """Around one pass over the micro-batch that the layout shows."""
        self._calls.clear()
        with ExitStack() as stack, transducer.accelerated():
            for module in (self._model, *self._decoders):
                stand_in = self._encode if module is self._model else self._decode
                vars(module)["forward"] = partial(_forward, module, stand_in)
                stack.callback(vars(module).pop, "forward")
            yield

    def _encode(self, model: SpeechModel, features: Any = None, lengths: Any = None) -> Any:
        layout, time = self._layout, int(self._layout.feature_lengths.max())
        fits = isinstance(lengths, Tensor) and lengths.equal(layout.feature_lengths)
        if not fits or features.shape[:2] != (len(lengths), time) or features.requires_grad:
            raise Unsupported("the loss gives the model more than features of the batch's lengths")
        stage = self._stage(model, [layout.packed_features(features)], lambda x: (x, lengths))
        return stage.arrange(layout, layout.frames, max(1, int(layout.frame_lengths.max())))

    def _decode(self, decoder: AttentionDecoder, tokens: Any = None, encoding: Any = None) -> Any:
        layout, time = self._layout, int(self._layout.token_lengths.max())
        lengths = layout.frame_lengths
        if tokens.shape != (len(lengths), time) or not encoding.lengths.equal(lengths):
            raise Unsupported("the loss gives the decoder other lengths than the batch's")
        inputs = [
            layout.packed(nn.functional.pad(tokens, (0, 1)), layout.tokens),
            layout.packed(encoding.hidden, layout.frames),
        ]
        stage = self._stage(decoder, inputs, lambda x, y: (x, Encoding(y[:, :0], lengths, y)))
        return stage.arrange(layout, layout.tokens, time + 1)

    def _stage(
        self, module: nn.Module, inputs: list[Tensor], arguments: Callable[..., tuple[Any, ...]]
    ) -> "_Stage":
        if not self._calls:
            self._forget_if_changed()
        self._calls[module] += 1
        call = self._calls[module]
        key = module, call, *((x.shape, x.dtype, x.requires_grad) for x in inputs)
        if key not in self._recorded:
            self.recordings += 1
            with or_unsupported(type(module).__name__), self._compiler.at_work():
                stage = _Stage(module, inputs, arguments, self._layout, self._compiler, call)
            self._recorded[key] = stage
        self._recorded[key].replay(inputs)
        return self._recorded[key]

    def _forget_if_changed(self) -> None:
        """A recording knows which parameters are trained, and where they are."""
        state = [(x.requires_grad, x.data_ptr()) for x in self._params]
        now = state, self._model.current_step > self._model.freeze_updates
        if now != self._frozen_for:
            self._recorded.clear()
            self._frozen_for = now


def _forward(module: nn.Module, stand_in: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if packing.current() or not (module.training and torch.is_grad_enabled()):
        return type(module).forward(module, *args, **kwargs)
    if kwargs or len(args) != 2:
        raise Unsupported(f"the loss does not call {type(module).__name__} with two arguments")
    return stand_in(module, *args)


class _Stage:
    """One call of a module. Of what that returns, only tensors of rows come out of the graph."""

    def __init__(
        self,
        module: nn.Module,
        inputs: list[Tensor],
        arguments: Callable[..., tuple[Any, ...]],
        layout: Layout,
        compiler: Compiler,
        call: int,
    ) -> None:
        of_tokens, kind = isinstance(module, AttentionDecoder), inputs[0].device.type
        rows = layout.room.tokens if of_tokens else layout.room.frames
        lengths = layout.frame_lengths.tolist()
        precision = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

        def function(weights: dict[str, Tensor], given: list[Tensor]) -> list[Tensor]:
            deferring = Deferring()

            def compiled(region: Callable[..., Any]) -> Callable[..., Any]:
                return deferring.paused()(compiler(region))

            packed = packing.packed(layout.packing(compiled, call, of_tokens=of_tokens))
            with packed, torch.autocast(kind, *precision, cache_enabled=False), deferring:
                result = torch.func.functional_call(module, weights, arguments(*given))
            leaves, self._structure = pytree.tree_flatten(result)
            leaves = [x.value if isinstance(x, Deferred) and not x.is_unread else x for x in leaves]
            self._kinds = [_kind_of(each, rows, lengths, module) for each in leaves]
            pairs = zip(leaves, self._kinds, strict=True)
            return [x.logits if k == _LOGITS else x for x, k in pairs if k in (_ROWS, _LOGITS)]

        announce = partial(compiler.announce, f"the gradient of {type(module).__name__}")
        self._graphed = Graphed(function, module, inputs, announce)

    def replay(self, inputs: list[Tensor]) -> None:
        self._outputs = list(self._graphed(*inputs))

    def arrange(self, layout: Layout, within: Spans, time: int) -> Any:
        """What the module would have returned for the padded batch."""
        padded, leaves = partial(layout.padded, within=within, time=time), list[Any]()
        for kind in self._kinds:
            if kind == _ROWS:
                leaves.append(padded(self._outputs.pop(0)))
            elif kind == _LOGITS:
                logits = self._outputs.pop(0)
                shape = len(layout.frame_lengths), time, *logits.shape[2:]
                leaves.append(Deferred(logits, shape, padded))
                leaves[-1].ctc = partial(_ctc, layout, logits) if within is layout.frames else None
            else:
                leaves.append(layout.frame_lengths.clone() if kind == _LENGTHS else None)
        return pytree.tree_unflatten(leaves, self._structure)


def _kind_of(leaf: Any, rows: int, lengths: list[int], module: nn.Module) -> str | None:
    if leaf is None:
        return None
    tensor = leaf.logits if isinstance(leaf, Deferred) else leaf
    if isinstance(tensor, Tensor) and tensor.shape[:2] == (1, rows):
        return _LOGITS if tensor is not leaf else _ROWS
    if isinstance(leaf, Tensor) and leaf.is_cpu and leaf.tolist() == lengths:
        return _LENGTHS
    raise Unsupported(
        f"{type(module).__name__} returns something that is neither (batch, frames, ...) nor "
        "the frames' lengths"
    )


def _ctc(
    layout: Layout, logits: Tensor, lengths: Tensor, tokens: Tensor, counts: Tensor
) -> Tensor | None:
    if tokens.dim() != 2 or not lengths.cpu().equal(layout.frame_lengths):
        return None
    return ctc(logits[0], layout.frames, tokens, counts.cpu(), layout.room.most_tokens)


@contextmanager
def or_unsupported(what: str) -> Iterator[None]:
    """Around work that the plain path can do, or else will fail at in its turn."""
    try:
        yield
    except (Ended, Unsupported):
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        cause = f"{type(error).__name__}: " + str(error).strip().partition("\n")[0][:200]
        raise Unsupported(f"{what} fails on it ({cause})") from error
