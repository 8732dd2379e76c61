"""Sending a run to MLflow, at MLFLOW_TRACKING_URI."""

import os
import re
from collections.abc import Sequence
from typing import Any

from asr_core.records.trackers.destination import keep_destination, without_credentials
from asr_core.records.trackers.feed import Step
from asr_core.records.trackers.identity import Identity

_DESTINATION = ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME", "MLFLOW_EXPERIMENT_ID")
_ID_TAG = "asr_core.run"
_STEP_METRIC = "step"  # Its latest value is the last step that the server has.
_MAX_POINTS = 1000  # in one request
_MAX_VALUE_CHARACTERS = 500
_NOT_IN_A_KEY = re.compile(r"[^\w./ -]")
_ENDINGS = {"finished": "FINISHED", "stopped": "KILLED"}


class MlflowRun:
    """The run of this `identity` in MLflow, which is made if it is not there."""

    def __init__(self, identity: Identity) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")  # with any password
        # The sender tries again by itself, after asking what has arrived.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        keep_destination(identity.folder / "mlflow.json", _DESTINATION)
        from mlflow import MlflowClient

        self._client = MlflowClient()
        run = self._find_or_create(identity)
        self._id = run.info.run_id
        self._status = run.info.status
        self._start_ms = run.info.start_time
        self._send_settings(identity.settings, run.data.params)
        self.last_step = round(run.data.metrics.get(_STEP_METRIC, 0))
        self.place = f"run {self._id} at {without_credentials(self._client.tracking_uri)}"

    def send(self, steps: Sequence[Step]) -> None:
        """Send the `steps`. No request holds a part of one."""
        from mlflow.entities import Metric

        self._set_status("RUNNING")
        batch: list[Any] = []
        for step in steps:
            # MLflow drops a point that it has at the same time, as after a request that timed out.
            time_ms = self._start_ms + round(1000 * step.seconds)
            points = step.points | {_STEP_METRIC: step.number}
            if len(batch) + len(points) > _MAX_POINTS:
                self._client.log_batch(self._id, batch, synchronous=True)
                batch = []
            batch += [Metric(_as_key(k), x, time_ms, step.number) for k, x in points.items()]
        self._client.log_batch(self._id, batch, synchronous=True)

    def end(self, outcome: str) -> None:
        """Record the `outcome` of this start, which is a status of status.json."""
        self._set_status(_ENDINGS.get(outcome, "FAILED"))

    def _set_status(self, status: str) -> None:
        if status == self._status:
            return
        if status == "RUNNING":
            self._client.update_run(self._id, status)
        else:
            self._client.set_terminated(self._id, status)
        self._status = status

    def _find_or_create(self, identity: Identity) -> Any:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME")
        experiment_id = os.environ.get("MLFLOW_EXPERIMENT_ID")
        if name or not experiment_id:
            name = name or identity.settings["recipe"]
            found = self._client.get_experiment_by_name(name)
            experiment_id = found.experiment_id if found else self._client.create_experiment(name)
        runs = self._client.search_runs([experiment_id], f"tags.`{_ID_TAG}` = '{identity.id}'")
        if runs:
            return runs[-1]
        tags = {_ID_TAG: identity.id, "exp_dir": identity.exp_dir}
        return self._client.create_run(experiment_id, tags=tags, run_name=identity.name)

    def _send_settings(self, settings: dict[str, Any], known: dict[str, str]) -> None:
        """Send the settings as parameters. Those cannot change, so a new value becomes a tag."""
        from mlflow.entities import Param, RunTag

        values = {_as_key(k): str(x)[:_MAX_VALUE_CHARACTERS] for k, x in settings.items()}
        params = [Param(key, value) for key, value in values.items() if key not in known]
        changed = [RunTag(f"now.{k}", x) for k, x in values.items() if known.get(k, x) != x]
        self._client.log_batch(self._id, params=params, tags=changed, synchronous=True)


def _as_key(name: str) -> str:
    return _NOT_IN_A_KEY.sub("_", name)
