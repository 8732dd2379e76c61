"""What `asr report` knows of one run: its settings, its code and its figures."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import yaml

from asr_core.checkpoint.format import CONFIG, Checkpoint
from asr_core.checkpoint.ranking import Ranking
from asr_core.checkpoint.store import Store
from asr_core.checkpoint.upgrade import read_config
from asr_core.cli.curves import validation_scores
from asr_core.config import flatten
from asr_core.evaluation.code import model_code_digest
from asr_core.records import status
from asr_core.records.journal import EVENTS, count_incidents, read_records
from asr_core.storage import files

# These stand among the settings, so that they get columns and separate seeds as those do.
CODE = "model code"
RECIPE_CODE = "recipe code"
_TORN = (OSError, ValueError, SyntaxError, AttributeError, BadZipFile, yaml.YAMLError)


@dataclass(frozen=True)
class Figure:
    """One score, and what it is a score of. None stands for what its record does not say."""

    ranking: Ranking
    value: float
    step: int
    rules: str | None
    interval: list[float] | None = None
    averaged: int = 0  # the number of checkpoints
    data: str | None = None  # identifies the set's audio and texts
    overlap: int | None = 0  # its utterances that were trained on
    undecoded: int = 0
    search: tuple[str, ...] = ()  # the settings of its decoding, each as key=value
    doubt: str = ""  # why it is not a result of the run as that is now


@dataclass(frozen=True)
class RunSummary:
    settings: dict[str, Any]  # empty for a run that was refused before it could write them
    status: str
    incidents: str
    best: Figure | None
    results: dict[str, dict[str, Figure]]  # by method and set


def summarize(run: Path) -> RunSummary:
    checkpoint = Store(run).newest_with_whole_settings()
    config: dict[str, Any] = {}
    if checkpoint:
        config = checkpoint.config | {CODE: "unknown"}
        config[RECIPE_CODE] = (checkpoint.state["recipe_code"] or "unknown")[:7]
        with suppress(*_TORN):
            config[CODE] = model_code_digest(checkpoint.attachments)[:7]
    else:
        with suppress(*_TORN):
            config = read_config(run / CONFIG)
    results: dict[str, dict[str, Figure]] = {}
    for path in sorted(run.glob("decode/*/[!.]*/wer.json")):
        if "wer" in (result := files.read_json_or(path, {})):
            by_set = results.setdefault(path.parent.name, {})
            by_set[path.parent.parent.name] = _decoded(result, checkpoint)
    incidents = ", ".join(f"{n} {kind}" for kind, n in sorted(count_incidents(run).items()))
    best = _best_validation(run, checkpoint)
    return RunSummary(flatten(config), status.describe(run), incidents or "none", best, results)


def _best_validation(run: Path, checkpoint: Checkpoint | None) -> Figure | None:
    """Scores from before a reset of the meters, or a change of the model, are of something else."""
    events = [each for each in read_records(run / EVENTS) if each.get("event") == "validation"]
    ranking, scores = validation_scores(events)
    state = checkpoint.state if checkpoint else None
    since = max(state["meters"]["since_step"], state["model_since_step"]) if state else 0
    steps = [step for step in scores if step > since] or list(scores)[-1:]
    if not steps:
        return None
    step = min(steps, key=lambda step: ranking.badness(scores[step]))
    rules = {each["step"]: each.get("text_rules") for each in events}
    return Figure(ranking, scores[step], step, rules[step])


def _decoded(result: dict[str, Any], checkpoint: Checkpoint | None) -> Figure:
    rate = result.get("rate", "wer")
    overlap = result.get("overlap")
    settings = result.get("settings", {})
    search = settings.get("decode", {}) | {"weights": settings.get("weights")}
    averaged = len(result.get("averaged_steps", ()))
    search["average"] = max(1, averaged)
    return Figure(
        Ranking(rate),
        result[rate],
        result["step"],
        result.get("text_rules"),
        interval=result.get("interval"),
        averaged=averaged,
        data=result.get("data_identity"),
        overlap=overlap and overlap["utterances"],
        undecoded=result.get("undecoded", 0),
        search=tuple(f"decode.{key}={value}" for key, value in search.items()),
        doubt=_doubt(result, checkpoint) if checkpoint else "",
    )


def _doubt(result: dict[str, Any], newest: Checkpoint) -> str:
    """The best checkpoint is a fair choice at any step, unless the run has gone on since."""
    if result.get("run", newest.state["run"]) != newest.state["run"]:
        return "of another run"
    takes_last = newest.config["decode"].get("checkpoint") == "last"
    if result.get("run_step", result["step"] if takes_last else newest.step) != newest.step:
        return f"outdated: the run is at step {newest.step}"
    return "of changed code or settings" if result.get("model_changed") else ""
