"""Parameter groups: another learning rate or weight decay for some parameters."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from asr_core.errors import Refused, require_not_negative
from asr_core.layers.freezing import permanently_frozen

_MIN_LR = "min_peak_lr"


@dataclass
class GroupConfig:
    """An entry of `optim.groups`."""

    match: str  # a glob over the parameters' names
    lr_scale: float = 1.0
    weight_decay: float | None = None  # None keeps the optimizer's.

    def __post_init__(self) -> None:
        require_not_negative("optim.groups", self, "lr_scale", "weight_decay")


def set_min_lr(part: nn.Module, lr: float) -> None:
    """Give `part` of a model the peak learning rate `lr` wherever `optim.lr` is lower.

    An `lr_scale` in `optim.groups` multiplies that rate, as it does any other.
    """
    for param in part.parameters():
        setattr(param, _MIN_LR, lr)


def parameter_groups(
    model: nn.Module, rules: Sequence[GroupConfig], lr: float
) -> list[dict[str, Any]]:
    """Return an optimizer's groups for `model`, each with its `lr_scale` on the base rate `lr`.

    Each parameter goes to the first of `rules` that matches it. Those that match none come first,
    those of `set_min_lr` get groups of their own, and permanently frozen ones are left out.
    """
    frozen = permanently_frozen(model)
    groups: list[dict[str, Any]] = []
    for rule, params in _match_rules(model, rules):
        options = {} if rule.weight_decay is None else {"weight_decay": rule.weight_decay}
        for min_lr in sorted({_get_min_lr(param) for param in params}):
            scale = rule.lr_scale
            if 0 < lr < min_lr:
                scale *= min_lr / lr
            members = [x for x in params if _get_min_lr(x) == min_lr and x not in frozen]
            groups.append({"params": members, "lr": lr * scale, "lr_scale": scale, **options})
    return groups


def _get_min_lr(param: nn.Parameter) -> float:
    return getattr(param, _MIN_LR, 0.0)


def _match_rules(
    model: nn.Module, rules: Sequence[GroupConfig]
) -> list[tuple[GroupConfig, list[nn.Parameter]]]:
    """Return each of `rules` with its parameters, after a rule for all that none of them match."""
    unmatched = dict(model.named_parameters())
    matches = []
    for rule in rules:
        names = [name for name in unmatched if fnmatchcase(name, rule.match)]
        if not names:
            prefixes = dict.fromkeys(name.partition(".")[0] for name, _ in model.named_parameters())
            raise Refused(
                f"optim.groups has match={rule.match}, which matches no parameter that earlier "
                f"entries have left. The names begin with {', '.join(prefixes)}."
            )
        matches.append((rule, [unmatched.pop(name) for name in names]))
    return [(GroupConfig("*"), list(unmatched.values())), *matches]
