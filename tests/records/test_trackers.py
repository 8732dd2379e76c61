import json
import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
import time
import urllib.error
import urllib.parse
import urllib.request
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from asr_core.records.trackers import processes
from asr_core.records.trackers.feed import Feed
from asr_core.records.trackers.identity import renew_identity
from tests.support import ENVIRONMENT, Run, free_port, kill_job, wait_until
from tests.trainer.direct import DirectRun

# MLflow's own application and database, without the four workers of `mlflow server`.
SERVER = "import sys; from mlflow.server import app; app.run('127.0.0.1', int(sys.argv[1]))"


class Mlflow:
    def __init__(self, folder):
        self.url = f"http://127.0.0.1:{(port := free_port())}"
        stores = {"_MLFLOW_SERVER_FILE_STORE": f"sqlite:///{folder}/mlflow.db"}
        stores |= {"_MLFLOW_SERVER_ARTIFACT_ROOT": str(folder), "MLFLOW_DISABLE_TELEMETRY": "true"}
        self.command = [sys.executable, "-c", SERVER, str(port)]
        self.options = {"env": os.environ | stores, "cwd": folder, "start_new_session": True}

    def start(self):
        self.process = subprocess.Popen(self.command, **self.options, stderr=subprocess.DEVNULL)
        Run.started.append(self.process)

    def ask(self, path, body=None, **query):
        url = f"{self.url}/api/2.0/mlflow/{path}?{urllib.parse.urlencode(query)}"
        data = json.dumps(body).encode() if body else None
        request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(request) as response:
            return json.load(response)

    def runs(self):
        with suppress(urllib.error.URLError):
            return self.ask("runs/search", {"experiment_ids": ["0", "1", "2"]}).get("runs", [])
        return []

    def curve(self, key):
        for run in self.runs():
            query = {"run_id": run["info"]["run_id"], "metric_key": key, "max_results": 9999}
            points = self.ask("metrics/get-history", **query).get("metrics", [])
            return sorted((point["step"], point["value"]) for point in points)
        return []


def read_wandb(path):
    """The records of an offline run. Its file is a LevelDB log, in blocks of 32 KB."""
    from wandb.proto.wandb_internal_pb2 import Record

    content = path.read_bytes()
    position = 7
    payload = b""
    while position < len(content):
        if -position % 32768 in range(1, 7):
            position += -position % 32768
        size, kind = struct.unpack_from("<4xHB", content, position)
        payload += content[position + 7 : position + 7 + size]
        position += 7 + size
        if kind in (1, 4):  # whole, or the last fragment
            yield Record.FromString(payload)
            payload = b""


def wandb_curve(records, key):
    return [
        (record.history.step.num, json.loads(item.value_json))
        for record in records
        for item in record.history.item
        if key in (item.key, *item.nested_key)
    ]


def test_each_step_arrives_once_through_an_outage_a_hang_and_a_kill(tmp_path, corpus, monkeypatch):
    server = Mlflow(tmp_path)
    monkeypatch.setitem(ENVIRONMENT, "no_proxy", "127.0.0.1")
    monkeypatch.setitem(ENVIRONMENT, "WANDB_ERROR_REPORTING", "false")
    monkeypatch.setitem(ENVIRONMENT, "WANDB_BASE_URL", server.url)  # if it should go online
    run = Run(tmp_path, corpus, train__trackers="[mlflow,wandb]", checkpoint__keep_best=0)
    run.overrides |= {"train.validate_every_steps": 3, "checkpoint.every_steps": 5}
    log = run.exp_dir / "train.log"
    # The job waits after step 8, so that three steps are sent and then lost.
    faults = [{"at": "loop", "do": "hang", "step": 8}]
    with monkeypatch.context() as first_start:  # The second one leaves these out.
        first_start.setitem(ENVIRONMENT, "WANDB_MODE", "offline")
        first_start.setitem(
            ENVIRONMENT, "MLFLOW_TRACKING_URI", server.url.replace("//", "//a:hush@")
        )
        first_start.setitem(ENVIRONMENT, "MLFLOW_EXPERIMENT_NAME", "mine")
        job = run.start(faults=faults, train__max_steps=12)
    run.wait_for_step(8, job)
    wait_until(lambda: "mlflow has failed" in log.read_text())
    server.start()
    wait_until(lambda: len(server.curve("train/loss")) == 7, interval=0.3)
    wait_until(lambda: "wandb: sending" in log.read_text() and run.steps == [5])
    kill_job(job)

    server.process.send_signal(signal.SIGSTOP)
    job = run.start(train__max_steps=12, train__log_every_steps=7)
    wait_until(lambda: run.status["status"] == "finished")
    server.process.send_signal(signal.SIGCONT)
    run.finish(job)

    losses = list(zip(run.column("step"), run.column("loss"), strict=True))
    scores = [(event["step"], event["loss"]) for event in run.events("validation")]
    assert [len(losses), len(scores)] == [12, 4] and "may lack" not in run.output
    assert [server.curve("train/loss"), server.curve("dev/loss")] == [losses, scores]
    assert "hush" not in log.read_text() + (run.exp_dir / "trackers/mlflow.json").read_text()
    (tracked,) = server.runs()
    assert (tracked["info"]["status"], tracked["info"]["experiment_id"]) == ("FINISHED", "1")
    assert {"key": "train.log_every_steps", "value": "50"} in tracked["data"]["params"]
    assert {"key": "now.train.log_every_steps", "value": "7"} in tracked["data"]["tags"]
    (path,) = run.exp_dir.glob("wandb/offline-run-*/*.wandb")
    records = list(read_wandb(path))
    assert [wandb_curve(records, "train/loss"), wandb_curve(records, "dev/loss")] == [
        losses,
        scores,
    ]


