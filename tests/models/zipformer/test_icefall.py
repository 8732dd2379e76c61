"""Reading icefall's files. Those here are small and made up; test_reference.py has real ones."""

import os
import shutil
from dataclasses import replace

import pytest
import torch

from asr_core.decoding.candidates import Weights
from asr_core.errors import Refused
from asr_core.inference import Recognizer
from asr_core.models import SearchContext
from asr_core.models.loading import find_model, load_model
from tests.inference.beeping import RATE, say
from tests.models.zipformer.support import (
    TOKENS,
    icefall_pieces,
    icefall_tensors,
    noise,
    small_zipformer,
    write_icefall,
)
from tests.support import asr

LETTERS = ["<blk>", "<sos/eos>", "<unk>", *"ABCDEFGHIJKLM"]


@pytest.fixture(scope="module")
def model():
    return small_zipformer()


def load(path):
    return find_model(path).load(trust_code=False, weights=None)


def write_tokens(path, symbols):
    path.write_text("".join(f"{symbol} {token}\n" for token, symbol in enumerate(symbols)))


@pytest.mark.parametrize(
    "options", [{}, {"causal": True, "context": 1}, {"ctc": False}, {"joiner_dim": 0}]
)
@torch.no_grad()
def test_the_sizes_and_the_heads_are_read_from_the_file(tmp_path, options):
    model = small_zipformer(**options)
    write_icefall(tmp_path, model)
    found = load_model(tmp_path)
    assert (found.has_ctc, found.can_stream) == (model.has_ctc, model.can_stream)
    torch.testing.assert_close(found(*noise(50, 31)), model(*noise(50, 31)), rtol=0, atol=0)
    assert bool(found.transducer) == bool(model.transducer)
    if model.transducer:
        decoder = found.transducer.decoder
        contexts = decoder.contexts(torch.tensor([[5, 7]]))
        wanted = model.transducer.decoder(contexts)
        if decoder.context == 1:  # icefall then has no convolution.
            wanted = model.transducer.decoder.embedding(contexts[..., 0]).relu()
        torch.testing.assert_close(decoder(contexts), wanted)


def test_a_file_from_training_gives_its_heads_and_its_chunks(tmp_path):
    model = small_zipformer(causal=True)
    settings = {"num_heads": "1,2", "chunk_size": "8,32", "left_context_frames": "64,-1"}
    path = write_icefall(tmp_path, model, "epoch-3.pt", **settings)
    saved = torch.load(path, weights_only=False)
    wrapped = {f"module.{name}": tensor.half() for name, tensor in saved["model"].items()}
    torch.save(saved | {"model": wrapped | {"attention_decoder.x": torch.ones(1)}}, path)
    found = load_model(path)
    assert [stack.heads for stack in found.architecture.stacks] == [1, 2]
    assert found.chunking.chunk_ms == [160, 640]
    assert found.chunking.decode_chunks == (16, 32)  # It was never trained without chunks.


def test_the_blank_is_no_text_and_the_case_is_the_vocabularys(tmp_path, model):
    write_icefall(tmp_path, model)
    (tmp_path / "bpe.model").write_bytes(icefall_pieces(texts=["do re mi fa"] * 9))
    loaded = load(tmp_path)
    assert loaded.text.case == "lower"
    assert loaded.tokenizer.decode([0, 1, *loaded.tokenizer.encode("do re"), 0]) == "do re"


def test_a_transducer_without_ctc_gives_words_with_their_times(tmp_path):
    write_icefall(tmp_path, small_zipformer(ctc=False))
    loaded = load(tmp_path)
    audio = say("DO RE MI").astype("float32")
    features = loaded.extractor(audio)
    with torch.no_grad():
        encoding = loaded.model(features[None], torch.tensor([len(features)]))
        context = SearchContext.greedy(loaded.tokenizer)
        ((plain,),) = loaded.model.search(context)(encoding, [Weights()])
        ((timed,),) = loaded.model.search(replace(context, needs_times=True))(encoding, [Weights()])
    assert timed.tokens == plain.tokens and len(timed.emissions) == len(plain.tokens) > 0
    recognizer = Recognizer(tmp_path)
    text = recognizer.transcribe(audio, RATE)
    assert text and len(recognizer.align(audio, [text], RATE)) == 1


