"""ScaledAdam (Yao et al., 2024): Adam whose step is in proportion to each tensor's size."""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.optim.optimizer import ParamsT

from asr_core.optim.median_clipping import MedianClipping

_PERIOD = 4  # A tensor's size is measured and learnt once in so many steps.
_SIZE_LR_SCALE = 0.1  # the learning rate of a size, and of a single number, relative to the rest
_MAX_SIZE_STEP = 0.1
_MAX_RMS = 3.0
_MAX_SCALAR = 10.0
_CORRECTED_UNTIL = 0.99
_BATCH_ELEMENTS = 1 << 22  # This bounds a step's temporary memory.
_HOST_ENTRIES = ("size_state", "norm_history")

Numbers = NDArray[np.float64]


class _Sizes(NamedTuple):
    """The state of each tensor's size. A tensor's `size_state` is its row of these columns."""

    step: Numbers
    rms: Numbers
    bound: Numbers  # on the RMS, or on the value of a single number
    mean_square: Numbers  # of the gradient by the logarithm of the size
    gradient_sum: Numbers  # of this period
    square_sum: Numbers  # likewise


class _Survey(NamedTuple):
    """What the host knows of a group's tensors before their step."""

    params: list[Tensor]
    table: Numbers  # (tensors, the fields of `_Sizes`)
    is_scalar: NDArray[np.bool_]
    rms: Numbers
    size_gradient: Numbers  # the sum of the weights times their gradients
    squared_norm: float  # of the gradients, each times its tensor's size


