"""Parameters that are frozen for the whole run, and so need no gradient buffer and no state.

`requires_grad_(False)` alone does not say that: a recipe may undo it at any step.
"""

from collections.abc import Callable

from torch import nn

_MARK = "is_frozen_for_good"


def freeze(part: nn.Module | nn.Parameter) -> None:
    """Freeze a part of a model for the whole run. Call this while the model is built.

    Args:
        part: A module or a parameter. It gets no gradient buffer and no optimizer state.
    """
    for param in part.parameters() if isinstance(part, nn.Module) else [part]:
        setattr(param.requires_grad_(False), _MARK, True)


def permanently_frozen(model: nn.Module) -> dict[nn.Parameter, str]:
    """Return the parameters of `model` that `freeze` has frozen, each with its name."""
    return {
        param: name
        for name, param in model.named_parameters()
        if getattr(param, _MARK, False) and not param.requires_grad
    }


def unmark_unfrozen_later(model: nn.Module, thaw: Callable[[], None]) -> None:
    """Unmark the parameters of `model` that `thaw` unfreezes, as a subclass's `set_step` may."""
    frozen = permanently_frozen(model)
    if not frozen:
        return
    before = {param: param.requires_grad for param in model.parameters()}
    thaw()
    for param in frozen:
        setattr(param, _MARK, not param.requires_grad)
    for param, was_trained in before.items():
        param.requires_grad_(was_trained)
