"""Running the recipes and the `asr` command in tests, and comparing the runs."""

import io
import json
import logging
import os
import runpy
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, redirect_stderr, suppress
from functools import partial
from pathlib import Path

import pytest
from safetensors.torch import load_file

from asr_core.cli.__main__ import main
from asr_core.models import conformer
from asr_core.storage import files
from asr_core.system.processes import STOP_SIGNALS
from tests.quick_hydra import speed_up_hydra
from tests.warm import Warm, run_warm

ROOT = Path(__file__).resolve().parent.parent
RECIPE = ROOT / "recipes" / "librispeech"
FIXTURES = ROOT / "tests" / "fixtures"
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
MICRO = {
    "+exp": "tiny",
    "device": "cpu",
    "data.train": "[train]",
    "data.dev": "[dev]",
    "data.test": "[dev]",
    "data.num_workers": 0,
    "model.dim": 16,
    "model.heads": 2,
    "model.hidden_dim": 32,
    "model.layers": 1,
    "model.kernel_size": 5,
    "model.subsampling_channels": 4,
    "model.decoder_layers": 1,
    "train.batch_seconds": 8,
    "train.max_steps": 8,
    "train.log_utterances": "true",
}

TWO_VIEWS = {"loss__consistency_weight": 0.5, "loss__warmup_steps": 4}
TRANSDUCER = {"model__joiner_dim": 8, "model__decoder_layers": 0, **TWO_VIEWS}
STREAMING = {"model__streaming": True, "features__normalize": "none"}
ZIPFORMER = {
    "+exp": "tiny_zipformer",
    "optim": "scaled_adam",
    "schedule": "eden",
    "model__dropout": 0.05,  # which turns on all of its randomness
    "model__zipformer__downsampling_factor": "[1,2]",
    "model__zipformer__encoder_dim": "[12,16]",
    "model__zipformer__encoder_unmasked_dim": "[8]",
    "model__zipformer__feedforward_dim": "[16]",
    "model__zipformer__num_heads": "[2]",
    "model__zipformer__query_head_dim": 4,
    "model__zipformer__value_head_dim": 4,
    "model__zipformer__front_end_channels": "[2,4,4]",
    "tokenizer__kind": "char",
    "decode__average": 1,
    **TRANSDUCER,
}


def write_program(path, text):
    path.write_text(text)
    path.chmod(0o755)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, seconds=120, interval=0.02):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(interval)
    return result


def read_lines(path):
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


