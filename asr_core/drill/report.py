"""What a drill has found, for a person."""

import textwrap

from asr_core.drill.trials import FAILED, HELD, NOT_TRIED, Drill, Result
from asr_core.system.tables import format_table

_WIDTH = 100


def describe(drill: Drill, results: dict[str, Result], seconds: float) -> str:
    rows = [
        (name, each.verdict, each.level.value if each.level else "", each.happened)
        for name, each in results.items()
    ]
    table = format_table(["trial", "verdict", "level", "what happened"], rows)
    paragraphs = [*_causes(results), *_remarks(drill), _summary(drill, results, seconds)]
    lines = ("\n".join(textwrap.fill(line, _WIDTH) for line in x.splitlines()) for x in paragraphs)
    return "\n\n".join([table, *lines])


def _causes(results: dict[str, Result]) -> list[str]:
    """One for each fault. What follows the colon is one trial's evidence, and its remedy."""
    faults: dict[str, tuple[str, list[str]]] = {}
    for name, result in results.items():
        for cause in result.causes:
            fault = cause if cause.startswith(("Failed", "Refused")) else cause.partition(":")[0]
            faults.setdefault(fault, (cause, []))[1].append(name)
    return [f"Likely cause ({'; '.join(names)}):\n{cause}" for cause, names in faults.values()]


def _remarks(drill: Drill) -> list[str]:
    remarks = []
    if not drill.is_exact:
        remarks.append(
            "No two runs on a GPU need be identical, so a resumed run was held to ten times the "
            "spread of the two clean runs."
        )
    if drill.clean.notes.last("saved_for_the_loop"):
        remarks.append(
            "The loop does not save whenever `trainer.checkpoint_due`, so the drill did. A real "
            "run loses what it has done since the loop's own last save."
        )
    if lost := {each["utterance"] for each in drill.clean.events("set_aside")}:
        remarks.append(f"The clean run has set {len(lost)} utterances aside, such as {min(lost)}.")
    return remarks


def _summary(drill: Drill, results: dict[str, Result], seconds: float) -> str:
    verdicts, setup = [each.verdict for each in results.values()], drill.setup
    counts = [f"{verdicts.count(x)} {x}" for x in (HELD, FAILED, NOT_TRIED) if x in verdicts]
    path = "accelerated" if any(drill.clean.column("accelerated")) else "plain"
    return (
        f"Of {len(verdicts)} trials, {', '.join(counts)}. They took {seconds:.0f} s, in "
        f"{setup['precision']} on {setup['ranks']} x {setup['device']}, on the {path} path."
    )
