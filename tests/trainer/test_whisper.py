"""Fine-tuning a small random Whisper, under the trainer's guarantees."""

import csv
import json
import shutil

import pytest
import soundfile
import torch
import transformers

from asr_core.inference import Recognizer, load_model
from asr_core.models.whisper.decoding import WindowDecoder
from asr_core.models.whisper.targets import TargetFormat
from tests.models.small_wav2vec2 import write_wav2vec2
from tests.models.small_whisper import fine_tune, write_whisper
from tests.speech import audio_of, write_part
from tests.support import ROOT, asr, assert_identical, assert_same_objective


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    return write_whisper(tmp_path_factory.mktemp("whisper"), ends_soon=True)


def spy_on(monkeypatch, owner, name):
    """Return the list of the method's calls, each as its arguments and its result."""
    calls = []
    method = getattr(owner, name)

    def spy(self, *args, **kwargs):
        calls.append((args, method(self, *args, **kwargs)))
        return calls[-1][1]

    monkeypatch.setattr(owner, name, spy)
    return calls


def test_updates_are_the_same_whole_split_and_on_two_ranks(
    tmp_path, corpus, pretrained, monkeypatch
):
    targets = spy_on(monkeypatch, TargetFormat, "build")
    reference = fine_tune(tmp_path / "whole", corpus, pretrained).here()
    timelines = [args[0] for args, _ in targets]
    assert {min(2, len(each.segments)) for each in timelines} == {0, 1, 2}
    assert any(each.cut_off for each in timelines) and any(each.earlier for each in timelines)
    trained = [name for names in reference.column("utterances") for name in names]
    assert len(set(trained)) == len(trained) > 10
    split = fine_tune(tmp_path / "split", corpus, pretrained, train__micro_batch_seconds=1).here()
    assert sum(split.column("micro_batches")) > sum(reference.column("micro_batches"))
    assert_same_objective(split, reference)
    ranks = fine_tune(tmp_path, corpus, pretrained, distributed__nproc=2, data__num_workers=1)
    assert_same_objective(ranks.train(), reference)


def test_it_resumes_exactly_after_a_kill_without_the_pretrained_files(tmp_path, corpus, pretrained):
    own = shutil.copytree(pretrained, tmp_path / "pretrained")
    options = {"model__dropout": 0.1, "train__max_steps": None, "train__max_epochs": 2}
    reference = fine_tune(tmp_path / "reference", corpus, own, **options).here()
    run = fine_tune(tmp_path, corpus, own, checkpoint__every_steps=3, **options)
    process = run.start(faults=[{"at": "loop", "after": str(run.checkpoint(3)), "do": "kill"}])
    assert run.finish(process, expect=None) == -9
    assert 3 <= len(run.metrics) < len(reference.metrics)
    shutil.rmtree(own)
    assert_identical(run.here(), reference)
    rates = run.column("lr")
    assert rates[0] == max(rates) == 1e-2 and rates[-1] < 0.15 * rates[0]
    assert run.here("decode.py", decode__method="beam").result("beam")["utterances"] == 5


def test_the_schedule_fits_the_epochs_that_follow_a_reset_of_the_data(tmp_path, corpus, pretrained):
    options = {"train__max_steps": None, "train__max_epochs": 1, "train__batch_seconds": 12}
    run = fine_tune(tmp_path, corpus, pretrained, **options).here()
    done = len(run.metrics)
    run.here(checkpoint__reset_dataloader=True, checkpoint__reset_lr_scheduler=True)
    assert run.column("lr")[done:] == run.column("lr")[:done] and done > 3


def test_a_real_memory_cap_changes_no_update(tmp_path, corpus):
    wide = write_whisper(tmp_path / "wide", ends_soon=True, encoder_ffn_dim=4096, encoder_layers=6)
    options = {"train__max_steps": 2, "train__batch_seconds": 18, "memory__wait_seconds": 1}
    options |= {"whisper__joined": 1}
    # Any cap turns oneDNN off, which rounds differently. So the reference has one, out of reach.
    reference = fine_tune(tmp_path / "reference", corpus, wide, memory__limit_mb=4000, **options)
    peak = max(reference.train().column("peak_memory_mb"))
    run = fine_tune(tmp_path, corpus, wide, memory__limit_mb=peak - 60, **options).train()
    assert sum(run.column("oom_retries")) > 0 == sum(reference.column("oom_retries"))
    assert not run.events("set_aside") and not run.events("window_taken_apart")
    assert_same_objective(run, reference)


def test_only_the_utterance_at_fault_is_set_aside_and_none_is_cut(
    tmp_path, pretrained, monkeypatch
):
    names = write_part(tmp_path / "train", [4.5, *[1.0] * 9])
    write_part(tmp_path / "dev", [9.0], speaker=2)
    listing = tmp_path / "train/1/1/1-1.trans.txt"
    lines = listing.read_text().splitlines()
    listing.write_text("\n".join([lines[0], lines[1] + " MI" * 40, *lines[2:]]))
    options = {"whisper__joined": 1, "train__batch_seconds": 20, "data__io_retry_seconds": 0}
    run = fine_tune(tmp_path, tmp_path, pretrained, **options).here(train__max_steps=0)
    audio_of(tmp_path, names[2]).write_bytes(b"damaged")
    windows = spy_on(monkeypatch, WindowDecoder, "sample")
    run.here(train__max_steps=1)
    causes = {each["utterance"]: each["cause"] for each in run.events("set_aside")}
    assert causes == {names[0]: "too_long", names[1]: "too_long", names[2]: "unreadable"}
    assert run.column("utterances") == [names[3:]] and run.events("window_taken_apart")
    # The long utterance of the dev set is decoded to its end.
    assert sum(len(args) == 2 for args, _ in windows) >= 3 and not run.events("not_decoded")


