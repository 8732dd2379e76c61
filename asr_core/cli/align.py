"""`asr align`: the times of a text's lines in a long recording."""

import json
import sys
from pathlib import Path
from typing import Any

from asr_core.cli.listening import progress_bar, recognizer_for, sharing_the_cpu
from asr_core.errors import Refused, require
from asr_core.inference import Line
from asr_core.inference.table import as_csv
from asr_core.inference.transcript import as_json

_COLUMNS = ("path", "start", "end", "text", "confidence")


@sharing_the_cpu()
def align_text(
    model: Path, audio: Path, text: Path, *, format: str, min_confidence: float, **options: Any
) -> None:
    require(0 <= min_confidence <= 1, "--min-confidence", min_confidence, "from 0 to 1")
    if format == "json" and min_confidence:
        raise Refused("--min-confidence chooses the rows of --format csv. JSON has every line.")
    if format == "csv" and audio.is_fifo():
        raise Refused(f"{audio} is a pipe, which a table cannot point to. Save it as a file.")
    recognizer = recognizer_for(model, options)
    with progress_bar(1000) as bar:
        lines = recognizer.align(audio, text, progress=lambda share: bar.update(999 * share))
    spoken = [line for line in lines if line.start is not None]
    summary = f"Found {len(spoken)} of {len(lines)} lines."
    if format == "json":
        segments = [line._asdict() | {"words": as_json(line.words)} for line in lines]
        print(json.dumps({"segments": segments}, ensure_ascii=False))
    else:
        kept = [line for line in spoken if line.confidence >= min_confidence]
        print(as_csv(_COLUMNS, [_row(line, audio) for line in kept]), end="")
        summary += f" The table has {len(kept)}."
    print(summary, file=sys.stderr)


def _row(line: Line, audio: Path) -> dict[str, Any]:
    return line._asdict() | {"path": str(audio.expanduser().absolute())}
