"""Keeping, extending and replacing a pretrained head, and by default doing what suits the text."""

# ruff: noqa: RUF001 (the letters that look Latin are the subject here)

import json
import shutil

import pytest
import tokenizers
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from asr_core.models.encoders.export.tokenizers import convert_pieces
from asr_core.models.encoders.vocabulary.pieces import read_pieces
from asr_core.tokenizer import BLANK, FIRST_PIECE, UNKNOWN, Tokenizer
from tests.models.small_encoders import (
    PIECES,
    as_batch,
    fine_tune,
    load,
    noise,
    their_input,
    write_parakeet,
    write_w2v_bert,
)
from tests.models.small_wav2vec2 import write_wav2vec2
from tests.support import asr, assert_identical
from tests.trainer.direct import DirectRun
from tests.trainer.test_vocabulary import translated

CYRILLIC = dict(zip("DOREMIFA", "ДОРЕМИФА", strict=True))


@pytest.fixture(scope="module")
def parakeet(tmp_path_factory):
    return write_parakeet(tmp_path_factory.mktemp("parakeet"))


def begin(folder, corpus, pretrained, preset="parakeet", **overrides):
    options = {"train__max_steps": 0, "checkpoint__keep_last": 9, "schedule": "constant"}
    options |= {"memory__preflight": False}
    return fine_tune(folder, corpus, preset, pretrained, DirectRun, **options | overrides)


def tokenizer_of(run):
    return Tokenizer((run.checkpoint() / "tokenizer.model").read_bytes())


def with_one_word(corpus, folder, word):
    listing = shutil.copytree(corpus, folder) / "train/1/1/1-1.trans.txt"
    listing.write_text(listing.read_text().rstrip() + f" {word}\n", encoding="utf-8")
    return folder


@pytest.mark.parametrize("head", ["CTC", "TDT"])
@torch.no_grad()
def test_a_few_missing_letters_are_added_and_change_no_output(tmp_path, corpus, head):
    pretrained = write_parakeet(tmp_path / "model", head)
    with torch.enable_grad():
        run = begin(tmp_path, with_one_word(corpus, tmp_path / "corpus", "RÉ?"), pretrained).here()
    assert "extended by 2 tokens" in run.output
    before, after = load(pretrained), load(run.exp_dir)
    size = len(before.tokenizer)
    assert after.tokenizer.pieces[:size] == before.tokenizer.pieces
    assert sorted(after.tokenizer.pieces[size:]) == ["?", "é"]
    assert after.tokenizer.encode("do re mi fa") == before.tokenizer.encode("do re mi fa")
    assert after.tokenizer.decode(after.tokenizer.encode("ré?")) == "ré?"
    old = before.model.state_dict()
    assert all(
        x[: len(old[key])].equal(old[key]) for key, x in after.model.state_dict().items() if x.dim()
    )
    if head == "CTC":
        paths = (x.model(*as_batch(x, noise(32_000))).log_probs.argmax(-1) for x in (before, after))
        assert next(paths).equal(next(paths))


def test_an_extended_head_resumes_exactly_without_its_files_and_exports(tmp_path, corpus, parakeet):
    mixed = translated(corpus, tmp_path / "corpus", {"D": "Д", "O": "О"})
    reference = begin(tmp_path / "reference", mixed, parakeet).here(train__max_steps=2)
    own = shutil.copytree(parakeet, tmp_path / "model")
    run = begin(tmp_path, mixed, own).here(train__max_steps=1)
    shutil.rmtree(own)
    assert_identical(run.here(train__max_steps=2), reference)
    tokenizer = tokenizer_of(run)
    assert tokenizer.split("до re") == ["▁до", "▁re"]  # A quarter of the text gets pieces too.
    asr("export", run.exp_dir, tmp_path / "out")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").tokenize("до re") == [
        "▁до",
        "▁re",
    ]
    assert load(tmp_path / "out").tokenizer.pieces == tokenizer.pieces


@pytest.mark.parametrize("head", ["auto", "extend", "new"])
def test_another_alphabet_gets_the_text_s_own_pieces_unless_told_otherwise(
    tmp_path, corpus, parakeet, head
):
    russian = translated(corpus, tmp_path / "corpus", CYRILLIC)
    run = begin(tmp_path, russian, parakeet, model__head=head).here()
    tokenizer = tokenizer_of(run)
    assert tokenizer.split("до фа") == ["▁до", "▁фа"]
    assert ("▁do" in tokenizer.pieces) == (head == "extend")
    rows = load_file(parakeet / "model.safetensors")["ctc_head.weight"][:, :, 0]
    ours = run.tensors()["ctc_output.weight"]
    kept = {BLANK: len(PIECES), tokenizer.pieces.index("▁"): PIECES.index("▁")}
    assert [ours[token].equal(rows[row]) for token, row in kept.items()] == [head != "new"] * 2


