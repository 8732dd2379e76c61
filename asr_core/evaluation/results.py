"""What decoding leaves in `decode/<set>/<method>/`."""

import logging
from contextlib import closing
from pathlib import Path
from typing import Any

from asr_core import files
from asr_core.records.board import Board
from asr_core.records.journal import append_event
from asr_core.scoring.alignment import Transcript, alignments
from asr_core.scoring.rates import Rate
from asr_core.scoring.scorecard import Scorecard

log = logging.getLogger(__name__)


def is_current(folder: Path, inputs: dict[str, Any]) -> bool:
    done = files.read_json_or(folder / "wer.json", {})
    whole = all((folder / name).exists() for name in ("hyp.txt", "ref.txt", "report.txt"))
    return whole and done.get("undecoded") == 0 and all(done.get(k) == inputs[k] for k in inputs)


def write(folder: Path, transcripts: list[Transcript], rate: Rate, details: dict[str, Any]) -> None:
    card, name = Scorecard(rate), folder.parent.name
    for transcript in transcripts:
        card.add(transcript)
    count = len(details["averaged_steps"])
    step = f"step {details['step']}"
    model = f"{count} checkpoints up to {step}" if count else step
    heading = f"{name}, {folder.name}, {model}: {card}\n"
    report = "\n".join([heading, *alignments(transcripts, rate)])
    columns = {"hyp.txt": "hypothesis", "ref.txt": "reference"}
    if card.speakers:
        columns["utt2spk"] = "speaker"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with files.lock_beside(folder), files.whole_folder(folder) as partial:
        for file, column in columns.items():
            lines = (f"{t.id} {getattr(t, column) or ''}".rstrip() + "\n" for t in transcripts)
            files.write_text(partial / file, "".join(lines))
        files.write_text(partial / "report.txt", report)
        files.write_json(partial / "wer.json", {**card.as_dict(), "set": name, **details})


def announce(folder: Path) -> float:
    with (folder / "report.txt").open(encoding="utf-8") as report:
        log.info(f"{report.readline().strip()}; see {folder}")
    figures = files.read_json(folder / "wer.json")
    return float(figures[figures.get("rate", "wer")])


def record_incidents(exp_dir: Path, name: str, step: int, incidents: list[dict[str, Any]]) -> None:
    with closing(Board(exp_dir / "tensorboard" / "decode")) as board:
        for incident in incidents:
            log.warning(f"{name}: {incident['message']}")
            append_event(exp_dir, step, set=name, **incident)
            board.text(step, f"incidents/{name}", incident["message"])
