"""Making a run deterministic, so that its gradients compare however a batch is split.

The model stays in training mode, since a BatchNorm would otherwise go unnoticed.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from asr_core.data.load.batch import Examples
from asr_core.drill.patching import around
from asr_core.trainer.backward import Backward


def disable_randomness(
    passes: Backward, others: Sequence[nn.Module], examples: Examples, step: int
) -> None:
    """Turn off dropout and other random draws in the model, for the rest of the process.

    A module that is seen to draw, as for masks or layer drop, runs as if in eval mode. Its children
    do not.

    Args:
        passes: The trainer's forward and backward passes, with the model.
        others: Further modules that the loss uses, such as a teacher.
        examples: A batch on which to watch for draws.
        step: The step at which to run that batch.
    """
    modules = list(nn.ModuleList([passes.model, *others]).modules())
    for module in modules:
        if isinstance(module, nn.modules.dropout._DropoutNd):
            module.p = 0.0
        elif isinstance(module, nn.MultiheadAttention | nn.RNNBase):
            module.dropout = 0.0
    # Seed every micro-batch alike, so that all get the same draw of, say, a chunk size.
    passes._rank = 0
    around(passes, "forward", lambda forward, examples, step, number: forward(examples, step, 0))
    run = partial(passes.forward, examples, step, 0)
    device = passes.optimization.gradients.flat.device
    disabled: set[nn.Module] = set()
    while found := _find_random_modules(modules, run, device) - disabled:
        for module in found:
            _force_eval_mode(module)
        disabled |= found


@contextmanager
def frozen_weights(weights: Sequence[Tensor]) -> Iterator[None]:
    """Restore `weights` after an optimizer step, whose rounding would grow in later updates."""
    before = [each.detach().to("cpu", copy=True) for each in weights]
    yield
    for each, old in zip(weights, before, strict=True):
        each.detach().copy_(old)


def _find_random_modules(
    modules: Sequence[nn.Module], run: Callable[[], object], device: torch.device
) -> set[nn.Module]:
    """Return the modules in whose own code a global random generator advances during `run`."""
    found: set[nn.Module] = set()
    running: list[nn.Module] = []
    state: object = None

    def check_generators() -> None:
        nonlocal state
        before = state
        state = _generator_states(device)
        if running and state != before:
            found.add(running[-1])

    def enter(module: nn.Module, *_: Any) -> None:
        check_generators()
        running.append(module)

    def leave(*_: Any) -> None:
        check_generators()
        running.pop()

    with ExitStack() as stack:
        for module in hookable_modules(modules):
            stack.enter_context(module.register_forward_pre_hook(enter))
            stack.enter_context(module.register_forward_hook(leave))
        run()
    return found


def hookable_modules(modules: Sequence[nn.Module]) -> list[nn.Module]:
    """Return those of `modules` that accept hooks, which TorchScript's do not."""
    return [each for each in modules if not isinstance(each, torch.jit.ScriptModule)]


def _generator_states(device: torch.device) -> object:
    states = [torch.get_rng_state()]
    if device.type == "cuda":
        states.append(torch.cuda.get_rng_state(device))
    _, keys, *position = np.random.get_state()
    return random.getstate(), np.array(keys).tobytes(), position, [bytes(x.numpy()) for x in states]


def _force_eval_mode(module: nn.Module) -> None:
    """Switch to eval mode during calls only, since the trainer reads and sets it between them."""
    modes: list[bool] = []

    def enter(*_: Any) -> None:
        modes.append(module.training)
        module.training = False

    def leave(*_: Any) -> None:
        module.training = modes.pop()

    module.register_forward_pre_hook(enter)
    module.register_forward_hook(leave, always_call=True)
