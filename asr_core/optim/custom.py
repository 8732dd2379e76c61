"""Custom optimizers, of whose state nothing is known beforehand.

Most create their state in their first step, and there is no general way to do that earlier without
changing the step. So a second copy takes a trial step, which shows the state's layout and size.
That much memory is then reserved until the real state exists, and so memory probes see the real
shortage.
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
from asr_core.optim.sharding import Shard, explain_inseparable, require_separable
from asr_core.storage import state_dicts
from asr_core.system.oom import is_out_of_memory

Build = Callable[[], Optimizer | Sequence[Optimizer]]
REST = "(optimizers)"  # the key of the state that belongs to no parameter
_NOT_STATE = ("params", "param_names", "lr")


class CustomOptimizer:
    """A wrapper for a recipe's optimizers, which stores their state by parameter name.

    Args:
        model: The model whose parameters are trained.
        build: A function that returns an optimizer, or several that divide the parameters. It is
            called more than once.
        group: The ranks among which the state is sharded, or None to keep all of it.
    """

    def __init__(self, model: nn.Module, build: Build, group: Group | None = None) -> None:
        self._named = dict(model.named_parameters())
        self._frozen = permanently_frozen(model)
        self._device = next(model.parameters()).device
        self._reserved: dict[str, Tensor] = {}  # placeholders for state that is still to come
        self._adopt(build())
        self.gradients = Gradients(self._trained_params())
        self.shard = Shard(self.gradients.params, group)
        self._run_trial_step()
        if group:
            require_separable(lambda: _as_list(build()), self.gradients.params)
            self.gradients.zero()
        gc.collect()  # An optimizer with hooks refers to itself.
        self._adopt(build())
        self._drop_unneeded_state()
        self._reserve()

    @property
    def name(self) -> str:
        """The class names of the optimizers, joined by "+"."""
        return "+".join(type(part).__name__ for part in self.parts)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """The parameter groups of all the optimizers."""
        return [group for part in self.parts for group in part.param_groups]

    @property
    def reserved_bytes(self) -> int:
        """The memory that is reserved for state which does not exist yet."""
        return sum(each.nbytes for each in self._reserved.values())

    def step(self) -> None:
        """Free the memory that is reserved for this step's new state, and step each optimizer."""
        for name in list(self._reserved):
            if name == REST or self._named[name].grad is not None:
                del self._reserved[name]
        for part in self.parts:
            part.step()

    def state_dict(self) -> dict[str, Any]:
        """Return each parameter's state under its name, and all other state under `REST`.

        A group's options come from the recipe, so only those that steps have changed are stored.
        """
        by_name: dict[str, Any] = {}
        rest = []
        for part, initial in zip(self.parts, self._initial_options, strict=True):
            names = self._param_names(part)
            packed = dict(part.state_dict())
            state = dict(packed.pop("state"))
            by_name |= {name: state.pop(n) for n, name in enumerate(names) if n in state}
            changes = {}  # by the name of each group's first parameter
            for group, options in zip(packed.pop("param_groups"), initial, strict=True):
                changed = _changed_options(group, options)
                if group["params"] and changed:
                    changes[names[group["params"][0]]] = changed
            rest.append({"groups": changes, "state": state, "more": packed})
        return by_name | {REST: rest}

    def device_for(self, key: str) -> torch.device:
        """Return the device for the state tensor at path `key`. Counters often stay on the CPU."""
        return self._devices.get(key, self._device)

    def load_state_dict(self, read: Callable[[], dict[str, Any]]) -> None:
        """Restore the state that `read` returns. It is called once the reserved memory is free."""
        self._reserved = {}
        state = self._restore_strides(read())
        for part, rest in zip(self.parts, state[REST], strict=True):
            names = self._param_names(part)
            packed = part.state_dict()
            groups = packed["param_groups"] if _has_custom_format(part) else part.param_groups
            changes = dict(rest["groups"])
            for group, numbered in zip(groups, packed["param_groups"], strict=True):
                if group["params"]:
                    group.update(changes.pop(names[numbered["params"][0]], {}))
            if changes:
                raise ValueError(f"no group begins with {next(iter(changes))} any more")
            known = {n: state[name] for n, name in enumerate(names) if name in state}
            if _has_custom_format(part):
                part.load_state_dict(packed | rest["more"] | {"state": known | rest["state"]})
            else:  # torch's own loading would cast all state to the parameters' dtype.
                by_param = {self._named[names[n]]: entries for n, entries in known.items()}
                part.state.update(by_param | rest["state"])
        self._reserve()

    def _restore_strides(self, state: dict[str, Any]) -> dict[str, Any]:
        """Give loaded tensors, which are contiguous, the strides that the optimizer makes."""
        outline, tensors = state_dicts.split(state, f"The state of {self.name}")
        del state
        for key, (shape, strides) in self._layouts.items():
            if key in tensors and tensors[key].shape == shape:
                tensors[key] = tensors[key].new_empty_strided(shape, strides).copy_(tensors[key])
        laid_out: dict[str, Any] = state_dicts.join(outline, tensors.__getitem__)
        return laid_out

    def _adopt(self, built: Optimizer | Sequence[Optimizer]) -> None:
        self.parts = _as_list(built)
        if not self.parts or not all(isinstance(part, Optimizer) for part in self.parts):
            raise Refused("build_optimizer must return a torch optimizer, or a list of them.")
        self._initial_options = [
            [copy.deepcopy(_options(group)) for group in part.param_groups] for part in self.parts
        ]

    def _param_names(self, part: Optimizer) -> list[str]:
        names = {id(param): name for name, param in self._named.items()}
        try:
            return [names[id(param)] for group in part.param_groups for param in group["params"]]
        except KeyError:
            raise Refused(
                f"{type(part).__name__} has a parameter that is not the model's. Put all that is "
                "trained into the model."
            ) from None

    def _drop_unneeded_state(self) -> None:
        """Drop any state that the constructor made for frozen or other ranks' parameters."""
        for part in self.parts:
            for param in [*self.shard.remote, *self._frozen]:
                part.state.pop(param, None)

    def _run_trial_step(self) -> None:
        """Learn the state's layout from one step on noise. Undo it, and drop the optimizers."""
        local = set(self._named.values()) - self.shard.remote - self._frozen.keys()
        weights = {param: param.detach().to("cpu", copy=True) for param in local}
        self._drop_unneeded_state()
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
        if any(state.get(name) for name, x in self._named.items() if x in self.shard.remote):
            raise explain_inseparable(self.name, "keeps state for parameters that have no gradient")
        tensors = state_dicts.split(state, f"The state of {self.name}")[1]
        self._devices = {key: tensor.device for key, tensor in tensors.items()}
        self._layouts = {
            key: (tensor.shape, dense_strides(tensor))
            for key, tensor in tensors.items()
            if not tensor.is_contiguous()
        }
        self._sizes = self._bytes_by_name(state)
        # A resume compares these keys and shapes of the state with the checkpoint's.
        self.layout = {
            name: {str(key): list(getattr(x, "shape", ())) for key, x in entries.items()}
            for name, entries in state.items()
            if name != REST
        }
        for param, before in weights.items():
            param.detach().copy_(before)
        self.gradients.zero()
        self.parts = []

    def _trained_params(self) -> list[nn.Parameter]:
        names = [name for part in self.parts for name in self._param_names(part)]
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
        sizes = {}
        for name, entries in state.items():
            _, tensors = state_dicts.split(entries, name)
            sizes[name] = sum(x.nbytes for x in tensors.values() if x.device == self._device)
        return sizes

    def _reserve(self) -> None:
        present = self._bytes_by_name(self.state_dict())
        missing = {name: size - present.get(name, 0) for name, size in self._sizes.items()}
        self._reserved = {
            name: torch.zeros(size, dtype=torch.uint8, device=self._device)
            for name, size in missing.items()
            if size > 0
        }


def _as_list(built: Optimizer | Sequence[Optimizer]) -> list[Optimizer]:
    return list(built) if isinstance(built, Sequence) else [built]


def _has_custom_format(optimizer: Optimizer) -> bool:
    kind = type(optimizer)
    return (
        kind.state_dict != Optimizer.state_dict or kind.load_state_dict != Optimizer.load_state_dict
    )


def _options(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _NOT_STATE}


def _changed_options(group: dict[str, Any], initial: dict[str, Any]) -> dict[str, Any]:
    """Return what steps have written into a parameter group, such as a counter."""

    def has_changed(key: str, value: Any) -> bool:
        if key not in initial or isinstance(value, Tensor):
            return True
        is_plain = isinstance(value, int | float | str | list | tuple | dict)
        return is_plain and repr(value) != repr(initial[key])

    return {key: value for key, value in _options(group).items() if has_changed(key, value)}
