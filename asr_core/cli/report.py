"""`asr report`: runs side by side, in one table and one picture."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

import yaml

from asr_core import files
from asr_core.cli.curves import draw_curves, validation_scores
from asr_core.config import flatten
from asr_core.errors import Refused
from asr_core.records import status
from asr_core.records.journal import EVENTS, count_incidents, read_records
from asr_core.stored.ranking import Ranking
from asr_core.tables import format_table

_PLACES = ("exp_dir", "data.prepared_dir")  # these may follow the seed, and change no result
_MOST_COLUMNS = 4  # with more settings that differ, they share one
Results = dict[str, dict[str, dict[str, Any]]]  # each wer.json, by method and set


class _Best(NamedTuple):
    ranking: Ranking
    value: float
    step: int


def report_runs(paths: list[Path], picture: Path) -> None:
    runs = _named([run for path in paths for run in _runs_in(path)])
    configs = {name: _settings(run) for name, run in runs.items()}
    known = [config for config in configs.values() if config]
    keys = dict.fromkeys(key for config in known for key in config if key not in _PLACES)
    varied = [key for key in keys if len({str(each[key]) for each in known if key in each}) > 1]
    results = {name: _results(run) for name, run in runs.items()}
    sets = sorted({each for methods in results.values() for x in methods.values() for each in x})

    rows = []
    for name, run in runs.items():
        incidents = ", ".join(f"{n} {kind}" for kind, n in sorted(count_incidents(run).items()))
        best = _best_validation(run)
        about = [name, *_cells(configs[name], varied), status.describe(run)]
        about += [
            f"{_shown(best.ranking, best.value)} at step {best.step}" if best else "",
            incidents or "none",
        ]
        for method, wers in (results[name] or {"": {}}).items():
            rows.append([*about, method, *(_with_interval(wers.get(each)) for each in sets)])
            about = [""] * len(about)
    wers_header = [f"{each} WER" for each in sets]
    header = ["run", *_columns(varied), "status", "best validation", "incidents", "decoding"]
    print(format_table([*header, *wers_header], rows))
    others = [key for key in varied if key != "seed"]
    if rows := list(_over_seeds(runs, configs, results, others, sets)):
        header = [*_columns(others), "seeds", "best validation", "decoding", *wers_header]
        print("\nMean and standard deviation over the seeds that have finished:\n")
        print(format_table(header, rows))
    draw_curves(runs, picture)
    print(f"\nThe curves are in {picture}.")


def _runs_in(path: Path) -> Iterator[Path]:
    """`path` itself, or the runs below it, as a sweep leaves them."""

    def is_run(folder: Path) -> bool:
        return any((folder / name).is_file() for name in ("status.json", "metrics.jsonl"))

    below = [each for depth in ("*", "*/*") for each in sorted(path.glob(depth)) if is_run(each)]
    if not is_run(path) and not below:
        raise Refused(f"There is no run in {path}. Give an exp_dir, or the folder of a sweep.")
    yield from [path, *below] if is_run(path) else below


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
        return {"text.language": None} | flatten(yaml.safe_load((run / "config.yaml").read_bytes()))
    except (OSError, yaml.YAMLError, AttributeError):
        return {}


def _columns(keys: list[str]) -> list[str]:
    return keys if len(keys) <= _MOST_COLUMNS else ["settings that differ"]


def _cells(config: dict[str, Any], keys: list[str]) -> list[str]:
    values = [str(config.get(key, "")).replace(" ", "") for key in keys]
    return values if len(keys) <= _MOST_COLUMNS else [" ".join(map("{}={}".format, keys, values))]


def _results(run: Path) -> Results:
    results: Results = {}
    for path in sorted(run.glob("decode/*/[!.]*/wer.json")):
        if "wer" in (result := files.read_json_or(path, {})):
            results.setdefault(path.parent.name, {})[path.parent.parent.name] = result
    return results


def _with_interval(result: dict[str, Any] | None) -> str:
    if result is None:
        return ""
    interval = " ({:.1f} to {:.1f})".format(*result["interval"]) if "interval" in result else ""
    return _shown(*_figure(result)) + interval


def _figure(result: dict[str, Any]) -> tuple[Ranking, float]:
    rate = result.get("rate", "wer")
    return Ranking(rate), result[rate]


def _mean(results: list[dict[str, Any]], of: int) -> str:
    figures = list(map(_figure, results))
    return _shown(figures[0][0], *(value for _, value in figures), of=of) if figures else ""


def _best_validation(run: Path) -> _Best | None:
    ranking, scores = validation_scores(read_records(run / EVENTS))
    step = min(scores, key=lambda step: ranking.badness(scores[step]), default=None)
    return None if step is None else _Best(ranking, scores[step], step)


def _shown(ranking: Ranking, *values: float, of: int = 1) -> str:
    """One value, or the mean of several. It says so if there are fewer than `of`."""
    digits = 2 if ranking.is_percentage else 4
    name = "" if ranking == Ranking() else f"{ranking.label} "
    spread = f" ± {stdev(values):.{digits}f}" if len(values) > 1 else ""
    count = f" ({len(values)} of {of})" if len(values) < of else ""
    return f"{name}{fmean(values):.{digits}f}{spread}{count}" if values else ""


def _over_seeds(
    runs: dict[str, Path],
    configs: dict[str, dict[str, Any]],
    results: dict[str, Results],
    keys: list[str],
    sets: list[str],
) -> Iterator[list[str]]:
    """Rows for the groups of runs that differ in their seed alone. A seed counts once."""
    groups: dict[str, dict[int, str]] = defaultdict(dict)
    for name, config in configs.items():
        if config and status.describe(runs[name]) == "finished":
            groups[str([config.get(key) for key in keys])][config["seed"]] = name
    if all(len(group) < 2 for group in groups.values()):
        return
    for group in groups.values():
        names, count = list(group.values()), len(group)
        bests = [best for name in names if (best := _best_validation(runs[name]))]
        validated = _shown(bests[0].ranking, *(x.value for x in bests), of=count) if bests else ""
        about = [*_cells(configs[names[0]], keys), ",".join(map(str, sorted(group))), validated]
        for method in sorted({method for name in names for method in results[name]}) or [""]:
            found = [results[name].get(method, {}) for name in names]
            by_set = ([x[each] for x in found if each in x] for each in sets)
            yield [*about, method, *(_mean(each, count) for each in by_set)]
            about = [""] * len(about)
