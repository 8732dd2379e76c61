"""`asr align`: the times of a transcript's lines in a long recording."""

import sys
from collections import Counter
from pathlib import Path
from typing import Any

from asr_core.cli.listening import progress_bar, recognizer_for, sharing_the_cpu
from asr_core.errors import Refused, require
from asr_core.inference import Row
from asr_core.inference.align.result import LONGEST_ROW_SECONDS, MIN_CONFIDENCE
from asr_core.inference.table import as_csv


@sharing_the_cpu()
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
    if format == "textgrid" and (keep or min_confidence is not None):
        raise Refused("--min-confidence and --keep choose rows. A TextGrid has every line found.")
    if format == "csv" and audio.is_fifo():
        raise Refused(f"{audio} is a pipe, which a table cannot point to. Save it as a file.")
    least = MIN_CONFIDENCE if min_confidence is None else min_confidence
    require(0 <= least <= 1, "--min-confidence", least, "from 0 to 1")
    recognizer = recognizer_for(model, options)
    with progress_bar(1000) as bar:
        alignment = recognizer.align(audio, text, progress=lambda share: bar.update(999 * share))
    rows = alignment.rows(least, keep or ())
    counts = Counter(row.problem for row in rows)
    with_words = len(rows) - counts["empty"]
    summary = f"Found {with_words - counts['missing']} of {with_words} lines."
    if format == "json":
        print(alignment.json(least, keep or ()), end="")
    elif format == "textgrid":
        print(alignment.textgrid(), end="")
    else:
        print(_table([row for row in rows if row.problem is None], audio), end="")
        summary += f" The table has {counts[None]}.{_left_out(counts, least)}"
    print(summary, file=sys.stderr)


def _left_out(counts: Counter[str | None], min_confidence: float) -> str:
    causes = {
        "missing": "not found",
        "doubtful": f"with a confidence below {min_confidence:g} (--min-confidence)",
        "unspelt": "with numbers or letters that the model cannot spell (--keep unspelt)",
        "long": f"over {LONGEST_ROW_SECONDS:g} s long (split those lines, or --keep long)",
    }
    parts = [f"{counts[problem]} {cause}" for problem, cause in causes.items() if counts[problem]]
    return f" Left out: {'; '.join(parts)}." if parts else ""


def _table(rows: list[Row], audio: Path) -> str:
    columns = ["path", "start", "end", "text", "confidence"]
    if any(row.speaker for row in rows):
        columns.append("speaker")
    path = str(audio.expanduser().absolute())
    cells = [row._asdict() | {"path": path, "speaker": row.speaker or ""} for row in rows]
    return as_csv(columns, cells)
