"""AISHELL-1, which has one list for all its splits. A speaker's folder tells the split."""

import unicodedata
from collections.abc import Iterator
from pathlib import Path

from asr_core.corpora.entry import Entry, ReadOptions
from asr_core.corpora.layouts import AISHELL, read_list
from asr_core.corpora.selection import SPLITS, Selection


def is_list(path: Path) -> bool:
    """Return True if `path` has the name of AISHELL's list."""
    return bool(AISHELL.file_name.fullmatch(path.name))


def select_folder(folder: Path) -> Selection | None:
    """Return the part of the list for `folder`, if that is a split's, such as wav/dev."""
    if folder.name not in SPLITS or folder.parent.name != "wav":
        return None
    path = min(filter(is_list, folder.parent.parent.glob("transcript/*")), default=None)
    return Selection(path, folder.name) if path else None


def list_split_folders(path: Path) -> dict[str, Path]:
    """Return the folder of each split's speakers, for the list at `path`."""
    return {split: path.parent.parent / "wav" / split for split in SPLITS}


def read_aishell(selection: Selection, options: ReadOptions) -> Iterator[Entry]:
    """Yield the entries of the split of `selection`, read under `options`.

    A speaker who is in no folder counts as missing training audio.
    """
    folders = list_split_folders(selection.path)
    split_of = {path.name: split for split in SPLITS for path in folders[split].glob("*")}
    for entry in read_list(selection.path, AISHELL, options):
        split = split_of.get(str(entry.speaker), "train")
        if split == selection.subset:
            entry.audio = str(folders[split] / entry.audio)
            # Its spaces come from a word segmenter, and a few Latin letters are of full width.
            entry.text = "".join(unicodedata.normalize("NFKC", entry.text or "").split())
            yield entry
