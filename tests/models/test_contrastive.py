import logging
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from asr_core.data.load.batch import Example, pack
from asr_core.layers import PretrainingConfig
from asr_core.layers.recompute import recomputing
from asr_core.losses import CodeUsage, ContrastiveConfig, contrastive_loss
from asr_core.losses.tally import Tally, compute_means
from asr_core.models.encoders.pretraining import codebook, contrastive
from asr_core.models.encoders.waveform import encode_together
from asr_core.seeds import derive_seed

CPU = torch.device("cpu")
SIZES = {"dim": 16, "heads": 2, "hidden_dim": 24, "layers": 4, "conv_channels": 8}
SIZES |= {"position_kernel": 8, "codes": 12, "final_dim": 8}


def small_model(**options):
    torch.manual_seed(0)
    return PretrainingConfig(**SIZES | {"dropout": 0} | options).build().double()


def examples():
    random = np.random.default_rng(0)
    sizes = {"a": 16_000, "b": 9001, "shortest": 1360, "c": 12_345}
    return [Example(name, random.normal(size=(size, 1)), []) for name, size in sizes.items()]


def outcome(model, pieces, usage, step=3):
    model.zero_grad()
    tally = Tally()
    for piece in pieces:
        loss = contrastive_loss(ContrastiveConfig(), 1, model, pack(piece).batch(CPU, step), usage)
        loss.total.backward()
        tally.add(loss)
    gradients = {name: x.grad.clone() for name, x in model.named_parameters() if x.grad is not None}
    return compute_means(tally.read().as_metrics()), gradients


@pytest.mark.parametrize("style", ["base", "large"])
@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_a_batch_cut_in_pieces_gives_the_same_gradient_and_metrics(style, as_on_a_gpu, monkeypatch):
    if as_on_a_gpu:
        monkeypatch.setattr("asr_core.models.encoders.backbone.encode_singly", encode_together)
    model = small_model(style=style)
    model.layer_drop = 0.8
    usage = CodeUsage(model)
    usage.mean = torch.rand(2, 12, dtype=torch.float64).softmax(-1)
    whole = outcome(model, [examples()], usage)
    with recomputing(True):
        singly = outcome(model, [[each] for each in reversed(examples())], usage)
    torch.testing.assert_close(singly, whole, rtol=1e-8, atol=1e-8)
    used = {name.split(".")[3] for name in whole[1] if ".layers." in name}
    assert 0 < len(used) < 4 and len(model.wav2vec2.encoder.layers) == 4
    assert outcome(model, [examples()], usage, step=4)[0]["loss"] != whole[0]["loss"]


def test_the_choice_of_a_code_passes_the_gradient_of_gumbels_softmax():
    model = small_model()
    x = torch.randn(5, 8, dtype=torch.float64, requires_grad=True)
    torch.manual_seed(1)
    theirs = model.project_q(model.quantizer(x[None])[0][0])
    torch.manual_seed(1)
    noise = -torch.empty(5, 2, 12).exponential_().log()
    ours = model.quantise(x, noise.double(), model.quantizer.temperature).vectors
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-5)
    gradients = [torch.autograd.grad(each.square().sum(), x)[0] for each in (ours, theirs)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)
    assert gradients[0].abs().max() > 1e-3


def test_the_noise_is_gumbels_and_validation_has_none_and_the_same_masks_at_each_step():
    model = small_model()
    config = ContrastiveConfig()
    draws = contrastive.draw(config, 1, model, pack(examples()).batch(CPU, 1))
    noise = torch.cat([row[: len(x)] for row, x in zip(draws.noise, draws.masked, strict=True)])
    assert (noise.mean(), noise.std()) == pytest.approx((np.euler_gamma, math.pi / 6**0.5), abs=0.1)
    # A run that 0.9.0 has begun must go on with the noise that it would have had.
    seeded = torch.Generator().manual_seed(derive_seed(1, 1, examples()[1].id, "noise"))
    uniform = torch.rand(len(draws.masked[1]), *model.codebook_shape, generator=seeded)
    assert draws.noise[1, : len(uniform)].equal(-(-uniform.log()).log())
    early, late = (
        contrastive.draw(config, 1, model.eval(), pack(examples()).batch(CPU, n)) for n in (1, 9)
    )
    torch.testing.assert_close(early, late)
    assert early.noise is None
    temperatures = [config.gumbel_temperature(n) for n in (1, 138_630, 300_000)]
    assert temperatures == pytest.approx([2, 1, 0.5], rel=1e-4)


@given(st.integers(4, 300), st.integers(2, 20), st.floats(0.01, 1), st.integers(0, 99))
def test_each_masked_frame_has_negatives_among_the_other_masked_ones(frames, span, share, seed):
    class Model:
        training = False
        output_lengths = staticmethod(lambda lengths: lengths)

    batch = pack([Example("a", np.zeros((frames, 1)), [])]).batch(CPU, 1)
    (masked,), (negatives,), *_ = contrastive.draw(
        ContrastiveConfig(share, span), seed, Model, batch
    )
    assert 2 <= len(masked) < frames and masked.max() < frames
    assert negatives.max() < len(masked) and (negatives != torch.arange(len(masked))[:, None]).all()


def test_the_default_masks_cover_49_per_cent():
    masked = contrastive._masked_frames(ContrastiveConfig(), 200_000, torch.Generator())
    assert len(masked) / 200_000 == pytest.approx(0.49, abs=0.005)


def test_the_diversitys_slope_is_the_true_one_at_the_usual_use_and_finite_at_an_unused_code():
    use = (30 * torch.randn(2, 12, dtype=torch.float64)).softmax(-1).mul(40)
    use[0, 0] = 0
    ours = codebook.diversity(use.requires_grad_(), 40, use / 40)
    true = 40 * (1 - codebook.perplexity(use / 40) / 24)
    torch.testing.assert_close(ours, true)
    torch.testing.assert_close(*(torch.autograd.grad(each, use) for each in (ours, true)))


def test_a_collapse_flatters_loss_and_accuracy_but_not_the_information_and_is_warned_of(caplog):
    model = small_model()
    usage = CodeUsage(model)
    healthy = outcome(model, [examples()], CodeUsage(model))[0]
    model.quantizer.weight_proj.bias.data[[0, 12]] = 1000
    collapsed = outcome(model, [examples()], usage)[0]
    assert (collapsed["contrastive_loss"], collapsed["accuracy"]) == (0, 1)
    assert collapsed["information"] == pytest.approx(0, abs=1e-9) and collapsed["codes_used"] == 2
    with caplog.at_level(logging.WARNING):
        for step, metrics in enumerate([healthy] * 5 + [collapsed] * 9):
            usage.update(metrics | {"step": step})
    (warning,) = caplog.messages
    assert "step 7: the codebook has collapsed" in warning and "loss.diversity_weight" in warning


def test_half_precision_and_digital_silence_give_a_finite_gradient():
    model = small_model().float()
    silence = Example("s", np.zeros((8000, 1), np.float32), [])
    with torch.autocast("cpu", torch.bfloat16):
        metrics, gradients = outcome(model, [[silence]], CodeUsage(model))
    assert math.isfinite(metrics["loss"]) and all(x.isfinite().all() for x in gradients.values())
