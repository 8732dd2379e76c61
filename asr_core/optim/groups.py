"""Parameter groups: another learning rate or weight decay for some parameters."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from asr_core.errors import Refused, require_not_negative
from asr_core.layers.freezing import permanently_frozen


@dataclass
class GroupConfig:
    """An entry of `optim.groups`."""

    match: str  # a glob over the parameters' names
    lr_scale: float = 1.0
    weight_decay: float | None = None  # None keeps the optimizer's.

    def __post_init__(self) -> None:
        require_not_negative("optim.groups", self, "lr_scale", "weight_decay")


def parameter_groups(
    model: nn.Module, rules: Sequence[GroupConfig], lr: float
) -> list[dict[str, Any]]:
    """Return an optimizer's groups for `model`, with `lr` as the base learning rate.

    Each parameter goes to the first of `rules` that matches it. Those that match none form the
    first group, and permanently frozen ones are left out.
    """
    unmatched = dict(model.named_parameters())
    frozen = permanently_frozen(model)
    groups: list[dict[str, Any]] = []
    for rule in rules:
        names = [name for name in unmatched if fnmatchcase(name, rule.match)]
        if not names:
            prefixes = dict.fromkeys(name.partition(".")[0] for name, _ in model.named_parameters())
            raise Refused(
                f"optim.groups has match={rule.match}, which matches no parameter that earlier "
                f"entries have left. The names begin with {', '.join(prefixes)}."
            )
        options = {} if rule.weight_decay is None else {"weight_decay": rule.weight_decay}
        members = [unmatched.pop(name) for name in names]
        groups.append({"params": members, "lr": lr * rule.lr_scale, **options})
    if unmatched:
        groups.insert(0, {"params": list(unmatched.values()), "lr": lr})
    for group in groups:
        group["params"] = [param for param in group["params"] if param not in frozen]
    return groups