def test_letters_extend_a_head_of_letters_and_a_model_without_one_gets_a_new_one(tmp_path, corpus):
    mixed = translated(corpus, tmp_path / "corpus", {"D": "Д", "F": "Ф"})
    letters = write_w2v_bert(tmp_path / "letters", has_head=True)
    run = begin(tmp_path / "1", mixed, letters, "w2v_bert", tokenizer__kind="bpe").here()
    assert sorted(tokenizer_of(run).pieces[len(load(letters).tokenizer) :]) == ["Д", "Ф"]
    # Like facebook/wav2vec2-base, this has a vocabulary but no head.
    bare = write_wav2vec2(tmp_path / "bare", "Wav2Vec2ForPreTraining")
    assert "The head is new" in begin(tmp_path / "2", mixed, bare, "w2v_bert").here().output
    refused = begin(tmp_path / "3", mixed, bare, "w2v_bert", model__head="extend").here(expect=2)
    assert "has no CTC head" in refused.output


def write_faint(folder, **settings):
    """Its last LayerNorm is as weak as that of the published w2v-BERT."""
    weights = load_file(write_w2v_bert(folder, **settings) / "model.safetensors")
    for name, x in weights.items():
        if "layers.1.final_layer_norm" in name:
            x.fill_(0.06 if name.endswith("weight") else 0.01)
        elif name.startswith("adapter."):
            x.mul_(0.1)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize(
    ("settings", "head", "factor"),
    [
        ({}, "auto", 16),
        ({"has_head": True}, "auto", 1),
        ({"has_head": True}, "new", 16),
        ({"add_adapter": True}, "auto", 1),  # No LayerNorm ends this encoder.
    ],
)
def test_a_new_head_starts_from_blanks_and_gets_a_faint_output_amplified(
    tmp_path, corpus, settings, head, factor
):
    pretrained = write_faint(tmp_path / "model", **settings)
    run = begin(tmp_path, corpus, pretrained, "w2v_bert", model__head=head).here()
    ours = load(run.checkpoint())
    encoding = ours.model(*as_batch(ours, noise(20_400)))
    theirs = transformers.AutoModel.from_pretrained(pretrained)
    hidden = theirs(**their_input(pretrained, noise(20_400)))[0]
    torch.testing.assert_close(encoding.hidden, factor * hidden, atol=1e-4, rtol=0)
    blanks = encoding.log_probs[0, :, BLANK].exp()
    assert ((blanks > 0.8) & (blanks < 0.9)).all() == ("The head is new" in run.output)


@pytest.mark.parametrize(
    ("settings", "rate"),
    [
        ({}, 5e-4),
        ({"optim__groups": "[{match: '*.weight', weight_decay: 0}]"}, 5e-4),
        ({"optim__groups": "[{match: 'ctc_output.*', lr_scale: 0.1}]"}, 5e-5),
        ({"optim__lr": 2e-3}, 2e-3),
        ({"schedule": "noam", "schedule__warmup_steps": 1, "schedule__factor": 0.0016}, 5e-4),
    ],
)
def test_a_new_head_has_a_least_learning_rate_also_once_it_is_resumed(
    tmp_path, corpus, settings, rate
):
    """Adam's first step is as large as the learning rate, and the head begins at zero."""
    pretrained = write_faint(tmp_path / "model")
    run = begin(tmp_path, corpus, pretrained, "w2v_bert", **{"optim__lr": None} | settings)
    run.here().here(train__max_steps=1)
    assert run.tensors()["ctc_output.weight"].abs().max() == pytest.approx(rate, rel=0.01)


def test_a_head_that_is_kept_learns_at_the_rate_of_its_encoder(tmp_path, corpus):
    pretrained = write_faint(tmp_path / "model", has_head=True)
    run = begin(tmp_path, corpus, pretrained, "w2v_bert", optim__lr=1e-4)
    before = run.here().tensors()["ctc_output.weight"]
    after = run.here(train__max_steps=1).tensors()["ctc_output.weight"]
    assert (after - before).abs().max() == pytest.approx(1e-4, rel=0.01)


