"""Each layer that takes a short cut, against the plain way to write it."""

import math

import pytest
import torch
from torch.nn import functional as F

from asr_core import layers


@pytest.mark.parametrize("time", [1, 2, 7])
@pytest.mark.parametrize("locality", [0.0, 0.5])
def test_attention_matches_its_formula(time, locality):
    torch.manual_seed(0)
    attention = layers.RelativeAttention(8, 2, locality=locality).double()
    x = torch.randn(1, time, 8, dtype=torch.float64)
    query, key, value = attention.query_key_value(x[0]).view(time, 3, 2, 4).unbind(1)
    scores = torch.zeros(2, time, time, dtype=torch.float64)
    for i in range(time):
        for j in range(time):
            angles = [(i - j) / 10_000 ** (n / 8) for n in range(0, 8, 2)]
            code = x.new_tensor([f(angle) for angle in angles for f in (math.sin, math.cos)])
            content = ((query[i] + attention.content_bias) * key[j]).sum(-1)
            position = (query[i] + attention.position_bias) * attention.position(code).view(2, 4)
            penalty = locality * abs(i - j) * x.new_tensor([1, 0.5])
            scores[:, i, j] = (content + position.sum(-1)) / 2 - penalty
    expected = attention.project(
        (scores.softmax(-1) @ value.transpose(0, 1)).transpose(0, 1).flatten(1)
    )
    padding = torch.zeros(1, time, dtype=torch.bool)
    torch.testing.assert_close(attention(x, layers.relative_positions(x), padding)[0], expected)


def test_the_convolution_module_matches_conv1d():
    module = layers.ConvolutionModule(6, 5, norm=True)
    x = torch.randn(2, 9, 6)
    convolved = module.depthwise(F.glu(module.expand(x)).transpose(1, 2)).transpose(1, 2)
    expected = module.project(F.silu(module.norm(convolved)))
    torch.testing.assert_close(module(x, torch.zeros(2, 9, dtype=torch.bool)), expected)


@pytest.mark.parametrize("time", range(7, 20))
def test_subsampling_gives_the_lengths_that_it_states(time):
    frames = layers.ConvSubsampling(80, 2, 4)(torch.randn(1, time, 80)).size(1)
    assert frames == layers.ConvSubsampling.output_lengths(torch.tensor(time))


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
def test_dropout_drops_its_share_in_every_lane_and_keeps_the_mean(rate):
    torch.manual_seed(0)
    dropout = layers.Dropout(rate)
    x = torch.ones(200_000, 4)
    y = dropout(x)
    assert (y == 0).double().mean(0).tolist() == pytest.approx([rate] * 4, abs=0.004)
    assert y.unique().tolist() == pytest.approx([0, 1 / (1 - rate)], rel=1e-3)
    assert dropout.eval()(x).equal(x)


def with_gradients(module, function, x):
    y = function(x.requires_grad_())
    weights = torch.linspace(-1, 1, y.numel(), dtype=y.dtype).view(y.shape)
    return y, torch.autograd.grad((y * weights).sum(), [x, *module.parameters()])


@pytest.mark.parametrize("locality", [0.0, 0.5])
@pytest.mark.parametrize("lengths", [[300], [129, 128, 1, 0, 77]])
def test_attention_in_blocks_matches_attention_at_once(monkeypatch, lengths, locality):
    torch.manual_seed(0)
    attention = layers.RelativeAttention(8, 2, locality=locality).double()
    x = torch.randn(len(lengths), lengths[0], 8, dtype=torch.float64)
    padding = layers.padding_mask(torch.tensor(lengths), x)

    def attend(x):
        return attention(x, layers.relative_positions(x), padding)[~padding]

    with monkeypatch.context() as patch:
        patch.delattr(F, "scaled_dot_product_attention")
        ours = with_gradients(attention, attend, x)
    monkeypatch.setattr("asr_core.layers.attention.BLOCK", 1000)
    torch.testing.assert_close(ours, with_gradients(attention, attend, x), atol=1e-10, rtol=0)


@pytest.mark.parametrize("time", [1, 9, 40])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_long_depthwise_kernel_has_the_gradients_of_conv1d(time, dtype):
    module = layers.ConvolutionModule(6, 31).to(dtype)
    x = torch.randn(3, time, 6, dtype=dtype)
    torch.testing.assert_close(
        with_gradients(module.depthwise, module._convolve, x),
        with_gradients(module.depthwise, lambda x: module.depthwise(x.mT).mT, x),
    )


@pytest.mark.parametrize(("time", "bins"), [(7, 7), (30, 80), (333, 43)])
def test_subsampling_as_products_matches_the_convolutions(time, bins):
    module = layers.ConvSubsampling(bins, 128, 4).double()
    x = torch.randn(3, time, bins, dtype=torch.float64)

    def plain(x):
        hidden = module.second(module.first(x[:, None]).relu()).relu()
        return module.project(hidden.transpose(1, 2).flatten(2))

    ours = with_gradients(module, module, x)
    torch.testing.assert_close(ours, with_gradients(module, plain, x), atol=1e-10, rtol=0)


def test_dropout_passes_the_gradient_through_its_own_mask():
    x = torch.randn(1000, requires_grad=True)
    y = layers.Dropout(0.3)(x)
    y.backward(2 * x.detach())
    torch.testing.assert_close(x.grad, 2 * y.detach())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_short_cuts_work_in_mixed_precision(dtype):
    torch.manual_seed(0)
    subsampling = layers.ConvSubsampling(8, 128, 8)
    attention = layers.RelativeAttention(8, 2)
    convolution = layers.ConvolutionModule(8, 31)
    features = torch.randn(1, 600, 8)

    def encode(features):
        x = subsampling(features)
        padding = torch.zeros(x.shape[:2], dtype=torch.bool)
        return convolution(x + attention(x, layers.relative_positions(x), padding), padding).float()

    narrow = with_gradients(subsampling, torch.autocast("cpu", dtype)(encode), features)
    torch.testing.assert_close(narrow[0], encode(features), atol=0.02, rtol=0)
    assert all(gradient.isfinite().all() for gradient in narrow[1])


@pytest.mark.parametrize("dim", [8, 16, 32])
@pytest.mark.parametrize("autocast", [True, False])
def test_a_cpu_never_convolves_depthwise_in_bf16(monkeypatch, dim, autocast):
    """On a CPU with AVX-512 BF16 that would not end. This fails on any other as well."""
    conv2d = F.conv2d
    seen = []

    def watched(image, *arguments, **options):
        assert image.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        seen.append(image.shape)
        return conv2d(image, *arguments, **options)

    torch.manual_seed(0)
    module = layers.ConvolutionModule(dim, 31)
    x = torch.randn(1, 149, dim)
    padding = torch.zeros(1, 149, dtype=torch.bool)
    expected = module(x, padding)
    monkeypatch.setattr(F, "conv2d", watched)
    if not autocast:
        module = module.bfloat16()
        x = x.bfloat16()
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        y, _ = with_gradients(module, lambda x: module(x, padding), x)
    assert seen and y.dtype == torch.bfloat16
    torch.testing.assert_close(y.float(), expected, atol=0.02, rtol=0)
