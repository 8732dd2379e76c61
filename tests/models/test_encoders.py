"""transformers' CTC and transducer models: their outputs, the probe, and the batch's effect."""

import json
import shutil
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.parakeet import modeling_parakeet

from asr_core import layers
from asr_core.errors import Refused
from asr_core.inference import Recognizer, load_model
from asr_core.layers.recompute import recomputing
from asr_core.models.config import ModelConfig
from asr_core.models.encoders.vocabulary.languages import find_matches
from asr_core.tokenizer import TextConfig
from tests.models.small_encoders import (
    RATE,
    as_batch,
    load,
    noise,
    their_input,
    write_mms,
    write_other,
    write_parakeet,
    write_w2v_bert,
)
from tests.models.small_wav2vec2 import write_wav2vec2

# Each kind, its frame's seconds, and whether padding would change its output.
CTC_KINDS = {
    "parakeet": (write_parakeet, 0.08, False),
    "w2v_bert": (partial(write_w2v_bert, has_head=True), 0.02, False),
    "w2v_bert with adapter": (
        partial(write_w2v_bert, has_head=True, add_adapter=True),
        0.04,
        False,
    ),
    "wav2vec2 with adapter": (partial(write_wav2vec2, add_adapter=True), 0.16, True),
    "data2vec-audio": (partial(write_other, kind="data2vec-audio"), 0.02, True),
    "lasr_ctc": (partial(write_other, kind="lasr_ctc"), 0.04, False),
    "omniasr_ctc": (partial(write_other, kind="omniasr_ctc"), 0.02, False),
    "sew": (partial(write_other, kind="sew"), 0.02, True),
    "unispeech": (partial(write_other, kind="unispeech"), 0.02, False),
    "wav2vec2-conformer": (partial(write_other, kind="wav2vec2-conformer"), 0.02, True),
}


@pytest.fixture(scope="module")
def parakeet(tmp_path_factory):
    return write_parakeet(tmp_path_factory.mktemp("parakeet"))


@pytest.fixture(scope="module")
def mms(tmp_path_factory):
    return write_mms(tmp_path_factory.mktemp("mms"))


def for_training(folder, language=None, **settings):
    config = ModelConfig(pretrained=str(folder), **settings)
    tokenizer = config.own_tokenizer(TextConfig(case="lower", language=language))
    return config.build_pretrained(len(tokenizer) if tokenizer else 9)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("kind", CTC_KINDS)
@torch.no_grad()
def test_each_row_of_a_batch_is_what_transformers_gives_it_alone(tmp_path, caplog, kind):
    write, frame_seconds, is_fooled_by_padding = CTC_KINDS[kind]
    loaded = load(write(tmp_path))
    assert loaded.model.frame_seconds == frame_seconds
    assert ("padding changes an utterance's output" in caplog.text) == is_fooled_by_padding
    theirs = transformers.AutoModelForCTC.from_pretrained(tmp_path).eval()
    sounds = [noise(20_400), noise(8_240, 1), noise(10, 2)]
    found = loaded.model(*as_batch(loaded, *sounds))
    assert found.log_probs[:, :1].isfinite().all()
    blank = theirs.config.pad_token_id
    for sound, row, frames in zip(sounds[:2], found.log_probs, found.lengths, strict=False):
        expected = theirs(**their_input(tmp_path, sound)).logits[0].log_softmax(-1)
        assert frames in (len(expected), len(expected) - 1)  # The last may be its own padding.
        torch.testing.assert_close(row[:frames, 0], expected[:frames, blank], atol=1e-4, rtol=0)
        best = (x[:frames].topk(9).values for x in (row, expected))
        torch.testing.assert_close(*best, atol=1e-4, rtol=0)


def test_a_neighbour_that_leaks_only_in_training_is_found_and_kept_out(
    parakeet, monkeypatch, caplog
):
    forward = modeling_parakeet.ParakeetEncoderFeedForward.forward

    def leaking(self, x):
        return forward(self, x - x.mean(0) / 2 if self.training else x)

    monkeypatch.setattr(modeling_parakeet.ParakeetEncoderFeedForward, "forward", leaking)
    model = for_training(parakeet, dropout=0)
    assert "a neighbour in the batch changes" in caplog.text
    features, lengths = as_batch(model, noise(8000), noise(8000, 1))
    alone = model(features[:1], lengths[:1]).hidden
    torch.testing.assert_close(model(features, lengths).hidden[:1], alone)
    assert json.loads(model.attachments()["pretrained.json"])["runs_singly"]


def test_a_model_whose_forward_pass_changes_its_state_is_refused(parakeet, monkeypatch):
    monkeypatch.setattr("asr_core.models.encoders.modules.freeze_batch_norms", lambda _: None)
    with pytest.raises(Refused, match=r"changes the state .*running_mean.* cannot hold"):
        for_training(parakeet)


def test_batch_norm_stays_frozen_in_training_and_recomputation_changes_nothing(parakeet):
    model = for_training(parakeet, freeze_feature_extractor=False).eval().train()
    before = {name: x.clone() for name, x in model.named_buffers()}
    batch = as_batch(model, noise(9000), noise(4000, 1))
    gradients = []
    kept = []
    for enabled in (False, True):
        torch.manual_seed(0)
        kept.append([])
        pack = partial(lambda sizes, x: sizes.append(x.numel()) or x, kept[-1])
        with recomputing(enabled), torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
            loss = model(*batch).log_probs[:, :, 3].sum()
        gradients.append(torch.autograd.grad(loss, list(model.parameters())))
    torch.testing.assert_close(*gradients)
    assert sum(kept[1]) < sum(kept[0]) / 4
    assert any("running_mean" in name for name in before)
    torch.testing.assert_close(dict(model.named_buffers()), before, atol=0, rtol=0)


