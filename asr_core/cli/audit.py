"""`asr audit`: the utterances of a corpus whose transcripts fit worst."""

import json
import sys
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from asr_core.cli.recognition import load_recognizer, progress_bar, share_cpu
from asr_core.corpora import ReadOptions
from asr_core.errors import require
from asr_core.inference import Finding
from asr_core.inference.align.cleaning import MAX_MISFIT
from asr_core.system.tables import format_table


@share_cpu()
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
    """Print a corpus's utterances, the worst fit first, and a summary on standard error.

    Args:
        model: The model, in any form that `Recognizer` takes.
        manifest: The corpus, in any format that `data.train` reads.
        format: "table" or "json".
        top: The number of utterances to print, or None for all.
        cleaned: A CSV file to write with the utterances that fit, if any.
        max_misfit: The largest misfit in that file, or None for the default.
        **options: The fields of `ReadOptions`, and arguments of `Recognizer`.
    """
    require(top is None or top > 0, "--top", top, "above 0")
    read_options = ReadOptions(**{f.name: options.pop(f.name) for f in fields(ReadOptions)})
    recognizer = load_recognizer(model, options)
    with progress_bar(None) as bar:
        findings = recognizer.audit(
            manifest, read_options, cleaned=cleaned, max_misfit=max_misfit, progress=bar.update
        )
    if format == "json":
        utterances = [finding._asdict() for finding in findings[:top]]
        print(json.dumps({"utterances": utterances}, ensure_ascii=False))
    else:
        header = ["id", "misfit", "worst at (s)", "transcript", "heard"]
        print(format_table(header, [_format_row(finding) for finding in findings[:top]]))
    misfits = [finding.misfit for finding in findings if finding.misfit is not None]
    percentiles = "{:.3f}, {:.3f} and {:.3f}".format(*np.percentile(misfits, [50, 90, 99]))
    summary = f"Of {len(misfits)} utterances, 50, 90 and 99 % have a misfit up to {percentiles}."
    num_unchecked = len(findings) - len(misfits)
    if num_unchecked:
        summary += f" {num_unchecked} more could not be checked."
    if cleaned is not None:
        limit = MAX_MISFIT if max_misfit is None else max_misfit
        num_written = sum(misfit <= limit for misfit in misfits)
        summary += f" Wrote {num_written} to {cleaned}, and left out {len(misfits) - num_written}"
        summary += f" with a misfit above {limit:g} (--max-misfit)."
    print(summary, file=sys.stderr)


def _format_row(finding: Finding) -> list[str]:
    if finding.misfit is None:
        return [finding.id, "", "", finding.text, f"(not checked: {finding.problem})"]
    worst = "{:.2f}-{:.2f}".format(*finding.worst) if finding.worst else ""
    return [finding.id, f"{finding.misfit:.3f}", worst, finding.text, finding.heard]