class ScaledAdam(torch.optim.Optimizer):
    """icefall's optimizer for the Zipformer, with its defaults.

    Adam's step for a tensor is multiplied by that tensor's root mean square (RMS), so `lr` is a
    relative change, about 50 times Adam's. The RMS itself is learnt as one more parameter. Momentum
    comes after the division, and there is no weight decay. A missing gradient counts as zeros.

    Each group's gradient is clipped to `clipping_scale` times the median of its last 100 norms, and
    one that is not finite counts as zeros.

    It differs from the original where that damages pretrained weights. An RMS is held below 3 or
    its first value, whichever is more, and a single number likewise below 10. A tensor without
    `requires_grad` does not move. A step waits once for the device for each group, and launches
    kernels for each size of tensor, not for each tensor.

    Args:
        params: The parameters, or dicts that define parameter groups.
        lr: The learning rate.
        betas: The decay rates of the momentum and of the second moment.
        eps: The term that keeps denominators from zero.
        clipping_scale: The bound on a gradient's norm, relative to the median. None turns it off.
        min_rms: A smaller tensor is stepped as if it had this RMS.
    """

    uses_norms = True  # Even without clipping, all shards must see a gradient that is not finite.
    _local: Container[Tensor] | None = None  # the parameters of this rank's shard
    _surveys: Sequence[_Survey] = ()  # those of the next step, if the shards have been pooled

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.03,
        betas: tuple[float, float] = (0.9, 0.98),
        eps: float = 1e-8,
        clipping_scale: float | None = 2.0,
        min_rms: float = 1e-5,
    ) -> None:
        if lr < 0 or min(eps, min_rms) <= 0 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError("betas must be from 0 to below 1, and lr, eps and min_rms positive")
        options = {"betas": betas, "eps": eps, "clipping_scale": clipping_scale, "min_rms": min_rms}
        super().__init__(params, {"lr": lr, **options})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore `state_dict`, and keep on the host and in float64 what belongs there."""
        super().load_state_dict(state_dict)
        for saved, group in zip(state_dict["param_groups"], self.param_groups, strict=True):
            for key, param in zip(saved["params"], group["params"], strict=True):
                for name in _HOST_ENTRIES if key in state_dict["state"] else ():
                    self.state[param][name] = state_dict["state"][key][name].to("cpu", copy=True)

    def allocate(self, local: Container[Tensor] | None = None) -> None:
        """Make the state that is missing: for the `local` parameters of a shard, or for all."""
        for group in self.param_groups:
            for param in group["params"]:
                if (local is None or param in local) and not self.state.get(param):
                    self.state[param] = {
                        "delta": torch.zeros_like(param),
                        "exp_avg_sq": torch.zeros_like(param),
                        "size_state": torch.zeros(len(_Sizes._fields), dtype=torch.float64),
                        "norm_history": MedianClipping.empty_state(),
                    }
        self._local = local

    def shard_sums(self) -> list[float]:
        """Return each group's squared gradient norm within this shard, for `set_pooled_sums`."""
        self._surveys = self._survey_groups()
        return [survey.squared_norm for survey in self._surveys]

    def set_pooled_sums(self, by_rank: Sequence[Sequence[float]]) -> None:
        """Make the next step clip by the norms of all shards, given each rank's `shard_sums`."""
        totals = map(math.fsum, zip(*by_rank, strict=True))
        pairs = zip(self._surveys, totals, strict=True)
        self._surveys = [survey._replace(squared_norm=total) for survey, total in pairs]

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters. Return the loss of `closure`, if one is given."""
        with torch.enable_grad():
            loss = closure() if closure else None
        surveys = self._surveys or self._survey_groups()
        self._surveys = ()
        for group, survey in zip(self.param_groups, surveys, strict=True):
            if survey.params:
                self._step_group(group, survey)
        return loss

    @torch.no_grad()
    def _survey_groups(self) -> list[_Survey]:
        self.allocate(self._local)
        return [self._survey(group["params"]) for group in self.param_groups]

    def _survey(self, members: list[Tensor]) -> _Survey:
        params = [param for param in members if self.state.get(param)]
        counts = np.array([param.numel() for param in params])
        table = self._read_rows(params, "size_state").reshape(-1, len(_Sizes._fields))
        weights, size_gradient, gradients = _measure(params).T
        rms = np.sqrt(weights / counts.clip(min=1))
        is_scalar = counts == 1
        sizes = _Sizes(*table.T)
        is_new = sizes.step == 0
        sizes.rms[is_new] = rms[is_new]
        sizes.bound[is_new] = np.maximum(rms, np.where(is_scalar, _MAX_SCALAR, _MAX_RMS))[is_new]
        with np.errstate(invalid="ignore"):
            squares = np.where(is_scalar, _SIZE_LR_SCALE, sizes.rms) ** 2 * gradients
        return _Survey(params, table, is_scalar, rms, size_gradient, float(squares.sum()))

    def _step_group(self, group: dict[str, Any], survey: _Survey) -> None:
        params = survey.params
        clipping = MedianClipping(self._read_rows(params, "norm_history"))
        clip = clipping.advance(math.sqrt(survey.squared_norm), group["clipping_scale"])
        sizes = _Sizes(*survey.table.T)
        growth = _learn_sizes(sizes, survey, clip, group)
        correction = 1 - group["betas"][1] ** sizes.step
        root = np.sqrt(np.where(correction < _CORRECTED_UNTIL, correction, 1.0))
        scales = np.where(survey.is_scalar, _SIZE_LR_SCALE, sizes.rms.clip(min=group["min_rms"]))
        rates = -group["lr"] * clip * scales * root
        for batch in _split(params, range(len(params))):
            tensors = [params[index] for index in batch]
            self._move(tensors, group, clip, rates[batch], root[batch], growth[batch])
        scalars = [index for index, x in enumerate(params) if survey.is_scalar[index]]
        if scalars:
            tensors = [params[index] for index in scalars]
            torch._foreach_clamp_max_(tensors, sizes.bound[scalars].tolist())
            torch._foreach_clamp_min_(tensors, (-sizes.bound[scalars]).tolist())
        self._write_rows(params, "size_state", torch.from_numpy(survey.table).unbind())
        self._write_rows(params, "norm_history", [clipping.state] * len(params))

    def _move(
        self,
        params: list[Tensor],
        group: dict[str, Any],
        clip: float,
        rates: Numbers,
        roots: Numbers,
        growth: Numbers,
    ) -> None:
        """Do the device's part of the step.

        Args:
            params: Some of the group's tensors.
            group: Their options.
            clip: The factor on their gradients.
            rates: For each, the factor on its gradient over the root of its second moment.
            roots: For each, the root of that moment's bias correction.
            growth: For each, the relative change of its size.
        """
        beta1, beta2 = group["betas"]
        deltas = [self.state[param]["delta"] for param in params]
        moments = [self.state[param]["exp_avg_sq"] for param in params]
        torch._foreach_mul_(deltas, beta1)
        torch._foreach_mul_(moments, beta2)
        rows = [row for row, param in enumerate(params) if param.grad is not None and clip]
        if rows:
            gradients: list[Any] = [params[row].grad for row in rows]
            moments = [moments[row] for row in rows]
            torch._foreach_addcmul_(moments, gradients, gradients, (1 - beta2) * clip**2)
            divisors = torch._foreach_sqrt(moments)
            torch._foreach_add_(divisors, (group["eps"] * roots[rows]).tolist())
            factors = ((1 - beta1) * rates[rows]).tolist()
            torch._foreach_addcdiv_([deltas[row] for row in rows], gradients, divisors, factors)
            del divisors
        if growth.any():
            torch._foreach_add_(deltas, torch._foreach_mul(params, ((1 - beta1) * growth).tolist()))
        rows = [row for row, param in enumerate(params) if param.requires_grad]
        if rows:
            torch._foreach_add_([params[row] for row in rows], [deltas[row] for row in rows])

    def _read_rows(self, params: list[Tensor], name: str) -> Numbers:
        rows = [self.state[param][name] for param in params]
        return torch.stack(rows).numpy() if rows else np.zeros(0)

    def _write_rows(self, params: list[Tensor], name: str, rows: Sequence[Tensor]) -> None:
        torch._foreach_copy_([self.state[param][name] for param in params], list(rows))


def _learn_sizes(sizes: _Sizes, survey: _Survey, clip: float, group: dict[str, Any]) -> Numbers:
    """Advance `sizes` by a step in place, and return the relative change of each tensor's size."""
    sizes.step[:] += 1
    if clip:
        sizes.gradient_sum[:] += clip * survey.size_gradient
        sizes.square_sum[:] += (clip * survey.size_gradient) ** 2
    is_due = sizes.step % _PERIOD == 0
    beta = group["betas"][1] ** _PERIOD
    mean_square = beta * sizes.mean_square + (1 - beta) * sizes.square_sum / _PERIOD
    rate = _SIZE_LR_SCALE * group["lr"] * np.sqrt(1 - beta ** (sizes.step / _PERIOD))
    growth = -rate * sizes.gradient_sum / (np.sqrt(mean_square) + group["eps"])
    growth[survey.rms < group["min_rms"]] = 0
    with np.errstate(divide="ignore"):
        room = sizes.bound / survey.rms - 1
    growth = np.minimum(growth.clip(-_MAX_SIZE_STEP, _MAX_SIZE_STEP), room)
    sizes.rms[is_due] = survey.rms[is_due]
    sizes.mean_square[is_due] = mean_square[is_due]
    sizes.gradient_sum[is_due] = 0
    sizes.square_sum[is_due] = 0
    return np.where(is_due & ~survey.is_scalar, growth, 0)


