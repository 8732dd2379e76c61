"""`asr drill` from end to end. To save time, a faulty copy meets only a trial that it must fail."""

import json
import os
import re
import signal

import psutil
import pytest

from tests.drill.copies import copy_with
from tests.support import (
    ENVIRONMENT,
    RECIPE,
    ROOT,
    STREAMING,
    TRANSDUCER,
    ZIPFORMER,
    Run,
    asr,
    wait_until,
)
from tests.warm import Warm

SMALL = {"model__decoder_layers": 0, "data__speeds": "[1.0]", "train__batch_seconds": 4}
# Only a model this wide, with batches this large, runs out of memory under the drill's caps.
WIDE = {"model__subsampling_channels": 32, "train__batch_seconds": 12}


class Drilled:
    """A drill of a copy with `edits`, or of the recipe itself. Its scratch folder is in `tmp`."""

    def __init__(self, folder, corpus, *edits, trials=None, as_on_a_gpu=False, **overrides):
        script = copy_with(folder / "mine", *edits) if edits else RECIPE / "train.py"
        self.tmp = folder / "tmp"
        self._log = folder / "drill.txt"
        self.tmp.mkdir()
        env = os.environ | ENVIRONMENT | {"TMPDIR": str(self.tmp)}
        env |= {} if trials is None else {"TRIALS": json.dumps(trials)}
        env |= {"AS_ON_A_GPU": "1"} if as_on_a_gpu else {}
        settings = Run(folder, corpus, **SMALL | overrides).arguments()
        command = [ROOT / "tests" / "drill" / "warm_drill.py", script, *settings]
        self.process = Warm(command, cwd=folder, env=env, log=self._log, supervises=True)
        Run.started.append(self.process)

    def finish(self, expect):
        code = self.process.wait(timeout=400)
        self.output = self._log.read_text()
        assert code == expect and "Traceback" not in self.output, self.output
        rows = [re.split(r" *\| *", x)[1:-1] for x in self.output.splitlines() if x[:1] == "|"]
        self.table = {name: (verdict, level) for name, verdict, level, _ in rows[2:]}
        causes = re.findall(r"^Likely cause.*?:\n(.*?)\n\n", self.output, re.DOTALL | re.MULTILINE)
        self.causes = [" ".join(each.split()) for each in causes]
        return self

    @property
    def scratch_folders(self):
        return list(self.tmp.glob("asr-drill-*"))


def contents(folder):
    return {x: (x.stat().st_mtime_ns, x.is_file() and x.read_bytes()) for x in folder.rglob("*")}


@pytest.fixture
def users_run(tmp_path):
    """The contents of the exp_dir that the command names."""
    (tmp_path / "exp").mkdir()
    (tmp_path / "exp" / "status.json").write_text('{"status": "finished"}')
    return contents(tmp_path / "exp")


def test_a_sound_recipe_holds_and_the_users_exp_dir_is_untouched(tmp_path, corpus, users_run):
    drill = Drilled(tmp_path, corpus, data__prepared_dir="${exp_dir}/prepared", **WIDE).finish(0)
    levels = ["bit-identical"] * 6 + ["same objective"] * 2
    assert list(drill.table.values()) == [("held", level) for level in levels]
    assert "Trial 7 of 8: out of memory" in drill.output and not drill.causes
    assert re.search(r"retried [1-9]", drill.output) and "ranks 1 to 2" in drill.output
    assert contents(tmp_path / "exp") == users_run and not drill.scratch_folders


@pytest.mark.long
@pytest.mark.parametrize("more", [{}, STREAMING | {"optim": "muon"}])
def test_a_transducer_with_two_views_holds(tmp_path, corpus, more):
    drill = Drilled(tmp_path, corpus, **WIDE | TRANSDUCER | more).finish(0)
    levels = ["bit-identical"] * 6 + ["same objective"] * 2
    assert list(drill.table.values()) == [("held", level) for level in levels]


@pytest.mark.long
@pytest.mark.parametrize("more", [{}, STREAMING])
def test_a_zipformer_holds(tmp_path, corpus, more):
    wide = {"model__zipformer__front_end_channels": "[8,32,32]", "train__batch_seconds": 12}
    drill = Drilled(tmp_path, corpus, **ZIPFORMER | more | wide).finish(0)
    levels = ["bit-identical"] * 6 + ["same objective"] * 2
    assert list(drill.table.values()) == [("held", level) for level in levels]


