"""The picture of `asr report`."""

import math
from array import array
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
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
_MARKS = {"resume": ("resume", "o"), "oom": ("out of memory", "X")}
_DEV_LOSS: dict[str, Any] = {"marker": "s", "markersize": 5, "mec": "k", "lw": 0.8, "zorder": 2.5}
_MOST_POINTS = 300
_DASHES = ("-", "--", ":", "-.")


def draw_curves(runs: dict[str, Path]) -> Figure:
    figure = Figure(figsize=(12, 8), layout="constrained")
    panels = dict(zip(_PANELS, figure.subplots(2, 2, sharex=True).flat, strict=True))
    legend, scores = [], set()
    for number, (name, run) in enumerate(runs.items()):
        style: dict[str, Any] = {"color": f"C{number % 10}", "linestyle": _DASHES[number // 10 % 4]}
        legend.append(Line2D([], [], label=name.replace("$", "\\$"), **style))
        events = list(read_records(run / EVENTS))
        ranking, values_by_step = validation_scores(events)
        if values_by_step:
            scores.add(f"{ranking.label} (%)" if ranking.is_percentage else ranking.label)
        if losses := _by_step(events, "loss"):
            panels["loss"].plot(list(losses), list(losses.values()), **style, **_DEV_LOSS)
        for key, (steps, values) in _curves(run, events).items():
            point = "." if key == "dev" or len(steps) < 2 else ""
            panels[key].plot(steps, values, marker=point, **style)
            for event, (_, marker) in _MARKS.items():
                at = sorted(
                    {x["step"] for x in events if x.get("event") == event and "set" not in x}
                )
                if at and len(steps) and key in ("loss", "peak_memory_mb"):
                    heights = np.interp(at, steps, values)
                    panels[key].scatter(
                        at, heights, 70, style["color"], marker=marker, ec="k", zorder=3
                    )
    for key, panel in panels.items():
        panel.set_title(_PANELS[key].format(", ".join(sorted(scores))), parse_math=False)
        panel.grid(alpha=0.3)
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
        low, high = panel.dataLim.intervaly
        if key in ("loss", "dev") and 0 < 10 * low < high:
            panel.set_yscale("log")
            panel.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            panel.yaxis.set_major_formatter("{x:g}")
        elif high > 0:
            panel.set_ylim(min(0, low), 1.05 * high)
    figure.supxlabel("step")
    kinds = [
        Line2D([], [], c="k", label="training"),
        Line2D([], [], c="k", label="dev", **_DEV_LOSS),
    ]
    panels["loss"].legend(handles=kinds, loc="upper right")
    legend += [Line2D([], [], c="k", mfc="w", ls="", marker=m, label=x) for x, m in _MARKS.values()]
    figure.legend(handles=legend, loc="outside upper center", ncols=min(4, len(legend)))
    return figure


def _curves(run: Path, events: list[dict[str, Any]]) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Steps and values. Long curves are means over equal stretches, and maxima for memory."""
    columns = {key: array("d") for key in ("step", "loss", "lr", "peak_memory_mb")}
    for line in read_records(run / METRICS):
        for key, column in columns.items():
            column.append(np.nan if line.get(key) is None else line[key])
    curves = {}
    for key in ("loss", "lr", "peak_memory_mb") if columns["step"] else ():
        summary = np.max if key == "peak_memory_mb" else np.mean
        steps = _stretches(columns["step"]).mean(axis=1)
        curves[key] = steps, summary(_stretches(columns[key]), axis=1)
    scores = validation_scores(events)[1]
    curves["dev"] = np.array(list(scores)), np.array(list(scores.values()))
    return curves


def _stretches(column: "array[float]") -> np.ndarray:
    """Cover a column with rows of one length, which overlap a little where it does not divide."""
    width = math.ceil(len(column) / _MOST_POINTS)
    starts = np.linspace(0, len(column) - width, math.ceil(len(column) / width))
    return np.asarray(column)[starts.round().astype(int)[:, None] + np.arange(width)]


def validation_scores(events: Iterable[dict[str, Any]]) -> tuple[Ranking, dict[int, float]]:
    """What the run has been ranked by of late, and that score by step."""
    validations = [each for each in events if each.get("event") == "validation"]
    last = validations[-1] if validations else {}
    ranking = Ranking(last.get("best_by", "wer"), last.get("higher_is_better", False))
    return ranking, _by_step(validations, ranking.by)


def _by_step(events: list[dict[str, Any]], score: str) -> dict[int, float]:
    validations = (each for each in events if each.get("event") == "validation")
    return {each["step"]: each[score] for each in validations if each.get(score) is not None}
