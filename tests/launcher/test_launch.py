import copy
import itertools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import weakref
from pathlib import Path
from unittest import mock

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from asr_core.errors import Refused
from asr_core.launcher import settings
from asr_core.launcher.task import Task
from asr_core.trainer import Trainer
from tests.quick_hydra import speed_up_hydra
from tests.support import RECIPE, Run, load_recipe, wait_until

recipe = load_recipe("librispeech")


@pytest.fixture
def launch_here(tmp_path, corpus, monkeypatch, capsys):
    """Launch the recipe in this process; return its exit status and what it has printed."""
    monkeypatch.chdir(tmp_path)
    speed_up_hydra(monkeypatch.setattr)
    monkeypatch.setattr("asr_core.system.logs.log_to_screen", lambda rank: None)
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    handlers = {n: signal.getsignal(n) for n in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)}

    def launch(*extra, stage="train"):
        monkeypatch.setattr("sys.argv", ["train.py", *Run(tmp_path, corpus).arguments(), *extra])
        try:
            recipe.launch(recipe.train, recipe.Config, stage=stage)
        except SystemExit as ending:
            return ending.code, capsys.readouterr().err
        return 0, capsys.readouterr().err

    yield launch
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("model.dmi=3", "Did you mean model.dim?"),
        ("+model.dmi=3", "Did you mean model.dim?"),
        ("++train.max_step=3", "Did you mean train.max_steps?"),
        ("+nonsense.key=3", "no setting nonsense.key"),
        ("model.dim=wide", "model.dim"),
        ("model.dim=15", "multiple of model.heads=2"),
        ("optim=sgd", "madam"),
        ("optim=custom", "optim.target=null"),
        ("optim.args.momentum=0.9", "optim.args has no effect with optim=adam"),
        ("optim.groups=[{match:'encoder.*'}]", "begin with subsampling, blocks"),
        ("optim=madam optim.groups=[{match:'*',weight_decay:1}]", "Madam has no weight_decay"),
        ("optim=custom optim.target=torch.optim.Adamx", "names nothing"),
        ("optim=custom optim.target=torch.optim", "neither a class nor a function"),
        ("optim=custom optim.target=torch.optim.SGD optim.args.betas=3", "'betas'"),
        ("optim=custom optim.target=torch.optim.SGD optim.eps=3", "no effect with optim=custom"),
        ("schedule=cosine schedule.hold_steps=3", "no effect with schedule=cosine"),
        ("optim.groups=[{lr_scale:3}]", "match"),
        ("decode.weights=ema", "without train.ema_decay"),
        ("data.weights=[1,1]", "for each entry of data.train"),
        ("data.train=[]", "data.train=[]"),
        ("data.train=[train", "[train"),
        ("data.corpus_dir=nowhere", "tools/demo.sh"),
        ("data.prepared_dir=${nothing}", "nothing"),
        ("data.min_seconds=20", "train set is empty"),
        ("memory.limit_mb=[900,900]", "an entry for each rank"),
    ],
)
def test_bad_input_is_refused_with_its_cause(launch_here, tmp_path, override, words):
    code, output = launch_here(*override.split())
    assert code == 2 and words in output and "Traceback" not in output
    assert json.loads((tmp_path / "exp/status.json").read_text())["status"] == "refused"


@pytest.fixture(scope="module")
def composed(tmp_path_factory, corpus):
    """The config that Hydra composes for the tests' usual command."""
    with mock.patch.object(Task, "run") as run_task:
        Run(tmp_path_factory.mktemp("composed"), corpus).here()
    return run_task.call_args.args[0]


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("model.dropout=1.5", "model.dropout=1.5"),
        ("train.batch_seconds=nan", "train.batch_seconds=nan"),
        ("train.max_steps=-1", "train.max_steps=-1"),
        ("optim.lr=-1", "optim.lr=-1"),
        ("optim.l2=false", "no effect with optim=adam"),
        ("optim.groups=[{match:'*',lr:3}]", "optim.groups"),
        ("optim.groups=[{match:'*',lr_scale:-1}]", "optim.groups.lr_scale=-1"),
        ("optim.groups=[3]", "optim.groups"),
        ("train.ema_decay=1", "train.ema_decay=1"),
        ("data.weights=[0]", "not all 0"),
        ("precision=fp8", "fp32, bf16, fp16"),
        ("data.train=[[train]]", "data.train"),
        ("decode.method=wide", "prefix_beam, modified_beam, attention_rescoring"),
        ("decode.average=0", "decode.average=0"),
        ("loss.kind=rnnt", "ctc, mmi"),
        ("checkpoint.keep_last=0", "checkpoint.keep_last=0"),
        ("memory.limit_mb=lots", "memory.limit_mb=lots"),
    ],
)
def test_a_bad_value_is_refused_with_its_cause(composed, override, words):
    parsed = OverridesParser.create().parse_override(override)
    config = copy.deepcopy(composed)
    OmegaConf.update(config, parsed.key_or_group, parsed.value())
    with pytest.raises(Refused, match=re.escape(words)):
        settings.to_config(config, recipe.Config, {parsed.key_or_group})


