import pytest
import torch
import transformers

from asr_core import layers
from asr_core.errors import Refused
from asr_core.layers.recompute import recomputing
from asr_core.models import lora
from asr_core.models.encoders.fine_tuning import _spans
from asr_core.models.encoders.waveform import encode_singly, encode_together
from asr_core.tokenizer import TextConfig
from tests.models.small_wav2vec2 import write_wav2vec2
from tests.operations import Operations

LENGTHS = torch.tensor([9001, 4000, 399, 6543])


@pytest.fixture(
    scope="module", params=["Wav2Vec2 group", "Wav2Vec2 layer", "Hubert group", "WavLM layer"]
)
def folder(request, tmp_path_factory):
    family, norm = request.param.split()
    return str(write_wav2vec2(tmp_path_factory.mktemp(family), f"{family}ForCTC", norm=norm))


@pytest.fixture(params=["singly", "together"])
def either_way(request, monkeypatch):
    """A GPU encodes the waveforms together."""
    if request.param == "together":
        monkeypatch.setattr("asr_core.models.encoders.backbone.encode_singly", encode_together)


def batch():
    """Its padding is noise, which would show if it leaked."""
    return torch.randn(4, 9001, 1, generator=torch.Generator().manual_seed(0)) + 0.5


def gradients(model, features, lengths):
    log_probs, frames, _ = model(features, lengths)
    sum(row[:count, 3].sum() for row, count in zip(log_probs, frames, strict=True)).backward()
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def test_a_padded_batch_gives_what_transformers_gives_for_each_utterance_alone(folder, either_way):
    theirs = transformers.AutoModelForCTC.from_pretrained(folder).eval()
    processor = transformers.Wav2Vec2Processor.from_pretrained(folder)
    pieces = layers.pretrained_tokenizer(folder, TextConfig("lower")).pieces
    assert pieces[3:7] == ["</s>", "▁", "e", "o"]
    encoding = layers.Wav2Vec2(folder, len(pieces), own_head=True).eval()(batch(), LENGTHS)
    assert encoding.lengths.tolist() == [27, 12, 0, 20]
    for row in (0, 1, 3):
        audio = processor(
            batch()[row, : LENGTHS[row], 0].numpy(), sampling_rate=16_000, return_tensors="pt"
        )
        expected = (
            theirs(audio.input_values).logits[0].log_softmax(-1)[:, [0, 1, 3, 2, *range(4, 13)]]
        )
        torch.testing.assert_close(
            encoding.log_probs[row, : len(expected)], expected, atol=1e-4, rtol=0
        )


def test_splitting_a_batch_changes_no_gradient(folder, either_way):
    options = {"dropout": 0, "layer_drop": 0.5, "mask_time": 0.5, "freeze_feature_extractor": False}
    model = layers.Wav2Vec2(folder, 7, **options).double()
    model.current_step = 1
    together = gradients(model, batch().double(), LENGTHS)
    model.zero_grad()
    for row, length in zip(batch().double(), LENGTHS, strict=True):
        alone = gradients(model, row[None, :length], length[None])
    torch.testing.assert_close(alone, together, atol=1e-8, rtol=1e-8)


def test_recomputation_keeps_less_and_changes_nothing(folder, either_way):
    model = layers.Wav2Vec2(folder, 7, mask_time=0.5, mask_channels=0.5)
    results = []
    kept = []
    for enabled in (False, True):
        torch.manual_seed(0)
        model.zero_grad()
        kept.append([])
        hooks = torch.autograd.graph.saved_tensors_hooks(
            lambda x: kept[-1].append(x.numel()) or x, lambda x: x
        )
        with recomputing(enabled), hooks:
            results.append(gradients(model, batch(), LENGTHS))
    torch.testing.assert_close(*results, atol=0, rtol=0)
    assert sum(kept[1]) < sum(kept[0]) / 2 and "wav2vec2.masked_spec_embed" in results[0]


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_waveforms_encoded_together_are_as_alone_in_as_few_operations(folder, normalize, dtype):
    encoder = layers.Wav2Vec2(folder, 7).wav2vec2.feature_extractor
    counts = []
    expected = encode_singly(encoder, batch()[:, :, 0], LENGTHS, normalize)
    for rows in (2, 4):
        with Operations() as operations, torch.autocast("cpu", dtype, dtype != torch.float32):
            together = encode_together(encoder, batch()[:rows, :, 0], LENGTHS[:rows], normalize)
        counts.append(operations.counts)
    assert counts[0] == counts[1] and together.shape == expected.shape
    valid = ~layers.padding_mask(torch.tensor([27, 12, 0, 20]), expected)
    gap = (together - expected)[valid].norm() / expected[valid].norm()
    assert gap < (1e-5 if dtype == torch.float32 else 0.05) and together.isfinite().all()


