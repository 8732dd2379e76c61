"""The names of a run's curves, which are the same in TensorBoard and in the trackers."""

from typing import Any

PARTS = ("loading", "host", "device", "reduction", "optimizer")  # of the time of an update
_NOT_SCORES = ("time", "higher_is_better")  # numbers in a validation's event


def name_points(section: str, values: dict[str, Any]) -> dict[str, float]:
    """Return the numbers among `values`, each under `<section>/<name>`."""
    return {
        f"{section}/{name}": float(value)
        for name, value in values.items()
        if isinstance(value, int | float) and name != "step"
    }


def name_update_points(metrics: dict[str, Any]) -> dict[str, float]:
    """Return the points of an update, from its line of `metrics`."""
    scalars = metrics | {
        "audio_seconds_per_second": metrics["audio_seconds"] / metrics["wall_seconds"],
        "data_wait_share": metrics["data_wait_seconds"] / metrics["wall_seconds"],
    }
    parts = {part: scalars.pop(f"{part}_seconds", None) for part in PARTS}
    return name_points("train", scalars) | name_points("seconds", parts)


def name_validation_points(event: dict[str, Any]) -> dict[str, float]:
    """Return the points of a validation, from its `event`."""
    return name_points("dev", {k: value for k, value in event.items() if k not in _NOT_SCORES})
