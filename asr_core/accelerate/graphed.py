"""A differentiable function as two recordings, one forwards and one backwards."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from asr_core.accelerate.graphs import recorder_for

Function = Callable[[dict[str, Tensor], list[Tensor]], list[Tensor]]  # of weights and inputs


class Graphed:
    """Its backward pass adds to the parameters' `.grad`, which must exist and stay where it is."""

    def __init__(
        self,
        function: Function,
        module: nn.Module,
        examples: Sequence[Tensor],
        before_backward: Callable[[], None],
    ) -> None:
        params, device = dict(module.named_parameters()), examples[0].device
        # Twins that share the memory: autograd may have tied the real ones to another stream.
        twins = {name: nn.Parameter(x.detach(), x.requires_grad) for name, x in params.items()}
        weights: dict[str, Tensor] = dict(twins)
        self.inputs = [x.detach().clone().requires_grad_(x.requires_grad) for x in examples]
        trained: dict[Tensor, Any] = {
            twins[name]: param.grad for name, param in params.items() if param.requires_grad
        }
        # Through `data`, so that only what an output's gradient reaches counts as touched.
        sums = {twin: total.data for twin, total in trained.items()}
        leaves = [*(x for x in self.inputs if x.requires_grad), *trained]
        outputs: list[Tensor] = []

        def forward() -> list[Tensor]:
            outputs[:] = function(weights, self.inputs)
            return outputs

        def gradients(above: Sequence[Tensor]) -> Sequence[Tensor | None]:
            pairs = [pair for pair in zip(outputs, above, strict=True) if pair[0].requires_grad]
            outputs.clear()
            if not pairs:
                return [None] * len(leaves)
            tops, slopes = zip(*pairs, strict=True)
            with torch.autocast(device.type, enabled=False):
                return torch.autograd.grad(tops, leaves, slopes, allow_unused=True)

        def both() -> None:
            above = [torch.zeros_like(each) for each in forward()]
            before_backward()
            gradients(above)

        def backward() -> list[Tensor]:
            found: dict[Tensor, Any] = dict(zip(leaves, gradients(self.above), strict=True))
            if had := [x for x in trained if found[x] is not None]:
                torch._foreach_add_([sums[x] for x in had], [found[x].contiguous() for x in had])
            return [x.new_zeros(()) if found.get(x) is None else found[x] for x in self.inputs]

        recorder = recorder_for(device)
        recorder.rehearse(both)
        self.forward = recorder.record(forward)
        self.reached = [[trained[x] for x in _leaves_of(y) if x in trained] for y in outputs]
        self.is_differentiable = [each.requires_grad for each in outputs]
        self.above = [torch.zeros_like(each) for each in outputs]
        self.backward = recorder.record(backward)  # which adds zeros this time

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """The results hold until the next call."""
        return _Replay.apply(self, torch.empty(0, requires_grad=True), *inputs)


class _Replay(torch.autograd.Function):
    """Its first tensor stands for the parameters, so that autograd comes back here."""

    @staticmethod
    def forward(ctx: Any, graphed: Graphed, _: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.graphed = graphed
        ctx.set_materialize_grads(False)
        for fixed, given in zip(graphed.inputs, inputs, strict=True):
            fixed.data.copy_(given)
        outputs = tuple(each.detach() for each in graphed.forward())
        pairs = zip(outputs, graphed.is_differentiable, strict=True)
        ctx.mark_non_differentiable(*(each for each, has_gradient in pairs if not has_gradient))
        return outputs

    @staticmethod
    def backward(ctx: Any, *above: Tensor | None) -> tuple[Tensor | None, ...]:
        graphed: Graphed = ctx.graphed
        for fixed, given, reached in zip(graphed.above, above, graphed.reached, strict=True):
            if given is None:
                fixed.zero_()
            else:
                fixed.copy_(given)
                torch.autograd.graph.increment_version(reached)
        found = zip(graphed.backward(), ctx.needs_input_grad[2:], strict=True)
        return None, None, *(x if is_needed and x.dim() else None for x, is_needed in found)


def _leaves_of(output: Tensor) -> list[Tensor]:
    seen, pending = set(), [output.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [each for each, _ in node.next_functions]
    return [node.variable for node in seen if hasattr(node, "variable")]