def test_decoding_without_a_run_is_refused(launch_here):
    code, output = launch_here(stage="decode")
    assert code == 2 and "There is no run" in output


def test_a_sweep_with_two_ranks_has_stable_folders_and_returns_the_dev_wer(tmp_path, corpus):
    (tmp_path / "spy.py").write_text(
        "from hydra.experimental.callback import Callback\n"
        "class Spy(Callback):\n"
        "    def on_job_end(self, config, job_return, **_):\n"
        "        print('returned', job_return.return_value, flush=True)\n"
    )
    run = Run(tmp_path, corpus, optim="adam,madam", distributed__nproc=2, train__max_steps=2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(tmp_path))
        run.train("-m", "+hydra.callbacks.spy._target_=spy.Spy")
    folders = [run.exp_dir / name for name in ("optim-adam", "optim-madam")]
    wers = [json.loads((folder / "status.json").read_text())["best_wer"] for folder in folders]
    assert [line for line in run.output.splitlines() if "returned" in line] == [
        f"returned {w}" for w in wers
    ]
    run.train("-m", optim="madam,adam", train__max_steps=3, distributed__nproc=1)
    assert sorted(path for path in run.exp_dir.iterdir() if path.is_dir()) == folders
    assert run.output.count("at step 2. Kept") == 2


def test_run_sh_passes_a_stop_signal_on(tmp_path):
    fork = shutil.copytree(RECIPE, tmp_path / "fork", ignore=shutil.ignore_patterns("*.pyc"))
    (fork / "train.py").write_text(
        "import signal\n"
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])\n"
        "print('training', flush=True)\n"
        "print(signal.sigtimedwait([signal.SIGTERM], 60).si_signo)\n"
    )
    command = [fork / "run.sh", "--stage", "2"]
    environment = os.environ | {"PYTHON": sys.executable}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "training\n"
        # The script may be quicker than its parent, which has yet to install its handlers.
        wait_until(lambda: catches(process.pid, signal.SIGTERM))
        process.terminate()
        assert process.stdout.read() == f"{signal.SIGTERM:d}\n"
    assert process.returncode == 75


def catches(pid, number):
    mask = re.search(r"SigCgt:\s*(\w+)", Path(f"/proc/{pid}/status").read_text())[1]
    return bool(int(mask, 16) & 1 << (number - 1))


def test_a_run_under_the_stages_saves_when_they_are_stopped(tmp_path, corpus):
    run = Run(tmp_path, corpus, train__max_steps=10_000)
    stages = ("-m", "asr_core.cli.stages")
    process = run.start("2=train.py", "3=decode.py", "--", script=RECIPE, runner=stages)
    run.wait_for_step(1, process)
    process.terminate()
    run.finish(process, expect=75)
    assert run.steps == [len(run.metrics)] and "Stage 3" not in run.output


def test_a_sweep_goes_on_after_a_failed_job_and_frees_each_model(
    launch_here, tmp_path, monkeypatch
):
    weights = []
    alive = []

    def remember(*arguments, build=recipe.build_model):
        alive.append(sum(each() is not None for each in weights))
        model = build(*arguments)
        weights.append(weakref.ref(model.norm.weight))
        return model

    monkeypatch.setattr(recipe, "build_model", remember)
    code, output = launch_here("schedule=constant", "optim.lr=1e20,1e-3,2e-3", "-m")
    assert code == 1 and "diverged" in output and alive == [0] * 6  # each job builds two
    assert (tmp_path / "exp/optim.lr-0.002/checkpoints/step-00000008").exists()


def test_a_loop_that_is_left_early_still_validates_and_saves(launch_here, tmp_path, monkeypatch):
    updates = Trainer.updates
    monkeypatch.setattr(Trainer, "updates", lambda self: itertools.islice(updates(self), 3))
    assert launch_here()[0] == 0 and Run(tmp_path, None).state(3)["dev"]
