"""`asr report`: runs side by side, in one table and one picture."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from asr_core.checkpoint.ranking import Ranking
from asr_core.cli.curves import draw_curves
from asr_core.cli.picture import choose_picture, save_picture
from asr_core.cli.run_summary import RunSummary, Score, summarize
from asr_core.errors import Refused
from asr_core.system.tables import format_table

_IGNORED_KEYS = ("exp_dir", "data.prepared_dir")  # They may follow the seed, and change no result.
_MAX_SETTING_COLUMNS = 4  # If more settings differ, they share one column.


def report_runs(paths: list[Path], picture: Path | None) -> None:
    """Print a table of the runs in `paths`, and draw their curves in the file `picture`.

    Runs that differ only in their seed also get a table of means.
    """
    picture = choose_picture(picture)
    folders = _name_runs([run for path in paths for run in _find_runs(path)])
    runs = {name: summarize(folder) for name, folder in folders.items()}
    varied = _find_varied_keys([run.settings for run in runs.values()])
    labels = _Labels(list(runs.values()))
    rates = [f"{name} WER" for name in labels.sets]

    header = [
        "run",
        *_setting_headers(varied),
        "status",
        "best validation",
        "incidents",
        "decoding",
    ]
    print(format_table([*header, *rates], _run_rows(runs, varied, labels)))
    others = [key for key in varied if key != "seed"]
    rows = list(_mean_rows(list(runs.values()), others, labels))
    if rows:
        header = [*_setting_headers(others), "seeds", "best validation", "decoding", *rates]
        print("\nMean and standard deviation over the seeds that have finished:\n")
        print(format_table(header, rows))
    legend = labels.legend()
    if legend:
        print(f"\n{legend}")
    save_picture(draw_curves(folders), picture)
    print(f"\nThe curves are in {picture}.")


def _find_varied_keys(configs: list[dict[str, Any]]) -> list[str]:
    values = defaultdict[str, set[str]](set)
    for config in configs:
        for key, value in config.items():
            values[key].add(str(value))
    return [key for key in values if len(values[key]) > 1 and key not in _IGNORED_KEYS]


class _Labels:
    """Labels for scores that cannot be compared, since their text rules or their sets differ."""

    def __init__(self, runs: list[RunSummary]) -> None:
        by_set = defaultdict[str, list[Score]](list)
        for run in runs:
            for results in run.results.values():
                for name, score in results.items():
                    by_set[name].append(score)
        self.sets = sorted(by_set)
        scores = [run.best for run in runs if run.best]
        scores += [score for column in by_set.values() for score in column]
        self._rules = list(dict.fromkeys(score.text_rules for score in scores))
        self._mixed_sets = {name for name, column in by_set.items() if _has_different_sets(column)}

    def label(self, score: Score, set_name: str | None) -> str:
        labels = []
        if len(self._rules) > 1:
            labels.append(f"rules {self._rules.index(score.text_rules) + 1}")
        if set_name in self._mixed_sets:
            labels.append(f"set {(score.data_identity or 'unknown')[:7]}")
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


def _has_different_sets(column: list[Score]) -> bool:
    """Return whether scores under the same text rules were measured on different sets.

    A set's identity covers its normalised texts, so it always differs where the rules do.
    """
    known = {(score.text_rules, score.data_identity) for score in column if score.data_identity}
    return len(known) > len({rules for rules, _ in known})


def _find_runs(path: Path) -> list[Path]:
    """Return `path` if it is a run, and the runs below it, as a sweep leaves them."""

    def is_run(folder: Path) -> bool:
        return any((folder / name).is_file() for name in ("status.json", "metrics.jsonl"))

    candidates = [path, *sorted(path.glob("*")), *sorted(path.glob("*/*"))]
    runs = [folder for folder in candidates if is_run(folder)]
    if not runs:
        raise Refused(f"There is no run in {path}. Give an exp_dir, or the folder of a sweep.")
    return runs


def _name_runs(runs: list[Path]) -> dict[str, Path]:
    """Name the runs by as few of the last parts of their paths as tell them apart."""
    unique = list(dict.fromkeys(run.resolve() for run in runs))
    count = 1
    while len({run.parts[-count:] for run in unique}) < len(unique):
        count += 1
    return {str(Path(*run.parts[-count:])): run for run in unique}


def _setting_headers(keys: list[str]) -> list[str]:
    return keys if len(keys) <= _MAX_SETTING_COLUMNS else ["settings that differ"]


def _setting_cells(settings: dict[str, Any], keys: list[str]) -> list[str]:
    values = [str(settings.get(key, "")).replace(" ", "") for key in keys]
    if len(keys) <= _MAX_SETTING_COLUMNS:
        return values
    return [" ".join(f"{key}={value}" for key, value in zip(keys, values, strict=True))]


def _run_rows(runs: dict[str, RunSummary], keys: list[str], labels: _Labels) -> Iterator[list[str]]:
    for name, run in runs.items():
        best = _format_score(run.best, labels, None)
        lead = [name, *_setting_cells(run.settings, keys), run.status, best, run.incidents]
        for method, scores in (run.results or {"": {}}).items():
            cells = [_format_score(scores.get(each), labels, each) for each in labels.sets]
            yield [*lead, method, *cells]
            lead = [""] * len(lead)


def _mean_rows(runs: list[RunSummary], keys: list[str], labels: _Labels) -> Iterator[list[str]]:
    """Yield rows for the groups of runs that differ in their seed alone. A seed counts once."""
    groups: dict[str, dict[int, RunSummary]] = defaultdict(dict)
    for run in runs:
        if run.settings and run.status == "finished":
            group_key = str([run.settings.get(key) for key in keys])
            groups[group_key][run.settings["seed"]] = run
    if all(len(group) < 2 for group in groups.values()):
        return
    for group in groups.values():
        members = list(group.values())
        best = _format_means([run.best for run in members], labels, None)
        seeds = ",".join(map(str, sorted(group)))
        lead = [*_setting_cells(members[0].settings, keys), seeds, best]
        methods = sorted({method for run in members for method in run.results})
        for method in methods or [""]:
            means = []
            for name in labels.sets:
                scores = [run.results.get(method, {}).get(name) for run in members]
                means.append(_format_means(scores, labels, name))
            yield [*lead, method, *means]
            lead = [""] * len(lead)


def _format_score(score: Score | None, labels: _Labels, set_name: str | None) -> str:
    if score is None:
        return ""
    interval = " ({:.1f} to {:.1f})".format(*score.interval) if score.interval else ""
    label = labels.label(score, set_name)
    return _format_value([score]) + interval + _format_notes([score]) + label


def _format_means(scores: list[Score | None], labels: _Labels, set_name: str | None) -> str:
    """Return a mean for each group of comparable scores, leaving out those with a caveat."""
    kinds = defaultdict[tuple[str, tuple[str, ...], Ranking], list[Score]](list)
    for score in scores:
        if score and not score.caveat:
            kinds[labels.label(score, set_name), score.search, score.ranking].append(score)
    cells = []
    searches = [search for _, search, _ in kinds]
    for (label, search, _), alike in kinds.items():
        count = f" ({len(alike)} of {len(scores)})" if len(alike) < len(scores) else ""
        shared = set(search).intersection(*searches)
        distinct = "".join(f", {setting}" for setting in search if setting not in shared)
        cells.append(_format_value(alike) + count + _format_notes(alike) + distinct + label)
    return "; ".join(cells)


def _format_value(scores: list[Score]) -> str:
    ranking = scores[0].ranking
    values = [score.value for score in scores]
    digits = 2 if ranking.is_percentage else 4
    name = "" if ranking == Ranking() else f"{ranking.label} "
    spread = f" ± {stdev(values):.{digits}f}" if len(values) > 1 else ""
    return f"{name}{fmean(values):.{digits}f}{spread}"


def _format_notes(scores: list[Score]) -> str:
    """Say which step the scores are for, and what speaks against them."""
    first = min(score.step for score in scores)
    last = max(score.step for score in scores)
    notes = [f" at step {last}" if first == last else f" at steps {first} to {last}"]
    num_averaged = max(score.num_averaged for score in scores)
    if num_averaged > 1:
        notes.append(f"average of {num_averaged}")
    num_overlapping = max(score.num_overlapping or 0 for score in scores)
    if num_overlapping:
        notes.append(f"{num_overlapping} utterances also in the training set")
    elif any(score.num_overlapping is None for score in scores):
        notes.append("overlap unknown")
    num_undecoded = max(score.num_undecoded for score in scores)
    if num_undecoded:
        notes.append(f"{num_undecoded} not decoded")
    notes += [score.caveat for score in scores if score.caveat]
    return ", ".join(notes)
