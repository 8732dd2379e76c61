"""What holds for any Zipformer, on small ones with random weights."""

import math
from dataclasses import replace

import pytest
import torch
from torch.nn import functional as F

from asr_core.errors import Refused
from asr_core.features.config import FeatureConfig
from asr_core.features.extractor import build_extractor
from asr_core.layers import Chunks, portable
from asr_core.layers.recompute import recomputing
from asr_core.models.heads.streaming import EncoderStream
from asr_core.models.signature import compute_signature, differing_parts
from asr_core.models.zipformer import parts, shaping
from asr_core.models.zipformer.config import Architecture, ZipformerConfig
from asr_core.models.zipformer.draws import Draws
from asr_core.models.zipformer.model import Options, Zipformer
from tests.models.zipformer.support import TOKENS, noise, small_zipformer


def build(sizes, *, ctc, joiner_dim, tokens=500):
    architecture = Architecture(
        sizes.stacks(), sizes.front_end_channels, False, ctc, joiner_dim, joiner_dim, 2
    )
    return Zipformer(architecture, Options([], []), 80, tokens)


@pytest.mark.parametrize(
    ("size", "as_transducer", "with_ctc"),
    [("S", 23_285_615, 22_118_279), ("M", 65_549_011, 64_250_603), ("L", 148_439_574, 147_010_094)],
)
def test_the_three_sizes_have_icefalls_parameters_but_for_its_dead_ones(
    size, as_transducer, with_ctc
):
    sizes = ZipformerConfig(size)
    with torch.device("meta"):
        model = build(sizes, ctc=True, joiner_dim=512)
    whole, ctc, transducer = (
        sum(param.numel() for param in part.parameters())
        for part in (model, model.ctc_output, model.transducer)
    )
    dead = sum(stack.layers * stack.dim for stack in sizes.stacks())
    assert (whole - ctc + dead, whole - transducer + dead) == (as_transducer, with_ctc)


def run_and_differentiate(model, features, lengths):
    """Return each utterance's output, and the gradient of a loss that is a sum over them."""
    model.zero_grad()
    encoding = model(features, lengths)
    outputs = [encoding.log_probs[row, :n] for row, n in enumerate(encoding.lengths)]
    tokens = torch.tensor([[3 + n % 5, 4, 9 * (n % 2)] for n in lengths.tolist()])
    decoded = model.transducer.decoder(model.transducer.decoder.contexts(tokens))
    is_token = F.pad(tokens, (1, 0), value=1)[:, :, None] > 0
    (sum(x[:, 3].sum() for x in outputs) + (decoded * is_token).square().sum()).backward()
    gradients = [torch.zeros_like(x) if x.grad is None else x.grad for x in model.parameters()]
    return outputs, torch.cat([x.flatten() for x in gradients])


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("always", [False, True])
def test_with_all_randomness_and_shaping_a_batch_gives_what_its_utterances_give_alone(
    causal, always, monkeypatch
):
    if always:
        monkeypatch.setattr(Draws, "happens", lambda *_: True)
    model = small_zipformer(causal, dropout=0.1, warmup_steps=2).double().train()
    for step, lengths in enumerate([(61, 9, 34), (22, 47)], 1 + 2 * always):
        model.set_step(step)
        features, lengths = noise(*lengths, seed=step)
        features = features.double()
        with recomputing(step % 2 == 1):
            outputs, gradient = run_and_differentiate(model, features, lengths)
        for row, output in enumerate(outputs):
            alone = features[row : row + 1, : lengths[row]], lengths[row : row + 1]
            (expected,), share = run_and_differentiate(model, *alone)
            torch.testing.assert_close(output, expected)
            gradient -= share
        assert gradient.norm() < 1e-9 * share.norm()


def test_randomness_follows_the_seed_the_step_and_the_utterance_and_no_generator():
    model = small_zipformer(dropout=0.1, warmup_steps=50).train()
    features, lengths = noise(40)

    def output(model, step):
        model.set_step(step)
        return model(features, lengths).hidden

    before = torch.get_rng_state()
    assert output(model, 5).equal(output(model, 5)) and torch.get_rng_state().equal(before)
    assert not output(model, 5).allclose(output(model, 6))
    other = small_zipformer(dropout=0.1, warmup_steps=50, seed=1).train()
    other.load_state_dict(model.state_dict())
    assert not output(model, 5).allclose(output(other, 5))
    still = small_zipformer(warmup_steps=50)
    torch.testing.assert_close(output(still, 5), output(still.train(), 5))


