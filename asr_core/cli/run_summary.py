"""What `asr report` knows of one run: its settings, its code and its scores."""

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
MODEL_CODE = "model code"
RECIPE_CODE = "recipe code"
_DAMAGE_ERRORS = (OSError, ValueError, SyntaxError, AttributeError, BadZipFile, yaml.YAMLError)


@dataclass(frozen=True)
class Score:
    """A score, and what it was measured on. None stands for what its record does not say."""

    ranking: Ranking
    value: float
    step: int
    text_rules: str | None
    interval: list[float] | None = None  # of 95 % confidence
    num_averaged: int = 0  # checkpoints
    data_identity: str | None = None  # a digest of the set's audio and texts
    num_overlapping: int | None = 0  # utterances of the set that were trained on
    num_undecoded: int = 0
    search: tuple[str, ...] = ()  # the settings of its decoding, each as key=value
    caveat: str = ""  # why it is not a result of the run in its present state


@dataclass(frozen=True)
class RunSummary:
    """A run's row in the report."""

    settings: dict[str, Any]  # empty for a run that was refused before it could write them
    status: str
    incidents: str
    best: Score | None  # of its validations
    results: dict[str, dict[str, Score]]  # by method and set


def summarize(run: Path) -> RunSummary:
    """Read the summary of the exp_dir `run`, which may be unfinished or damaged."""
    checkpoint = Store(run).newest_with_intact_settings()
    config: dict[str, Any] = {}
    if checkpoint:
        config = checkpoint.config | {MODEL_CODE: "unknown"}
        config[RECIPE_CODE] = (checkpoint.state["recipe_code"] or "unknown")[:7]
        with suppress(*_DAMAGE_ERRORS):
            config[MODEL_CODE] = model_code_digest(checkpoint.attachments)[:7]
    else:
        with suppress(*_DAMAGE_ERRORS):
            config = read_config(run / CONFIG)
    results: dict[str, dict[str, Score]] = {}
    for path in sorted(run.glob("decode/*/[!.]*/wer.json")):
        result = files.read_json_or(path, {})
        if "wer" in result:
            by_set = results.setdefault(path.parent.name, {})
            by_set[path.parent.parent.name] = _read_result(result, checkpoint)
    incidents = ", ".join(f"{n} {kind}" for kind, n in sorted(count_incidents(run).items()))
    best = _best_validation(run, checkpoint)
    return RunSummary(flatten(config), status.describe(run), incidents or "none", best, results)


def _best_validation(run: Path, checkpoint: Checkpoint | None) -> Score | None:
    """Return the best score since the last reset of the meters or change of the model.

    Earlier scores are of something else. If there is no later one, this is the last of them.
    """
    events = [each for each in read_records(run / EVENTS) if each.get("event") == "validation"]
    ranking, scores = validation_scores(events)
    state = checkpoint.state if checkpoint else None
    since = max(state["meters"]["since_step"], state["model_since_step"]) if state else 0
    if not scores:
        return None
    steps = [step for step in scores if step > since] or list(scores)[-1:]
    step = min(steps, key=lambda step: ranking.sort_key(scores[step]))
    rules = {each["step"]: each.get("text_rules") for each in events}
    return Score(ranking, scores[step], step, rules[step])


def _read_result(result: dict[str, Any], checkpoint: Checkpoint | None) -> Score:
    rate = result.get("rate", "wer")
    overlap = result.get("overlap")
    settings = result.get("settings", {})
    search = settings.get("decode", {}) | {"weights": settings.get("weights")}
    averaged = len(result.get("averaged_steps", ()))
    search["average"] = max(1, averaged)
    return Score(
        Ranking(rate),
        result[rate],
        result["step"],
        result.get("text_rules"),
        interval=result.get("interval"),
        num_averaged=averaged,
        data_identity=result.get("data_identity"),
        num_overlapping=overlap["utterances"] if overlap else overlap,
        num_undecoded=result.get("undecoded", 0),
        search=tuple(f"decode.{key}={value}" for key, value in search.items()),
        caveat=_find_caveat(result, checkpoint) if checkpoint else "",
    )


def _find_caveat(result: dict[str, Any], newest: Checkpoint) -> str:
    """Return why `result` does not describe the run in its present state, or "" if it does.

    The best checkpoint is a fair choice at any step, unless the run has gone on since.
    """
    if result.get("run", newest.state["run"]) != newest.state["run"]:
        return "of another run"
    takes_last = newest.config["decode"].get("checkpoint") == "last"
    run_step = result.get("run_step", result["step"] if takes_last else newest.step)
    if run_step != newest.step:
        return f"outdated: the run is at step {newest.step}"
    return "of changed code or settings" if result.get("model_changed") else ""
