"""`optim.groups`: another learning rate or weight decay for some parameters."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from asr_core.errors import Refused, require_not_negative
from asr_core.layers.freezing import permanently_frozen


@dataclass
class GroupConfig:
    match: str  # a glob over the parameters' names
    lr_scale: float = 1.0
    weight_decay: float | None = None  # None: the optimizer's

    def __post_init__(self) -> None:
        require_not_negative("optim.groups", self, "lr_scale", "weight_decay")


def parameter_groups(
    model: nn.Module, rules: Sequence[GroupConfig], lr: float
) -> list[dict[str, Any]]:
    """For an optimizer. Those that no rule matches come first, and the first match wins."""
    left, frozen = dict(model.named_parameters()), permanently_frozen(model)
    groups: list[dict[str, Any]] = []
    for rule in rules:
        if not (names := [name for name in left if fnmatchcase(name, rule.match)]):
            beginnings = dict.fromkeys(
                name.partition(".")[0] for name, _ in model.named_parameters()
            )
            raise Refused(
                f"optim.groups has match={rule.match}, which matches no parameter that earlier "
                f"entries have left. The names begin with {', '.join(beginnings)}."
            )
        options = {} if rule.weight_decay is None else {"weight_decay": rule.weight_decay}
        members = [left.pop(name) for name in names]
        groups.append({"params": members, "lr": lr * rule.lr_scale, **options})
    groups = [{"params": list(left.values()), "lr": lr}, *groups] if left else groups
    for group in groups:
        group["params"] = [param for param in group["params"] if param not in frozen]
    return groups
