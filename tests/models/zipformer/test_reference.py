"""Against values that icefall has computed. Their folder's README gives the tolerances."""

import pytest
import torch
from safetensors.torch import load_file

from asr_core.inference import Recognizer
from asr_core.layers import Chunks
from asr_core.losses import ctc_loss
from asr_core.models.heads.streaming import EncoderStream
from asr_core.models.loading import load_model
from asr_core.models.zipformer import shaping
from asr_core.models.zipformer.attention import position_codes
from asr_core.models.zipformer.draws import Draws
from asr_core.models.zipformer.icefall import IcefallFile
from asr_core.models.zipformer.icefall_names import our_name
from asr_core.models.zipformer.model import Options, Zipformer
from asr_core.optim import ScaledAdam
from asr_core.optim.schedules import ScheduleConfig, learning_rate
from tests.models.zipformer.support import ICEFALL, needs_icefall
from tests.speech import SPEECH, needs_speech
from tests.support import asr

pytestmark = needs_icefall
C8_L16 = Chunks(4, 8)
TEXTS = {
    "cen3-fclc-b": "FIVE FIVE THREE FIVE",
    "an291-ffmm-b": "ENTER FIVE",
    "cen3-fsaf2-b": "ONE TWENTY",
}


@pytest.fixture(scope="module")
def expected():
    return load_file(ICEFALL / "expected.safetensors")


@pytest.fixture(scope="module")
def averaged(tmp_path_factory):
    folder = tmp_path_factory.mktemp("average")
    epochs = (ICEFALL / f"causal-epoch-{number}.pt" for number in (2, 1))
    assert "updates 780 to 860" in asr("average", *epochs, "-o", folder)
    return folder


