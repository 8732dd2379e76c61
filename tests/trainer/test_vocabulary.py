"""A pretrained head's own vocabulary: its case, what it cannot spell, and its blank."""

# ruff: noqa: RUF001 (the letters that look Latin are the subject here)

import json
import shutil

import pytest
import torch
import transformers
import yaml
from safetensors.torch import load_file, save_file

from asr_core import layers
from asr_core.models.encoders.ctc import CtcModel
from asr_core.models.vocabulary import follow_case
from asr_core.tokenizer import BLANK, SOS_EOS, UNKNOWN, TextConfig, Tokenizer
from tests.models.small_wav2vec2 import write_wav2vec2
from tests.support import Run, asr
from tests.trainer.direct import DirectRun


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Like a trained head, this gives its blank, in row 0, for most frames."""
    folder = write_wav2vec2(tmp_path_factory.mktemp("original"))
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.bias"][0] = 8.0
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def variant(original, folder, names, pad_token_id=0, swap_rows=False):
    """Copy the model, and give some tokens other `names`."""
    shutil.copytree(original, folder)
    rows = json.loads((folder / "vocab.json").read_text())
    (folder / "vocab.json").write_text(json.dumps({names.get(k, k): v for k, v in rows.items()}))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"pad_token_id": pad_token_id}))
    if swap_rows:
        tensors = load_file(folder / "model.safetensors")
        for name in ("lm_head.weight", "lm_head.bias"):
            tensors[name][[0, 1]] = tensors[name][[1, 0]]
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def with_own_head(folder, corpus, pretrained, **overrides):
    options = {"+exp": "wav2vec2_quick", "model__pretrained": pretrained, "train__max_steps": 1}
    return DirectRun(folder, corpus, **options | overrides)


def translated(corpus, folder, letters):
    shutil.copytree(corpus, folder)
    for listing in folder.glob("*/*/*/*.trans.txt"):
        text = listing.read_text().translate(str.maketrans(letters))
        listing.write_text(text, encoding="utf-8")
    return folder


@pytest.mark.parametrize(
    ("letters", "language", "sentence", "case"),
    [
        ("οδσςό", "el", "ΟΔΌΣ Σός", "lower"),
        ("πρωτεΐνη", "el", "Πρωτεΐνη", "lower"),
        ("kiırş", None, "Kır şiir", "lower"),
        ("kiırş", "tr", "KIR ŞİİR", "upper"),
        ("maßens", "de", "Maßen Massen", "upper"),
        ("abAB", None, "Ab bA", "keep"),
        (["a", "b", "ab"], None, "AB", "lower"),
    ],
)
def test_the_text_and_the_vocabulary_meet_in_one_case(
    tmp_path, original, letters, language, sentence, case
):
    shutil.copytree(original, tmp_path, dirs_exist_ok=True)
    tokens = ["<pad>", "<s>", "</s>", "<unk>", "|", *letters]
    (tmp_path / "vocab.json").write_text(json.dumps({x: n for n, x in enumerate(tokens)}))
    text = TextConfig(language=language)
    tokenizer = layers.pretrained_tokenizer(str(tmp_path), text)
    follow_case(text, tokenizer)
    assert text.case == case and len(set(tokenizer.pieces)) == len(tokens)
    assert UNKNOWN not in tokenizer.encode(text.normalize(sentence))
    assert layers.pretrained_tokenizer(str(tmp_path), text).pieces == tokenizer.pieces


def test_a_greek_head_has_the_losses_and_errors_of_the_same_head_in_latin_letters(
    tmp_path, corpus, original
):
    letters = dict(zip("DOREMIFA", "σορςμιφα", strict=True))
    pretrained = variant(original, tmp_path / "pretrained", letters)
    greek = translated(corpus, tmp_path / "corpus", letters)
    run = Run(tmp_path / "greek", greek)  # The launcher hands the case on to later commands.
    run.overrides = with_own_head(run.folder, greek, pretrained, train__max_steps=2).overrides
    reference = with_own_head(tmp_path / "latin", corpus, original, train__max_steps=2).here()
    run.here(train__max_steps=1)
    shutil.rmtree(pretrained)
    assert run.here().column("loss") == reference.column("loss")
    assert yaml.safe_load((run.checkpoint() / "config.yaml").read_text())["text"]["case"] == "lower"
    ours, theirs = (each.here("decode.py").result("greedy") for each in (run, reference))
    assert ours["wer"] == theirs["wer"]
    written = "".join(x.read_text() for x in run.exp_dir.glob("decode/dev/greedy/*.txt"))
    assert "σο" in written and "ΣΟ" not in written


def test_a_head_that_cannot_spell_the_text_is_refused_before_anything_is_trained(
    tmp_path, corpus, original
):
    cyrillic = translated(corpus, tmp_path / "corpus", {"D": "Д", "F": "Ф"})
    run = with_own_head(tmp_path, cyrillic, original).here(expect=2)
    assert "model.head=new" in run.output and "Д" in run.output
    assert not list(run.exp_dir.glob("checkpoints/step-*"))
    run.here(model__head="new")
    assert "Д" in Tokenizer((run.checkpoint() / "tokenizer.model").read_bytes()).pieces


@pytest.mark.parametrize(
    ("pad_token_id", "swap_rows"),
    [(0, False), (1, False), (1, True), (0, True)],
    ids=["from fairseq", "from fairseq, naming <pad>", "trained by transformers", "naming <s>"],
)
def test_the_blank_comes_first_wherever_the_head_has_it(
    tmp_path, original, pad_token_id, swap_rows
):
    names = {"<pad>": "<s>", "<s>": "<pad>"}
    folder = variant(original, tmp_path / "pretrained", names, pad_token_id, swap_rows)
    ours, expected = (layers.Wav2Vec2(str(x), 13, own_head=True) for x in (folder, original))
    torch.testing.assert_close(ours.ctc_output.state_dict(), expected.ctc_output.state_dict())
    assert ours.ctc_output.bias[BLANK] == 8.0 and ours.training


def test_a_head_whose_blank_is_bos_trains_and_exports_as_any_other(tmp_path, corpus, original):
    pretrained = variant(original, tmp_path / "pretrained", {"<pad>": "<s>", "<s>": "<pad>"}, 1)
    run = with_own_head(tmp_path / "run", corpus, pretrained).here()
    reference = with_own_head(tmp_path / "reference", corpus, original).here()
    assert run.column("loss") == reference.column("loss")
    asr("export", run.exp_dir, tmp_path / "exported")
    theirs = transformers.AutoModelForCTC.from_pretrained(tmp_path / "exported")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "exported")
    assert theirs.lm_head.bias.argmax() == theirs.config.pad_token_id == tokenizer.pad_token_id
    again = layers.Wav2Vec2(str(tmp_path / "exported"), 13, own_head=True)
    assert again.ctc_output.weight.equal(run.tensors()["ctc_output.weight"])


def test_a_checkpoint_keeps_its_rows_as_they_were_trained(tmp_path, corpus, original):
    """Release 0.9.0 trained such a head with its blank in the row of sos/eos."""
    pretrained = variant(original, tmp_path / "pretrained", {}, swap_rows=True)
    run = with_own_head(tmp_path, corpus, pretrained)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CtcModel, "_put_blank_first", lambda self: None)
        run.here()
    assert run.here(train__max_steps=2).tensors()["ctc_output.bias"].argmax() == SOS_EOS