def kept(features, lengths):
    draws = Draws(0, 1, 0, 1.0)
    draws.start_dropping(0.1, features, lengths)
    return draws.keep("module", 0.5, 64)[:, 0]


def test_rounding_in_the_features_changes_no_draw_and_other_masks_do():
    features, lengths = noise(*range(300, 340))
    masked = features.clone()
    masked[:, 100:130] = 1e-9  # SpecAugment fills in the mean, which normalising has made about 0.
    rounded = masked * (1 + 1e-7 * noise(*lengths.tolist(), seed=1)[0])
    rounded[:, 100:130] = -3e-9
    assert kept(rounded, lengths).equal(kept(masked, lengths))
    assert len(torch.cat([kept(features, lengths), kept(masked, lengths)]).unique(dim=0)) == 80


def test_draws_have_their_rates_and_follow_their_schedules():
    draws = Draws(0, 1, 2000, 1.0)
    features, lengths = noise(*[12] * 400)
    assert draws.keep("any", 0.5) is None and not draws.skips("any", 1.0)
    draws.start_dropping(0.1, features, lengths)
    for width in (50, 5000):
        keep = draws.keep("module", {0: 0.5, 4000: 0.1}, width)[:, 0].float()
        assert keep.mean() == pytest.approx(0.7, abs=0.01)
        assert keep.mean(0).std() < 0.03 and keep.mean(1).std() < 0.08
    factors = draws.channel_dropout("hidden", features)
    assert (factors == 0).float().mean() == pytest.approx(0.28, abs=0.01)
    assert factors.mean() == pytest.approx(1, abs=0.02)
    assert (draws.drop_elements("ctc", features) == 0).float().mean() == pytest.approx(
        0.1, abs=0.01
    )
    assert sum(draws.happens(str(n), 0.25) for n in range(1000)) == pytest.approx(250, abs=40)


def test_shaping_changes_the_gradient_alone_and_scales_with_the_loss(monkeypatch):
    model = small_zipformer(warmup_steps=2).train()
    model.encoder.stacks[0].layers[0].weights.expand.weight.data *= 4  # for scores above 25
    model.set_step(1)
    results = {}
    for acts, scale in ((False, 1), (True, 1), (True, 64)):
        monkeypatch.setattr(Draws, "happens", lambda *_, acts=acts: acts)
        model.fp16_loss_scale = scale
        model.zero_grad()
        output = model(*noise(50)).log_probs
        (1e-4 * scale * output[..., 3].sum()).backward()
        results[acts, scale] = output, model.front_end.first.weight.grad / scale
    plain, shaped, scaled = results.values()
    assert plain[0].equal(shaped[0]) and (plain[1] - shaped[1]).norm() > 0.5 * plain[1].norm()
    torch.testing.assert_close(scaled[1], shaped[1])


def test_whitening_is_the_same_through_either_gram_matrix():
    x, gradient = torch.randn(2, 1, 6, 16, dtype=torch.float64).cumsum(3)
    options = {"limit": 2.0, "scale": 0.1, "groups": 2}
    valid = torch.ones(1, 6, 1, dtype=torch.float64)
    short = shaping.whiten(x, valid, gradient, **options)
    padded = shaping.whiten(*(F.pad(y, (0, 0, 0, 20)) for y in (x, valid, gradient)), **options)
    torch.testing.assert_close(padded[:, :6], short)
    assert (short - gradient).norm() == pytest.approx(0.1 * gradient.norm())


def test_a_scale_out_of_its_range_gets_a_gradient_that_leads_back(monkeypatch):
    monkeypatch.setattr(Draws, "happens", lambda *_: True)
    model = small_zipformer()
    bypass = model.encoder.stacks[1].bypass.scale
    norm = model.front_end.norm.scale
    bypass.data[:4] = torch.tensor([0.1, 0.1, 0.5, 1.2])
    norm.data.fill_(2.0)
    bypass.grad = torch.tensor([1.0, -2.0, 3.0, -4.0] * 4)
    norm.grad = torch.tensor(-5.0)
    model.adjust_gradients()
    assert bypass.grad[:4].tolist() == [-1, -2, 3, 4] and norm.grad == 5


