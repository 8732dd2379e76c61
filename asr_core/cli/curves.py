"""The picture of `asr report`."""

from array import array
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator

from asr_core.errors import Refused
from asr_core.records.journal import EVENTS, METRICS, read_records

_PANELS = {
    "loss": "training loss per frame",
    "wer": "dev WER (%), greedy",
    "lr": "learning rate",
    "peak_memory_mb": "peak memory (MB)",
}
_MARKS = {"resume": ("resume", "o"), "oom": ("out of memory", "X")}
_MOST_POINTS = 300
_DASHES = ("-", "--", ":", "-.")


def draw_curves(runs: dict[str, Path], picture: Path) -> None:
    figure = Figure(figsize=(12, 8), layout="constrained")
    panels = dict(zip(_PANELS, figure.subplots(2, 2, sharex=True).flat, strict=True))
    legend = []
    for number, (name, run) in enumerate(runs.items()):
        style: dict[str, Any] = {"color": f"C{number % 10}", "linestyle": _DASHES[number // 10 % 4]}
        legend.append(Line2D([], [], label=name.replace("$", "\\$"), **style))
        events = list(read_records(run / EVENTS))
        for key, (steps, values) in _curves(run, events).items():
            panels[key].plot(steps, values, marker="." * (key == "wer" or len(steps) < 2), **style)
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
        panel.set_title(_PANELS[key])
        panel.grid(alpha=0.3)
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
        low, high = panel.dataLim.intervaly
        if key in ("loss", "wer") and 0 < 10 * low < high:
            panel.set_yscale("log")
            panel.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            panel.yaxis.set_major_formatter("{x:g}")
        elif high > 0:
            panel.set_ylim(min(0, low), 1.05 * high)
    figure.supxlabel("step")
    legend += [Line2D([], [], c="k", mfc="w", ls="", marker=m, label=x) for x, m in _MARKS.values()]
    figure.legend(handles=legend, loc="outside upper center", ncols=min(4, len(legend)))
    try:
        picture.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(picture, dpi=110)
    except (OSError, ValueError) as error:
        raise Refused(f"Cannot write {picture}: {error}. Set another --picture.") from error


def _curves(run: Path, events: list[dict[str, Any]]) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Steps and values. Long curves are means over equal stretches, and maxima for memory."""
    columns = {key: array("d") for key in ("step", "loss", "lr", "peak_memory_mb")}
    for line in read_records(run / METRICS):
        for key, column in columns.items():
            column.append(np.nan if line.get(key) is None else line[key])
    count = len(columns["step"])
    curves = {}
    for key in ("loss", "lr", "peak_memory_mb") if count else ():
        steps, values = (
            np.array_split(columns[k], min(count, _MOST_POINTS)) for k in ("step", key)
        )
        summary = np.max if key == "peak_memory_mb" else np.mean
        curves[key] = np.array([x.mean() for x in steps]), np.array([summary(x) for x in values])
    validations = [each for each in events if each.get("event") == "validation"]
    curves["wer"] = (
        np.array([x["step"] for x in validations]),
        np.array([x["wer"] for x in validations]),
    )
    return curves
