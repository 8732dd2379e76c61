"""Optimizer state sharding (ZeRO stage 1): each rank steps, and has state for, some parameters.

Every rank has the complete reduced gradient, and hides the other ranks' parameters from its
optimizer. torch's `ZeroRedundancyOptimizer` is not used. Its step ends in a broadcast, in which the
others would wait for ever for a rank that has run out of memory; and it saves by gathering all
state.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from asr_core.distributed.balance import least_loaded
from asr_core.distributed.buckets import Buckets
from asr_core.distributed.group import Group
from asr_core.errors import Refused
from asr_core.optim.madam import Madam
from asr_core.optim.scaled_adam import ScaledAdam

_POOLING = Madam | ScaledAdam
_TRIED_PARAMETERS = 6
_TRIAL_STEPS = 4
RunOnAllRanks = Callable[[Callable[[], Any]], None]


class Shard:
    """The part of the trained `params` that this rank steps. Without a `group` that is all."""

    def __init__(self, params: Sequence[Tensor], group: Group | None = None) -> None:
        self.params = list(params)
        self.group = group
        owners = _assign_owners([param.numel() for param in params], group.size if group else 1)
        indices = [n for n, owner in enumerate(owners) if not group or owner == group.rank]
        self.bits = sum(1 << index for index in indices)  # a mask like `Gradients.touched`
        self.local = {self.params[index] for index in indices}
        self.remote = set(self.params) - self.local
        self._buckets = Buckets(self.params, owners) if group else None

    def pool_gradient_norms(self, optimizers: Sequence[Optimizer], together: RunOnAllRanks) -> None:
        """Give those `optimizers` that clip their gradients the norms of all shards.

        This is a collective, before the step. `together` runs the local part, as in
        `Optimization.step`.
        """
        clipping = [x for x in optimizers if isinstance(x, _POOLING) and x.uses_norms]
        if self.group and clipping:
            sums: list[Any] = []
            together(lambda: sums.extend(each.shard_sums() for each in clipping))
            for optimizer, *by_rank in zip(clipping, *self.group.gather(sums), strict=True):
                optimizer.set_pooled_sums(by_rank)

    def broadcast_weights(self) -> None:
        """Send each parameter from its owner to the other ranks, once all have stepped."""
        if self.group and self._buckets:
            self.group.broadcast_(self._buckets)


def _assign_owners(sizes: list[int], ranks: int) -> list[int]:
    """Return each parameter's rank. The largest one left goes to the rank that has the least."""
    indices = sorted(range(len(sizes)), key=lambda index: -sizes[index])
    chosen = least_loaded((sizes[index] for index in indices), ranks)
    return [rank for _, rank in sorted(zip(indices, chosen, strict=True))]


def require_separable(build: Callable[[], Sequence[Optimizer]], params: Sequence[Tensor]) -> None:
    """Refuse an optimizer whose step for one parameter depends on the gradients of others.

    Each optimizer that `build` returns is tried on a few small `params`, with and without their
    neighbours. This overwrites their gradients, which must not be None.
    """
    for number, optimizer in enumerate(build()):
        if isinstance(optimizer, _POOLING):
            continue
        members = {param for group in optimizer.param_groups for param in group["params"]}
        by_size = sorted((param for param in params if param in members), key=torch.numel)
        smallest = by_size[:_TRIED_PARAMETERS]
        moves_together = _run_trial(build()[number], params, smallest)
        moves_alone = _run_trial(build()[number], params, smallest[::2])
        for together, alone in zip(moves_together[::2], moves_alone, strict=True):
            if (together - alone).norm() > 1e-3 * alone.norm():
                how = "steps each parameter by what the others do too, or at random"
                raise explain_inseparable(type(optimizer).__name__, how)


def explain_inseparable(name: str, how: str) -> Refused:
    """Return the refusal to shard the optimizer `name`. `how` says what it does to prevent that."""
    return Refused(
        f"{name} {how}, so its shards would not give the same updates. Set "
        "distributed.shard_optimizer=false."
    )


def _run_trial(optimizer: Optimizer, params: Sequence[Any], chosen: list[Any]) -> list[Tensor]:
    """Return how far a few steps on seeded gradients move the `chosen`, and then undo them."""
    gradients = {param: param.grad for param in params}
    before = [param.detach().clone() for param in chosen]
    indices = {param: index for index, param in enumerate(params)}
    for param in gradients.keys() - set(chosen):
        param.grad = None
    for step in range(_TRIAL_STEPS):
        for param in chosen:
            generator = torch.Generator().manual_seed(_TRIAL_STEPS * indices[param] + step)
            size = 10 ** float(4 * torch.rand((), generator=generator) - 2)
            param.grad.copy_(size * (1 + torch.randn(param.shape, generator=generator)))
        optimizer.step()
    moves = [param.detach() - old for param, old in zip(chosen, before, strict=True)]
    for param, old in zip(chosen, before, strict=True):
        param.detach().copy_(old)
    for param, gradient in gradients.items():
        param.grad = gradient
    return moves