def test_the_activation_and_its_fused_linear_layer_have_autograds_gradients():
    x = (30 * torch.randn(2, 3, 4, dtype=torch.float64)).requires_grad_()
    linear = torch.nn.Linear(4, 5).double()
    factors = torch.rand(2, 1, 4, dtype=torch.float64)
    plain = F.softplus(x - 4) - 0.08 * x - 0.035
    torch.testing.assert_close(parts.SWOOSH_L(x), plain)
    fused = parts.SWOOSH_L.then(linear, x, factors) + linear(parts.SWOOSH_L(x))
    found, wanted = (
        torch.autograd.grad(y.sin().sum(), [x, *linear.parameters()])
        for y in (fused, linear(plain * factors) + linear(plain))
    )
    torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize("chunks", [Chunks(4, 8), Chunks(8, 4), Chunks(4, 10)])
@torch.no_grad()
def test_a_stream_equals_the_masked_pass_wherever_it_ends(chunks):
    model = small_zipformer(causal=True, factors=(1, 4, 2))
    model.chunking.decode_chunks = chunks
    stride = 4 * chunks.size
    for time in (8, 9, 20, stride + 8, stride + 9, stride + 12, stride + 13, 3 * stride + 16):
        features, lengths = noise(time)
        whole = model(features, lengths)
        stream = EncoderStream(model, chunks)
        pieces = stream(features[0, :11], False) + stream(features[0, 11:], True)
        found = torch.cat([whole.log_probs[:, :0], *(each.log_probs for each in pieces)], 1)
        torch.testing.assert_close(found, whole.log_probs[:, : whole.lengths], rtol=0, atol=1e-4)


@pytest.mark.parametrize("causal", [False, True])
@torch.no_grad()
def test_the_exportable_form_gives_the_same(causal):
    model = small_zipformer(causal)
    for inputs in (noise(5), noise(77, 30)):
        with portable.enabled():
            found = model(*inputs)
        torch.testing.assert_close(found, model(*inputs), rtol=0, atol=1e-4)


def test_the_signature_of_a_deep_model_outlasts_rounding_and_shows_other_heads():
    sizes = ZipformerConfig("L", encoder_dim=[48], feedforward_dim=[8], front_end_channels=[2] * 3)
    extractor = build_extractor(FeatureConfig())
    model = build(sizes, ctc=True, joiner_dim=8, tokens=TOKENS)
    signature = compute_signature(model, extractor)
    assert {"encoder", "CTC output", "transducer"} <= signature.keys()
    for name, exact in compute_signature(model.double(), extractor).items():
        assert math.dist(signature[name], exact) < 2e-5 * math.hypot(*exact)
    halved = replace(sizes, num_heads=[2, 2, 2, 4, 2, 2], query_head_dim=64)
    halved = replace(halved, value_head_dim=24, pos_head_dim=8)
    other = compute_signature(build(halved, ctc=True, joiner_dim=8, tokens=TOKENS), extractor)
    assert "encoder" in differing_parts(signature, other)


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"size": "XL"}, "size"),
        ({"encoder_dim": [64, 64]}, "encoder_dim"),
        ({"downsampling_factor": [1, 2]}, "num_encoder_layers"),
        ({"num_heads": [0]}, "num_heads"),
        ({"cnn_module_kernel": [4]}, "cnn_module_kernel"),
        ({"pos_dim": 7}, "pos_dim"),
        ({"front_end_channels": [8, 32]}, "front_end_channels"),
    ],
)
def test_an_impossible_size_is_refused_by_its_key(settings, key):
    with pytest.raises(Refused, match=f"model.zipformer.{key}="):
        ZipformerConfig(**settings)


def test_a_chunk_must_hold_whole_frames_of_each_stack():
    with pytest.raises(Refused, match=r"model.chunk_ms=.*multiples of 120"):
        small_zipformer(causal=True, factors=(1, 3))
