"""The campaign's results, in Markdown."""

from collections import Counter
from typing import Any

from tests.campaign.plan import KINDS, PHASES

_EXITS = {0: "finished", 1: "failed", 2: "refused", 75: "stopped"}


def list_findings(results: list[dict[str, Any]]) -> list[str]:
    """Return a line for each broken promise in `results`."""
    runs = [run for result in results for run in result["runs"]]
    return [f"runs/{run['name']}: {finding}" for run in runs for finding in run["findings"]]


def format_report(results: list[dict[str, Any]]) -> str:
    """Return the table of faults by kind and phase, and the verdicts of all `results`."""
    faults = [fault for result in results for fault in result["faults"]]
    runs = [run for result in results for run in result["runs"]]
    met = Counter((fault["kind"], fault["phase"]) for fault in faults)
    rows = [["fault", *PHASES, "how those starts ended"], ["---"] * (len(PHASES) + 2)]
    for kind, phases in KINDS.items():
        ends = Counter(_outcome(fault) for fault in faults if fault["kind"] == kind)
        counts = [str(met[kind, phase]) if phase in phases else "" for phase in PHASES]
        rows.append([kind, *counts, ", ".join(f"{n} {end}" for end, n in ends.most_common())])
    lines = ["| " + " | ".join(row) + " |" for row in rows]
    accelerated = sum(len(each["faults"]) for each in results if each["setup"]["accelerate"])
    lines.append(
        f"\n{len(faults)} faults, {accelerated} on the accelerated path, in {len(runs)} runs "
        f"of {sum(run['starts'] for run in runs)} starts. Findings: {len(list_findings(results))}."
    )
    for promised in sorted({run["promised"] for run in runs if "promised" in run}):
        group = [run for run in runs if run.get("promised") == promised]
        reached = Counter(run["level"] for run in group)
        levels = ", ".join(f"{count} {level}" for level, count in reached.most_common())
        loss, gradient = (max(run[key] for run in group) for key in ("loss_gap", "gradient_gap"))
        gaps = f"losses within {loss:.0e}, gradients within {gradient:.0e}"
        lines.append(f"- promised {promised}: {levels}; {gaps}")
    return "\n".join([*lines, *list_findings(results)])


def _outcome(fault: dict[str, Any]) -> str:
    """Describe how a fault's start ended. It "went on" if it finished or we stopped it."""
    return "went on" if fault["went_on"] else _EXITS.get(fault["exit"], "killed")
