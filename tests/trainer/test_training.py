import json
import os
import pty
import shutil
import subprocess
import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support import ENVIRONMENT, RECIPE, ROOT, SPEECH, Run, audio_of, needs_speech

METRICS = {"step", "epoch", "loss", "lr", "grad_norm", "audio_seconds", "wall_seconds"}
METRICS |= {"micro_batches", "oom_retries", "peak_memory_mb", "ctc_loss", "attention_loss"}


def test_a_run_leaves_the_documented_files(unbroken):
    assert unbroken.column("step") == list(range(1, 9))
    assert all(set(line) >= METRICS for line in unbroken.metrics)
    assert unbroken.status["status"] == "finished"
    (validation,) = unbroken.events("validation")
    assert validation["step"] == 8 and validation["words"] == 14 and validation["loss"] > 0
    assert "hyp:" in (unbroken.exp_dir / "train.log").read_text()
    assert "step 8/8" in unbroken.output and "\r" not in unbroken.output
    assert (unbroken.checkpoint() / "model.py").read_text() == (RECIPE / "model.py").read_text()
    subprocess.run(["sha256sum", "-c", "checksums.sha256"], cwd=unbroken.checkpoint(), check=True)
    board = EventAccumulator(str(unbroken.exp_dir / "tensorboard")).Reload()
    assert [each.value for each in board.Scalars("train/loss")] == pytest.approx(
        unbroken.column("loss")
    )
    last = unbroken.metrics[-1]
    for tag, expected in {
        "audio_seconds_per_second": last["audio_seconds"] / last["wall_seconds"],
        "data_wait_share": last["data_wait_seconds"] / last["wall_seconds"],
        "padding": last["padding"],
    }.items():
        assert board.Scalars(f"train/{tag}")[-1].value == pytest.approx(expected)
    assert board.Scalars("dev/wer")[0].step == 8 and board.Tensors("dev/samples")


def test_the_model_learns_and_decode_needs_only_exp_dir(tmp_path, own_corpus):
    quick = {"optim__lr": 5e-3, "schedule__warmup_steps": 10, "model__decoder_layers": 0}
    run = Run(
        tmp_path, own_corpus, data__augment=False, model__dim=32, train__max_steps=300, **quick
    )
    run.train(train__validate_every_steps=50, checkpoint__keep_last=1, checkpoint__every_steps=30)
    scores = {each["step"]: each["wer"] for each in run.events("validation")}
    best = min(scores, key=scores.get)
    assert scores[300] < 50 and run.steps == sorted({best, 300})

    run.overrides = {"exp_dir": run.exp_dir}
    folder = run.decode().exp_dir / "decode/dev/greedy"
    assert json.loads((folder / "wer.json").read_text())["wer"] == scores[300]
    hypotheses = (folder / "hyp.txt").read_text()
    assert [line.split()[0] for line in hypotheses.splitlines()] == [
        f"2-1-000{n}" for n in range(5)
    ]

    shutil.rmtree(folder)
    run.decode(distributed__nproc=2)
    assert (folder / "hyp.txt").read_text() == hypotheses

    audio_of(own_corpus, "2-1-0004").unlink()
    run.decode(decode__checkpoint="best", data__prepared_dir=tmp_path / "again")
    result = json.loads((folder / "wer.json").read_text())
    assert (result["step"], result["words"], result["undecoded"]) == (best, 14, 1)
    assert result["errors"] >= 4 and "2-1-0004" in run.output


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_full_precision(tmp_path, corpus, without_dropout, precision):
    run = Run(tmp_path, corpus, precision=precision, model__dropout=0).train()
    for key in ("loss", "grad_norm"):
        assert run.column(key) == pytest.approx(without_dropout.column(key), rel=0.05)
        assert run.column(key) != without_dropout.column(key)


def test_a_terminal_gets_a_bar_with_the_time_left(tmp_path, corpus):
    ours, theirs = pty.openpty()
    subprocess.run(["stty", "cols", "120", "rows", "40"], stdin=theirs, check=True)
    command = [sys.executable, RECIPE / "train.py", *Run(tmp_path, corpus).arguments()]
    process = subprocess.Popen(command, cwd=tmp_path, env=os.environ | ENVIRONMENT, stderr=theirs)
    os.close(theirs)
    screen = b""
    with pytest.raises(OSError):  # how a terminal says that the program has ended
        while True:
            screen += os.read(ours, 4096)
    assert process.wait() == 0
    assert b"%|" in screen and b"<00:0" in screen and b"audio s/s" not in screen


@needs_speech
@pytest.mark.long
def test_the_full_size_conformer_trains_on_real_speech(tmp_path):
    run = Run(tmp_path, None)
    run.overrides = {"+exp": "conformer", "exp_dir": run.exp_dir}
    run.overrides |= {"data.corpus_dir": tmp_path, "data.train": "[train]", "data.dev": "[dev]"}
    for part, source in (("train", "train-clean-5"), ("dev", "dev-clean-2")):
        listing = min((SPEECH / "LibriSpeech" / source).glob("*/*/*.trans.txt"))
        line = min(listing.read_text().splitlines(), key=len)
        (tmp_path / part / "1/1").mkdir(parents=True)
        (tmp_path / part / "1/1/1-1.trans.txt").write_text(line)
        shutil.copy(listing.with_name(f"{line.split()[0]}.flac"), tmp_path / part / "1/1")
    run.train(train__max_steps=1)
    assert "madam with gloam, 1400 s an update" in run.output
    assert run.column("lr") == pytest.approx([5e-4 / 40_000])
    weights = run.tensors()
    layers = sum(t.numel() for name, t in weights.items() if ".layers." in name or "blocks" in name)
    assert 100e6 < layers < 102e6
    shutil.rmtree(run.exp_dir / "checkpoints")  # more than a gigabyte


@needs_speech
def test_the_an4_recipe_trains_and_decodes(tmp_path):
    run = Run(tmp_path, SPEECH / "an4", data__test="[test]", train__max_steps=2)
    run.train(script=ROOT / "recipes/an4/train.py").train(script=ROOT / "recipes/an4/decode.py")
    assert json.loads((run.exp_dir / "decode/test/greedy/wer.json").read_text())["words"] == 773
