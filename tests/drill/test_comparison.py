import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from asr_core.drill.comparison import Level, compare
from asr_core.drill.jobs import Job
from asr_core.records.journal import append_event
from tests.support import RECIPE


@pytest.fixture
def pair(unbroken, tmp_path):
    """A copy of a real run, and the run."""
    copy = shutil.copytree(unbroken.exp_dir, tmp_path / "copy")
    return Job(RECIPE / "train.py", copy), Job(RECIPE / "train.py", unbroken.exp_dir)


def write_metrics(job, lines):
    (job.exp_dir / "metrics.jsonl").write_text("".join(json.dumps(x) + "\n" for x in lines))


@pytest.mark.parametrize(
    ("factor", "level"),
    [(1, Level.BIT_IDENTICAL), (1 + 1e-6, Level.SAME_OBJECTIVE), (2, Level.SAME_UTTERANCES)],
)
def test_the_gradients_set_the_level_though_weights_and_losses_are_the_same(pair, factor, level):
    path = pair[0].checkpoints[-1] / "optimizer.safetensors"
    save_file({k: x * factor if "exp_avg" in k else x for k, x in load_file(path).items()}, path)
    found = compare(*pair)
    assert found.level is level and found.gradient_gap == pytest.approx(factor - 1, rel=0.1)


def test_a_lost_utterance_is_a_deviation_only_if_it_has_been_reported(pair):
    job = pair[0]
    lines = pair[0].metrics
    lost = lines[2]["utterances"].pop()
    write_metrics(job, lines)
    assert compare(*pair).level is Level.DIFFERENT
    append_event(job.exp_dir, 3, event="set_aside", utterance=lost)
    assert compare(*pair).level is Level.REPORTED_DEVIATION


@pytest.mark.parametrize("kept", [0, 5])
def test_a_run_that_ended_early_is_different(pair, kept):
    write_metrics(pair[0], pair[0].metrics[:kept])
    assert compare(*pair).level is Level.DIFFERENT
