"""Hydra's launchers and sweepers."""

import json
import re
import shutil
import signal
from statistics import fmean, stdev

import psutil
import pytest
import yaml

from tests.support import RECIPE, Run, asr, assert_identical, kill_job, wait_until

LAUNCHERS = {
    "joblib": ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"],
    "submitit": ["hydra/launcher=submitit_local"],
}


def job(sweep, name):
    run = Run(sweep.folder, None)
    run.exp_dir = sweep.exp_dir / name
    return run


@pytest.mark.parametrize("launcher", [pytest.param("joblib", marks=pytest.mark.long), "submitit"])
def test_a_sweep_under_a_launcher_is_killed_and_goes_on(tmp_path, corpus, launcher):
    pytest.importorskip(f"hydra_plugins.hydra_{launcher}_launcher")
    sweep = Run(tmp_path, corpus, seed="1,2", checkpoint__every_steps=3)
    jobs = [job(sweep, f"seed-{seed}") for seed in (1, 2)]
    # joblib's workers end only when a real interpreter does.
    how = {"cold": True} if launcher == "joblib" else {"supervises": True}
    process = sweep.start("-m", *LAUNCHERS[launcher], **how, train__max_steps=10_000)
    wait_until(lambda: all(each.steps for each in jobs) or process.poll() is not None)
    assert process.poll() is None, sweep.finish(process)
    kill_job(process)
    steps = max(len(each.metrics) for each in jobs) + 3
    sweep.train("-m", *LAUNCHERS[launcher], **how, train__max_steps=steps)
    for seed, each in enumerate(jobs, 1):
        reference = Run(tmp_path / str(seed), corpus, seed=seed, train__max_steps=steps).here()
        assert each.events("resume") and each.status["status"] == "finished"
        assert_identical(each, reference)


def test_a_stop_lets_joblibs_jobs_save_and_a_refused_job_ends_no_other(tmp_path, corpus):
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    sweep = Run(tmp_path, corpus, model__dim="15,16", train__max_steps=10_000)
    bad, good = (job(sweep, f"model.dim-{dim}") for dim in (15, 16))
    process = sweep.start("-m", *LAUNCHERS["joblib"])
    wait_until(lambda: good.metrics and (bad.exp_dir / "status.json").exists())
    process.terminate()
    sweep.finish(process, expect=75)
    assert bad.status["status"] == "refused" and good.status["status"] == "stopped"
    assert good.steps == [len(good.metrics)]


@pytest.mark.parametrize("is_preempted", [True, pytest.param(False, marks=pytest.mark.long)])
def test_submitits_job_saves_and_is_requeued_also_if_sigterm_comes_first(
    tmp_path, corpus, is_preempted
):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    sweep = Run(tmp_path, corpus, train__max_steps=10_000)
    process = sweep.start("-m", *LAUNCHERS["submitit"])
    sweep.wait_for_step(2, process)
    family = psutil.Process(process.pid).children(recursive=True)
    (task,) = [each for each in family if "submitit.core._submit" in each.cmdline()]
    if is_preempted:
        task.terminate()
        wait_until(lambda: sweep.events("stopped") and not task.children())
    for each in (task, *task.children()):  # SLURM's signal may reach both
        each.send_signal(signal.SIGUSR2)
    (resume,) = wait_until(lambda: sweep.events("resume"))
    assert resume["step"] == sweep.events("stopped")[0]["step"] >= 2 and not sweep.events("crash")


def test_one_refused_config_does_not_end_a_sweep(tmp_path, corpus):
    sweep = Run(tmp_path, corpus, optim__lr="-1,high,1e-3", train__max_steps=1)
    assert "optim.lr=-1" in sweep.train("-m", expect=2).output
    statuses = [job(sweep, f"optim.lr-{x}").status["status"] for x in ("-1", "high", "0.001")]
    assert statuses == ["refused", "refused", "finished"]


def test_optuna_finds_the_best_returned_score_past_refused_trials_and_goes_on(tmp_path, corpus):
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    options = {"optim__lr": "interval(-0.02,0.04)", "train__best_by": "loss", "train__max_steps": 2}
    sweep = Run(tmp_path, corpus, schedule="constant", **options)
    optuna = [
        "-m",
        "hydra/sweeper=optuna",
        "hydra.sweeper.sampler.seed=1",
        "hydra.sweeper.n_jobs=1",
    ]
    sweep.train(*optuna, "hydra.sweeper.n_trials=1").train(*optuna, "hydra.sweeper.n_trials=4")
    jobs = {
        float(x.name.partition("-")[2]): job(sweep, x.name) for x in sweep.exp_dir.glob("optim*-*")
    }
    scores = {lr: x.status["best_score"] for lr, x in jobs.items() if lr > 0}
    assert len(jobs) == 4 and 1 < len(scores) < 4 and "already finished" in sweep.output
    found = yaml.safe_load((sweep.exp_dir / "optimization_results.yaml").read_text())
    assert found["best_value"] == min(scores.values()) == scores[found["best_params"]["optim.lr"]]


def test_decoding_is_swept_over_its_settings_and_the_report_averages_the_seeds(tmp_path, corpus):
    sweep = Run(tmp_path, corpus, seed="1,2", model__shallow_start=False, train__max_steps=1).train(
        "-m"
    )
    sweep.overrides = {"exp_dir": sweep.exp_dir, "seed": "1,2", "decode.method": "prefix_beam"}
    sweep.train("-m", script=RECIPE / "decode.py", decode__beam="2,4")
    jobs = [job(sweep, f"seed-{seed}") for seed in (1, 2)]
    results = {n: [x.result(f"prefix_beam__decode.beam-{n}") for x in jobs] for n in (2, 4)}
    assert all(x["settings"]["decode"]["beam"] == n for n in results for x in results[n])
    sweep.overrides |= {"exp_dir": jobs[0].exp_dir, "seed": None}
    sweep.train("-m", script=RECIPE / "decode.py", decode__beam="2,3")

    for each, result, wer in zip(jobs, results[2], (10, 40), strict=True):
        path = each.exp_dir / "decode/dev/prefix_beam__decode.beam-2/wer.json"
        path.write_text(json.dumps(result | {"wer": wer}))
    table = asr("report", sweep.exp_dir, "-o", tmp_path / "x.png").partition("over the seeds")[2]
    assert re.search(r"prefix_beam__decode.beam-2 +\| 25.00 ± 21.21 ", table) and "1,2" in table
    assert re.search(r"prefix_beam__decode.beam-3 +\| [\d.]+ \(1 of 2\)", table)
    bests = [each.status["best_wer"] for each in jobs]
    assert f"{fmean(bests):.2f} ± {stdev(bests):.2f}" in table


def test_a_copied_recipe_finds_its_own_experiments_and_they_may_build_on_ours(tmp_path, corpus):
    fork = shutil.copytree(RECIPE, tmp_path / "fork")
    (fork / "conf/exp").mkdir(parents=True)
    (fork / "conf/exp/own.yaml").write_text(
        "# @package _global_\ndefaults:\n  - tiny\n  - _self_\noptim:\n  lr: 0.125\n"
    )
    run = Run(tmp_path, corpus, train__max_steps=1, **{"+exp": "own"}).here(recipe=fork)
    config = yaml.safe_load((run.exp_dir / "config.yaml").read_text())
    assert (config["optim"]["lr"], config["schedule"]["name"]) == (0.125, "tri_stage")
    assert "own" in run.here(expect=2).output  # another recipe does not see it