def test_a_tracker_that_never_answers_holds_the_end_up_only_briefly(tmp_path, corpus, monkeypatch):
    monkeypatch.setattr(processes, "_IDLE_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        run = DirectRun(tmp_path, corpus, train__trackers="[mlflow]", train__max_steps=1)
        began = time.monotonic()
        run.here()
    assert time.monotonic() - began < 100  # MLflow itself would wait for 120 s.
    assert run.status["status"] == "finished" and "mlflow may lack the last steps" in run.output


def test_a_missing_package_is_refused_before_any_work(tmp_path, corpus, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    run = DirectRun(tmp_path, corpus, train__trackers="[wandb]").here(expect=2)
    assert "pip install wandb" in run.output and not run.exp_dir.exists()


@given(st.sets(st.integers(1, 9)), st.lists(st.integers(1, 150), max_size=30), st.integers(0, 4))
def test_a_growing_record_gives_each_step_once_with_its_scores(
    tmp_path_factory, validated, sizes, last_sent
):
    folder = tmp_path_factory.mktemp("feed")
    times = {"audio_seconds": 1, "wall_seconds": 2, "data_wait_seconds": 0}
    writes = []
    for step in range(1, 11):
        writes.append(("metrics.jsonl", {"step": step, "loss": step, **times}))
        if step in validated | {10}:
            writes.append(("events.jsonl", {"event": "validation", "step": step, "wer": -step}))
    for name in ("metrics.jsonl", "events.jsonl"):
        (folder / name).touch()
    feed = Feed(folder, last_sent)
    steps = []
    for name, record in writes:
        line = json.dumps(record) + "\n"
        cut = sizes.pop() if sizes else 0
        for part in (line[:cut], line[cut:]):
            with (folder / name).open("a") as file:
                file.write(part)
            steps += feed.read() if cut else ()
    steps += feed.read()
    assert [
        (x.number, x.seconds, x.points["train/loss"], x.points.get("dev/wer")) for x in steps
    ] == [
        (step, 2 * step, step, -step if step in validated | {10} else None)
        for step in range(last_sent + 1, 11)
    ]


def test_a_new_attempt_without_trackers_gives_up_the_id_of_the_last(tmp_path):
    first = renew_identity(tmp_path, {"optim.lr": 1}, is_resume=False)
    processes.Senders(tmp_path).start([], {"optim.lr": 2}, is_resume=False)
    assert renew_identity(tmp_path, {"optim.lr": 2}, is_resume=True).id != first.id


@pytest.mark.parametrize(
    ("settings", "is_resume", "relocate", "is_same"),
    [
        ({"optim.lr": 2}, True, None, True),
        ({"distributed.nproc": 4}, False, None, True),  # killed before its first checkpoint
        ({"optim.lr": 2}, False, None, False),
        ({}, True, shutil.move, True),
        ({}, True, shutil.copytree, False),
    ],
)
def test_a_start_is_of_the_same_run_if_it_continues_the_same_curves(
    tmp_path, settings, is_resume, relocate, is_same
):
    folder = tmp_path / "run"
    folder.mkdir()
    first = renew_identity(folder, {"optim.lr": 1, "distributed.nproc": 1}, is_resume=False)
    if relocate:
        relocate(folder, folder := tmp_path / "other")
    second = renew_identity(folder, first.settings | settings, is_resume=is_resume)
    assert (second.id == first.id) == is_same
    assert renew_identity(folder, second.settings, is_resume=True) == second
