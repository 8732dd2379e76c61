"""`distributed.shard_optimizer`: each rank steps some whole parameters, and keeps their state.

Every rank has the whole reduced gradient, and hides the others' parameters from its optimizer.
torch's `ZeroRedundancyOptimizer` is not used. Its step ends in a broadcast, in which the others
would wait for ever for a rank that has run out of memory; and it saves by gathering all state.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from asr_core.distributed.balance import least_loaded
from asr_core.distributed.group import Group
from asr_core.errors import Refused
from asr_core.optim import madam

_TRIED_PARAMETERS, _TRIAL_STEPS = 6, 4
Together = Callable[[Callable[[], Any]], None]


class Shard:
    """Which of the trained `params` are this rank's. Without a `group` all are."""

    def __init__(self, params: Sequence[Tensor], group: Group | None = None) -> None:
        self.params, self.group = list(params), group
        self._owners = _owners([param.numel() for param in params], group.size if group else 1)
        places = [n for n, owner in enumerate(self._owners) if not group or owner == group.rank]
        self.bits = sum(1 << place for place in places)  # as those of `Gradients.touched`
        self.own = {self.params[place] for place in places}
        self.elsewhere = set(self.params) - self.own

    def pool_limits(self, optimizers: Sequence[Optimizer], together: Together) -> None:
        """A collective, before the step. Madam limits a group's gradient by its whole norm."""
        limited = [x for x in optimizers if isinstance(x, madam.Madam) and madam.is_limited(x)]
        if self.group and limited:
            sums: list[list[madam.Sums]] = []
            together(lambda: sums.extend(map(madam.limiter_sums, limited)))
            for optimizer, *by_rank in zip(limited, *self.group.gather(sums), strict=True):
                madam.take_sums(optimizer, by_rank)

    def share_weights(self) -> None:
        """A collective, once all ranks have stepped."""
        if self.group:
            self.group.broadcast_([param.detach() for param in self.params], self._owners)


def _owners(sizes: list[int], ranks: int) -> list[int]:
    """The largest parameter left goes to the rank that has the least."""
    places = sorted(range(len(sizes)), key=lambda place: -sizes[place])
    chosen = least_loaded((sizes[place] for place in places), ranks)
    return [rank for _, rank in sorted(zip(places, chosen, strict=True))]


def require_separable(build: Callable[[], Sequence[Optimizer]], params: Sequence[Tensor]) -> None:
    """Refuse an optimizer whose step for one parameter depends on the gradients of others.

    It is tried on a few small ones, with and without their neighbours. `params` have their views of
    the gradient buffer, which this spoils.
    """
    for number, optimizer in enumerate(build()):
        if isinstance(optimizer, madam.Madam):
            continue
        members = {param for group in optimizer.param_groups for param in group["params"]}
        few = sorted(filter(members.__contains__, params), key=torch.numel)[:_TRIED_PARAMETERS]
        together, alone = (_trial(build()[number], params, x) for x in (few, few[::2]))
        for ours, theirs in zip(together[::2], alone, strict=True):
            if (ours - theirs).norm() > 1e-3 * theirs.norm():
                how = "steps each parameter by what the others do too, or at random"
                raise inseparable(type(optimizer).__name__, how)


def inseparable(name: str, how: str) -> Refused:
    return Refused(
        f"{name} {how}, so its shards would not give the same updates. Set "
        "distributed.shard_optimizer=false."
    )


def _trial(optimizer: Optimizer, params: Sequence[Any], chosen: list[Any]) -> list[Tensor]:
    """How the `chosen` move, which are then put back."""
    gradients, before = {x: x.grad for x in params}, [x.detach().clone() for x in chosen]
    places = {param: place for place, param in enumerate(params)}
    for param in gradients.keys() - set(chosen):
        param.grad = None
    for step in range(_TRIAL_STEPS):
        for param in chosen:
            generator = torch.Generator().manual_seed(_TRIAL_STEPS * places[param] + step)
            size = 10 ** float(4 * torch.rand((), generator=generator) - 2)
            param.grad.copy_(size * (1 + torch.randn(param.shape, generator=generator)))
        optimizer.step()
    moves = [param.detach() - old for param, old in zip(chosen, before, strict=True)]
    for param, old in zip(chosen, before, strict=True):
        param.detach().copy_(old)
    for param, gradient in gradients.items():
        param.grad = gradient
    return moves
