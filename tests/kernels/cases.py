"""Each kernel with ragged inputs, beside the plain function that it must equal."""

import gc
import json
import re
import sys
from functools import partial
from unittest import mock

import numpy as np
import torch

from asr_core.kernels import (
    attention,
    ctc,
    depthwise,
    first_layer,
    masks,
    moments,
    spans,
    transducer,
)
from asr_core.losses.pruned import Grid, select_band

FRAMES = [70, 1, 33, 64]
TOKENS = [5, 66, 1, 9]


def spans_of(lengths, device):
    lengths = np.array(lengths)
    rows = (lengths.sum() + len(lengths)) // 64 * 64 + 64
    arrays = spans.build_arrays(lengths + 1, lengths, rows, len(lengths) + 1)
    return spans.Spans(*(torch.from_numpy(each).to(device) for each in arrays))


def attention_case(kind, device, dtype, *, heads=2, size=24, frames=FRAMES, longest=128):
    keys = spans_of(frames, device)
    queries = spans_of(TOKENS[: len(frames)], device) if kind == "cross" else keys
    pattern = attention.Pattern(queries, keys, heads, longest, kind == "causal")
    dim = heads * size
    # Keys and values are parts of one matrix, as in a model.
    inputs = [torch.randn(len(queries.owner), dim), torch.randn(len(keys.owner), 2 * dim)]
    if kind in ("relative", "local"):
        inputs.append(torch.randn(2 * longest, dim))
        pattern = pattern._replace(locality=0.3 * (kind == "local"))
    inputs = [each.to(device, dtype) for each in inputs]
    if kind in ("relative", "local"):
        inputs += list(torch.randn(2, heads, size, device=device))
    else:
        draw = partial(torch.randint, -(2**31), 2**31, dtype=torch.int32, device=device)
        cut = torch.tensor(masks.threshold_for(0.2), dtype=torch.int32, device=device)
        pattern = pattern._replace(
            dropout=masks.Mask(draw(queries.owner.shape), draw((longest,)), cut)
        )

    def run(function, query, key_value, *more):
        relative = attention.Relative(*more) if more else None
        return function(query, *key_value.chunk(2, 1), pattern, relative)

    return partial(run, attention.attention), partial(run, attention.plain_attention), inputs


def depthwise_case(device, dtype, *, kernel=7, channels=24, frames=FRAMES):
    layout = spans_of(frames, device)
    x = torch.randn(len(layout.owner), channels).to(device, dtype)
    both = (
        partial(each, spans=layout) for each in (depthwise.depthwise, depthwise.plain_depthwise)
    )
    return *both, [x, torch.randn(kernel, channels, device=device)]


def first_layer_case(device, dtype, *, channels=20, rows=150):
    patches = torch.randn(rows, first_layer.PATCH).to(device, dtype)
    weight = torch.randn(first_layer.PATCH, channels).to(dtype).to(device, torch.float32)

    def plain(weight):
        return first_layer.plain_first_layer(patches.to(weight), weight)

    return partial(first_layer.first_layer, patches), plain, [weight]


def ctc_case(device, dtype, *, classes=6, frames=(30, 1, 3, 9), counts=(18, 1, 0, 4), most=16):
    """Few classes, so that tokens repeat. The tokens' padding is not blank."""
    layout = spans_of(frames, device)
    counts = torch.tensor(counts)
    tokens = torch.randint(1, classes, (len(counts), int(counts.max())), device=device)
    given = {"spans": layout, "tokens": tokens, "counts": counts}
    logits = torch.randn(len(layout.owner), classes).to(device, dtype)
    return partial(ctc.ctc, **given, max_tokens=most), partial(ctc.plain_ctc, **given), [logits]