def test_an_output_is_amplified_once_however_a_run_goes_on(tmp_path, corpus):
    pretrained = write_faint(tmp_path / "model")
    run = begin(tmp_path, corpus, pretrained, "w2v_bert", model__lora_rank=2)
    run.here().here(train__max_steps=1)
    asr("export", run.exp_dir, tmp_path / "out")
    from_export = begin(tmp_path / "1", corpus, tmp_path / "out", "w2v_bert", model__head="new")
    options = {"checkpoint__finetune_from_model": run.exp_dir, "checkpoint__new_vocabulary": True}
    from_run = begin(tmp_path / "2", corpus, pretrained, "w2v_bert", model__lora_rank=2, **options)
    for each in (run, from_export.here(), from_run.here()):
        scale = each.tensors()["encoder.encoder.layers.1.final_layer_norm.weight"]
        assert scale.tolist() == pytest.approx([16 * 0.06] * 16)


def test_tokens_that_are_too_short_for_the_frames_are_replaced_or_refused(
    tmp_path, corpus, parakeet
):
    wordy = translated(
        corpus,
        tmp_path / "corpus",
        {"O": "OAMIAMAR", "E": "EFAFAIR", "I": "IDIDIDAR", "A": "ARIFORO"},
    )
    run = begin(tmp_path, wordy, parakeet, tokenizer__vocab_size=40)
    refused = run.here(model__head="new", tokenizer__kind="char", expect=2).output
    assert "12.5 frames a second" in refused and "set tokenizer.kind=bpe" in refused
    assert "set model.head=new and" in run.here(model__head="extend", expect=2).output
    assert "the text's own" in run.here(train__max_steps=2).output
    assert not run.events("set_aside")


def test_an_export_s_head_extends_where_a_checkpoint_s_cannot(tmp_path, corpus):
    """Without an <s> of its own, the head gets a row that can never win. No new one is like it."""
    letters = write_w2v_bert(tmp_path / "letters", has_head=True)
    vocabulary = letters / "vocab.json"
    vocabulary.write_text(vocabulary.read_text().replace("<s>", "x"))
    first = begin(tmp_path / "first", corpus, letters, "w2v_bert").here()
    asr("export", first.exp_dir, tmp_path / "out")
    more = with_one_word(corpus, tmp_path / "corpus", "RÉ")
    run = begin(tmp_path, more, tmp_path / "out", "w2v_bert", model__head="extend")
    refused = run.here(checkpoint__finetune_from_model=first.exp_dir, expect=2)
    assert "lacks É, and model.head=extend cannot" in refused.output
    biases = run.here().tensors()["ctc_output.bias"]
    assert tokenizer_of(run).pieces[-1] == "É" and biases.min() < -1000 and abs(biases[-1]) < 1


WORDS = st.lists(st.text("abcé", min_size=1, max_size=7), min_size=1, max_size=30).map(" ".join)


@pytest.mark.parametrize("kind", ["BPE", "Unigram"])
@settings(max_examples=15, deadline=None, derandomize=True)
@given(corpus_text=WORDS, text=WORDS)
def test_pieces_spell_alike_in_transformers_in_sentencepiece_and_in_the_export(
    tmp_path_factory, kind, corpus_text, text
):
    backend = tokenizers.Tokenizer(getattr(tokenizers.models, kind)())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    options = {"vocab_size": 30, "special_tokens": ["<unk>", "<pad>"], "show_progress": False}
    trainer = tokenizers.trainers.BpeTrainer(**options)
    if kind == "Unigram":
        trainer = tokenizers.trainers.UnigramTrainer(**options, unk_token="<unk>")
    backend.train_from_iterator([f"{corpus_text} a b c é"], trainer)
    folder = tmp_path_factory.mktemp("tokenizer")
    backend.save(str(folder / "tokenizer.json"))
    config = transformers.ParakeetCTCConfig(vocab_size=backend.get_vocab_size(), pad_token_id=1)
    tokenizer, rows = read_pieces(str(folder), config)
    assert rows[:FIRST_PIECE] == [1, None, 0] and UNKNOWN in tokenizer.encode("z")
    ours = [rows[token] for token in tokenizer.encode(text)]
    theirs = backend.encode(text).ids
    exported, order = convert_pieces(tokenizer, config)
    again = [rows[order[row]] for row in exported.encode(text, add_special_tokens=False)]
    if kind == "BPE":
        assert ours == theirs == again
    else:  # Equally likely spellings may be chosen differently.
        scores = [score for _, score in json.loads(backend.to_str())["model"]["vocab"]]
        totals = [sum(scores[row] for row in each) for each in (ours, theirs, again)]
        assert totals == pytest.approx([totals[1]] * 3, abs=1e-3)
    assert tokenizer.decode(tokenizer.encode(text)) == text
