"""A short cut of the campaign. A full disk has its own tests, as it needs the right to mount."""

import os
from collections import Counter
from itertools import chain

import pytest

from asr_core.storage import files
from tests.campaign import breakpoints
from tests.campaign.faults import Injector
from tests.campaign.plan import KINDS, plan_series
from tests.support import ENVIRONMENT, ROOT, Run, wait_until
from tests.warm import Warm

# This seed gives eight faults to two series: plain on two ranks, and then accelerated on one.
CUT = ["--faults", "8", "--seed", "5811", "--lanes", "1", "--kinds"]
CUT += ["kill the job", "kill a rank", "kill a worker", "stop signal", "damage a checkpoint"]
CUT += ["damage prepared data", "audio vanishes", "other workers"]
INEXACT_RESUME = """
from asr_core.trainer.startup import restore
from tests.campaign.__main__ import main

def inexact(checkpoint, model, sound=restore.load_weights, **kwargs):
    result = sound(checkpoint, model, **kwargs)
    next(model.parameters()).data *= 1 + 1e-6
    return result

restore.load_weights = inexact
main()
"""


def test_each_target_of_a_breakpoint_exists_and_each_kind_has_an_injector():
    for target in chain([breakpoints.JOURNAL, breakpoints.RESCUING], *breakpoints.TARGETS.values()):
        assert callable(getattr(*breakpoints.resolve(target)))
    assert all(hasattr(Injector, kind.replace(" ", "_")) for kind in KINDS)


@pytest.mark.parametrize("seed", range(3))
def test_a_thousand_faults_bring_each_kind_to_each_phase_on_both_paths(seed):
    planned = plan_series(1000, seed, list(KINDS))
    met = Counter((x.kind, x.phase, each.setup.accelerate) for each in planned for x in each.faults)
    cells = [(kind, phase) for kind, phases in KINDS.items() for phase in phases]
    assert met.total() == 1000 and planned == plan_series(1000, seed, list(KINDS))
    assert all(met[kind, phase, path] >= 4 for kind, phase in cells for path in (False, True))


def start(folder, *program):
    log = folder / "output.txt"
    log.write_text("")
    arguments = [*program, "--dir", folder / "campaign", *CUT]
    Run.started.append(Warm(arguments, cwd=ROOT, env=os.environ | ENVIRONMENT, log=log))
    return Run.started[-1]


@pytest.mark.long
def test_a_cut_holds_and_goes_on_after_a_stop(tmp_path):
    log = tmp_path / "output.txt"
    results = tmp_path / "campaign" / "results"
    process = start(tmp_path, "-m", "tests.campaign")
    first = results / "0000.json"
    wait_until(lambda: first.exists() or process.poll() is not None, 400)
    process.terminate()
    assert process.wait(60) == 75, log.read_text()
    written = first.stat().st_mtime_ns

    assert start(tmp_path, "-m", "tests.campaign").wait(400) == 0, log.read_text()
    assert "8 faults, 4 on the accelerated path" in log.read_text()
    runs = [run for path in results.glob("*.json") for run in files.read_json(path)["runs"]]
    assert {run["level"] for run in runs} == {"bit-identical"}
    assert first.stat().st_mtime_ns == written


@pytest.mark.long
def test_a_cut_finds_a_planted_fault(tmp_path):
    (tmp_path / "planted.py").write_text(INEXACT_RESUME)
    assert start(tmp_path, tmp_path / "planted.py").wait(400) == 1
    assert "not bit-identical" in (tmp_path / "output.txt").read_text()