def test_a_published_folder_is_searched_for_its_checkpoint_and_its_vocabulary(tmp_path, model):
    path = write_icefall(tmp_path / "exp", model)
    shutil.copy(path, path.with_name("epoch-9.pt"))
    for name, size in (("lang_bpe_16", TOKENS), ("lang_bpe_14", 14)):
        (tmp_path / "data" / name).mkdir(parents=True)
        (tmp_path / "data" / name / "bpe.model").write_bytes(icefall_pieces(size))
    path.with_name("bpe.model").unlink()
    assert find_model(tmp_path).name == str(path) and len(load(tmp_path).tokenizer) == TOKENS
    digest = find_model(tmp_path).digest

    (tmp_path / "data/lang_char").mkdir()
    write_tokens(tmp_path / "data/lang_char/tokens.txt", [*LETTERS, "#0", "#1"])
    with pytest.raises(Refused, match=r"lang_bpe_16.*lang_char.*may be the vocabulary"):
        load(tmp_path)
    recorded = write_icefall(tmp_path / "exp", model, "epoch-1.pt", bpe_model="data/lang_char/x")
    path.with_name("bpe.model").unlink()
    assert load(recorded).tokenizer.pieces == LETTERS
    shutil.rmtree(tmp_path / "data/lang_bpe_16")
    assert find_model(tmp_path).digest != digest
    path.unlink()
    with pytest.raises(Refused, match=r"several.*exp/epoch-1.pt, exp/epoch-9.pt"):
        find_model(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (None, None, "needs its vocabulary of 16 tokens. Copy"),
        ("bpe.model", icefall_pieces(14), "bpe.model has 14"),
        ("bpe.model", b"version https://git-lfs", "cannot be read as SentencePiece"),
        ("bbpe.model", b"", "are bytes"),
        ("tokens.txt", b"<eps> 0\nSIL 1\n", "must begin with <blk>"),
        ("tokens.txt", b"<blk> 0\n<sos/eos> 1\n<unk> 2\nA 4\n", "lacks a number"),
        ("tokens.txt", b"<blk> 0\nA\n", "Line 2 "),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_missing_or_wrong_vocabulary_is_refused(tmp_path, model, name, content, message):
    write_icefall(tmp_path, model).with_name("bpe.model").unlink()
    if name:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(Refused, match=message):
        load(tmp_path)


class Code:
    def __reduce__(self):
        return os.mkdir, ("has-run",)


def older(tensors):
    kept = {name: x for name, x in tensors.items() if "bypass_mid" not in name}
    return {name.replace("encoder_embed", "encoder.encoder_embed"): x for name, x in kept.items()}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (older, "older Zipformer, of icefall's pruned_transducer_stateless7"),
        (lambda x: x | {"encoder.encoders.0.layers.0.adapter.weight": torch.ones(1)}, "adapter"),
        (lambda x: x | {"ctc_output.1.bias": torch.full((TOKENS,), torch.nan)}, "not finite"),
        (lambda x: x | {"encoder.downsample_output.bias": torch.ones(3)}, r"is \[3\]"),
        (lambda x: {k: y for k, y in x.items() if "conv.7" not in k}, "no whole Zipformer"),
        (lambda x: x | {"other": Code()}, r"holds code \(posix.mkdir\)"),
    ],
)
def test_another_model_is_refused_by_name(tmp_path, monkeypatch, model, change, message):
    monkeypatch.chdir(tmp_path)
    torch.save({"model": change(icefall_tensors(model))}, write_icefall(tmp_path, model))
    with pytest.raises(Refused, match=message):
        load(tmp_path)
    assert not (tmp_path / "has-run").exists()


def test_a_file_that_is_cut_short_or_has_a_flipped_bit_is_refused(tmp_path, model):
    path = write_icefall(tmp_path, model)
    content = path.read_bytes()
    place = content.index(model.ctc_output.bias.detach().numpy().tobytes())
    flipped = content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :]
    for damaged in (content[:-2000], flipped):
        path.write_bytes(damaged)
        with pytest.raises(Refused, match="is damaged"):
            load(path)


def test_the_average_over_epochs_is_the_mean_between_two_running_means(tmp_path, model):
    tensors = icefall_tensors(model)
    for epoch in (1, 2, 3):  # After n updates the weights are n times these.
        mean = {name: x.double() * 100 * epoch / 2 for name, x in tensors.items()}
        settings = {"batch_idx_train": 100 * epoch + 7, "average_period": 50, "num_heads": "1"}
        write_icefall(tmp_path, model, f"epoch-{epoch}.pt", model_avg=mean, **settings)
    assert "updates 100 to 300" in asr("average", tmp_path, "--last", 2)
    found = load_model(tmp_path / "averages/epoch-1-to-epoch-3")
    torch.testing.assert_close(found.ctc_output.weight, 200 * model.ctc_output.weight)
    assert found.architecture.stacks[0].heads == 1

    first = tmp_path / "epoch-1.pt"
    other = write_icefall(tmp_path / "other", model, model_avg=tensors, **settings | {"seed": 1})
    for arguments, message in {
        (tmp_path, "--last", 2): "averages/epoch-1-to-epoch-3",
        (tmp_path, "--last", 3): "epoch-0.pt, which is not there",
        (tmp_path, "--best", 1): "--best",
        (first,): "the two files at the ends",
        (first, first): "both averaged 100 updates",
        (first, other): "not of one run",
        (first, write_icefall(tmp_path / "bare", model)): "no running average",
    }.items():
        assert message in asr("average", *arguments, expect=2)
    assert "Add --format onnx" in asr("export", first, tmp_path / "out", expect=2)
