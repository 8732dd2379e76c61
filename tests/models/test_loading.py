"""Using a model that is no checkpoint: a folder for transformers, or something that cannot run."""

import json
import shutil

import pytest
import soundfile
import transformers

from asr_core.checkpoint.other_folders import transformers_folder
from asr_core.errors import Refused
from asr_core.inference import Recognizer, load_model
from tests.inference.beeping import RATE, say
from tests.models.small_wav2vec2 import write_wav2vec2
from tests.support import asr


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_wav2vec2(tmp_path_factory.mktemp("transformers"))


@pytest.fixture
def audio(tmp_path):
    soundfile.write(tmp_path / "a.wav", say("DO RE MI"), RATE)
    return tmp_path / "a.wav"


def test_a_folder_gives_the_words_that_transformers_gives(folder, audio):
    processor = transformers.AutoProcessor.from_pretrained(folder)
    model = transformers.AutoModelForCTC.from_pretrained(folder).eval()
    samples = processor(soundfile.read(audio)[0], sampling_rate=RATE, return_tensors="pt")
    heard = processor.decode(model(samples.input_values).logits[0].argmax(-1))
    expected = heard.replace("<s>", "").replace("</s>", "").split()
    for name in (folder, folder / "model.safetensors"):
        assert Recognizer(name).transcribe(audio).split() == expected != []
    assert not load_model(folder).training


def test_text_is_put_in_the_case_of_the_folder_s_vocabulary(folder, audio, tmp_path):
    lower = shutil.copytree(folder, tmp_path / "lower")
    (lower / "vocab.json").write_text((folder / "vocab.json").read_text().lower())
    assert Recognizer(lower).transcribe(audio) == Recognizer(folder).transcribe(audio).lower()
    (line,) = Recognizer(lower).align(audio, ["Do RE mi"])
    assert [word.text.lower() for word in line.words] == ["do", "re", "mi"]
    (tmp_path / "table.csv").write_text(f"path,text\n{audio},Do RE mi\n")
    assert len(Recognizer(lower).audit(tmp_path / "table.csv")) == 1


def test_transcripts_are_made_again_when_the_folder_s_weights_change(tmp_path, audio):
    model = write_wav2vec2(tmp_path / "model")
    command = ["transcribe", model, audio, "-o", tmp_path / "out"]
    assert "Wrote 1 " in asr(*command)
    assert "Wrote 0 " in asr(*command)
    weights = transformers.AutoModelForCTC.from_pretrained(model)
    weights.lm_head.bias.data += 1
    weights.save_pretrained(tmp_path / "other")
    shutil.copy(tmp_path / "other/model.safetensors", model)
    assert "Wrote 1 " in asr(*command)


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["model.onnx", "tokens.txt"], "is an ONNX export"),
        (["encoder.onnx", "config.json"], "is an ONNX export"),
        (["model.safetensors"], "has weights, but neither"),
        (["a.wav"], "holds a.wav"),
        ([], "is empty"),
        (["model.safetensors", "optimizer.safetensors"], "is damaged"),
    ],
)
def test_another_folder_is_called_what_it_is(tmp_path, names, cause):
    for name in names:
        (tmp_path / name).touch()
    with pytest.raises(Refused, match=cause):
        load_model(tmp_path)


def test_a_model_for_transformers_that_gives_no_text_is_refused_with_the_cause(folder, tmp_path):
    with pytest.raises(Refused, match="no CTC head"):
        Recognizer(write_wav2vec2(tmp_path / "encoder", "Wav2Vec2ForPreTraining"))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "moonshine"}))
    with pytest.raises(Refused, match="It is: moonshine"):
        Recognizer(tmp_path)
    with pytest.raises(Refused, match="one set of weights"):
        Recognizer(folder, weights="raw")


def test_what_needs_a_checkpoint_says_that_the_folder_is_for_transformers(folder, tmp_path):
    assert "is a model for transformers" in asr("average", folder, folder, expect=2)
    assert "Add --format onnx" in asr("export", folder, tmp_path / "out", expect=2)


def test_a_conversion_beside_a_models_own_weights_does_not_hide_them(tmp_path):
    for name in ("config.json", "model.bin"):
        (tmp_path / name).touch()
    assert transformers_folder(tmp_path) is None
    (tmp_path / "pytorch_model.bin").touch()
    assert transformers_folder(tmp_path) == tmp_path
