import os
import pty
import select
import shutil
import subprocess

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.speech import SPEECH, audio_of, needs_speech
from tests.support import ENVIRONMENT, RECIPE, ROOT, Run
from tests.trainer.direct import DirectRun
from tests.warm import Warm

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


def test_the_model_learns_and_decode_needs_only_exp_dir(tmp_path, trained, beeps):
    run = trained.copy(tmp_path)
    scores = {each["step"]: each["wer"] for each in run.events("validation")}
    last = run.steps[-1]
    best = min(scores, key=scores.get)
    assert scores[last] < 50 and best in run.steps

    run.overrides = {"exp_dir": run.exp_dir}
    assert run.here("decode.py").result("greedy")["wer"] == scores[last]
    assert list(run.hypotheses("greedy")) == [f"2-1-000{n}" for n in range(5)]

    damaged = shutil.copytree(beeps, tmp_path / "corpus")
    audio_of(damaged, "2-1-0004").unlink()
    places = {"data__corpus_dir": damaged, "data__prepared_dir": tmp_path / "again"}
    result = run.here("decode.py", decode__checkpoint="best", **places).result("greedy")
    assert (result["step"], result["words"], result["undecoded"]) == (best, 14, 1)
    assert result["errors"] >= 4 and "2-1-0004" in run.output


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_full_precision(tmp_path, corpus, without_dropout, precision):
    run = DirectRun(tmp_path, corpus, precision=precision, model__dropout=0).here()
    for key in ("loss", "grad_norm"):
        assert run.column(key) == pytest.approx(without_dropout.column(key), rel=0.05)
        assert run.column(key) != without_dropout.column(key)


def test_a_terminal_gets_a_bar_with_the_time_left(tmp_path, corpus):
    reader, terminal = pty.openpty()
    subprocess.run(["stty", "cols", "120", "rows", "40"], stdin=terminal, check=True)
    arguments = [RECIPE / "train.py", *Run(tmp_path, corpus).arguments()]
    process = Warm(arguments, cwd=tmp_path, env=os.environ | ENVIRONMENT, log=os.ttyname(terminal))
    Run.started.append(process)
    screen = b""
    has_ended = False
    while not has_ended:
        has_ended = process.poll() is not None
        while select.select([reader], [], [], 0.05)[0]:
            screen += os.read(reader, 4096)
    os.close(reader)
    os.close(terminal)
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
def test_the_an4_recipe_learns_from_real_speech_and_decodes(tmp_path):
    """A model that is trained on other utterances' audio stays near a dev loss of 0.8."""
    options = {"features__num_bins": 24, "tokenizer__kind": "char", "data__augment": False}
    options |= {"model__dim": 48, "model__hidden_dim": 96, "model__dropout": 0}
    options |= {"model__kernel_size": 9, "model__subsampling_channels": 8}
    options |= {"model__decoder_layers": 0, "optim__lr": 1e-2, "train__batch_seconds": 12}
    options |= {"schedule__warmup_steps": 20, "schedule__hold_steps": 300}
    options |= {"schedule__decay_steps": 80, "schedule__final_scale": 0.1, "train__max_steps": 400}
    recipe = ROOT / "recipes/an4"
    run = Run(tmp_path, SPEECH / "an4", data__test="[test]", **options).here(recipe=recipe)
    dev = run.state()["dev"]
    assert dev["words"] == 513 and dev["loss"] < 0.7
    search = {"decode__lm_weight": 0.5, "decode__word_bonus": 0, "decode__beam": 2}
    run.here("decode.py", recipe=recipe, **search)
    assert run.result("greedy")["wer"] == pytest.approx(dev["wer"], abs=1)
    assert run.result("prefix_beam", "test")["words"] == 773
