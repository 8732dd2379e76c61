"""`asr align`: the times of a transcript's lines in a long recording."""

import sys
from collections import Counter
from pathlib import Path
from typing import Any

from asr_core.cli.recognition import load_recognizer, progress_bar, share_cpu
from asr_core.errors import Refused, require
from asr_core.inference import Row
from asr_core.inference.align.result import MAX_ROW_SECONDS, MIN_CONFIDENCE
from asr_core.inference.table import as_csv


@share_cpu()
def align_text(
    model: Path,
    audio: Path,
    text: Path,
    *,
    format: str,
    min_confidence: float | None,
    keep: list[str] | None,
    **options: Any,
) -> None:
    """Print the forced alignment of a transcript, and a summary on standard error.

    Args:
        model: The model, in any form that `Recognizer` takes.
        audio: The recording.
        text: The transcript, as lines or subtitles.
        format: "json", "csv" or "textgrid".
        min_confidence: The confidence that a line needs to be fit for training, or None for the
            default.
        keep: The problems, of "unspelt" and "long", that do not make a line unfit.
        **options: Arguments of `Recognizer`.
    """
    if format == "textgrid" and (keep or min_confidence is not None):
        raise Refused("--min-confidence and --keep choose rows. A TextGrid has every line found.")
    if format == "csv" and audio.is_fifo():
        raise Refused(f"{audio} is a pipe, which a table cannot point to. Save it as a file.")
    if min_confidence is None:
        min_confidence = MIN_CONFIDENCE
    require(0 <= min_confidence <= 1, "--min-confidence", min_confidence, "from 0 to 1")
    recognizer = load_recognizer(model, options)
    with progress_bar(1000) as bar:
        alignment = recognizer.align(audio, text, progress=lambda share: bar.update(999 * share))
    rows = alignment.rows(min_confidence, keep or ())
    counts = Counter(row.problem for row in rows)
    num_lines = len(rows) - counts["empty"]
    summary = f"Found {num_lines - counts['missing']} of {num_lines} lines."
    if format == "json":
        print(alignment.json(min_confidence, keep or ()), end="")
    elif format == "textgrid":
        print(alignment.textgrid(), end="")
    else:
        print(_format_csv([row for row in rows if row.problem is None], audio), end="")
        summary += f" The table has {counts[None]}.{_describe_left_out(counts, min_confidence)}"
    print(summary, file=sys.stderr)


def _describe_left_out(counts: Counter[str | None], min_confidence: float) -> str:
    causes = {
        "missing": "not found",
        "doubtful": f"with a confidence below {min_confidence:g} (--min-confidence)",
        "unspelt": "with numbers or letters that the model cannot spell (--keep unspelt)",
        "long": f"over {MAX_ROW_SECONDS:g} s long (split those lines, or --keep long)",
    }
    parts = [f"{counts[problem]} {cause}" for problem, cause in causes.items() if counts[problem]]
    return f" Left out: {'; '.join(parts)}." if parts else ""


def _format_csv(rows: list[Row], audio: Path) -> str:
    columns = ["path", "start", "end", "text", "confidence"]
    if any(row.speaker for row in rows):
        columns.append("speaker")
    path = str(audio.expanduser().absolute())
    cells = [row._asdict() | {"path": path, "speaker": row.speaker or ""} for row in rows]
    return as_csv(columns, cells)
