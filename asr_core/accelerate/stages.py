"""Replacing a model and its decoders by graphs, while a recipe's loss runs as plain Python.

The loss passes and gets padded tensors, as on the plain path. In between they are packed for a
graph. A stage is one such call of the model or of a decoder.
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
from asr_core.accelerate.graphed import GraphedFunction
from asr_core.accelerate.layout import Layout
from asr_core.errors import Ended
from asr_core.kernels.ctc import ctc
from asr_core.kernels.failures import describe_cause
from asr_core.kernels.spans import Spans
from asr_core.layers import AttentionDecoder, ConvSubsampling, Encoding, packing
from asr_core.layers.deferred import Deferred, Deferring
from asr_core.layers.packing import Unsupported
from asr_core.models.base import SpeechModel
from asr_core.system.oom import is_out_of_memory

_ROWS = "rows"
_LOGITS = "logits"
_LENGTHS = "lengths"


def check_model(model: SpeechModel) -> None:
    """Raise `Unsupported` for what can be seen to be wrong with `model` without running it."""
    modules = dict(model.named_modules())
    lengths = torch.arange(7, 100)
    is_subsampled = any(isinstance(each, ConvSubsampling) for each in modules.values())
    if not is_subsampled or not model.output_lengths(lengths).equal((lengths - 3) // 4):
        raise Unsupported(f"{type(model).__name__} does not get its frames from ConvSubsampling")
    if model.can_stream:
        raise Unsupported("its attention kernels have no mask for model.streaming")
    decoders = tuple(f"{name}." for name, x in modules.items() if isinstance(x, AttentionDecoder))
    for name, module in modules.items():
        if type(module) is nn.Dropout and module.p and not name.startswith(decoders):
            raise Unsupported(f"{name} is torch's Dropout, where layers.Dropout is needed")


class Stages:
    """The graphs of the calls that a loss makes, each captured when it first comes.

    Their memory is freed with this object.
    """

    def __init__(self, model: SpeechModel, layout: Layout, compiler: Compiler) -> None:
        self._model = model
        self._layout = layout
        self._compiler = compiler
        self._decoders = [x for x in model.modules() if isinstance(x, AttentionDecoder)]
        self._stages: dict[Any, _Stage] = {}
        self._calls: Counter[nn.Module] = Counter()
        self._params = list(model.parameters())
        self._captured_state: Any = None
        self.num_captures = 0

    @contextmanager
    def patch_forward(self) -> Iterator[None]:
        """Route the model and its decoders through graphs, for one pass over the loaded layout."""
        self._calls.clear()
        with ExitStack() as stack:
            for module in (self._model, *self._decoders):
                replacement = self._encode if module is self._model else self._decode
                vars(module)["forward"] = partial(_forward, module, replacement)
                stack.callback(vars(module).pop, "forward")
            yield

    def _encode(self, model: SpeechModel, features: Any = None, lengths: Any = None) -> Any:
        layout = self._layout
        time = int(self._layout.feature_lengths.max())
        fits = isinstance(lengths, Tensor) and lengths.equal(layout.feature_lengths)
        if not fits or features.shape[:2] != (len(lengths), time) or features.requires_grad:
            raise Unsupported("the loss gives the model more than features of the batch's lengths")
        stage = self._run_stage(model, [layout.packed_features(features)], lambda x: (x, lengths))
        return stage.padded_result(layout, layout.frames, max(1, int(layout.frame_lengths.max())))

    def _decode(self, decoder: AttentionDecoder, tokens: Any = None, encoding: Any = None) -> Any:
        layout = self._layout
        time = int(self._layout.token_lengths.max())
        lengths = layout.frame_lengths
        if tokens.shape != (len(lengths), time) or not encoding.lengths.equal(lengths):
            raise Unsupported("the loss gives the decoder other lengths than the batch's")
        inputs = [
            layout.packed(nn.functional.pad(tokens, (0, 1)), layout.tokens),
            layout.packed(encoding.hidden, layout.frames),
        ]
        stage = self._run_stage(decoder, inputs, lambda x, y: (x, Encoding(y[:, :0], lengths, y)))
        return stage.padded_result(layout, layout.tokens, time + 1)

    def _run_stage(
        self, module: nn.Module, inputs: list[Tensor], arguments: Callable[..., tuple[Any, ...]]
    ) -> "_Stage":
        if not self._calls:
            self._drop_stale_graphs()
        self._calls[module] += 1
        call = self._calls[module]
        key = module, call, *((x.shape, x.dtype, x.requires_grad) for x in inputs)
        if key not in self._stages:
            self.num_captures += 1
            with errors_as_unsupported(type(module).__name__), self._compiler.compiling():
                stage = _Stage(module, inputs, arguments, self._layout, self._compiler, call)
            self._stages[key] = stage
        self._stages[key].replay(inputs)
        return self._stages[key]

    def _drop_stale_graphs(self) -> None:
        """Drop the graphs if other parameters are trained, or any has moved in memory."""
        state = [(x.requires_grad, x.data_ptr()) for x in self._params]
        current_state = state, self._model.current_step > self._model.freeze_updates
        if current_state != self._captured_state:
            self._stages.clear()
            self._captured_state = current_state


def _forward(module: nn.Module, replacement: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if packing.current() or not (module.training and torch.is_grad_enabled()):
        return type(module).forward(module, *args, **kwargs)
    if kwargs or len(args) != 2:
        raise Unsupported(f"the loss does not call {type(module).__name__} with two arguments")
    return replacement(module, *args)


class _Stage:
    """The graph of one call of a module. Only the tensors of rows in its result leave it."""

    def __init__(
        self,
        module: nn.Module,
        inputs: list[Tensor],
        arguments: Callable[..., tuple[Any, ...]],
        layout: Layout,
        compiler: Compiler,
        call: int,
    ) -> None:
        of_tokens = isinstance(module, AttentionDecoder)
        device_type = inputs[0].device.type
        rows = layout.shape.tokens if of_tokens else layout.shape.frames
        lengths = layout.frame_lengths.tolist()
        precision = torch.get_autocast_dtype(device_type), torch.is_autocast_enabled(device_type)

        def function(weights: dict[str, Tensor], graph_inputs: list[Tensor]) -> list[Tensor]:
            deferring = Deferring()

            def compiled(region: Callable[..., Any]) -> Callable[..., Any]:
                return deferring.paused()(compiler(region))

            packed = packing.packed(layout.packing(compiled, call, of_tokens=of_tokens))
            with packed, torch.autocast(device_type, *precision, cache_enabled=False), deferring:
                result = torch.func.functional_call(module, weights, arguments(*graph_inputs))
            leaves, self._structure = pytree.tree_flatten(result)
            leaves = [x.value if isinstance(x, Deferred) and not x.is_unread else x for x in leaves]
            self._kinds = [_classify(each, rows, lengths, module) for each in leaves]
            pairs = zip(leaves, self._kinds, strict=True)
            return [
                leaf.logits if kind == _LOGITS else leaf
                for leaf, kind in pairs
                if kind in (_ROWS, _LOGITS)
            ]

        announce = partial(compiler.announce, f"the gradient of {type(module).__name__}")
        self._graphed = GraphedFunction(function, module, inputs, announce)

    def replay(self, inputs: list[Tensor]) -> None:
        self._outputs = list(self._graphed(*inputs))

    def padded_result(self, layout: Layout, within: Spans, time: int) -> Any:
        """Return what the module would have returned for the padded batch."""
        padded = partial(layout.padded, within=within, time=time)
        leaves: list[Any] = []
        for kind in self._kinds:
            if kind == _ROWS:
                leaves.append(padded(self._outputs.pop(0)))
            elif kind == _LOGITS:
                logits = self._outputs.pop(0)
                shape = len(layout.frame_lengths), time, *logits.shape[2:]
                log_probs = Deferred(logits, shape, padded)
                if within is layout.frames:
                    log_probs.ctc = partial(_ctc, layout, logits)
                leaves.append(log_probs)
            elif kind == _LENGTHS:
                leaves.append(layout.frame_lengths.clone())
            else:
                leaves.append(None)
        return pytree.tree_unflatten(leaves, self._structure)


def _classify(leaf: Any, rows: int, lengths: list[int], module: nn.Module) -> str | None:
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
    return ctc(logits[0], layout.frames, tokens, counts.cpu(), layout.shape.most_tokens)


@contextmanager
def errors_as_unsupported(what: str) -> Iterator[None]:
    """Turn an error in this context into `Unsupported`, which names `what` has failed.

    The plain path can then do the work, or will fail at it in its turn. A shortage of memory and
    the errors that end a run pass through.
    """
    try:
        yield
    except (Ended, Unsupported):
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise Unsupported(f"{what} fails on it ({describe_cause(error)})") from error