def transducer_case(
    device, dtype, *, frames=(9, 1, 3, 5), counts=(6, 2, 0, 7), width=None, modified=False
):
    """With a `width`, paths keep to a band."""
    counts = torch.tensor(counts)
    lengths = torch.tensor(frames)
    tokens = torch.ones(len(counts), int(counts.max()), dtype=torch.int64, device=device)
    grid = Grid.from_tokens(tokens, counts, lengths, max(frames), modified=modified)
    inputs = list(torch.randn(2, *grid.inside.shape).to(device, dtype) - 2)
    inside = grid.inside

    def plain(*arcs):
        return grid.sum_paths(transducer.Arcs(*arcs), inside)

    if width:
        band = select_band(plain(*inputs)[1], grid, width).mT
        inside = inside & torch.zeros_like(inside).scatter(1, band, True)

    def totals(*arcs):  # In float64 it takes the plain function.
        return plain(*arcs)[0]

    return totals, totals, inputs


def moments_case(device, dtype):
    def run(function, *tensors):
        x = moments.Moments(*(each.detach().clone() for each in tensors))
        function(x, torch.tensor(1.3, dtype=torch.float64, device=device), [0.9, 0.98], 1e-2)
        return torch.stack(x)

    inputs = list(torch.rand(4, 3, 500, device=device, dtype=dtype))
    return partial(run, moments.advance_), partial(run, moments.plain_advance_), inputs


CASES = {kind: partial(attention_case, kind) for kind in ("relative", "local", "causal", "cross")}
CASES |= {"depthwise": depthwise_case, "first_layer": first_layer_case, "ctc": ctc_case}
CASES |= {"moments": moments_case, "transducer": transducer_case}


def results(function, inputs):
    """The value, and the gradient of each input."""
    inputs = [each.clone().requires_grad_() for each in inputs]
    if not (value := function(*inputs)).requires_grad:
        return [value]
    above = torch.randn(value.shape, generator=torch.Generator().manual_seed(0)).half()
    return [value.detach(), *torch.autograd.grad(value, inputs, above.to(value))]


def gaps(name, device, dtype, **sizes):
    """Relative to the plain function in float64."""
    torch.manual_seed(0)
    kernel, plain, inputs = CASES[name](device, dtype, **sizes)
    # The transducer warns where it takes the plain function, which would be compared with itself.
    with mock.patch.object(transducer.log, "warning", side_effect=AssertionError):
        actual = results(kernel, inputs)
    pairs = zip(actual, results(plain, [x.double() for x in inputs]), strict=True)
    found = [(ours - exact).norm() / exact.norm() for ours, exact in pairs]
    return torch.stack(found).nan_to_num(1.0).tolist()


def compiled(cases, capability):
    """Compile each kernel of `cases` for a GPU of that `capability`, and launch none."""
    import triton
    from triton.backends.compiler import GPUTarget

    class Driver:
        def get_current_target(self):
            return GPUTarget("cuda", capability, 32)

        def get_current_device(self):
            return capability

        def get_current_stream(self, device):
            return 0

    def only_compile(kernel, *arguments, **options):
        built = run(kernel, *arguments, **options | {"warmup": True})
        has_atomics = bool(re.search(r"\b(atom|red)\.", built.asm["ptx"]))
        found.append([kernel.__name__, built.metadata.shared, has_atomics])

    found = []
    run = triton.JITFunction.run
    triton.JITFunction.run = only_compile
    triton.runtime.driver.set_active(Driver())
    for module in (attention, ctc, depthwise, first_layer, moments, transducer):
        module.takes_kernels = lambda x: True
    for name, dtype, sizes in cases:
        kernel, _, inputs = CASES[name]("cpu", getattr(torch, dtype), **sizes)
        results(kernel, inputs)
    return found


def interpreted(cases):
    return [gaps(name, "cpu", getattr(torch, dtype), **sizes) for name, dtype, sizes in cases]


if __name__ == "__main__":  # Triton decides at its import whether it interprets
    gc.freeze()  # Each collection of garbage would otherwise search all of torch.
    print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))