@pytest.mark.parametrize("kind", ["parakeet", "w2v_bert with adapter", "unispeech"])
def test_layer_drop_is_drawn_for_the_update_and_never_changes_the_frames(tmp_path, kind):
    options = {"dropout": 1e-9, "layer_drop": 0.5, "mask_time": 0, "mask_channels": 0}
    model = for_training(CTC_KINDS[kind][0](tmp_path, num_hidden_layers=3), **options)
    features, lengths = as_batch(model, noise(9000), noise(6000, 1))
    outputs = set()
    for step in range(1, 21):
        model.set_step(step)
        torch.manual_seed(step)
        whole = model(features, lengths)
        torch.manual_seed(-step)
        alone = model(features[1:, : lengths[1]], lengths[1:]).hidden[0]
        assert len(alone) == whole.lengths[1]
        torch.testing.assert_close(whole.hidden[1, : len(alone)], alone, atol=1e-4, rtol=0)
        outputs.add(round(alone[0, 0].item(), 3))
    assert len(outputs) == 4  # Each of the two layers after the first is there or not.


@pytest.mark.parametrize(
    ("head", "lost"),
    [
        ("CTC", "encoder.layers.1.conv.norm.running_var"),
        ("CTC", "ctc_head.bias"),
        ("TDT", "joint.head.bias"),
    ],
)
def test_a_missing_weight_is_an_error(tmp_path, head, lost):
    tensors = load_file(write_parakeet(tmp_path, head) / "model.safetensors")
    del tensors[lost]
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(Refused, match=f"lacks .*{lost}"):
        for_training(tmp_path)


def test_settings_that_do_not_fit_the_weights_are_refused_with_the_cause(tmp_path, parakeet):
    for number, (file, old, new, cause) in enumerate(
        [
            (
                "processor_config.json",
                '"feature_size": 80',
                '"feature_size": 40',
                "its own features",
            ),
            ("processor_config.json", "ParakeetFeatureExtractor", "Mine", "those of Mine"),
            ("config.json", '"intermediate_size": 24', '"intermediate_size": 20', "linear1"),
            ("tokenizer.json", '"Metaspace"', '"Mine"', "tokenizer.json of .* is damaged"),
            ("tokenizer.json", '"<|nospeech|>"', '"<0x41>"', "bytes or WordPiece's"),
        ]
    ):
        path = shutil.copytree(parakeet, tmp_path / str(number)) / file
        path.write_text(path.read_text().replace(old, new))
        with pytest.raises(Refused, match=cause):
            load(path.parent)
    with pytest.raises(Refused, match="features of its own"):
        layers.Wav2Vec2(str(parakeet), 9)


@pytest.mark.parametrize(
    ("language", "key"),
    [
        ("en-GB", "eng"),
        ("Turkish", "tur"),
        ("sr-Cyrl", "srp-script_cyrillic"),
        ("srp-script_latin", "srp-script_latin"),
    ],
)
@torch.no_grad()
def test_the_language_chooses_the_adapter_and_the_vocabulary_of_mms(mms, language, key):
    sound = noise(12_000)
    options = {"target_lang": key, "ignore_mismatched_sizes": True}
    theirs = transformers.AutoModelForCTC.from_pretrained(mms, **options).eval()
    logits = theirs(**their_input(mms, sound)).logits[0]
    tokenizer = transformers.AutoTokenizer.from_pretrained(mms, target_lang=key)
    expected = tokenizer.decode(logits.argmax(-1)).replace("<s>", "").replace("</s>", "")
    assert Recognizer(mms, language=language).transcribe(sound, RATE).split() == expected.split()
    loaded = load(mms, language)
    found = loaded.model(*as_batch(loaded, sound)).log_probs[0]
    torch.testing.assert_close(found.sort().values, logits.log_softmax(-1).sort().values)


def test_the_usual_tags_find_the_keys_of_mms():
    keys = ["zlm", "nob", "nno", "swh", "cmn-script_simplified", "yue-script_traditional", "ara"]
    tags = ["Malay", "no", "nn", "sw", "zh-Hans", "yue", "arb"]
    assert [find_matches(tag, keys) for tag in tags] == [[key] for key in keys]


def test_mms_never_guesses_a_language_or_takes_another_s_adapter(tmp_path, mms):
    for language, cause in [
        (None, "has 4 vocabularies: eng, .* --language"),
        ("sr", "2 vocabularies for sr: srp-script_cyrillic, srp-script_latin"),
        ("fi", "does not have the language fi"),
    ]:
        with pytest.raises(Refused, match=cause):
            Recognizer(mms, language=language)
    assert load_model(mms, language="tr").description["language"] == "tur"
    folder = shutil.copytree(mms, tmp_path / "mms")
    for language in ("eng", "srp-script_latin"):
        (folder / f"adapter.{language}.safetensors").unlink()
    assert load(folder, "en").model.description["language"] == "eng"  # It is in the main file.
    with pytest.raises(Refused, match=r"lacks adapter\.srp-script_latin\.safetensors"):
        load(folder, "sr-Latn")
    tensors = load_file(folder / "adapter.tur.safetensors")
    del tensors["wav2vec2.encoder.layers.2.adapter_layer.norm.bias"]
    save_file(tensors, folder / "adapter.tur.safetensors")
    with pytest.raises(Refused, match=r"adapter\.tur lacks 1 of its weights"):
        load(folder, "tr")
    with pytest.raises(Refused, match="adapter_only=false"):
        for_training(write_wav2vec2(tmp_path / "plain"), adapter_only=True)
