"""The drill's report: a table of the trials, the likely causes, and a summary."""

import textwrap

from asr_core.drill.trials import FAILED, HELD, NOT_TRIED, Drill, Result
from asr_core.system.tables import format_table

_WIDTH = 100


def format_report(drill: Drill, results: dict[str, Result], seconds: float) -> str:
    """Return the report on a `drill` that took `seconds`, from the `results` by trial."""
    rows = [
        (name, each.verdict, each.level.value if each.level else "", each.description)
        for name, each in results.items()
    ]
    table = format_table(["trial", "verdict", "level", "what happened"], rows)
    paragraphs = [*_causes(results), *_remarks(drill), _summary(drill, results, seconds)]
    return "\n\n".join([table, *(_wrap(paragraph) for paragraph in paragraphs)])


def _wrap(paragraph: str) -> str:
    return "\n".join(textwrap.fill(line, _WIDTH) for line in paragraph.splitlines())


def _causes(results: dict[str, Result]) -> list[str]:
    """Describe each fault once, however many trials have found it.

    The text before a cause's colon names the fault. The rest is one trial's evidence and remedy.
    """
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
    if drill.clean.log.last("saved_for_the_loop"):
        remarks.append(
            "The loop does not save whenever `trainer.checkpoint_due`, so the drill did. A real "
            "run loses what it has done since the loop's own last save."
        )
    lost = {each["utterance"] for each in drill.clean.events("set_aside")}
    if lost:
        remarks.append(f"The clean run has set {len(lost)} utterances aside, such as {min(lost)}.")
    return remarks


def _summary(drill: Drill, results: dict[str, Result], seconds: float) -> str:
    verdicts = [each.verdict for each in results.values()]
    setup = drill.setup
    counts = [f"{verdicts.count(x)} {x}" for x in (HELD, FAILED, NOT_TRIED) if x in verdicts]
    path = "accelerated" if any(drill.clean.column("accelerated")) else "plain"
    return (
        f"Of {len(verdicts)} trials, {', '.join(counts)}. They took {seconds:.0f} s, in "
        f"{setup['precision']} on {setup['ranks']} x {setup['device']}, on the {path} path."
    )