class Run:
    """An exp_dir and its command. Keyword `a__b=1` is the override `a.b=1`."""

    started = []  # noqa: RUF012 (shared on purpose: a fixture ends what a failed test leaves)

    def __init__(self, folder, corpus, script=None, **overrides):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.exp_dir = folder / "exp"
        self.script = script
        self.overrides = MICRO | {"exp_dir": self.exp_dir, "data.corpus_dir": corpus}
        self.overrides |= _dotted(overrides)
        self.output = ""

    def arguments(self, **overrides):
        merged = self.overrides | _dotted(overrides)
        return [f"{key}={value}" for key, value in merged.items() if value is not None]

    def start(
        self, *extra, script=None, faults=(), runner=(), cold=False, supervises=False, **overrides
    ):
        """`faults` are described in `tests/faulty_train.py`, the two flags in `tests/warm.py`."""
        usual = ROOT / "tests" / "faulty_train.py" if faults else RECIPE / "train.py"
        script = script or self.script or usual
        arguments = [*runner, script, *extra, *self.arguments(**overrides)]
        environment = os.environ | ENVIRONMENT | {"FAULTS": json.dumps(faults)}
        place = {"cwd": self.folder, "env": environment}
        self._log = self.folder / f"output-{len(Run.started)}.txt"
        with self._log.open("w") as log:
            if cold:
                streams = {"stdout": log, "stderr": log, "start_new_session": True}
                process = subprocess.Popen([sys.executable, *arguments], **place, **streams)
            else:
                supervises = supervises or bool(runner)
                process = Warm(arguments, **place, log=self._log, supervises=supervises)
        Run.started.append(process)
        return process

    def finish(self, process, expect=0, traceback=False):
        code = process.wait(timeout=300)
        self.output = self._log.read_text()
        assert not self.output.startswith("No such "), self.output  # a misspelt fault
        assert expect is None or code == expect, self.output
        assert traceback or "Traceback" not in self.output, self.output
        return code

    def train(self, *extra, expect=0, traceback=False, **options):
        self.finish(self.start(*extra, **options), expect, traceback)
        return self

    def decode(self, expect=0, **overrides):
        return self.train(script=RECIPE / "decode.py", expect=expect, **overrides)

    def here(self, script=None, expect=0, recipe=RECIPE, **overrides):
        """Run a recipe's script in this process, which saves the seconds of importing torch."""
        if self.script and not script:
            recipe = self.script.parent
            script = self.script.name
        script = script or "train.py"
        output = io.StringIO()
        handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
        with pytest.MonkeyPatch.context() as patch, _bare_names(recipe), redirect_stderr(output):
            patch.chdir(self.folder)
            speed_up_hydra(patch.setattr)
            patch.setattr(logging.getLogger(), "handlers", [])
            patch.setattr(sys, "argv", [script, *self.arguments(**overrides)])
            for name, value in (ENVIRONMENT | {"HYDRA_FULL_ERROR": "1"}).items():
                patch.setenv(name, value)
            try:
                runpy.run_path(str(recipe / script), run_name="__main__")
                code = 0
            except SystemExit as ending:
                code = ending.code
            finally:
                for number, handler in handlers.items():
                    signal.signal(number, handler)
        self.output = output.getvalue()
        assert code == expect, self.output
        return self

    def result(self, method, name="dev"):
        return json.loads((self.exp_dir / "decode" / name / method / "wer.json").read_text())

    def hypotheses(self, method, name="dev"):
        lines = (self.exp_dir / "decode" / name / method / "hyp.txt").read_text().splitlines()
        return dict(line.partition(" ")[::2] for line in lines)

    def wait_for_step(self, step, process):
        def lines():  # quicker than `metrics`, which would parse them all at each look
            path = self.exp_dir / "metrics.jsonl"
            return path.read_bytes().count(b"\n") if path.exists() else 0

        wait_until(lambda: lines() >= step or process.poll() is not None)
        assert process.poll() is None, self._log.read_text()

    def killed_and_resumed(self, *extra, after, **options):
        """kill -9 some time after the checkpoint of step `after`, and go on a little past that."""
        process = self.start(*extra, train__max_steps=10_000, **options)
        wait_until(lambda: self.checkpoint(after).exists() or process.poll() is not None)
        self.wait_for_step(after + 1, process)
        kill_job(process)
        self.overrides["train.max_steps"] = len(self.metrics) + 4
        self.train(*extra, **options)
        assert self.events("resume") and not self.events("repair")
        return self

    def copy(self, folder):
        other = Run(folder, self.overrides["data.corpus_dir"], self.script)
        other.overrides = self.overrides | {"exp_dir": other.exp_dir}
        other.overrides["data.prepared_dir"] = folder / "data/prepared/librispeech"
        shutil.copytree(self.exp_dir, other.exp_dir)
        return other

    @property
    def metrics(self):
        return read_lines(self.exp_dir / "metrics.jsonl")

    def column(self, key):
        return [line[key] for line in self.metrics]

    def events(self, name):
        return [each for each in read_lines(self.exp_dir / "events.jsonl") if each["event"] == name]

    @property
    def status(self):
        return json.loads((self.exp_dir / "status.json").read_text())

    @property
    def steps(self):
        return sorted(int(p.name[5:]) for p in self.exp_dir.glob("checkpoints/step-" + "?" * 8))

    def checkpoint(self, step=None):
        return self.exp_dir / "checkpoints" / f"step-{self.steps[-1] if step is None else step:08d}"

    def state(self, step=None):
        return json.loads((self.checkpoint(step) / "state.json").read_text())

    def tensors(self, name="model", step=None):
        return load_file(self.checkpoint(step) / f"{name}.safetensors")


def pretraining(folder, corpus, script=RECIPE / "pretrain.py", **overrides):
    unknown = dict.fromkeys(["model__kernel_size", "model__subsampling_channels"])
    options = {"+exp": "wav2vec2_pretrain", "model__decoder_layers": None, "data__test": "[]"}
    options |= {"model__conv_channels": 8, "model__position_kernel": 8, "model__codes": 12}
    options |= {"model__final_dim": 8, "schedule__warmup_steps": 2}
    return Run(folder, corpus, script, **unknown | options | overrides)


