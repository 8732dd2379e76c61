import json
import shutil

import pytest

from asr_core.cli.inspection import inspect_path
from asr_core.errors import Refused
from asr_core.records import status
from asr_core.records.display import Display
from tests.support import ROOT, asr


def test_inspect_shows_contents_health_and_history(tmp_path, unbroken, capsys):
    run = unbroken.copy(tmp_path)
    inspect_path(run.checkpoint(8))
    assert "adam: exp_avg, exp_avg_sq, step" in capsys.readouterr().out
    (run.checkpoint(7) / "tokenizer.model").unlink()
    with pytest.raises(Refused, match="step-00000007"):
        inspect_path(run.exp_dir)
    output = capsys.readouterr().out
    for words in (
        "finished",
        "DAMAGED: tokenizer.model is missing",
        "step-00000008  whole",
        "validation",
    ):
        assert words in output
    with pytest.raises(Refused, match="neither"):
        inspect_path(tmp_path / "nothing")


def test_the_forecast_takes_the_pace_of_this_start(monkeypatch):
    clock = [1000.0]
    monkeypatch.setattr("asr_core.records.display.time.monotonic", lambda: clock[0])
    display = Display(first_step=40, last_step=100, every_steps=50, shown=False)
    clock[0] += 30
    assert display.forecast(50) == {"last_step": 100, "remaining_seconds": 150}
    assert display.forecast(102) == {"last_step": 102, "remaining_seconds": 0}


def test_each_update_records_the_forecast_and_a_finished_run_has_no_time_left(unbroken):
    assert unbroken.column("last_step") == [8] * 8
    assert unbroken.column("remaining_seconds")[-1] == 0
    output = asr("inspect", unbroken.exp_dir)
    assert "step 8 of 8" in output and "time left" not in output


def write_run(folder, steps, remaining_seconds):
    """Write the records of a run of 1,000 updates that has made `steps`, and never ended."""
    line = {"epoch": 0, "loss": 1.0, "last_step": 1000, "remaining_seconds": remaining_seconds}
    lines = [json.dumps(line | {"step": step}) + "\n" for step in steps]
    (folder / "metrics.jsonl").write_text("".join(lines))
    status.write_status(folder, status.RUNNING, "Running.")


@pytest.mark.parametrize(("seconds", "shown"), [(42, "42 s"), (610, "10 min"), (7190, "2 h 0 min")])
def test_a_running_job_shows_its_time_left(tmp_path, seconds, shown):
    with status.claim(tmp_path):
        write_run(tmp_path, [599, 600], seconds)
        assert f"time left    about {shown}\n" in asr("inspect", tmp_path)


def test_the_time_left_after_a_kill_counts_the_updates_that_are_made_again(tmp_path, unbroken):
    write_run(tmp_path, [401, 600], remaining_seconds=2400)  # a run that was restored at step 400
    assert "about 1 h 0 min, once it resumes from step 400" in asr("inspect", tmp_path)
    shutil.copytree(unbroken.checkpoint(), tmp_path / "checkpoints/step-00000500")
    assert "about 50 min, once it resumes from step 500" in asr("inspect", tmp_path)


def test_a_run_of_an_earlier_release_has_no_forecast(tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/run-0.9.0/exp", tmp_path / "exp")
    status.write_status(tmp_path / "exp", "stopped", "Stopped.")
    output = asr("inspect", tmp_path / "exp")
    assert "last update  step 4, epoch" in output and "time left" not in output


def test_the_best_checkpoint_is_marked_and_can_be_exported_by_that_name(tmp_path, trained):
    scores = {each["step"]: each["wer"] for each in trained.events("validation")}
    best = min(scores, key=scores.get)
    assert best != trained.steps[-1]
    lines = asr("inspect", trained.exp_dir).splitlines()
    assert [line.split()[0] for line in lines if line.endswith("(best)")] == [f"step-{best:08d}"]
    for choice, step in {"best": best, "last": trained.steps[-1]}.items():
        asr("export", trained.exp_dir, tmp_path / choice, "--checkpoint", choice)
        state = json.loads((tmp_path / choice / "state.json").read_text())
        assert state["progress"]["step"] == step


def test_only_a_run_has_a_best_checkpoint(tmp_path, unbroken):
    arguments = [unbroken.checkpoint(), tmp_path / "model", "--checkpoint", "best"]
    assert "Name a run" in asr("export", *arguments, expect=2)
