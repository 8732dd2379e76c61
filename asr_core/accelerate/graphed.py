"""A differentiable function as two graphs, one for its forward pass and one for its backward."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from asr_core.accelerate.graphs import make_recorder

Function = Callable[[dict[str, Tensor], list[Tensor]], list[Tensor]]  # It takes weights and inputs.


class GraphedFunction:
    """A function that is captured once and replayed, like `torch.cuda.make_graphed_callables`.

    Its backward pass adds to the parameters' `.grad`, which must exist and stay where it is.

    Args:
        function: The function, which takes the weights by name and the inputs.
        module: The owner of the weights.
        examples: Inputs of the shapes and dtypes that every call will have.
        before_backward: Called during the warm-up, before each backward pass.
    """

    def __init__(
        self,
        function: Function,
        module: nn.Module,
        examples: Sequence[Tensor],
        before_backward: Callable[[], None],
    ) -> None:
        params = dict(module.named_parameters())
        device = examples[0].device
        # Autograd may have tied the parameters to another stream, so aliases take their place.
        aliases = {name: nn.Parameter(x.detach(), x.requires_grad) for name, x in params.items()}
        weights: dict[str, Tensor] = dict(aliases)
        self.inputs = [x.detach().clone().requires_grad_(x.requires_grad) for x in examples]
        trained: dict[Tensor, Any] = {
            aliases[name]: param.grad for name, param in params.items() if param.requires_grad
        }
        # A bumped version marks a gradient as touched. Adding through `data` bumps none, so that
        # `_Replay.backward` can mark only those that an output's gradient reaches.
        accumulators = {alias: total.data for alias, total in trained.items()}
        leaves = [*(x for x in self.inputs if x.requires_grad), *trained]
        outputs: list[Tensor] = []

        def forward() -> list[Tensor]:
            outputs[:] = function(weights, self.inputs)
            return outputs

        def gradients(d_outputs: Sequence[Tensor]) -> Sequence[Tensor | None]:
            pairs = [pair for pair in zip(outputs, d_outputs, strict=True) if pair[0].requires_grad]
            outputs.clear()
            if not pairs:
                return [None] * len(leaves)
            roots, root_gradients = zip(*pairs, strict=True)
            with torch.autocast(device.type, enabled=False):
                return torch.autograd.grad(roots, leaves, root_gradients, allow_unused=True)

        def forward_and_backward() -> None:
            d_outputs = [torch.zeros_like(each) for each in forward()]
            before_backward()
            gradients(d_outputs)

        def backward() -> list[Tensor]:
            by_leaf: dict[Tensor, Any] = dict(zip(leaves, gradients(self.d_outputs), strict=True))
            with_gradient = [x for x in trained if by_leaf[x] is not None]
            if with_gradient:
                torch._foreach_add_(
                    [accumulators[x] for x in with_gradient],
                    [by_leaf[x].contiguous() for x in with_gradient],
                )
            return [x.new_zeros(()) if by_leaf.get(x) is None else by_leaf[x] for x in self.inputs]

        recorder = make_recorder(device)
        recorder.warm_up(forward_and_backward)
        self.forward = recorder.capture(forward)
        self.reached_gradients = [
            [trained[x] for x in _find_leaves(y) if x in trained] for y in outputs
        ]
        self.is_differentiable = [each.requires_grad for each in outputs]
        self.d_outputs = [torch.zeros_like(each) for each in outputs]
        self.backward = recorder.capture(backward)  # This run adds only zeros.

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Replay the function on `inputs`. The results are valid until the next call."""
        return _Replay.apply(self, torch.empty(0, requires_grad=True), *inputs)


class _Replay(torch.autograd.Function):
    """The autograd node of a replay.

    Its first tensor stands for the parameters, so that autograd calls `backward` even if no input
    needs a gradient.
    """

    @staticmethod
    def forward(
        ctx: Any, graphed: GraphedFunction, _: Tensor, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.graphed = graphed
        ctx.set_materialize_grads(False)
        for static, given in zip(graphed.inputs, inputs, strict=True):
            static.data.copy_(given)
        outputs = tuple(each.detach() for each in graphed.forward())
        pairs = zip(outputs, graphed.is_differentiable, strict=True)
        ctx.mark_non_differentiable(*(each for each, has_gradient in pairs if not has_gradient))
        return outputs

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        graphed: GraphedFunction = ctx.graphed
        for static, given, reached in zip(
            graphed.d_outputs, d_outputs, graphed.reached_gradients, strict=True
        ):
            if given is None:
                static.zero_()
            else:
                static.copy_(given)
                torch.autograd.graph.increment_version(reached)
        d_inputs = zip(graphed.backward(), ctx.needs_input_grad[2:], strict=True)
        return None, None, *(x if is_needed and x.dim() else None for x, is_needed in d_inputs)


def _find_leaves(output: Tensor) -> list[Tensor]:
    """Return the leaf tensors that the gradient of `output` reaches."""
    seen = set()
    pending = [output.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [each for each, _ in node.next_functions]
    return [node.variable for node in seen if hasattr(node, "variable")]