def test_each_utterance_has_its_language_and_none_is_guessed(tmp_path, pretrained, monkeypatch):
    write_part(tmp_path, [1.0] * 6, beeps=True)
    with (tmp_path / "a.csv").open("w", newline="") as file:
        paths = sorted(tmp_path.glob("*/*/*.flac"))
        rows = [[path, "Да" if n % 2 else "Do.", "ru" * (n % 2)] for n, path in enumerate(paths)]
        csv.writer(file).writerows([["path", "text", "language"], *rows])
    options = {"data__train": "a.csv", "data__dev": "a.csv", "data__test": "[]"}
    run = fine_tune(tmp_path, tmp_path, pretrained, train__max_steps=1, **options)
    run.script = ROOT / "recipes/custom/train.py"
    assert "Set text.language" in run.here(expect=2).output
    targets = spy_on(monkeypatch, TargetFormat, "build")
    searches = spy_on(monkeypatch, WindowDecoder, "sample")
    run.here(text__language="en")
    assert "Not all utterances are in text.language=en" in run.output
    english, russian = 259, 260
    languages = {(x.tokens[1], args[1]) for args, _ in targets for x in args[0].segments}
    assert {language for _, language in languages} == {english, russian} and len(languages) == 2
    greedy = [x for args, _ in searches if len(args) == 2 for x in args[1]]
    assert sorted(x.prompt[1] for x in greedy) == [english] * 3 + [russian] * 3
    detections = spy_on(monkeypatch, WindowDecoder, "detect_languages")
    for language, token in ((None, english), ("Russian", russian), ("auto", None)):
        Recognizer(run.exp_dir, language=language).transcribe(paths[0])
        assert searches[-1][0][1][0].prompt[1] == (token or detections[0][1][0])
    assert len(detections) == 1


@pytest.mark.parametrize("rank", [0, 2])
def test_transformers_computes_the_same_with_the_export(tmp_path, corpus, pretrained, rank):
    options = {"model__lora_rank": rank, "text__language": "ru", "train__max_steps": 2}
    run = fine_tune(tmp_path, corpus, pretrained, optim__lr=None, **options).here()
    assert run.column("lr")[0] == (1e-3 if rank else 5e-5)
    stateful = {key.rpartition("/")[0] for key in run.tensors("optimizer")}
    if rank:
        assert stateful == {name for name in run.tensors() if "lora_" in name}
    else:
        assert run.tensors().keys() - stateful == {"whisper.model.encoder.embed_positions.weight"}
    folder = tmp_path / "exported"
    asr("export", run.exp_dir, folder)
    assert not [x for x in folder.glob("*.json") if str(tmp_path.parent) in x.read_text()]
    generation = json.loads((folder / "generation_config.json").read_text())
    assert generation["language"] == "<|ru|>" and generation["begin_suppress_tokens"] == []
    stock = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(folder)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    path = audio_of(corpus, "2-1-0004")
    inputs = processor(soundfile.read(path)[0], sampling_rate=16_000, return_tensors="pt")
    tokens = torch.tensor([processor.tokenizer("DO Да").input_ids])
    theirs = stock(**inputs, decoder_input_ids=tokens).logits
    ours = load_model(run.exp_dir).whisper(**inputs, decoder_input_ids=tokens).logits
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    before = load_model(pretrained).whisper(**inputs, decoder_input_ids=tokens).logits
    assert not torch.allclose(ours, before, atol=1e-3)
    assert stock.generate(**inputs, return_timestamps=True, max_new_tokens=4).numel()
    assert processor.decode(tokens[0], skip_special_tokens=True) == "DO Да"
    asr("export", run.exp_dir, tmp_path / "plain", "--format", "plain")
    texts = {Recognizer(x).transcribe(path) for x in (run.exp_dir, folder, tmp_path / "plain")}
    assert len(texts) == 1 and texts != {""}


def test_settings_that_do_not_suit_whisper_are_refused(tmp_path, corpus, pretrained):
    run = fine_tune(tmp_path, corpus, pretrained)
    for overrides, reason in (
        ({"features__normalize": "utterance"}, "none for Whisper"),
        ({"decode__lm": "train"}, "takes no decode.lm"),
        ({"loss__consistency_weight": 0.2}, "Whisper has none"),
        ({"schedule__warmup_steps": 5}, "no effect with schedule=fitted"),
        ({"model__pretrained": write_wav2vec2(tmp_path / "other")}, "take +exp=wav2vec2"),
        ({"+exp": "wav2vec2"}, "Train it with +exp=whisper"),
    ):
        assert reason in run.here(expect=2, **overrides).output
