"""What decoding leaves in `decode/<set>/<method>/`."""

import json
import logging
import os
import shutil
from contextlib import closing
from pathlib import Path
from typing import Any

from asr_core.checkpoint.tensors import listed
from asr_core.records.board import Board
from asr_core.records.journal import append_event
from asr_core.scoring.alignment import Transcript, alignments
from asr_core.scoring.rates import Rate
from asr_core.scoring.scorecard import Scorecard
from asr_core.storage import files

log = logging.getLogger(__name__)
_FIGURES = "wer.json"
_TEXTS = ("hyp.txt", "ref.txt", "report.txt", "utt2spk")
_SHOWN_IDS = 10


def is_current(folder: Path, inputs: dict[str, Any]) -> bool:
    done = files.read_json_or(folder / _FIGURES, {})
    whole = _unedited(folder) == [*done.get("files", ())]
    stored = json.loads(json.dumps(inputs))  # a recipe's settings may have tuples
    return whole and done.get("undecoded") == 0 and all(done.get(k) == stored[k] for k in stored)


def _unedited(folder: Path) -> list[str]:
    """Return the names of the result's text files that are as they were written."""
    written = files.read_json_or(folder / _FIGURES, {}).get("files", {})
    present = [name for name in _TEXTS if (folder / name).is_file()]
    return [name for name in present if files.sha256(folder / name) == written.get(name)]


def write(folder: Path, transcripts: list[Transcript], rate: Rate, details: dict[str, Any]) -> None:
    """Replace the result's own files. Edited ones, and a result for another set, are kept."""
    card = Scorecard(rate)
    for transcript in transcripts:
        card.add(transcript)
    figures = {**card.as_dict(), "set": folder.parent.name, "overlap": None, **details}
    count = len(details["averaged_steps"])
    step = f"step {details['step']}"
    model = f"{count} checkpoints up to {step}" if count > 1 else step
    heading = f"{folder.parent.name}, {folder.name}, {model}: {card}\n"
    notes = filter(None, [_describe_overlap(figures), f"Text rules: {details['text_rules']}"])
    report = "\n".join([heading, *notes, "", *alignments(transcripts, rate)])
    texts = {
        "hyp.txt": _by_id(transcripts, "hypothesis"),
        "ref.txt": _by_id(transcripts, "reference"),
        "report.txt": report,
    }
    if card.speakers:
        texts["utt2spk"] = _by_id(transcripts, "speaker")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with files.lock_beside(folder):
        _keep_that_of_another_set(folder, details["data_identity"])
        ours = _unedited(folder)
        for name in texts.keys() - ours:
            if (path := folder / name).exists():
                aside = path.rename(files.free_name(path))
                log.warning(f"{path} is not as decoding wrote it. It is now {aside}")
        # The figures go first and come last, so they are never beside another result's texts.
        with files.adding_to(folder, [_FIGURES, *ours]) as partial:
            for name, text in texts.items():
                files.write_text(partial / name, text)
            figures["files"] = {name: files.sha256(partial / name) for name in texts}
            files.write_json(partial / _FIGURES, figures)


def _by_id(transcripts: list[Transcript], column: str) -> str:
    return "".join(f"{x.id} {getattr(x, column) or ''}".rstrip() + "\n" for x in transcripts)


def note_run_step(folder: Path, step: int) -> None:
    """Record that the result is still what decoding gives, now that the run is at `step`."""
    if files.read_json(folder / _FIGURES).get("run_step") != step:
        with files.lock_beside(folder):
            figures = files.read_json(folder / _FIGURES)
            files.write_json(folder / _FIGURES, figures | {"run_step": step})


def announce(folder: Path) -> float:
    with (folder / "report.txt").open(encoding="utf-8") as report:
        log.info(f"{report.readline().strip()}; see {folder}")
    figures = files.read_json(folder / _FIGURES)
    if sentence := _describe_overlap(figures):
        log.warning(f"{folder.parent.name}: {sentence}")
    return float(figures[figures["rate"]])


def _describe_overlap(figures: dict[str, Any]) -> str:
    ids = figures["overlap"]["ids"] if figures["overlap"] else []
    if not ids:
        return ""
    return (
        f"{len(ids)} of its {figures['utterances']} utterances are also in the training set, so "
        f"this error rate is too good: {listed(ids, _SHOWN_IDS)}"
    )


def _keep_that_of_another_set(folder: Path, identity: str) -> None:
    """Move it to `decode/<set>~<its identity>/`, where `asr report` shows it too."""
    earlier = files.read_json_or(folder / _FIGURES, {})
    theirs = earlier.get("data_identity", "unknown")
    if not earlier or theirs == identity:
        return
    kept = folder.parent.with_name(f"{folder.parent.name}~{theirs[:7]}") / folder.name
    kept.parent.mkdir(exist_ok=True)
    if kept.exists() and sorted(os.listdir(kept)) == sorted([_FIGURES, *_unedited(kept)]):
        shutil.rmtree(kept)  # an older result for that same set, and nothing else
    kept = folder.rename(files.free_name(kept) if kept.exists() else kept)
    why = "was for other audio or texts" if theirs != "unknown" else "does not identify its audio"
    log.warning(f"The earlier result in {folder} {why}. It is now in {kept}")


def record_incidents(exp_dir: Path, name: str, step: int, incidents: list[dict[str, Any]]) -> None:
    with closing(Board(exp_dir / "tensorboard" / "decode")) as board:
        for incident in incidents:
            log.warning(f"{name}: {incident['message']}")
            append_event(exp_dir, step, set=name, **incident)
            board.text(step, f"incidents/{name}", incident["message"])
