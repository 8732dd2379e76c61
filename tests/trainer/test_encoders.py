"""Fine-tuning small random Parakeet, w2v-BERT and MMS models, under the trainer's guarantees."""

import json
import shutil
from unittest import mock

import pytest
import soundfile
import torch
import transformers

from asr_core.inference import Recognizer
from asr_core.tokenizer import BLANK
from tests.models.small_encoders import (
    KINDS,
    RATE,
    as_batch,
    fine_tune,
    load,
    noise,
    their_input,
    write_other,
    write_parakeet,
)
from tests.speech import audio_of
from tests.support import asr, assert_identical, assert_same_objective
from tests.trainer.direct import DirectRun


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return tmp_path_factory.mktemp("encoders")


@pytest.fixture
def start(folders, corpus):
    """Return the function that gives a run of a kind of model, which is written once."""

    def start(folder, kind, run_class=DirectRun, **overrides):
        preset, write = KINDS[kind]
        if not (folders / kind).exists():
            write(folders / kind)
        if kind == "mms":
            overrides = {"text__language": "tr"} | overrides
        return fine_tune(folder, corpus, preset, folders / kind, run_class, **overrides)

    return start


@pytest.mark.parametrize("kind", KINDS)
def test_updates_are_the_same_whole_split_and_on_two_sharded_ranks(tmp_path, start, kind):
    # So little dropout drops nothing, but it leaves layer drop on.
    options = {"model__dropout": 1e-12, "model__layer_drop": 0.4, "model__mask_time": 0}
    reference = start(tmp_path / "whole", kind, **options).here()
    assert "BatchNorm" not in reference.output and "run alone" not in reference.output
    steps = {int(x) for name, x in reference.tensors("optimizer").items() if name.endswith("/step")}
    assert max(steps) == 3 > min(steps)
    options |= {"memory__preflight": False}
    split = start(tmp_path / "split", kind, train__micro_batch_seconds=2, **options).here()
    assert sum(split.column("micro_batches")) > 2 * sum(reference.column("micro_batches"))
    assert_same_objective(split, reference)
    options |= {"distributed__nproc": 2, "distributed__shard_optimizer": True}
    options |= {"data__num_workers": int(kind == "w2v_bert")}  # They get transformers' extractor.
    assert_same_objective(start(tmp_path, kind, **options).train(), reference)


@pytest.mark.parametrize(
    ("kind", "rank"),
    [*((kind, 0) for kind in KINDS), ("parakeet_tdt", 2), ("w2v_bert", 2), ("parakeet_ctc", 2)],
)
def test_it_resumes_exactly_without_its_files_and_transformers_computes_the_same_with_its_export(
    tmp_path, corpus, folders, start, kind, rank, monkeypatch
):
    # A new head that starts from blanks would give no words to compare.
    monkeypatch.setattr("asr_core.models.encoders.ctc.start_from_blanks", lambda layer: None)
    options = {"model__dropout": 0.1, "model__layer_drop": 0.2, "model__lora_rank": rank}
    options |= {"schedule": "constant", "schedule__warmup_steps": 1, "memory__preflight": False}
    reference = start(tmp_path / "reference", kind, **options).here()
    own = shutil.copytree(folders / kind, tmp_path / "pretrained")
    run = start(tmp_path, kind, model__pretrained=own, **options).here(train__max_steps=1)
    shutil.rmtree(own)
    first = run.tensors()
    assert_identical(run.here(), reference)
    changed = {name for name, x in run.tensors().items() if not x.equal(first[name])}
    in_encoder = {name for name in changed if name.startswith(("encoder.", "wav2vec2."))}
    assert changed > in_encoder != set() and not any("running_" in name for name in changed)
    if rank or kind == "mms":
        assert all((".lora_" if rank else ".adapter_layer.") in name for name in in_encoder)

    exported = tmp_path / "exported"
    asr("export", run.exp_dir, exported)
    assert str(tmp_path) not in "".join(path.read_text() for path in exported.glob("*.json"))
    sound = soundfile.read(audio_of(corpus, "2-1-0004"), dtype="float32")[0][:35_120]
    ours = load(run.exp_dir)
    processor = transformers.AutoProcessor.from_pretrained(exported)
    inputs = their_input(exported, sound)
    if ours.model.has_ctc:
        theirs = transformers.AutoModelForCTC.from_pretrained(exported).eval()
        logits = theirs(**inputs).logits
        tokens = logits.argmax(-1)
        found = ours.model(*as_batch(ours, sound)).log_probs
        best = (x.topk(8).values for x in (found, logits.log_softmax(-1)))
        torch.testing.assert_close(*best, atol=1e-4, rtol=0)
    else:
        auto_class = getattr(transformers, f"AutoModelFor{kind.partition('_')[2].upper()}")
        theirs = auto_class.from_pretrained(exported).eval()
        start_token = torch.tensor([[theirs.generation_config.decoder_start_token_id]])
        logits = theirs(**inputs, decoder_input_ids=start_token).logits[0]
        prediction = ours.model.predict(torch.tensor([[BLANK]]))[0][0]
        found = ours.model.join(ours.model(*as_batch(ours, sound)).hidden[0], prediction)
        found = torch.cat([x for x in found if x is not None], 1)
        torch.testing.assert_close(found.topk(17).values, logits.topk(17).values)
        tokens = theirs.generate(**inputs, max_new_tokens=99).sequences
    text = processor.batch_decode(tokens)[0]
    for silent in ("<s>", "</s>", "<|nospeech|>"):
        text = text.replace(silent, "")
    words = [Recognizer(x).recognize(sound, RATE).words for x in (run.exp_dir, exported)]
    # On a random TDT model transformers' search may never leave a frame. A trained one is in
    # tests/inference/test_parakeet.py.
    assert kind == "parakeet_tdt" or [word.text for word in words[0]] == text.split()
    assert text or not ours.model.has_ctc
    assert [word[:3] for word in words[0]] == [word[:3] for word in words[1]]
    sentence = ours.text.normalize("do re mi fa")
    spelt = [ours.tokenizer.pieces[token] for token in ours.tokenizer.encode(sentence)]
    if kind.startswith("parakeet"):
        assert (
            processor.tokenizer.tokenize(sentence) == spelt == ["▁do", "▁re", "▁", "mi", "▁f", "a"]
        )
        vocabularies = map(transformers.AutoTokenizer.from_pretrained, (exported, folders / kind))
        assert next(vocabularies).get_vocab() == next(vocabularies).get_vocab()
    if kind == "mms":
        theirs.load_adapter("tur")
        assert theirs(**inputs).logits.equal(logits)


