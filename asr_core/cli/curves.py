"""The picture of `asr report`."""

import math
from array import array
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator

from asr_core.checkpoint.ranking import Ranking
from asr_core.records.journal import EVENTS, METRICS, read_records

_PANELS = {
    "loss": "loss per frame",
    "dev": "dev {}",
    "lr": "learning rate",
    "peak_memory_mb": "peak memory (MB)",
}
_EVENT_MARKERS = {"resume": ("resume", "o"), "oom": ("out of memory", "X")}
_DEV_LOSS_STYLE: dict[str, Any] = {
    "marker": "s",
    "markersize": 5,
    "mec": "k",
    "lw": 0.8,
    "zorder": 2.5,
}
_MAX_POINTS = 300
_DASHES = ("-", "--", ":", "-.")


def draw_curves(runs: dict[str, Path]) -> Figure:
    """Return a figure of the loss, dev score, learning rate and memory of the named `runs`."""
    figure = Figure(figsize=(12, 8), layout="constrained")
    panels = dict(zip(_PANELS, figure.subplots(2, 2, sharex=True).flat, strict=True))
    legend = []
    score_names = set()
    for number, (name, run) in enumerate(runs.items()):
        style: dict[str, Any] = {"color": f"C{number % 10}", "linestyle": _DASHES[number // 10 % 4]}
        legend.append(Line2D([], [], label=name.replace("$", "\\$"), **style))
        events = list(read_records(run / EVENTS))
        ranking, scores = validation_scores(events)
        if scores:
            score_names.add(f"{ranking.label} (%)" if ranking.is_percentage else ranking.label)
        _plot_run(panels, run, events, style)
    for key, panel in panels.items():
        panel.set_title(_PANELS[key].format(", ".join(sorted(score_names))), parse_math=False)
        _format_axes(panel, may_be_logarithmic=key in ("loss", "dev"))
    figure.supxlabel("step")
    kinds = [
        Line2D([], [], c="k", label="training"),
        Line2D([], [], c="k", label="dev", **_DEV_LOSS_STYLE),
    ]
    panels["loss"].legend(handles=kinds, loc="upper right")
    for label, marker in _EVENT_MARKERS.values():
        legend.append(Line2D([], [], c="k", mfc="w", ls="", marker=marker, label=label))
    figure.legend(handles=legend, loc="outside upper center", ncols=min(4, len(legend)))
    return figure


def _plot_run(
    panels: dict[str, Axes], run: Path, events: list[dict[str, Any]], style: dict[str, Any]
) -> None:
    """Draw one run's curves, and mark its resumes and its OOMs in training."""
    dev_losses = _scores_by_step(events, "loss")
    if dev_losses:
        panels["loss"].plot(list(dev_losses), list(dev_losses.values()), **style, **_DEV_LOSS_STYLE)
    training_events = [event for event in events if "set" not in event]
    for key, (steps, values) in _read_curves(run, events).items():
        point = "." if key == "dev" or len(steps) < 2 else ""
        panels[key].plot(steps, values, marker=point, **style)
        if key not in ("loss", "peak_memory_mb"):
            continue
        for name, (_, marker) in _EVENT_MARKERS.items():
            at = sorted({event["step"] for event in training_events if event.get("event") == name})
            if at:
                heights = np.interp(at, steps, values)
                color = style["color"]
                panels[key].scatter(at, heights, 70, color, marker=marker, ec="k", zorder=3)


def _format_axes(panel: Axes, *, may_be_logarithmic: bool) -> None:
    panel.grid(alpha=0.3)
    panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    low, high = panel.dataLim.intervaly
    if may_be_logarithmic and 0 < 10 * low < high:
        panel.set_yscale("log")
        panel.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        panel.yaxis.set_major_formatter("{x:g}")
    elif high > 0:
        panel.set_ylim(min(0, low), 1.05 * high)


def _read_curves(
    run: Path, events: list[dict[str, Any]]
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return each panel's steps and values.

    A long curve is reduced to the means of equal bins, or for memory to their maxima.
    """
    columns = {key: array("d") for key in ("step", "loss", "lr", "peak_memory_mb")}
    for line in read_records(run / METRICS):
        for key, column in columns.items():
            column.append(np.nan if line.get(key) is None else line[key])
    curves = {}
    if columns["step"]:
        steps = _split_into_bins(columns["step"]).mean(axis=1)
        for key in ("loss", "lr", "peak_memory_mb"):
            bins = _split_into_bins(columns[key])
            curves[key] = steps, bins.max(axis=1) if key == "peak_memory_mb" else bins.mean(axis=1)
    _, scores = validation_scores(events)
    curves["dev"] = np.array(list(scores)), np.array(list(scores.values()))
    return curves


def _split_into_bins(column: "array[float]") -> np.ndarray:
    """Cover a column with rows of one length, which overlap a little where it does not divide."""
    width = math.ceil(len(column) / _MAX_POINTS)
    starts = np.linspace(0, len(column) - width, math.ceil(len(column) / width))
    return np.asarray(column)[starts.round().astype(int)[:, None] + np.arange(width)]


def validation_scores(events: Iterable[dict[str, Any]]) -> tuple[Ranking, dict[int, float]]:
    """Return the ranking of the latest validation among `events`, and that score by step."""
    validations = [each for each in events if each.get("event") == "validation"]
    last = validations[-1] if validations else {}
    ranking = Ranking(last.get("best_by", "wer"), last.get("higher_is_better", False))
    return ranking, _scores_by_step(validations, ranking.by)


def _scores_by_step(events: list[dict[str, Any]], score: str) -> dict[int, float]:
    validations = (each for each in events if each.get("event") == "validation")
    return {each["step"]: each[score] for each in validations if each.get(score) is not None}
