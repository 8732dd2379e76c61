import argparse
import os
from types import SimpleNamespace

import pytest
import soundfile
import torch
import transformers
from safetensors.torch import load_file

from asr_core import layers
from asr_core.checkpoint.format import MODEL, OPTIMIZER
from asr_core.errors import Refused
from asr_core.inference import load_model
from asr_core.models.encoders.fairseq.file import FairseqFile
from asr_core.models.encoders.fairseq.tensors import from_fairseq_name
from asr_core.models.encoders.pretraining import contrastive
from asr_core.tokenizer import TextConfig
from tests.checkpoint.test_foreign import Payload
from tests.models.small_wav2vec2 import write_wav2vec2
from tests.models.support import FAIRSEQ, SETTINGS, as_fairseq, fp16_run, needs_fairseq
from tests.support import asr

LENGTHS = torch.tensor([24_000, 24_000])


@pytest.fixture(scope="module")
def expected():
    return load_file(FAIRSEQ / "expected.safetensors")


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    folder = write_wav2vec2(tmp_path_factory.mktemp("model"), "Wav2Vec2ForPreTraining")
    return as_fairseq(folder, "Wav2Vec2ForPreTraining")


def below(tensors, prefix):
    return {k.removeprefix(prefix): x for k, x in tensors.items() if k.startswith(prefix)}


def as_fairseq_has_drawn(theirs):
    masked = [row.nonzero()[:, 0] for row in theirs["mask"]]
    frames = [theirs["negatives"][n, places] - 74 * n for n, places in enumerate(masked)]
    return contrastive.Draws(masked, list(map(torch.searchsorted, masked, frames)))


@needs_fairseq
@pytest.mark.parametrize("name", ["base-args", "xlsr-cfg", "xlsr-omegaconf"])
def test_outputs_loss_terms_gradients_and_the_next_step_are_fairseqs(name, expected):
    file = FairseqFile(FAIRSEQ / f"{name}.pt")
    theirs = below(expected, f"{name[:4]}.")
    options = file.options
    scale = options["model.feature_grad_scale"]
    model = layers.PretrainingConfig(pretrained=str(file), feature_grad_scale=scale).build().eval()
    audio = expected["waveform"][:, :, None]
    latents = model(audio, LENGTHS)
    torch.testing.assert_close(latents.convolved, theirs["conv_out"], atol=1e-4, rtol=0)
    torch.testing.assert_close(latents.hidden, theirs["encoder_out"], atol=1e-4, rtol=0)

    draws = as_fairseq_has_drawn(theirs)
    rows = theirs["mask"]
    vectors, codes, _ = model.quantise(latents.targets[rows].view(2, 38, -1), None, 1.0)
    guesses = model.project_hid(model(audio, LENGTHS, rows).hidden[rows].view(2, 38, -1))
    cosines, equal = contrastive.candidates(guesses, vectors, codes, torch.stack(draws.negatives))
    logits = (cosines / 0.1).masked_fill(equal, -torch.inf)
    torch.testing.assert_close(logits, theirs["logits"], atol=1e-4, rtol=0)

    config = contrastive.ContrastiveConfig(**below(options, "loss."))
    batch = SimpleNamespace(features=audio, feature_lengths=LENGTHS, step=1)
    loss = contrastive.loss_for_draws(config, model, batch, draws, None)
    ours = {name: x.summary(x.total / 76) for name, x in loss.metrics.items() if "perpl" in name}
    ours |= {"loss": loss.total, "contrastive": loss.parts["contrastive"]}
    ours |= {
        "diversity": loss.parts["diversity"] / 76,
        "feature_penalty": loss.parts["feature"] / 76,
    }
    for key, value in ours.items():
        torch.testing.assert_close(value, theirs[key], atol=1e-6, rtol=1e-5, msg=key)
    assert (loss.frames, loss.metrics["accuracy"].total) == (76, theirs["correct"])

    (loss.total / 76).backward()
    gradients = below(theirs, "grad.")
    assert len(gradients) == 6
    for key, gradient in gradients.items():
        ours = model.get_parameter(from_fairseq_name(key)).grad
        torch.testing.assert_close(ours, gradient, atol=1e-4 * gradient.abs().max(), rtol=0)
    if name == "base-args":
        steps = {file.read(OPTIMIZER, f"{key}/step").item() for key in file.shapes(MODEL)}
        assert steps == {281, 285, 300} and file.step == 300
        return

    moments = ("exp_avg", "exp_avg_sq")
    for entry in moments:
        assert len(saved := below(theirs, f"{entry}.")) == 11
        assert all(
            file.read(OPTIMIZER, f"{from_fairseq_name(k)}/{entry}").equal(saved[k]) for k in saved
        )
    eps = 1e-6 / (1 - 0.98**21) ** 0.5  # fairseq adds it before the bias correction
    adam = torch.optim.AdamW(model.parameters(), file.last_rate, (0.9, 0.98), eps, 0.01)
    for key, param in model.named_parameters():
        adam.state[param] = {x: file.read(OPTIMIZER, f"{key}/{x}") for x in ("step", *moments)}
    adam.step()
    for key, stepped in below(theirs, "stepped.").items():
        torch.testing.assert_close(
            model.get_parameter(from_fairseq_name(key)), stepped, atol=1e-6, rtol=0
        )


