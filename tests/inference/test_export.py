import shutil
import stat
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import sherpa_onnx
import torch
from safetensors.torch import load_file

from asr_core import layers
from asr_core.errors import Refused
from asr_core.features.config import FeatureConfig
from asr_core.features.extractor import build_extractor
from asr_core.inference import Recognizer
from asr_core.layers import portable
from asr_core.models import ExportRequest, loading
from asr_core.tokenizer import TextConfig
from tests.checkpoint.test_publishing import SECRET, assert_names_no_path
from tests.exhaustive import small_tokenizer
from tests.inference.beeping import RATE, melodies, say, sentences
from tests.models.small_wav2vec2 import write_wav2vec2
from tests.support import Run, asr, load_recipe

pytestmark = pytest.mark.usefixtures("onnx_registry")


def assert_suits_old_runtimes(folder, count):
    """ONNX Runtime 1.15 reads IR version 8 and opset 18, in which only a model has metadata."""
    models = [onnx.load(path) for path in folder.glob("*.onnx")]
    assert len(models) == count
    for model in models:
        onnx.checker.check_model(model)
        assert model.ir_version == 8
        assert [(each.domain, each.version) for each in model.opset_import] == [("", 18)]
        graph = model.graph
        parts = [graph, *graph.node, *graph.input, *graph.output, *graph.value_info]
        assert not any(part.metadata_props for part in parts)


def export_onnx(model, features, folder):
    extractor = build_extractor(features)
    model.export(ExportRequest("onnx", folder, "it", extractor, small_tokenizer(), TextConfig()))


@pytest.mark.usefixtures("umask")
def test_sherpa_onnx_hears_our_words_with_its_own_features(tmp_path, trained):
    printed = asr("export", trained.exp_dir, tmp_path / "out", "--format=onnx", "--int8")
    assert "from_zipformer_ctc(sample_rate=16000, feature_dim=80)" in printed
    assert_suits_old_runtimes(tmp_path / "out", 2)
    assert_names_no_path(tmp_path / "out", tmp_path)
    assert {stat.S_IMODE(x.stat().st_mode) for x in (tmp_path / "out").iterdir()} == {0o640}
    texts = [*sentences(3), *sentences(1, words=(90, 91))]
    ours = [Recognizer(trained.exp_dir, window_seconds=60).transcribe(say(x), RATE) for x in texts]
    for name in ("model.onnx", "model.int8.onnx"):
        paths = [str(tmp_path / "out" / each) for each in (name, "tokens.txt")]
        theirs = sherpa_onnx.OfflineRecognizer.from_zipformer_ctc(*paths)
        streams = [theirs.create_stream() for _ in range(5)]
        for stream, sound in zip(streams, [*map(say, texts), say("DO")[:500]], strict=True):
            stream.accept_waveform(RATE, sound.astype(np.float32))
        theirs.decode_streams(streams[:4])
        theirs.decode_stream(streams[4])  # too short for a frame
        assert [each.result.text.strip() for each in streams] == [*ours, ""]
    assert ours[:3] == texts[:3]
    # With more than seven bits, a large model gives nonsense on an x86 processor without VNNI.
    tensors = map(onnx.numpy_helper.to_array, onnx.load(paths[0]).graph.initializer)
    assert {int(abs(x).max()) for x in tensors if x.dtype == np.int8 and x.ndim == 2} == {64}


def transducer_files(folder, suffix=".onnx"):
    names = ("encoder", "decoder", "joiner")
    return {x: str(folder / f"{x}{suffix}") for x in names} | {"tokens": str(folder / "tokens.txt")}


def test_sherpa_onnx_streams_a_transducer_to_our_words(tmp_path, transducer):
    options = "--format=onnx", "--chunk-ms=320", "--int8"
    assert "OnlineRecognizer.from_transducer" in asr(
        "export", transducer.exp_dir, tmp_path, *options
    )
    assert_suits_old_runtimes(tmp_path, 6)
    texts = [*melodies(2), *melodies(1, words=(40, 41))]
    ours = Recognizer(transducer.exp_dir, chunk_ms=320)
    sounds = [say(text).astype(np.float32) for text in texts]
    assert [ours.transcribe(sound, RATE) for sound in sounds] == texts
    for suffix in (".onnx", ".int8.onnx"):
        theirs = sherpa_onnx.OnlineRecognizer.from_transducer(**transducer_files(tmp_path, suffix))
        streams = [theirs.create_stream() for _ in sounds]
        for stream, sound in zip(streams, sounds, strict=True):
            # It drops an unfinished chunk, so some of the noise before the first beep follows.
            stream.accept_waveform(RATE, np.concatenate([sound, *[sound[:2000]] * 3]))
            stream.input_finished()
        while ready := list(filter(theirs.is_ready, streams)):
            theirs.decode_streams(ready)
        assert [theirs.get_result(stream) for stream in streams] == texts


def test_sherpa_onnx_hears_our_words_with_an_offline_transducer(tmp_path, transducer):
    assert "OfflineRecognizer" in asr("export", transducer.exp_dir, tmp_path, "--format=onnx")
    texts = melodies(3)
    vocabulary = {"modeling_unit": "bpe", "bpe_vocab": str(tmp_path / "bpe.vocab")}
    for options in ({}, {"decoding_method": "modified_beam_search", **vocabulary}):
        theirs = sherpa_onnx.OfflineRecognizer.from_transducer(
            **transducer_files(tmp_path), **options
        )
        streams = [theirs.create_stream() for _ in texts]
        for stream, text in zip(streams, texts, strict=True):
            stream.accept_waveform(RATE, say(text).astype(np.float32))
        theirs.decode_streams(streams)
        assert [each.result.text.strip() for each in streams] == texts


