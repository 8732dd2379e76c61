"""Taking chance out of a run, so that its gradients can be compared however a batch is split.

The model stays in training mode, or a BatchNorm would go unnoticed.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from asr_core.data.load.batch import Examples
from asr_core.drill.patching import around
from asr_core.trainer.backward import Backward


def steady(passes: Backward, others: Sequence[nn.Module], examples: Examples, step: int) -> None:
    """Stop the draws of the model and of `others`, such as a teacher, from now on.

    A module that is seen to draw on `examples`, as for masks or layer drop, is told that it is
    not training. Its children are not.
    """
    modules = list(nn.ModuleList([passes.model, *others]).modules())
    for module in modules:
        if isinstance(module, nn.modules.dropout._DropoutNd):
            module.p = 0.0
        elif isinstance(module, nn.MultiheadAttention | nn.RNNBase):
            module.dropout = 0.0
    # What the loss draws once for a micro-batch, such as a chunk size, is then alike in all.
    passes._rank = 0
    around(passes, "forward", lambda forward, examples, step, number: forward(examples, step, 0))
    quiet: set[nn.Module] = set()
    while found := _drawing(modules, lambda: passes.forward(examples, step, 0), passes) - quiet:
        for module in found:
            _runs_as_in_eval(module)
        quiet |= found


@contextmanager
def held_still(weights: Sequence[Tensor]) -> Iterator[None]:
    """Around an optimizer's step, which would magnify the rounding of each update in the next."""
    before = [each.detach().to("cpu", copy=True) for each in weights]
    yield
    for each, old in zip(weights, before, strict=True):
        each.detach().copy_(old)


def _drawing(
    modules: Sequence[nn.Module], run: Callable[[], object], passes: Backward
) -> set[nn.Module]:
    """Those in whose own code a global generator moves on."""
    device, found = passes.optimization.gradients.flat.device, set[nn.Module]()
    running: list[nn.Module] = []
    state: object = None

    def look() -> None:
        nonlocal state
        before, state = state, _generators(device)
        if running and state != before:
            found.add(running[-1])

    def enter(module: nn.Module, *_: Any) -> None:
        look()
        running.append(module)

    def leave(*_: Any) -> None:
        look()
        running.pop()

    with ExitStack() as stack:
        for module in hookable(modules):
            stack.enter_context(module.register_forward_pre_hook(enter))
            stack.enter_context(module.register_forward_hook(leave))
        run()
    return found


def hookable(modules: Sequence[nn.Module]) -> list[nn.Module]:
    return [each for each in modules if not isinstance(each, torch.jit.ScriptModule)]


def _generators(device: torch.device) -> object:
    states = [torch.get_rng_state()]
    if device.type == "cuda":
        states.append(torch.cuda.get_rng_state(device))
    _, keys, *position = np.random.get_state()
    return random.getstate(), np.array(keys).tobytes(), position, [bytes(x.numpy()) for x in states]


def _runs_as_in_eval(module: nn.Module) -> None:
    """Only during its calls: the trainer reads and sets the mode between them."""
    modes: list[bool] = []

    def enter(*_: Any) -> None:
        modes.append(module.training)
        module.training = False

    def leave(*_: Any) -> None:
        module.training = modes.pop()

    module.register_forward_pre_hook(enter)
    module.register_forward_hook(leave, always_call=True)