@needs_fairseq
def test_a_fine_tuned_file_gives_fairseqs_logits_and_words(tmp_path, expected):
    path = str(FAIRSEQ / "finetuned-ctc.pt")
    pieces = layers.pretrained_tokenizer(path, TextConfig("lower")).pieces
    assert pieces[3:7] == ["</s>", "▁", "e", "t"] and len(pieces) == 31
    theirs = expected["ctc.logits"].log_softmax(-1)[:, :, [0, 1, 3, 2, *range(4, 31)]]
    for model in (layers.Wav2Vec2(path, 31, own_head=True).eval(), load_model(path)):
        encoding = model(expected["waveform"][:, :, None], LENGTHS)
        torch.testing.assert_close(encoding.hidden, expected["ctc.encoder_out"], atol=1e-4, rtol=0)
        torch.testing.assert_close(encoding.log_probs, theirs, atol=1e-4, rtol=0)
    soundfile.write(tmp_path / "a.wav", expected["waveform"][1], 16_000)
    assert asr("transcribe", path, tmp_path / "a.wav").split()[1:] == ["Z", "EIGHT", "OH", "TWO"]
    asr("export", path, tmp_path / "exported")
    logits = transformers.AutoModelForCTC.from_pretrained(tmp_path / "exported")(
        expected["waveform_normalized"]
    ).logits
    torch.testing.assert_close(logits.log_softmax(-1), theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("zipped", [True, False])
def test_flat_moments_are_cut_in_the_files_order_and_half_weights_are_widened(
    tmp_path, weights, zipped
):
    backwards = dict(reversed(weights.items()))
    torch.save(fp16_run(backwards), tmp_path / "a.pt", _use_new_zipfile_serialization=zipped)
    file = FairseqFile(tmp_path / "a.pt")
    ours = layers.PretrainingConfig(pretrained=str(file)).build().state_dict()
    assert len(ours) == len(weights) and "step         7\n" in asr("inspect", file)
    for name, tensor in weights.items():
        assert ours[from_fairseq_name(name)].equal(tensor.half().float())
        assert file.read(OPTIMIZER, f"{from_fairseq_name(name)}/exp_avg_sq").equal(tensor.square())


def test_apexs_step_interpolations_and_a_missing_projection_are_understood(tmp_path):
    folder = write_wav2vec2(tmp_path, "Wav2Vec2ForPreTraining", conv_dim=[16] * 7)
    weights = as_fairseq(folder, "Wav2Vec2ForPreTraining")
    saved = fp16_run({k: x for k, x in weights.items() if not k.startswith("post_")})
    state = saved["last_optimizer_state"]
    state["param_groups"][0]["step"] = state["state"][0].pop("step")
    model = vars(saved.pop("args")) | {"conv_feature_layers": "${task.layers}"}
    task = {"layers": SETTINGS["conv_feature_layers"].replace("8", "16"), "sample_rate": 8000}
    torch.save(
        saved | {"cfg": {"model": argparse.Namespace(**model), "task": task}}, tmp_path / "a.pt"
    )
    ours = layers.PretrainingConfig(pretrained=str(tmp_path / "a.pt")).build()
    x = torch.randn(3, 16)
    assert ours.wav2vec2.feature_projection.projection(x).equal(x) and ours.sampling_rate == 8000
    assert FairseqFile(tmp_path / "a.pt").read(OPTIMIZER, "project_q.bias/step") == 7


@pytest.mark.parametrize("family", ["Hubert", "WavLM"])
def test_hubert_and_wavlm_are_read_from_files_in_their_authors_form(tmp_path, family):
    folder = write_wav2vec2(tmp_path, f"{family}ForCTC")
    weights = {k: x for k, x in as_fairseq(folder, f"{family}ForCTC").items() if "lm_" not in k}
    weights |= {"label_embs_concat": torch.ones(5, 4), "final_proj.bias": torch.ones(4)}
    cfg = {"model": SETTINGS | {"_name": "hubert"}, "task": {"normalize": True}}
    if family == "WavLM":
        cfg = SETTINGS | {"relative_position_embedding": True, "max_distance": 800}
    torch.save({"cfg": cfg, "model": weights}, tmp_path / "a.pt")
    audio = torch.randn(1, 8000, 1)
    lengths = torch.tensor([8000])
    ours, theirs = (layers.Wav2Vec2(str(x), 5).eval() for x in (tmp_path / "a.pt", folder))
    torch.testing.assert_close(
        ours(audio, lengths).hidden, theirs(audio, lengths).hidden, atol=1e-4, rtol=0
    )
    with pytest.raises(Refused, match="can only be fine-tuned"):
        layers.PretrainingConfig(pretrained=str(tmp_path / "a.pt")).build()


def test_an_old_fine_tuned_file_takes_the_dictionary_beside_it(tmp_path, weights):
    encoder = {f"w2v_encoder.w2v_model.{k}": x for k, x in weights.items()}
    head = {
        "w2v_encoder.proj.weight": torch.randn(7, 16),
        "w2v_encoder.proj.bias": torch.arange(7.0),
    }
    inner = argparse.Namespace(arch="wav2vec2", **SETTINGS)
    args = argparse.Namespace(arch="wav2vec_ctc", w2v_args=inner, labels="ltr", encoder_layers=12)
    torch.save({"args": args, "model": encoder | head}, path := tmp_path / "a.pt")
    for lines, words in [(None, "Put that beside it, as .*dict.ltr.txt"), ("| 9\nÉ 5", "gives 6 ")]:
        if lines:
            (tmp_path / "dict.ltr.txt").write_text(lines)
        with pytest.raises(Refused, match=words):
            layers.pretrained_tokenizer(str(path), TextConfig())
    (tmp_path / "dict.ltr.txt").write_bytes("\ufeff| 9\r\nÉ 5\r\n' 1\r\n\r\n".encode())
    assert layers.pretrained_tokenizer(str(path), TextConfig()).pieces[3:] == ["</s>", *"▁É'"]
    bias = layers.Wav2Vec2(str(path), 7, own_head=True).ctc_output.bias
    assert bias.tolist() == [0, 1, 3, 2, 4, 5, 6]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"arch": "data2vec_audio"}, "the architecture data2vec_audio"),
        ({"arch": "wav2vec_ctc"}, "without the settings of its model"),
        ({"layer_type": "conformer"}, "layer_type=conformer"),
        ({"conv_feature_layers": "__import__('os').mkdir('ran')"}, "conv_feature_layers=__import"),
        ({"conv_feature_layers": "[(8, 3, 2)] * 10000000000"}, "conv_feature_layers="),
        ({"encoder_layers": 2}, r"has wav2vec2\.encoder\.layers\.2\..* no such tensor"),
        ({"encoder_attention_heads": 3}, "give no model: .*divisible"),
        ({"encoder_layers": 4}, "lacks 16 of its weights"),
        ({"encoder_ffn_embed_dim": 32}, r"of shape \(24, 16\), where that has \(32, 16\)"),
        ({"hook": Payload(os.mkdir, "ran")}, r"holds code \(posix.mkdir\)"),
    ],
)
def test_another_model_is_refused_by_name_and_no_code_runs(
    tmp_path, monkeypatch, weights, settings, words
):
    monkeypatch.chdir(tmp_path)
    torch.save(fp16_run(weights, **settings), "a.pt")
    with pytest.raises(Refused, match=f"a.pt .*{words}"):
        layers.Wav2Vec2("a.pt", 5)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("zipped", [True, False])
def test_a_damaged_file_is_refused(tmp_path, weights, zipped):
    torch.save(fp16_run(weights), path := tmp_path / "a.pt", _use_new_zipfile_serialization=zipped)
    whole = path.read_bytes()
    damaged = [whole[: len(whole) * n // 20] for n in range(20)] + [whole[:-1], b"<html>404</html>"]
    if zipped:  # the older form has no checksums
        middle = len(whole) // 2
        damaged.append(whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :])
    for content in damaged:
        path.write_bytes(content)
        with pytest.raises(Refused, match=r"a\.pt is damaged"):
            FairseqFile(path)
    torch.save(fp16_run(weights | {"mask_emb": torch.full((16,), torch.nan)}), path)
    with pytest.raises(Refused, match="masked_spec_embed is not finite"):
        layers.Wav2Vec2(str(path), 5)