def run_sh(recipe, folder, *arguments):
    """With a warm Python. tests/launcher and tests/cli run it with a cold one."""
    environment = os.environ | ENVIRONMENT | {"PYTHON": "echo", "no_proxy": "127.0.0.1"}
    command = subprocess.check_output([recipe / "run.sh", *arguments], env=environment, text=True)
    return run_warm(*command.split(), cwd=folder, env=environment)


def kill_job(process):
    """kill -9 for a process that a test started, and for all in its session."""
    with suppress(ProcessLookupError):
        process.send_signal(signal.SIGKILL)  # a new one may not have its session yet
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def edit(checkpoint, name, write):
    write(checkpoint / name)
    paths = sorted(path for path in checkpoint.iterdir() if path.name != "checksums.sha256")
    sums = "".join(f"{files.sha256(path)}  {path.name}\n" for path in paths)
    (checkpoint / "checksums.sha256").write_text(sums)


def assert_identical(run, reference):
    stored = [
        sorted(x.stem for x in each.checkpoint().glob("*.safetensors")) for each in (run, reference)
    ]
    assert stored[0] == stored[1] and {"model", "optimizer"} <= set(stored[0])
    for name in stored[0]:
        actual = run.tensors(name)
        expected = reference.tensors(name)
        assert actual.keys() == expected.keys()
        assert [key for key in actual if not actual[key].equal(expected[key])] == []
    for key in ("step", "epoch", "utterances", "loss", "lr", "grad_norm"):
        assert run.column(key) == reference.column(key)


def assert_same_objective(run, reference):
    """Without dropout: the same utterances, losses and reduced gradients in every update."""
    # The two paths round their features differently, which now and then puts one of the
    # subsampling's ReLUs on the other side of zero. In a model this small, that shows.
    bound = 1e-4 if run.column("accelerated") == reference.column("accelerated") else 1e-3
    assert run.column("utterances") == reference.column("utterances")
    assert run.column("loss") == pytest.approx(reference.column("loss"), rel=1e-4)
    assert run.column("grad_norm") == pytest.approx(reference.column("grad_norm"), rel=bound)
    assert gradient_gap(run, reference) < bound


def gradient_gap(run, reference, step=None):
    """Adam's first moment is a weighted sum of the reduced gradients, with nothing else in it.

    ScaledAdam has none, so there it is the second, which is such a sum of their squares.
    """
    actual = run.tensors("optimizer", step)
    expected = reference.tensors("optimizer", step)
    keys = [key for key in expected if key.endswith("/exp_avg")]
    keys = keys or [key for key in expected if key.endswith("/exp_avg_sq")]
    gap = sum((actual[key].double() - expected[key]).square().sum() for key in keys)
    return float((gap / sum(expected[key].double().square().sum() for key in keys)).sqrt())


def load_recipe(name):
    """A recipe's `train` module."""
    with _bare_names(ROOT / "recipes" / name):
        return __import__("train")


def whole_loss(recipe, model, batch):
    """The recipe's default loss, with the transducer's if the model has one."""
    cfg = recipe.LossConfig()
    return conformer.build_objective(cfg, partial(recipe.compute_loss, cfg), None)(model, batch)


def asr(*arguments, expect=0):
    """Run the `asr` command in this process; return all that it prints."""
    output = io.StringIO()
    handler = signal.getsignal(signal.SIGPIPE)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ending:
        patch.setattr(sys, "argv", ["asr", *map(str, arguments)])
        patch.setattr(sys, "stdout", output)
        patch.setattr(sys, "stderr", output)
        main()
    signal.signal(signal.SIGPIPE, handler)
    assert (ending.value.code or 0) == expect, output.getvalue()
    return output.getvalue()


@contextmanager
def _bare_names(recipe):
    """A recipe's modules have bare names, so they are unloaded again."""
    sys.path.insert(0, str(recipe))
    try:
        yield
    finally:
        sys.path.remove(str(recipe))
        for path in recipe.glob("*.py"):
            sys.modules.pop(path.stem, None)


def _dotted(overrides):
    return {key.replace("__", "."): value for key, value in overrides.items()}
