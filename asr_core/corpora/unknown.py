"""Refusals of what is no manifest. Each says what it seems to be, and what to do."""

import re
from pathlib import Path

from asr_core.corpora.folder import list_recordings
from asr_core.errors import Refused
from asr_core.storage.lines import open_text

_SAMPLED_CHARACTERS = 500
_ARCHIVES = ("*.tar", "*.tar.*", "*.tgz", "*.zip")
_ADVICE = "List the recordings in a CSV file with the columns path and text, and name that."
_TEXT_KINDS = {
    r"\Aversion \S+git-lfs": "a Git LFS pointer in place of the file itself. Run `git lfs pull`.",
    r"(?i)\A<(!doctype html|html)": "a web page, as a failed download leaves. Download it again.",
    r"\AWEBVTT|^[\d:]+[.,]\d+ --> \d": (
        "subtitles. `asr align --format csv` makes a table of them and their recording."
    ),
    r'\AFile type = "ooTextFile': (
        "a Praat TextGrid. Export its intervals as a table with path, start, end and text."
    ),
    r"\A.*\|session_id\|(.*\|)?vad\b": (
        "VoxPopuli's list for whole sessions. Run its get_asr_data, and name asr_train.tsv."
    ),
    r"\A<\?xml": f"an XML document. {_ADVICE}",
    r"\A\d+-\d+-\d+ [A-Z' ]+$": (
        "a list of LibriSpeech's. recipes/librispeech reads that corpus from data.corpus_dir."
    ),
}


def refuse_known_text(path: Path) -> None:
    """Refuse the file at `path` if it is of a well-known kind that is no manifest."""
    with open_text(path) as file:
        start = file.read(_SAMPLED_CHARACTERS).strip()
    for pattern, kind in _TEXT_KINDS.items():
        if re.search(pattern, start, re.MULTILINE):
            raise Refused(f"{path} seems to be {kind}")


def explain_folder(folder: Path) -> Refused:
    """Return the refusal of a `folder` in which no manifest has been found."""
    if (folder / "feats.scp").exists():
        return Refused(
            f"{folder} has Kaldi's features, which are not ours, and no wav.scp. Add that."
        )
    if (folder / "text").is_file() or (folder / "segments").is_file():
        return Refused(f"{folder} seems to be a Kaldi directory, and has no wav.scp. Add that.")
    if _find(folder, "*.arrow"):
        return Refused(
            f"{folder} seems to be a data set that save_to_disk has written. Write it with "
            "to_parquet, and name that file."
        )
    if any(folder.glob("*/*/*.trans.txt")) or any(folder.glob("*/*/*/*.trans.txt")):
        return Refused(
            f"{folder} seems to be LibriSpeech, which recipes/librispeech reads from "
            "data.corpus_dir."
        )
    table = _find(folder, "*.csv", "*.tsv", "*.jsonl*", "*.json", "*.list")
    if table:
        return Refused(
            f"{folder} is no corpus of a known layout. Name the list of its transcripts, which "
            f"may be {table}, or several by a pattern. If it has none: {_ADVICE}"
        )
    if any(list_recordings(folder)):
        return Refused(f"{folder} has recordings, and no list of their transcripts. {_ADVICE}")
    archive = _find(folder, *_ARCHIVES)
    if archive:
        return Refused(f"{folder} has archives, such as {archive}, and no manifest. Unpack them.")
    return Refused(f"{folder} has neither a manifest nor recordings. Check the path.")


def find_archive_near(missing: Path) -> Path | None:
    """Return an archive that may hold the `missing` recording, as corpora ship their audio."""
    folder = next((folder for folder in missing.parents if any(folder.glob("*"))), None)
    return _find(folder, *_ARCHIVES) if folder else None


def _find(folder: Path, *patterns: str) -> Path | None:
    """Return a file that matches one of the `patterns`, in `folder` or in a folder within it."""
    for pattern in (*patterns, *(f"*/{each}" for each in patterns)):
        found = min(folder.glob(pattern), default=None)
        if found:
            return found
    return None
