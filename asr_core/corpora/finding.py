"""From what a user names, which is a file, a pattern or a corpus's folder, to its manifests."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from asr_core.corpora import aishell, gigaspeech, kaldi, layouts, lhotse, nemo, parquet, stm
from asr_core.corpora.entry import ReadOptions, UntranscribedOptions
from asr_core.corpora.folder import list_recordings, refuse_unlisted
from asr_core.corpora.selection import SPLITS, Selection, find_split
from asr_core.corpora.transcribed import list_label_tables
from asr_core.corpora.unknown import explain_folder
from asr_core.errors import Refused

log = logging.getLogger(__name__)
_MAX_DEPTH = 3
_MAX_NAMED = 6
_WILDCARD = re.compile(r"[*?\[]")
_AUDIOFOLDER_LISTS = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_SPLIT_LIST = re.compile(r"(train|dev|val|valid|validation|test)\.(csv|tsv|json|jsonl)(\.gz)?")


def find_manifests(path: Path, split: str | None, options: ReadOptions) -> list[Selection]:
    """Return the manifests that `path` stands for, in a fixed order.

    Args:
        path: An absolute path or pattern.
        split: "train", "dev" or "test": what to take of a corpus that has several splits. With
            None, such a corpus is refused.
        options: Under `UntranscribedOptions`, a folder of recordings stands for itself.
    """
    if path.is_dir():
        return _find_in_folder(path, split, options)
    if path.is_file():
        is_kaldi_file = path.name in kaldi.FILES and path.with_name("wav.scp").is_file()
        return [Selection(path.parent) if is_kaldi_file else _select(path, split)]
    if path.exists():
        raise Refused(f"{path} is a pipe or a device, and must be read twice. Save it as a file.")
    if gigaspeech.is_list(path.parent):
        return [Selection(path.parent, path.name.upper())]
    matches = _expand(path)
    if not matches:
        problem = "matches no file" if _WILDCARD.search(path.name) else "does not exist"
        raise Refused(f"{path} {problem}. Check data.train, data.dev and data.test.")
    if all(map(parquet.is_parquet, matches)):  # data/*.parquet has the test set's shards too.
        root = Path(os.path.commonpath(matches))
        if len({find_split(match.relative_to(root)) for match in matches} - {None}) > 1:
            matches = _choose_split(root, matches, split)
    return [found for match in matches for found in find_manifests(match, split, options)]


def _expand(pattern: Path) -> list[Path]:
    """Return the matches of `pattern`. The folders that exist are taken as they are written."""
    root = next(folder for folder in pattern.parents if folder.is_dir())
    rest = str(pattern.relative_to(root))
    if not _WILDCARD.search(rest):
        return []
    try:
        return sorted(match for match in root.glob(rest) if not match.name.startswith("."))
    except ValueError as error:
        raise Refused(f"{pattern} is no valid pattern ({error}).") from None


def _find_in_folder(folder: Path, split: str | None, options: ReadOptions) -> list[Selection]:
    if (folder / "wav.scp").exists():
        return [Selection(folder)]
    if (folder / nemo.TARRED_MANIFEST).is_file():
        return [Selection(folder / nemo.TARRED_MANIFEST)]
    if lhotse.list_shards(folder):
        return [Selection(folder)]
    if isinstance(options, UntranscribedOptions) and any(list_recordings(folder)):
        return [Selection(folder)]
    tables = list_label_tables(folder)
    if tables:
        return [Selection(table) for table in tables]
    aishell_split = aishell.select_folder(folder)
    if aishell_split:
        return [aishell_split]
    lists = _find_lists(folder)
    if not lists:
        raise explain_folder(folder)
    lists = _choose_split(folder, lists, split)
    _require_one_corpus(folder, lists)
    more = f" and {len(lists) - 1} more beside it" if lists[1:] else ""
    log.info(f"Reading {lists[0]}{more}.")
    splits = _find_audio_splits(lists[0].parent) if lists[0].name in _AUDIOFOLDER_LISTS else set()
    if len(splits) > 1:
        _require_split(folder, split, splits)
        return [Selection(lists[0], split)]
    return [_select(path, split) for path in lists]


def _find_lists(root: Path) -> list[Path]:
    """Return the lists of transcripts that corpora ship with, which are nearest to `root`."""
    # TED-LIUM 3 has its talks three times, and this is the split that results are published on.
    folders = [root / "legacy" if (root / "legacy/test/stm").is_dir() else root]
    for _ in range(_MAX_DEPTH + 1):
        entries = [entry for folder in folders for entry in _scan(folder)]
        lists = [Path(entry.path) for entry in entries if _is_list(entry.name) and entry.is_file()]
        if lists:
            return sorted(lists)
        folders = [Path(entry.path) for entry in entries if entry.is_dir()]
    return []


def _scan(folder: Path) -> Iterator[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            yield from (entry for entry in entries if not entry.name.startswith("."))
    except OSError as error:
        refuse_unlisted(error)


def _is_list(name: str) -> bool:
    if name in (*_AUDIOFOLDER_LISTS, gigaspeech.LIST) or _is_shard(name):
        return True
    return bool(_SPLIT_LIST.fullmatch(name)) or layouts.has_known_name(name)


def _is_shard(name: str) -> bool:
    return name.lower().endswith((parquet.SUFFIX, stm.SUFFIX))


def _choose_split(root: Path, lists: list[Path], split: str | None) -> list[Path]:
    """Return those of the `lists` under `root` that belong to `split`, unless all are alike."""
    by_split = defaultdict(list)
    for path in lists:
        by_split[find_split(path.relative_to(root))].append(path)
    if len(by_split) == 1:
        return lists
    named = {name for name in by_split if name}
    if len(named) == 1:
        (name,) = named
        raise Refused(
            f"In {root}, {by_split[name][0].name} seems to be of a {name} split, and "
            f"{by_split[None][0].name} of none. Name the files, or a pattern that matches them."
        )
    _require_split(root, split, named)
    return by_split[split]


def _require_split(root: Path, split: str | None, available: set[str]) -> None:
    if split not in available:
        names = " and ".join(name for name in SPLITS if name in available)
        lack = f", and none for {split}" if split else ""
        raise Refused(
            f"{root} has splits for {names}{lack}. Name the files of one, by its folder, its "
            "list or a pattern."
        )


def _require_one_corpus(root: Path, lists: list[Path]) -> None:
    """Refuse lists that may be other languages, or the same utterances in other forms."""
    folders = sorted({path.parent for path in lists})
    kinds = {path.suffix for path in lists}
    are_shards = len(folders) == len(kinds) == 1 and _is_shard(lists[0].name)
    if lists[1:] and not are_shards:
        choices = folders if folders[1:] else lists
        names = ", ".join(str(path.relative_to(root)) for path in choices[:_MAX_NAMED])
        raise Refused(
            f"{root} holds several corpora, or several forms of one, such as {names}. Name one of "
            "them, or all that you want by a pattern."
        )


def _find_audio_splits(folder: Path) -> set[str]:
    """Return the splits that the folders of an audiofolder with one list are named after."""
    inner = [Path(entry.path) for entry in _scan(folder) if entry.is_dir()]
    inner += [Path(entry.path) for each in inner for entry in _scan(each) if entry.is_dir()]
    return {split for each in inner if (split := find_split(each.relative_to(folder)))}


def _select(path: Path, split: str | None) -> Selection:
    """Return the selection of `split` if the list at `path` has all of them, or else of it all."""
    if gigaspeech.is_list(path):
        return Selection(path, gigaspeech.choose_subset(path, split))
    if aishell.is_list(path):
        if split is None:
            raise Refused(f"{path} lists all of AISHELL. Name the folder of a split in its wav/.")
        return Selection(path, split)
    return Selection(path)