def test_a_model_that_is_run_singly_keeps_the_guarantees_without_a_second_probe(tmp_path, corpus):
    own = write_other(tmp_path / "model", "wav2vec2-conformer")
    options = {"run_class": DirectRun, "schedule": "constant"}
    reference = fine_tune(tmp_path / "whole", corpus, "w2v_bert", own, **options).here()
    assert reference.output.count("padding changes an utterance's output") == 1
    split = fine_tune(tmp_path, corpus, "w2v_bert", own, train__micro_batch_seconds=2, **options)
    assert "padding changes" not in split.here(train__max_steps=1).here().output
    assert_same_objective(split, reference)


def test_a_real_memory_cap_leaves_no_trace_in_a_transducer_with_batch_norm(tmp_path, corpus):
    wide = write_parakeet(tmp_path / "wide", "TDT", intermediate_size=8192)
    options = {"train__max_steps": 2, "train__batch_seconds": 40, "memory__wait_seconds": 1}
    options |= {"memory__preflight": False}
    # Any cap turns oneDNN off, which rounds differently. So the reference has one, out of reach.
    reference = fine_tune(tmp_path / "roomy", corpus, "parakeet", wide, **options)
    peak = max(reference.train(memory__limit_mb=4000).column("peak_memory_mb"))
    run = fine_tune(tmp_path, corpus, "parakeet", wide, **options)
    run.train(memory__limit_mb=peak - 100)
    assert sum(run.column("oom_retries")) > 0 == sum(reference.column("oom_retries"))
    assert not run.events("set_aside")
    assert_same_objective(run, reference)


def test_a_new_language_of_mms_trains_a_fresh_adapter_and_head_alone(tmp_path, folders, start):
    run = start(tmp_path, "mms", text__language="fi", checkpoint__keep_last=9)
    first = run.here(train__max_steps=0).tensors()
    assert not first["wav2vec2.encoder.layers.0.adapter_layer.linear_2.weight"].any()
    assert len(first["ctc_output.bias"]) == 3 + len(set(" doremifa"))
    stateful = {key.rpartition("/")[0] for key in run.here().tensors("optimizer")}
    assert stateful == {name for name in first if "adapter_layer" in name or "ctc_" in name}
    asr("export", run.exp_dir, tmp_path / "exported")
    assert list(json.loads((tmp_path / "exported/vocab.json").read_text())) == ["fi"]
    sound = noise(16_000)
    texts = (Recognizer(x).transcribe(sound, RATE) for x in (run.exp_dir, tmp_path / "exported"))
    assert next(texts) == next(texts)
    options = {"checkpoint__finetune_from_model": run.exp_dir, "train__max_steps": 0}
    estonian = start(tmp_path / "estonian", "mms", text__language="et", **options).here()
    assert "trained for fi, and goes on as that of et" in estonian.output
    assert load(estonian.exp_dir).model.description["language"] == "et"
    english = start(tmp_path / "english", "mms", text__language=None).here(train__max_steps=0)
    assert json.loads((english.checkpoint() / "pretrained.json").read_text())["language"] == "eng"


def test_what_a_transducer_cannot_do_is_refused(tmp_path, start):
    run = start(tmp_path, "parakeet_rnnt")
    assert "no CTC output" in run.here(loss__consistency_weight=0.1, expect=2).output
    run.here(train__max_steps=0)
    assert "needs one" in asr("export", run.exp_dir, tmp_path / "onnx", "--format=onnx", expect=2)
    again = start(tmp_path / "again", "parakeet_rnnt", model__pretrained=run.exp_dir)
    assert "checkpoint.finetune_from_model" in again.here(expect=2).output


def test_a_checkpoint_without_source_code_is_built_from_its_description(tmp_path, start):
    run = start(tmp_path, "parakeet_tdt", model__lora_rank=2)
    with mock.patch("asr_core.models.compatibility.source_files", return_value={}):
        run.here(train__max_steps=1)
    assert not (run.checkpoint() / "model.py").exists()
    loaded = load(run.exp_dir)
    assert loaded.model.token_output.weight.equal(run.tensors()["token_output.weight"])
    assert loaded.model(*as_batch(loaded, noise(16_000))).lengths == 13
