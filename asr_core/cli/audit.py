"""`asr audit`: the utterances of a corpus whose transcripts fit worst."""

import json
import sys
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import regex

from asr_core.cli.listening import progress_bar, recognizer_for, sharing_the_cpu
from asr_core.corpora import ReadOptions
from asr_core.errors import require
from asr_core.inference import Finding
from asr_core.inference.align.cleaning import MAX_MISFIT
from asr_core.system.tables import format_table


@sharing_the_cpu()
def audit_corpus(
    model: Path,
    manifest: Path,
    *,
    format: str,
    top: int | None,
    cleaned: Path | None,
    max_misfit: float | None,
    **options: Any,
) -> None:
    require(top is None or top > 0, "--top", top, "above 0")
    reading = ReadOptions(**{each.name: options.pop(each.name) for each in fields(ReadOptions)})
    recognizer = recognizer_for(model, options)
    with progress_bar(None) as bar:
        findings = recognizer.audit(
            manifest, reading, cleaned=cleaned, max_misfit=max_misfit, progress=bar.update
        )
    if format == "json":
        utterances = [each._asdict() for each in findings[:top]]
        print(json.dumps({"utterances": utterances}, ensure_ascii=False))
    else:
        header = ["id", "misfit", "worst at (s)", "transcript", "heard"]
        print(format_table(header, ([*map(_shown, _row(x))] for x in findings[:top])))
    misfits = [each.misfit for each in findings if each.misfit is not None]
    levels = "{:.3f}, {:.3f} and {:.3f}".format(*np.percentile(misfits, [50, 90, 99]))
    summary = f"Of {len(misfits)} utterances, 50, 90 and 99 % have a misfit up to {levels}."
    if unchecked := len(findings) - len(misfits):
        summary += f" {unchecked} more could not be checked."
    if cleaned is not None:
        limit = MAX_MISFIT if max_misfit is None else max_misfit
        written = sum(each <= limit for each in misfits)
        summary += f" Wrote {written} to {cleaned}, and left out {len(misfits) - written}"
        summary += f" with a misfit above {limit:g} (--max-misfit)."
    print(summary, file=sys.stderr)


def _row(finding: Finding) -> list[str]:
    if finding.misfit is None:
        return [finding.id, "", "", finding.text, f"(not checked: {finding.problem})"]
    worst = "{:.2f}-{:.2f}".format(*finding.worst) if finding.worst else ""
    return [finding.id, f"{finding.misfit:.3f}", worst, finding.text, finding.heard]


def _shown(text: str) -> str:
    """A terminal would obey control characters."""
    return regex.sub(r"\p{Cc}", lambda sign: ascii(sign[0])[1:-1], text)