def _measure(params: list[Tensor]) -> Numbers:
    """Return a row for each of `params`, with the products p·p, p·g and g·g for its gradient g."""
    by_size: dict[int, list[int]] = defaultdict(list)
    for index, param in enumerate(params):
        by_size[param.numel()].append(index)
    order = []
    sums = []
    for batch in (batch for alike in by_size.values() for batch in _split(params, alike)):
        tensors = [params[index] for index in batch]
        tensors += [torch.zeros_like(x) if x.grad is None else x.grad for x in tensors]
        pair = torch.cat([x.flatten() for x in tensors]).view(2, len(batch), -1)
        products = torch.linalg.vecdot(pair[0], pair[1])
        weights, gradients = pair.square_().sum(2)
        sums.append((weights, products, gradients))
        order += batch
    rows = np.zeros((len(params), 3))
    if sums:
        columns = [torch.cat(column) for column in zip(*sums, strict=True)]
        rows[order] = torch.stack(columns, 1).cpu().double().numpy()
    return rows


def _split(params: list[Tensor], indices: Sequence[int]) -> Iterator[list[int]]:
    """Yield `indices` in batches, each of which ends once its `params` have enough elements."""
    batch: list[int] = []
    elements = 0
    for index in indices:
        batch.append(index)
        elements += params[index].numel()
        if elements >= _BATCH_ELEMENTS:
            yield batch
            batch = []
            elements = 0
    if batch:
        yield batch
