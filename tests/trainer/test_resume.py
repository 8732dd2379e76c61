import random
import resource
import shutil
import signal
import time

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.speech import audio_of
from tests.support import assert_identical, kill_job
from tests.trainer.direct import DirectRun


def finish(run):
    """Train to the end, in this process unless there are several ranks."""
    return run.train() if run.overrides["distributed.nproc"] > 1 else run.here()


@pytest.mark.parametrize(
    ("optim", "ranks", "in_a_save", "after_steps"),
    [
        ("adam", 1, True, [7]),
        ("madam", 2, False, [7]),
        pytest.param("madam", 2, True, [10, 21, 35], marks=pytest.mark.long),
    ],
    ids=["adam", "madam on two ranks", "madam on two ranks, at length"],
)
def test_kill_9_anywhere_gives_the_same_weights(
    tmp_path, corpus, optim, ranks, in_a_save, after_steps
):
    options = {"optim": optim, "distributed__nproc": ranks, "train__max_steps": 10_000}
    options |= {"train__validate_every_epochs": 1, "checkpoint__every_steps": 3}
    options |= {"distributed__max_restarts": 0, "model__layers": 2}
    if optim == "madam":  # Its limiter then acts, so that the weights depend on all its state.
        options |= {"optim__limit_grad_factor": 1.01, "train__clip_norm": "null"}
    run = DirectRun(tmp_path, corpus, **options)
    draw = random.Random(0)
    if in_a_save:
        run.train(faults=[{"at": "save", "do": "kill", "rank": 0}], expect=None)
    for step in after_steps:
        process = run.start(data__num_workers=step % 3)
        run.wait_for_step(step, process)
        time.sleep(draw.uniform(0, 0.05))
        kill_job(process)
    run.train(faults=[{"at": "validation", "do": "kill", "rank": 0}], expect=None)
    last = len(run.metrics) + 8  # Saves that the crashes have caused are pruned by then.
    run.overrides["train.max_steps"] = last
    finish(run)

    options["train__max_steps"] = last
    reference = finish(DirectRun(tmp_path / "reference", corpus, **options))
    assert_identical(run, reference)
    assert run.steps == reference.steps and run.state()["dev"] == reference.state()["dev"]
    validated = [[e["step"] for e in each.events("validation")] for each in (run, reference)]
    assert validated[0] == validated[1] and len(run.events("resume")) >= 2
    board = EventAccumulator(str(run.exp_dir / "tensorboard")).Reload()
    assert [each.step for each in board.Scalars("train/loss")] == list(range(1, last + 1))
    assert not list(run.exp_dir.glob("checkpoints/.*"))


def test_a_resume_reads_no_consumed_audio_and_extends_a_finished_run(
    tmp_path, own_corpus, unbroken
):
    run = DirectRun(tmp_path, own_corpus, train__max_steps=2).here()
    assert "already finished" in run.here().output and len(run.events("validation")) == 1
    for name in (name for update in run.column("utterances") for name in update):
        audio_of(own_corpus, name).write_bytes(b"")
    run.here(train__max_steps=5)
    assert "train.max_steps: 2 -> 5" in run.output
    assert run.column("loss") == unbroken.column("loss")[:5]


def test_signals_and_the_time_limit_save_and_exit_75(tmp_path, corpus):
    run = DirectRun(tmp_path, corpus, train__max_steps=10_000, data__num_workers=1)
    run.train(train__max_minutes=0.001, expect=75)
    assert run.steps == [1] and "train.max_minutes" in run.status["message"]
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        process = run.start(faults=[{"at": "forward", "do": "slow"}])
        run.wait_for_step(len(run.metrics) + 1, process)
        process.send_signal(number)
        run.finish(process, expect=75)
        assert run.status["status"] == "stopped" and run.steps[-1] == len(run.metrics)
    last = len(run.metrics) + 1
    reference = DirectRun(tmp_path / "reference", corpus).here(train__max_steps=last)
    assert_identical(run.here(train__max_steps=last), reference)


def test_a_stop_during_validation_validates_at_the_next_start(tmp_path, corpus):
    run = DirectRun(tmp_path, corpus, train__micro_batch_seconds=1, train__max_steps=2)
    run.train(faults=[{"at": "validation", "do": "term"}], expect=75)
    assert run.state(2)["dev"] is None
    assert run.here().state(2)["dev"]["words"] == 14 and len(run.metrics) == 2


def test_checkpoints_are_also_saved_by_the_clock(tmp_path, corpus):
    run = DirectRun(
        tmp_path, corpus, checkpoint__every_minutes=1e-6, checkpoint__keep_last=4
    ).here()
    assert run.steps == [5, 6, 7, 8]


def test_a_damaged_checkpoint_is_named_kept_and_passed_over(tmp_path, unbroken):
    run = DirectRun.copy_of(unbroken, tmp_path)
    flipped = bytearray((run.checkpoint(8) / "optimizer.safetensors").read_bytes())
    flipped[-5] ^= 1
    (run.checkpoint(8) / "optimizer.safetensors").write_bytes(flipped)
    (run.checkpoint(7) / "state.json").write_text("{")
    with (run.exp_dir / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 9, "lo')
    assert_identical(run.here(), unbroken)
    assert "step-00000008 is damaged" in run.output and run.events("resume")[0]["step"] == 6
    assert len(list(run.exp_dir.glob("checkpoints/*.damaged"))) == 2


def test_a_run_never_starts_from_scratch_in_silence(tmp_path, unbroken):
    run = DirectRun.copy_of(unbroken, tmp_path)
    for step in run.steps:
        (run.checkpoint(step) / "model.safetensors").write_bytes(b"")
    assert "Every checkpoint is damaged" in run.here(expect=2).output and len(run.metrics) == 8
    shutil.rmtree(run.exp_dir / "checkpoints")
    assert "Starting over from step 0" in run.here(train__max_steps=1).output


def test_a_full_disk_leaves_the_last_checkpoint_whole(tmp_path, unbroken):
    run = DirectRun.copy_of(unbroken, tmp_path)
    process = run.start(train__max_steps=10, checkpoint__keep_last=1)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (90_000, 90_000))  # writes really fail
    run.finish(process, expect=1)
    assert (
        "Cannot save" in run.output and "step-00000010" in run.output and "It needs" in run.output
    )
    assert run.events("save_failed") and run.steps == list(range(1, 9))
    assert run.here(train__max_steps=10).events("resume")[-1]["step"] == 8


def test_two_jobs_cannot_share_an_exp_dir(tmp_path, corpus):
    first, second = (DirectRun(tmp_path, corpus, train__max_steps=10_000) for _ in range(2))
    process = first.start(faults=[{"at": "forward", "do": "hang", "step": 2}])
    first.wait_for_step(1, process)
    assert "Another job" in second.here(expect=2).output
    assert first.status["status"] == "running" and process.poll() is None
