"""The files that decoding writes to `decode/<set>/<method>/`."""

import json
import logging
import os
import shutil
from contextlib import closing
from pathlib import Path
from typing import Any

from asr_core.checkpoint.tensors import format_names
from asr_core.records.board import Board
from asr_core.records.journal import append_event
from asr_core.scoring.alignment import Transcript, format_alignments
from asr_core.scoring.rates import Rate
from asr_core.scoring.scorecard import Scorecard
from asr_core.storage import files

log = logging.getLogger(__name__)
_SUMMARY_FILE = "wer.json"
_TEXT_FILES = ("hyp.txt", "ref.txt", "report.txt", "utt2spk")
_MAX_SHOWN_IDS = 10


def is_current(folder: Path, inputs: dict[str, Any]) -> bool:
    """Return whether `folder` holds a complete, unedited result that was made from `inputs`."""
    summary = files.read_json_or(folder / _SUMMARY_FILE, {})
    is_unedited = _unedited_files(folder) == list(summary.get("files", ()))
    as_stored = json.loads(json.dumps(inputs))  # A recipe's settings may have tuples.
    has_same_inputs = all(summary.get(key) == value for key, value in as_stored.items())
    return is_unedited and summary.get("undecoded") == 0 and has_same_inputs


def _unedited_files(folder: Path) -> list[str]:
    """Return the names of the result's text files that are as they were written."""
    written = files.read_json_or(folder / _SUMMARY_FILE, {}).get("files", {})
    present = [name for name in _TEXT_FILES if (folder / name).is_file()]
    return [name for name in present if files.sha256(folder / name) == written.get(name)]


def write(folder: Path, transcripts: list[Transcript], rate: Rate, details: dict[str, Any]) -> None:
    """Score a set's transcripts, and write the result.

    An earlier result is replaced. Its edited files, or all of it if it was for other data, are
    moved aside.

    Args:
        folder: The folder `decode/<set>/<method>`.
        transcripts: The reference and the hypothesis of each utterance.
        rate: The error rate to report.
        details: What the result depends on, which is stored in wer.json.
    """
    card = Scorecard(rate)
    for transcript in transcripts:
        card.add(transcript)
    summary = {**card.as_dict(), "set": folder.parent.name, "overlap": None, **details}
    count = len(details["averaged_steps"])
    step = f"step {details['step']}"
    model = f"{count} checkpoints up to {step}" if count > 1 else step
    heading = f"{folder.parent.name}, {folder.name}, {model}: {card}\n"
    notes = filter(None, [_describe_overlap(summary), f"Text rules: {details['text_rules']}"])
    report = "\n".join([heading, *notes, "", *format_alignments(transcripts, rate)])
    texts = {
        "hyp.txt": _format_column(transcripts, "hypothesis"),
        "ref.txt": _format_column(transcripts, "reference"),
        "report.txt": report,
    }
    if card.speakers:
        texts["utt2spk"] = _format_column(transcripts, "speaker")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with files.lock_beside(folder):
        _archive_if_other_data(folder, details["data_identity"])
        unedited = _unedited_files(folder)
        for name in texts.keys() - unedited:
            path = folder / name
            if path.exists():
                moved = path.rename(files.free_name(path))
                log.warning(f"{path} is not as decoding wrote it. It is now {moved}")
        # The summary goes first and comes last, so it is never beside another result's texts.
        with files.add_files_to(folder, [_SUMMARY_FILE, *unedited]) as scratch:
            for name, text in texts.items():
                files.write_text(scratch / name, text)
            summary["files"] = {name: files.sha256(scratch / name) for name in texts}
            files.write_json(scratch / _SUMMARY_FILE, summary)


def _format_column(transcripts: list[Transcript], column: str) -> str:
    lines = [f"{each.id} {getattr(each, column) or ''}".rstrip() for each in transcripts]
    return "".join(f"{line}\n" for line in lines)


def record_run_step(folder: Path, step: int) -> None:
    """Record that the result in `folder` is still current with the run at `step`."""
    if files.read_json(folder / _SUMMARY_FILE).get("run_step") != step:
        with files.lock_beside(folder):
            summary = files.read_json(folder / _SUMMARY_FILE)
            files.write_json(folder / _SUMMARY_FILE, summary | {"run_step": step})


def log_result(folder: Path) -> float:
    """Log the heading of the result in `folder`, and return its error rate in per cent."""
    with (folder / "report.txt").open(encoding="utf-8") as report:
        log.info(f"{report.readline().strip()}; see {folder}")
    summary = files.read_json(folder / _SUMMARY_FILE)
    sentence = _describe_overlap(summary)
    if sentence:
        log.warning(f"{folder.parent.name}: {sentence}")
    return float(summary[summary["rate"]])


def _describe_overlap(summary: dict[str, Any]) -> str:
    ids = summary["overlap"]["ids"] if summary["overlap"] else []
    if not ids:
        return ""
    return (
        f"{len(ids)} of its {summary['utterances']} utterances are also in the training set, so "
        f"this error rate is too good: {format_names(ids, _MAX_SHOWN_IDS)}"
    )


def _archive_if_other_data(folder: Path, identity: str) -> None:
    """Move a result for other data to `decode/<set>~<identity>/`, where `asr report` shows it."""
    earlier = files.read_json_or(folder / _SUMMARY_FILE, {})
    earlier_identity = earlier.get("data_identity", "unknown")
    if not earlier or earlier_identity == identity:
        return
    archive = folder.parent.with_name(f"{folder.parent.name}~{earlier_identity[:7]}") / folder.name
    archive.parent.mkdir(exist_ok=True)
    if archive.exists():
        if set(os.listdir(archive)) == {_SUMMARY_FILE, *_unedited_files(archive)}:
            shutil.rmtree(archive)  # It holds an older result for the same data, and nothing else.
        else:
            archive = files.free_name(archive)
    folder.rename(archive)
    why = "was for other audio or texts"
    if earlier_identity == "unknown":
        why = "does not identify its audio"
    log.warning(f"The earlier result in {folder} {why}. It is now in {archive}")


def record_incidents(exp_dir: Path, name: str, step: int, incidents: list[dict[str, Any]]) -> None:
    """Write incidents of decoding to the log, events.jsonl and TensorBoard.

    Args:
        exp_dir: The run's folder.
        name: The set that was decoded.
        step: The step of the checkpoint that was decoded.
        incidents: The incidents of all ranks.
    """
    with closing(Board(exp_dir / "tensorboard" / "decode")) as board:
        for incident in incidents:
            log.warning(f"{name}: {incident['message']}")
            append_event(exp_dir, step, set=name, **incident)
            board.add_text(step, f"incidents/{name}", incident["message"])
