"""`asr report`: runs side by side, in one table and one picture."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from asr_core import files
from asr_core.cli.curves import draw_curves
from asr_core.config import flatten
from asr_core.errors import Refused
from asr_core.records import status
from asr_core.records.journal import EVENTS, count_incidents, read_records
from asr_core.tables import format_table

_MOST_COLUMNS = 4  # with more settings that differ, they share one


def report_runs(paths: list[Path], picture: Path) -> None:
    runs = _named([run for path in paths for run in _runs_in(path)])
    configs = {name: _settings(run) for name, run in runs.items()}
    known = [config for config in configs.values() if config]
    keys = dict.fromkeys(key for config in known for key in config if key != "exp_dir")
    varied = [key for key in keys if len({str(each[key]) for each in known if key in each}) > 1]
    results = {name: _results(run) for name, run in runs.items()}
    sets = sorted({each for methods in results.values() for x in methods.values() for each in x})

    rows = []
    for name, run in runs.items():
        settings = [str(configs[name].get(key, "")).replace(" ", "") for key in varied]
        if len(varied) > _MOST_COLUMNS:
            settings = [" ".join(map("{}={}".format, varied, settings))]
        incidents = ", ".join(f"{n} {kind}" for kind, n in sorted(count_incidents(run).items()))
        about = [name, *settings, status.describe(run), _best_validation(run), incidents or "none"]
        for method, wers in (results[name] or {"": {}}).items():
            rows.append([*about, method, *(wers.get(each, "") for each in sets)])
            about = [""] * len(about)
    columns = varied if len(varied) <= _MOST_COLUMNS else ["settings that differ"]
    header = ["run", *columns, "status", "best validation", "incidents", "decoding"]
    print(format_table([*header, *(f"{each} WER" for each in sets)], rows))
    draw_curves(runs, picture)
    print(f"\nThe curves are in {picture}.")


def _runs_in(path: Path) -> Iterator[Path]:
    """`path` itself, or the runs below it, as a sweep leaves them."""

    def is_run(folder: Path) -> bool:
        return any((folder / name).is_file() for name in ("status.json", "metrics.jsonl"))

    below = [each for depth in ("*", "*/*") for each in sorted(path.glob(depth)) if is_run(each)]
    if not is_run(path) and not below:
        raise Refused(f"There is no run in {path}. Give an exp_dir, or the folder of a sweep.")
    yield from [path] * is_run(path) + below


def _named(runs: list[Path]) -> dict[str, Path]:
    """By as few of the last parts of their paths as tell them apart."""
    unique = list(dict.fromkeys(run.resolve() for run in runs))
    count = 1
    while len({run.parts[-count:] for run in unique}) < len(unique):
        count += 1
    return {str(Path(*run.parts[-count:])): run for run in unique}


def _settings(run: Path) -> dict[str, Any]:
    """None, for a run that was refused before it could write them."""
    try:
        return flatten(yaml.safe_load((run / "config.yaml").read_bytes()))
    except (OSError, yaml.YAMLError, AttributeError):
        return {}


def _results(run: Path) -> dict[str, dict[str, str]]:
    results: dict[str, dict[str, str]] = {}
    for path in sorted(run.glob("decode/*/[!.]*/wer.json")):
        if "wer" in (result := files.read_json_or(path, {})):
            interval = (
                " ({:.1f} to {:.1f})".format(*result["interval"]) if "interval" in result else ""
            )
            by_set = results.setdefault(path.parent.name, {})
            by_set[path.parent.parent.name] = f"{result['wer']:.2f}{interval}"
    return results


def _best_validation(run: Path) -> str:
    scores = [(x["wer"], x["step"]) for x in read_records(run / EVENTS) if "wer" in x]
    return "{:.2f} at step {}".format(*min(scores)) if scores else ""