@pytest.mark.parametrize("frames", [3, 7, 90, 700])
def test_the_layers_give_the_same_with_their_shortcuts_off(frames):
    module = load_recipe("librispeech")
    sizes = {"dim": 16, "heads": 2, "hidden_dim": 16, "layers": 1, "subsampling_channels": 128}
    config = module.ModelConfig(**sizes, attention_locality=1.0, decoder_layers=0)
    model = module.build_model(config, 11, 6).eval()
    inputs = torch.randn(2, frames, 11), torch.tensor([frames, frames // 2])
    expected = model(*inputs)
    with portable.enabled():
        found = model(*inputs)
    for row, length in enumerate(expected.lengths):
        torch.testing.assert_close(found.log_probs[row, :length], expected.log_probs[row, :length])
    assert found.log_probs.shape == expected.log_probs.shape


@pytest.mark.parametrize(
    ("kind", "norm"),
    [
        ("Wav2Vec2ForCTC", "group"),
        pytest.param("Wav2Vec2ForCTC", "layer", marks=pytest.mark.long),
        pytest.param("HubertForCTC", "group", marks=pytest.mark.long),
        pytest.param("WavLMForCTC", "layer", marks=pytest.mark.long),
    ],
)
def test_a_folder_for_transformers_with_adapters_runs_in_onnx_runtime_at_another_length(
    tmp_path, monkeypatch, kind, norm
):
    # Each convolution makes the formula for the length longer, and the exporter slower.
    convolutions = {"conv_dim": [8] * 3, "conv_kernel": [10, 15, 9], "conv_stride": [5, 8, 8]}
    source = write_wav2vec2(tmp_path / SECRET, kind, norm, num_hidden_layers=1, **convolutions)
    # One export serves both ends: the folder's model is given adapters, as a LoRA run's has.
    loaded = loading.load_from_transformers(str(source), None)
    model = layers.Wav2Vec2(str(source), len(loaded.tokenizer), own_head=True, lora_rank=2).eval()
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    monkeypatch.setattr(loading, "load_from_transformers", lambda *_: loaded._replace(model=model))
    x = torch.randn(1, 12_345)
    expected = model(x[:, :, None], torch.tensor([12_345])).log_probs.detach().numpy()

    asr("export", source, tmp_path / "out", "--format=onnx")
    assert_suits_old_runtimes(tmp_path / "out", 1)
    assert_names_no_path(tmp_path / "out", tmp_path)
    assert (tmp_path / "out/tokens.txt").read_text().splitlines()[5] == "E 5"
    session = onnxruntime.InferenceSession(tmp_path / "out/model.onnx")
    log_probs, lengths = session.run(None, {"x": x.numpy(), "x_lens": np.array([12_345])})
    assert log_probs == pytest.approx(expected, abs=1e-3) and lengths == [38]


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        (lambda x: x.size(1) > 1000, "at (30|11.3|7.04) s the graph's probabilities are off"),
        (lambda x: x.mean() > 0, "cannot be written as ONNX"),
    ],
)
def test_a_model_that_branches_is_refused(tmp_path, condition, message):
    class Branching(layers.SpeechModel):
        def forward(self, features, lengths):
            x = -features if condition(features) else features
            return layers.Encoding(x[:, :, :6].log_softmax(-1), lengths + 0, x)

    with pytest.raises(Refused, match=message):
        export_onnx(Branching(), FeatureConfig(), tmp_path)


def test_a_plain_export_is_the_chosen_weights_alone_and_can_be_fine_tuned(tmp_path, corpus):
    run = Run(tmp_path, corpus, train__max_steps=2, train__ema_decay=0.5).here()
    assert "moving average at step 2" in asr("export", run.exp_dir, tmp_path / "ema")
    asr("export", run.exp_dir, tmp_path / "model", "--format=plain", "--weights=raw")
    for name in ("ema", "model"):
        stored = {x.stem: load_file(x) for x in (tmp_path / name).glob("*.safetensors")}
        assert stored.keys() == {"model", "optimizer"} and not stored["optimizer"]
        assert all(x.equal(stored["model"][key]) for key, x in run.tensors(name).items())
    expected = Recognizer(run.exp_dir).recognize(say("DO RE MI"), RATE)
    shutil.rmtree(run.exp_dir)
    assert Recognizer(tmp_path / "ema").recognize(say("DO RE MI"), RATE) == expected
    assert "weights alone" in asr("inspect", tmp_path / "ema")
    assert run.here(checkpoint__finetune_from_model=tmp_path / "ema").steps == [2]


def test_what_cannot_be_exported_is_refused_and_leaves_no_folder(tmp_path, trained, monkeypatch):
    command = ["export", trained.exp_dir, tmp_path / "out"]
    assert "has no export for transformers" in asr(*command, "--format=transformers", expect=2)
    assert "Add --format onnx" in asr(*command, "--int8", expect=2)
    assert "Add --format onnx" in asr(*command, "--chunk-ms=320", expect=2)
    assert "Only a transducer" in asr(*command, "--format=onnx", "--chunk-ms=320", expect=2)
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert "pip install '.[onnx]'" in asr(*command, "--format=onnx", expect=2)
    assert not list(tmp_path.iterdir())