def test_adapters_all_learn_start_as_the_model_and_merge_without_a_change(folder):
    plain = layers.Wav2Vec2(folder, 13, own_head=True, dropout=0)
    model = layers.Wav2Vec2(folder, 13, own_head=True, dropout=0, lora_rank=2)
    torch.testing.assert_close(model(batch(), LENGTHS), plain(batch(), LENGTHS))
    assert {x for x in model.state_dict() if "lora_" not in x} == plain.state_dict().keys()
    model.load_state_dict(model.state_dict())
    with torch.device("meta"):  # as for a refusal, or to find what follows the vocabulary
        assert (
            layers.Wav2Vec2(folder, 9, lora_rank=2).state_dict().keys() == model.state_dict().keys()
        )
    trained = {name: param for name, param in model.named_parameters() if param.requires_grad}
    with recomputing(True):
        found = gradients(model, batch(), LENGTHS)
    assert found.keys() == trained.keys() and all("lora_" in x or "ctc_" in x for x in found)
    for name, param in trained.items():
        if "lora_B" in name:
            assert found[name].any()
            param.data.normal_(0, 0.1)
    adapted = model(batch(), LENGTHS)
    assert not adapted.hidden.allclose(plain(batch(), LENGTHS).hidden, atol=0.01)
    lora.merge_adapters(model.wav2vec2)
    plain.load_state_dict(model.state_dict())
    torch.testing.assert_close(plain(batch(), LENGTHS), adapted, atol=1e-4, rtol=1e-4)


def test_masks_cover_about_their_share_in_whole_spans():
    torch.manual_seed(0)
    spans = _spans((50, 2000), 0.3, 10, torch.device("cpu"))
    assert spans.float().mean().item() == pytest.approx(1 - 0.97**10, abs=0.015)
    starts = (spans[:, 1:-9] & ~spans[:, :-10]).nonzero()
    assert spans[starts[:, 0], starts[:, 1] + 10].all()


def test_a_model_without_a_head_takes_a_new_one_alone(tmp_path):
    folder = str(write_wav2vec2(tmp_path, "Wav2Vec2ForPreTraining"))
    saved = transformers.Wav2Vec2Model.from_pretrained(folder).state_dict()
    torch.testing.assert_close(layers.Wav2Vec2(folder, 7).wav2vec2.state_dict(), saved)
    with pytest.raises(Refused, match=r"model\.head=new"):
        layers.Wav2Vec2(folder, 13, own_head=True)


def test_what_is_no_whole_wav2vec2_model_is_refused(tmp_path):
    folder = write_wav2vec2(tmp_path / "model")
    config = (folder / "config.json").read_text()
    for old, new, words in [
        ('"num_hidden_layers": 3', '"num_hidden_layers": 4', "lacks 16 of its weights"),
        ('"model_type": "wav2vec2"', '"model_type": "bert"', "It is: bert"),
    ]:
        (folder / "config.json").write_text(config.replace(old, new))
        with pytest.raises(Refused, match=words):
            layers.Wav2Vec2(str(folder), 7)
    for path, words in [
        (tmp_path / "nowhere", "Cannot load"),
        (folder / "vocab.json", "is no file of torch.save"),
        (tmp_path / "gone.pt", "No such file"),
    ]:
        with pytest.raises(Refused, match=words):
            layers.Wav2Vec2(str(path), 7)
