"""Optimizers that a recipe brings, of whose state nothing is known beforehand.

Most make their state in their first step, and no general way makes it earlier without changing
that step. So a second copy takes a trial step, which shows what the state is and takes. As much
memory is then held in its place until it is there, and so memory probes meet the real shortage.
"""

import copy
import gc
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from asr_core.distributed.group import Group
from asr_core.errors import Ended, Refused
from asr_core.layers.freezing import permanently_frozen
from asr_core.optim.gradients import Gradients, dense_strides
from asr_core.optim.sharding import Shard, inseparable, require_separable
from asr_core.storage import state_dicts
from asr_core.system.oom import is_out_of_memory

Build = Callable[[], Optimizer | Sequence[Optimizer]]
REST = "(optimizers)"  # in a state, beside the parameters' names
_NOT_STATE = ("params", "param_names", "lr")


class CustomOptimizer:
    """One optimizer, or several that divide the parameters. Its state goes by their names."""

    def __init__(self, model: nn.Module, build: Build, group: Group | None = None) -> None:
        """With a `group`, it has only this rank's shard of the state."""
        self._named, self._frozen = dict(model.named_parameters()), permanently_frozen(model)
        self._device = next(model.parameters()).device
        self._held: dict[str, Tensor] = {}  # in place of state that is still to come
        self._take(build())
        self.gradients = Gradients(self._trained())
        self.shard = Shard(self.gradients.params, group)
        self._try_out()
        if group:
            require_separable(lambda: _listed(build()), self.gradients.params)
            self.gradients.zero()
        gc.collect()  # an optimizer with hooks refers to itself
        self._take(build())
        self._drop_state_of_others()
        self._reserve()

    @property
    def name(self) -> str:
        return "+".join(type(part).__name__ for part in self.parts)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for part in self.parts for group in part.param_groups]

    @property
    def held_bytes(self) -> int:
        return sum(each.nbytes for each in self._held.values())

    def step(self) -> None:
        for name in list(self._held):
            if name == REST or self._named[name].grad is not None:
                del self._held[name]
        for part in self.parts:
            part.step()

    def state_dict(self) -> dict[str, Any]:
        """Without the options, which come from the recipe; with what steps write beside them."""
        by_name, rest = dict[str, Any](), []
        for part, built in zip(self.parts, self._as_built, strict=True):
            whole, names = dict(part.state_dict()), self._names_in(part)
            state, groups = dict(whole.pop("state")), whole.pop("param_groups")
            by_name |= {name: state.pop(n) for n, name in enumerate(names) if n in state}
            changes = {
                names[group["params"][0]]: changed
                for group, options in zip(groups, built, strict=True)
                if group["params"] and (changed := _changes(group, options))
            }
            rest.append({"groups": changes, "state": state, "more": whole})
        return by_name | {REST: rest}

    def device_for(self, key: str) -> torch.device:
        """Where the tensor of that path belongs. Counters often stay on the host."""
        return self._devices.get(key, self._device)

    def load_state_dict(self, read: Callable[[], dict[str, Any]]) -> None:
        """`read` gives the state, once there is room for it."""
        self._held = {}
        state = self._as_in_the_trial(read())
        for part, rest in zip(self.parts, state[REST], strict=True):
            names, whole = self._names_in(part), part.state_dict()
            groups = whole["param_groups"] if _has_own_format(part) else part.param_groups
            changes = dict(rest["groups"])
            for group, numbered in zip(groups, whole["param_groups"], strict=True):
                group.update(
                    changes.pop(names[numbered["params"][0]], {}) if group["params"] else {}
                )
            if changes:
                raise ValueError(f"no group begins with {next(iter(changes))} any more")
            known = {n: state[name] for n, name in enumerate(names) if name in state}
            if _has_own_format(part):
                part.load_state_dict(whole | rest["more"] | {"state": known | rest["state"]})
            else:  # torch's own loading would cast all state to the parameters' dtype
                part.state.update(
                    {self._named[names[n]]: x for n, x in known.items()} | rest["state"]
                )
        self._reserve()

    def _as_in_the_trial(self, state: dict[str, Any]) -> dict[str, Any]:
        """Give loaded tensors, which are contiguous, the strides that the optimizer makes."""
        outline, tensors = state_dicts.split(state, f"The state of {self.name}")
        del state
        for key, (shape, strides) in self._layouts.items():
            if key in tensors and tensors[key].shape == shape:
                tensors[key] = tensors[key].new_empty_strided(shape, strides).copy_(tensors[key])
        laid_out: dict[str, Any] = state_dicts.join(outline, tensors.__getitem__)
        return laid_out

    def _take(self, built: Optimizer | Sequence[Optimizer]) -> None:
        self.parts = _listed(built)
        if not self.parts or not all(isinstance(part, Optimizer) for part in self.parts):
            raise Refused("build_optimizer must return a torch optimizer, or a list of them.")
        self._as_built = [
            [
                copy.deepcopy({k: group[k] for k in group if k not in _NOT_STATE})
                for group in part.param_groups
            ]
            for part in self.parts
        ]

    def _names_in(self, part: Optimizer) -> list[str]:
        names = {id(param): name for name, param in self._named.items()}
        try:
            return [names[id(param)] for group in part.param_groups for param in group["params"]]
        except KeyError:
            raise Refused(
                f"{type(part).__name__} has a parameter that is not the model's. Put all that is "
                "trained into the model."
            ) from None

    def _drop_state_of_others(self) -> None:
        """Some optimizers make theirs when they are built."""
        for part in self.parts:
            for param in [*self.shard.elsewhere, *self._frozen]:
                part.state.pop(param, None)

    def _try_out(self) -> None:
        here = set(self._named.values()) - self.shard.elsewhere - self._frozen.keys()
        weights = {param: param.detach().to("cpu", copy=True) for param in here}
        self._drop_state_of_others()
        self.gradients.keep_only(self.shard.bits)
        rates = [group.get("lr") for group in self.param_groups]
        self.gradients.flat.normal_(0, 1e-3)
        try:
            self.step()
        except Exception as error:
            if isinstance(error, Ended) or is_out_of_memory(error):
                raise
            last = traceback.extract_tb(error.__traceback__)[-1]
            raise Refused(
                f"{self.name} fails in a trial step, at {last.filename}:{last.lineno}: {error!r}. "
                "It must step on dense gradients, and without a closure."
            ) from error
        if None in rates or rates != [group["lr"] for group in self.param_groups]:
            raise Refused(f"The schedule sets each group's lr, so {self.name} must not set it too.")
        state = self.state_dict()
        if any(state.get(name) for name, x in self._named.items() if x in self.shard.elsewhere):
            raise inseparable(self.name, "keeps state for parameters that have no gradient")
        tensors = state_dicts.split(state, f"The state of {self.name}")[1]
        self._devices = {key: tensor.device for key, tensor in tensors.items()}
        self._layouts = {
            key: (tensor.shape, dense_strides(tensor))
            for key, tensor in tensors.items()
            if not tensor.is_contiguous()
        }
        self._sizes = self._bytes_by_name(state)
        # What this kind of optimizer keeps with these options, to compare with a checkpoint's.
        self.layout = {
            name: {str(key): list(getattr(x, "shape", ())) for key, x in entries.items()}
            for name, entries in state.items()
            if name != REST
        }
        for param, before in weights.items():
            param.detach().copy_(before)
        self.gradients.zero()
        self.parts = []

    def _trained(self) -> list[nn.Parameter]:
        names = [name for part in self.parts for name in self._names_in(part)]
        counts = Counter(names)
        for name, param in self._named.items():
            if counts[name] > 1 or (param.requires_grad and not counts[name]):
                raise Refused(
                    f"{name} is in {counts[name]} of the optimizer's groups. Put each parameter "
                    "into one, or freeze it with requires_grad_(False)."
                )
        return [
            param
            for name, param in self._named.items()
            if counts[name] and param not in self._frozen
        ]

    def _bytes_by_name(self, state: dict[str, Any]) -> dict[str, int]:
        return {
            name: sum(
                x.nbytes
                for x in state_dicts.split(entries, name)[1].values()
                if x.device == self._device
            )
            for name, entries in state.items()
        }

    def _reserve(self) -> None:
        there = self._bytes_by_name(self.state_dict())
        missing = {name: size - there.get(name, 0) for name, size in self._sizes.items()}
        self._held = {
            name: torch.zeros(size, dtype=torch.uint8, device=self._device)
            for name, size in missing.items()
            if size > 0
        }


def _listed(built: Optimizer | Sequence[Optimizer]) -> list[Optimizer]:
    return list(built) if isinstance(built, Sequence) else [built]


def _has_own_format(optimizer: Optimizer) -> bool:
    kind = type(optimizer)
    return (kind.state_dict, kind.load_state_dict) != (
        Optimizer.state_dict,
        Optimizer.load_state_dict,
    )


def _changes(group: dict[str, Any], built: dict[str, Any]) -> dict[str, Any]:
    def has_changed(key: str) -> bool:
        if key not in built or isinstance(group[key], Tensor):
            return True
        return isinstance(group[key], int | float | str | list | tuple | dict) and repr(
            group[key]
        ) != repr(built[key])

    return {key: group[key] for key in group if key not in _NOT_STATE and has_changed(key)}