def assert_near(found, wanted, tolerance=2e-4):
    torch.testing.assert_close(found, wanted, rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", ["offline", "causal.full", "causal.c8l16"])
@torch.no_grad()
def test_a_padded_batch_gives_what_icefall_gives_each_utterance_alone(expected, averaged, name):
    model = load_model(ICEFALL / "offline-pretrained.pt" if name == "offline" else averaged)
    if name == "causal.c8l16":
        model.chunking.decode_chunks = C8_L16
    encoding = model(expected["features"], expected["feature_lengths"])
    assert encoding.lengths.equal(expected["lengths"])
    for row, length in enumerate(encoding.lengths):
        assert_near(encoding.hidden[row, :length], expected[f"{name}.alone{row}.encoder_out"])
        assert_near(encoding.log_probs[row, :length], expected[f"{name}.alone{row}.ctc"])


@torch.no_grad()
def test_the_transducer_and_the_position_codes_are_icefalls(expected):
    head = load_model(ICEFALL / "offline-pretrained.pt").transducer
    hidden = expected["offline.alone0.encoder_out"]
    (contexts,) = head.decoder.contexts(expected["tokens"][:1, : expected["token_lengths"][0]])
    decoded = head.decoder(contexts)
    assert_near(decoded, expected["offline.alone0.decoder_out"])
    logits = head.joiner(head.joiner.from_encoder(hidden)[:, None], head.predict(contexts))
    assert_near(logits, expected["offline.alone0.joiner"])
    assert_near(head.simple_encoder(hidden), expected["offline.alone0.simple_am"])
    assert_near(head.simple_decoder(decoded), expected["offline.alone0.simple_lm"])
    assert_near(position_codes(-19, 20, 12, hidden), expected["offline.positions"], 1e-5)


def test_the_average_and_its_stream_are_icefalls(expected, averaged):
    model = load_model(averaged)
    names = [key for key in expected if key.startswith("causal.averaged.")]
    assert len(names) == 4
    for key in names:
        found = model.get_parameter(our_name(key.removeprefix("causal.averaged.")))
        assert_near(found.flatten(), expected[key].flatten(), 1e-5)
    chunks = EncoderStream(model, C8_L16)(expected["causal.streamed.features"], is_last=False)
    assert_near(torch.cat([x.hidden[0] for x in chunks]), expected["causal.streamed.encoder_out"])


@pytest.mark.parametrize("kind", ["plain", "shaped"])
def test_the_gradient_is_icefalls_whatever_the_padding(expected, averaged, monkeypatch, kind):
    file = IcefallFile(averaged / "pretrained.pt")
    model = Zipformer(file.architecture, Options([160], [320], warmup_steps=100), 80, 48)
    file.load_into(model, range(48))
    monkeypatch.setattr(model.chunking, "chunks", lambda *_: C8_L16)
    monkeypatch.setattr(Draws, "happens", lambda *_: kind == "shaped")
    model.set_step(151)  # This is icefall's count of 6,000.
    features = torch.cat([expected["features"][:1], torch.randn(1, 40, 80)], 1)
    encoding = model(features, expected["feature_lengths"][:1])
    loss = ctc_loss(encoding, expected["tokens"][1:2], expected["token_lengths"][1:2])
    assert_near(loss, expected["causal.loss"], 1e-3)
    loss.backward()
    model.adjust_gradients()
    gradients = load_file(ICEFALL / "gradients.safetensors")
    names = [key for key in gradients if key.startswith(kind)]
    assert len(names) == 170
    for key in names:
        found = model.get_parameter(our_name(key.partition(".")[2])).grad
        assert_near(found.flatten(), gradients[key].flatten(), 1e-3 * gradients[key].abs().max())


def test_each_kind_of_shaping_is_icefalls(expected):
    x, gradient = (expected[f"shaping.{name}"].view(1, 60, 8) for name in ("x", "grad_out"))
    inputs = x, torch.ones(1, 60, 1), gradient
    leaf = x.clone().requires_grad_()
    shaping.penalize(leaf.clone(), torch.ones(()), 5.0, 0.01).backward(gradient)
    found = {
        "balancer": shaping.balance(*inputs, positive=(0.3, 0.7), size=(0.2, 4.0)),
        "whiten_1_group": shaping.whiten(*inputs, limit=2.0, scale=0.01, groups=1),
        "whiten_2_groups": shaping.whiten(*inputs, limit=2.0, scale=0.025, groups=2),
        "limit": shaping.limit_range(x, gradient, -1.0, 1.0),
        "penalty": leaf.grad,
    }
    for name, shaped in found.items():
        assert_near(shaped.view(30, 2, 8), expected[f"shaping.{name}"], 1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-12), ("float32", 3e-5)])
def test_scaled_adam_with_eden_takes_icefalls_steps(dtype, tolerance):
    saved = load_file(ICEFALL / "optimizer.safetensors")
    kind = getattr(torch, dtype)
    names = [key.removeprefix("initial.") for key in saved if key.startswith("initial.")]
    params = {name: saved[f"initial.{name}"].to(kind).requires_grad_() for name in names}
    optimizer = ScaledAdam(params.values())
    eden = ScheduleConfig("eden", 20, initial_scale=0.1, lr_batches=75, epoch_steps=50)
    steps = []
    for row, rate in enumerate(saved["lr"].tolist()):
        optimizer.param_groups[0]["lr"] = learning_rate(eden, 0.045, row + 1, 0)
        assert optimizer.param_groups[0]["lr"] == pytest.approx(rate, rel=1e-12)
        for name in params.keys() - {"unused"}:
            params[name].grad = saved[f"grad.{name}"][row].to(kind)
        optimizer.step()
        steps.append([param.detach().clone() for param in params.values()])
    for name, found in zip(names, zip(*steps, strict=True), strict=True):
        assert_near(torch.stack(found), saved[f"{dtype}.{name}"].to(kind), tolerance)


@needs_speech
def test_both_checkpoints_give_their_three_texts_from_audio(averaged):
    paths = [next((SPEECH / "an4").glob(f"wav/*/*/{name}.flac")) for name in TEXTS]
    for model in (ICEFALL / "offline-pretrained.pt", averaged):
        assert [Recognizer(model).transcribe(path) for path in paths] == list(TEXTS.values())
    assert asr("transcribe", averaged, paths[1]).endswith("\tENTER FIVE\n")