def test_a_graph_that_is_recorded_anew_is_not_taken_for_state(tmp_path, corpus):
    drill = Drilled(tmp_path, corpus, trials=["damaged checkpoint"], train__accelerate=True)
    assert "on the accelerated path" in " ".join(drill.finish(0).output.split())


def test_an_unseeded_augmentation_is_named_and_ends_the_drill(tmp_path, corpus):
    drill = Drilled(tmp_path, corpus, "unseeded").finish(1)
    assert [verdict for verdict, _ in drill.table.values()] == ["FAILED"] + ["not tried"] * 7
    (cause,) = drill.causes
    (scratch,) = drill.scratch_folders
    assert cause.startswith("The augmentation draws unseeded random numbers: at step 1")
    assert f"The logs are in {scratch}." in drill.output and (scratch / "clean.txt").exists()
    assert not list(scratch.glob("*/checkpoints"))


@pytest.mark.parametrize(
    ("edit", "trial", "expected"),
    [
        ("batch_norm", "out of memory", "`whiten` (BatchNorm1d) is a BatchNorm"),
        ("stateful", "damaged checkpoint", "The loss keeps state"),
        ("divided", "other ranks and workers", "The loss is divided by the batch size"),
        ("own_generator", "damaged checkpoint", "The augmentation keeps state"),
    ],
)
def test_a_faulty_copy_fails_with_its_own_cause_alone(tmp_path, corpus, edit, trial, expected):
    sizes = WIDE if trial == "out of memory" else {}
    drill = Drilled(tmp_path, corpus, edit, trials=[trial], **sizes).finish(1)
    assert drill.table["two clean runs"] == ("held", "bit-identical")
    assert drill.table[trial] == ("FAILED", "same utterances")
    assert [cause[: len(expected)] for cause in drill.causes] == [expected]


def test_where_no_two_runs_round_alike_a_resume_is_held_to_their_spread(tmp_path, corpus):
    options = {"trials": ["damaged checkpoint"], "as_on_a_gpu": True}
    drill = Drilled(tmp_path, corpus, "rounding", **options).finish(0)
    assert list(drill.table.values()) == [("held", "same objective")] * 2
    assert "ten times the spread" in " ".join(drill.output.split())


def test_ctrl_c_leaves_no_process_and_no_folder(tmp_path, corpus):
    drill = Drilled(tmp_path, corpus, "endless", distributed__nproc=2, data__num_workers=1)
    wait_until(lambda: (tmp_path / "begun").exists() or drill.process.poll() is not None)
    started = psutil.Process(drill.process.pid).children(recursive=True)
    os.killpg(drill.process.pid, signal.SIGINT)  # as a terminal does
    assert "Stopped: Received SIGINT" in drill.finish(75).output

    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert len(started) >= 4 and wait_until(lambda: all(map(is_gone, started)), seconds=30)
    assert not drill.scratch_folders


def test_a_script_that_chooses_its_own_exp_dir_is_refused(tmp_path, corpus):
    drill = Drilled(tmp_path, corpus, "own_exp_dir").finish(2)
    assert "The script trains in mine" in drill.output and not (tmp_path / "mine/.lock").exists()


def test_a_wrong_override_is_refused_as_by_the_recipe(tmp_path, corpus, users_run):
    drill = Drilled(tmp_path, corpus, model__dmi=3).finish(2)
    assert "Refused: There is no setting model.dmi. Did you mean model.dim?" in drill.output
    assert contents(tmp_path / "exp") == users_run and not drill.scratch_folders


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([RECIPE / "trian.py"], "There is no file"),
        ([RECIPE], "is no Python file"),
        ([RECIPE / "run.sh"], "is no Python file"),
        ([RECIPE / "train.py", "-m", "seed=1,2"], "A drill takes one run. Drop -m"),
    ],
)
def test_a_wrong_path_or_a_sweep_is_refused(arguments, expected):
    assert expected in asr("drill", *arguments, expect=2)
