"""`asr report`: runs side by side, in one table and one picture."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from asr_core.checkpoint.ranking import Ranking
from asr_core.cli.curves import draw_curves
from asr_core.cli.picture import choose_picture, save_picture
from asr_core.cli.run_summary import Figure, RunSummary, summarize
from asr_core.errors import Refused
from asr_core.system.tables import format_table

_PLACES = ("exp_dir", "data.prepared_dir")  # these may follow the seed, and change no result
_MOST_COLUMNS = 4  # with more settings that differ, they share one


def report_runs(paths: list[Path], picture: Path | None) -> None:
    picture = choose_picture(picture)
    folders = _named([run for path in paths for run in _runs_in(path)])
    runs = {name: summarize(folder) for name, folder in folders.items()}
    known = [run.settings for run in runs.values()]
    keys = dict.fromkeys(key for settings in known for key in settings if key not in _PLACES)
    varied = [key for key in keys if len({str(each[key]) for each in known if key in each}) > 1]
    marks = _Marks(list(runs.values()))
    rates = [f"{each} WER" for each in marks.sets]

    header = ["run", *_columns(varied), "status", "best validation", "incidents", "decoding"]
    print(format_table([*header, *rates], _each_run(runs, varied, marks)))
    others = [key for key in varied if key != "seed"]
    if rows := list(_over_seeds(list(runs.values()), others, marks)):
        header = [*_columns(others), "seeds", "best validation", "decoding", *rates]
        print("\nMean and standard deviation over the seeds that have finished:\n")
        print(format_table(header, rows))
    if legend := marks.legend():
        print(f"\n{legend}")
    save_picture(draw_curves(folders), picture)
    print(f"\nThe curves are in {picture}.")


class _Marks:
    """Labels for figures that cannot be compared, since their text rules or their sets differ."""

    def __init__(self, runs: list[RunSummary]) -> None:
        by_set = defaultdict[str, list[Figure]](list)
        for results in (each for run in runs for each in run.results.values()):
            for name, figure in results.items():
                by_set[name].append(figure)
        self.sets = sorted(by_set)
        figures = [run.best for run in runs if run.best]
        figures += [figure for column in by_set.values() for figure in column]
        self._rules = list(dict.fromkeys(figure.rules for figure in figures))
        self._mixed_sets = {name for name, column in by_set.items() if _has_other_sets(column)}

    def of(self, figure: Figure, set_name: str | None) -> str:
        labels = []
        if len(self._rules) > 1:
            labels.append(f"rules {self._rules.index(figure.rules) + 1}")
        if set_name in self._mixed_sets:
            labels.append(f"set {figure.data[:7] if figure.data else 'unknown'}")
        return f" [{', '.join(labels)}]" if labels else ""

    def legend(self) -> str:
        described = [rules or "unknown" for rules in self._rules]
        lines = [f"Text rules: {each}" for each in described]
        if len(described) > 1:
            lines = ["Figures under different text rules cannot be compared:"]
            lines += [f"- rules {number}: {each}" for number, each in enumerate(described, 1)]
        for name in sorted(self._mixed_sets):
            lines.append(f"Different sets have been decoded as {name}. Their figures are marked.")
        return "\n".join(lines)


def _has_other_sets(column: list[Figure]) -> bool:
    """A set's identity covers its normalised texts, so it differs wherever the rules do."""
    known = {(figure.rules, figure.data) for figure in column if figure.data}
    return len(known) > len({rules for rules, _ in known})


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


def _columns(keys: list[str]) -> list[str]:
    return keys if len(keys) <= _MOST_COLUMNS else ["settings that differ"]


def _cells(settings: dict[str, Any], keys: list[str]) -> list[str]:
    values = [str(settings.get(key, "")).replace(" ", "") for key in keys]
    return values if len(keys) <= _MOST_COLUMNS else [" ".join(map("{}={}".format, keys, values))]


def _each_run(runs: dict[str, RunSummary], keys: list[str], marks: _Marks) -> Iterator[list[str]]:
    for name, run in runs.items():
        best = _single(run.best, marks, None)
        about = [name, *_cells(run.settings, keys), run.status, best, run.incidents]
        for method, figures in (run.results or {"": {}}).items():
            yield [*about, method, *(_single(figures.get(x), marks, x) for x in marks.sets)]
            about = [""] * len(about)


def _over_seeds(runs: list[RunSummary], keys: list[str], marks: _Marks) -> Iterator[list[str]]:
    """Rows for the groups of runs that differ in their seed alone. A seed counts once."""
    groups: dict[str, dict[int, RunSummary]] = defaultdict(dict)
    for run in runs:
        if run.settings and run.status == "finished":
            groups[str([run.settings.get(key) for key in keys])][run.settings["seed"]] = run
    if all(len(group) < 2 for group in groups.values()):
        return
    for group in groups.values():
        members = list(group.values())
        best = _means([run.best for run in members], marks, None)
        about = [*_cells(members[0].settings, keys), ",".join(map(str, sorted(group))), best]
        for method in sorted({method for run in members for method in run.results}) or [""]:
            found = [run.results.get(method, {}) for run in members]
            means = (_means([each.get(name) for each in found], marks, name) for name in marks.sets)
            yield [*about, method, *means]
            about = [""] * len(about)


def _single(figure: Figure | None, marks: _Marks, set_name: str | None) -> str:
    if figure is None:
        return ""
    interval = " ({:.1f} to {:.1f})".format(*figure.interval) if figure.interval else ""
    return _value([figure]) + interval + _about([figure]) + marks.of(figure, set_name)


def _means(figures: list[Figure | None], marks: _Marks, set_name: str | None) -> str:
    """One mean for each kind of figure that can be compared. Outdated ones are in none."""
    kinds = defaultdict[tuple[str, tuple[str, ...], Ranking], list[Figure]](list)
    for figure in figures:
        if figure and not figure.doubt:
            kinds[marks.of(figure, set_name), figure.search, figure.ranking].append(figure)
    cells = []
    for (mark, search, _), alike in kinds.items():
        count = f" ({len(alike)} of {len(figures)})" if len(alike) < len(figures) else ""
        own = "".join(f", {x}" for x in search if any(x not in other for _, other, _ in kinds))
        cells.append(_value(alike) + count + _about(alike) + own + mark)
    return "; ".join(cells)


def _value(figures: list[Figure]) -> str:
    ranking = figures[0].ranking
    values = [figure.value for figure in figures]
    digits = 2 if ranking.is_percentage else 4
    name = "" if ranking == Ranking() else f"{ranking.label} "
    spread = f" ± {stdev(values):.{digits}f}" if len(values) > 1 else ""
    return f"{name}{fmean(values):.{digits}f}{spread}"


def _about(figures: list[Figure]) -> str:
    """Say which step the figures are for, and what speaks against them."""
    first = min(figure.step for figure in figures)
    last = max(figure.step for figure in figures)
    notes = [f" at step {last}" if first == last else f" at steps {first} to {last}"]
    if (count := max(figure.averaged for figure in figures)) > 1:
        notes.append(f"average of {count}")
    if count := max(figure.overlap or 0 for figure in figures):
        notes.append(f"{count} utterances also in the training set")
    elif any(figure.overlap is None for figure in figures):
        notes.append("overlap unknown")
    if count := max(figure.undecoded for figure in figures):
        notes.append(f"{count} not decoded")
    return ", ".join([*notes, *(figure.doubt for figure in figures if figure.doubt)])
