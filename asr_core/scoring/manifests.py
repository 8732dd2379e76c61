"""Transcripts in the manifests that training reads, and in tables or JSON that name no audio."""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from asr_core.corpora import (
    ReadOptions,
    fairseq,
    layouts,
    lhotse,
    nemo,
    parquet,
    read_corpus,
    table,
)
from asr_core.corpora.columns import NAMES, group_by_role, normalize_name
from asr_core.corpora.records import Record, has_records, parse_name, parse_text, read_records
from asr_core.corpora.utterance import Utterance
from asr_core.errors import Refused
from asr_core.scoring import wording
from asr_core.scoring.item import Item
from asr_core.scoring.text_formats import LIVE_ID
from asr_core.storage.lines import numbered_lines
from asr_core.text import TextConfig

_ID_NAMES = (*NAMES["id"].split(), "name", "key", "utt", "utterance")
_TEXT_NAMES = (*NAMES["text"].split(), "txt")
# NeMo and others copy the reference's `text`, and add what they have recognised under such a name.
_PREDICTION_NAMES = ("predtext", "prediction", "hypothesis", "hyp")
_LHOTSE_KEYS = {"recording_id", "sources", "supervisions", "tracks"}


def is_manifest(path: Path, options: ReadOptions) -> bool:
    """Return whether training with `options` takes the file or folder `path` for a manifest."""
    if path.is_dir():
        has_index = (path / "wav.scp").exists() or (path / nemo.TARRED_MANIFEST).exists()
        return has_index or bool(lhotse.list_shards(path)) or any(path.glob(f"*{parquet.SUFFIX}"))
    if has_records(path):
        _, first = next(read_records(path), ("", {}))
        names_audio = "audio" in group_by_role(map(str, first)) or options.audio_column in first
        return names_audio or lhotse.is_cut(first) or bool(_LHOTSE_KEYS & first.keys())
    if table.has_header(path, options):
        return True
    if layouts.has_known_name(path.name) and layouts.find_layout(path):
        return True
    # An empty transcript and then a number would look like fairseq's, but for the first line's tab.
    has_tab = any("\t" in line for _, line in islice(numbered_lines(path), 1))
    return fairseq.is_fairseq(path) and (not has_tab or fairseq.find_transcripts(path).is_file())


def read_manifest(path: Path, options: ReadOptions, *, is_hypothesis: bool) -> Iterator[Item]:
    """Yield the utterances of a manifest, with the ids that training gives. No audio is needed.

    Args:
        path: The file or the folder.
        options: The names of its columns, where they are unusual.
        is_hypothesis: Whether a column of predictions, if there is one, wins over the transcript.
    """
    as_written = TextConfig("keep", markers="keep")
    options = replace(options, allow_commands=True)  # Listing a corpus runs no command.
    num_left_out = 0
    first_reason = ""
    for each in read_corpus([path], as_written, options):
        if isinstance(each, Utterance):
            yield _to_item(each, str(path), is_hypothesis=is_hypothesis)
        elif each.text is not None:
            yield Item(each.id, wording.from_text(each.text), str(path))
        else:
            num_left_out += 1
            first_reason = first_reason or each.reason
    if num_left_out:
        warning = f"{num_left_out} entries of {path} are left out, as in training: {first_reason}."
        print(f"Warning: {warning}", file=sys.stderr)


def find_id_column(path: Path, options: ReadOptions) -> str | None:
    """Return the column of ids, if `path` read with `options` is a table of ids and transcripts."""
    for name in _ID_NAMES:
        if table.has_header(path, replace(options, audio_column=name)):
            return name
    return None


def read_table_of_ids(path: Path, options: ReadOptions, *, is_hypothesis: bool) -> Iterator[Item]:
    """Yield the rows of a table whose ids stand where a manifest has its audio.

    Args:
        path: The file.
        options: The names of its columns, where they are unusual.
        is_hypothesis: Whether a column of predictions, if there is one, wins over the transcript.
    """
    options = replace(options, audio_column=find_id_column(path, options))
    for entry in table.read_table(path, options):
        text = _find_prediction(entry.columns, entry.where) if is_hypothesis else None
        if text is None:
            text = entry.text or ""
        words = wording.from_text(text)
        yield Item(entry.audio, words, entry.where, speaker=entry.speaker, language=entry.language)


def read_objects(path: Path, options: ReadOptions, *, is_hypothesis: bool) -> Iterator[Item]:
    """Yield JSON objects with an id and a text, such as `asr transcribe --format json` prints.

    Args:
        path: The file.
        options: The names of its columns, where they are unusual.
        is_hypothesis: Whether a column of predictions, if there is one, wins over the transcript.
    """
    text_names = (normalize_name(options.text_column),) if options.text_column else _TEXT_NAMES
    if is_hypothesis:
        text_names = (*_PREDICTION_NAMES, *text_names)
    live_words: list[str] | None = None
    for where, record in read_records(path):
        if {"settled", "pending"} <= record.keys():
            live_words = live_words or []
            live_words += _settled_words(record, where)
            continue
        name = parse_name(_find_value(record, _ID_NAMES))
        text = parse_text(_find_value(record, text_names), where)
        if name is None or text is None:
            keys = ", ".join(map(str, record))[:200]
            raise Refused(
                f"{where} must have a `text`, and an `id`, a `name` or an `audio_filepath`. Its "
                f"keys are: {keys}."
            )
        speaker = parse_name(_find_value(record, tuple(NAMES["speaker"].split())))
        yield Item(name, wording.from_text(text), where, speaker=speaker)
    if live_words is not None:
        yield Item(LIVE_ID, wording.from_text(" ".join(live_words)), str(path))


def _to_item(utterance: Utterance, where: str, *, is_hypothesis: bool) -> Item:
    text = _find_prediction(utterance.columns, where) if is_hypothesis else None
    if text is None:
        text = utterance.text
    is_inside = utterance._place.within or utterance._place.cell
    has_own_file = not (utterance.command or utterance.features or is_inside)
    recording = str(utterance.audio) if has_own_file else None
    return Item(
        utterance.id,
        wording.from_text(text),
        where,
        recording,
        utterance.start,
        utterance.speaker,
        utterance.language,
    )


def _find_prediction(columns: Mapping[str, Any] | None, where: str) -> str | None:
    for key, value in (columns or {}).items():
        if normalize_name(str(key)) in _PREDICTION_NAMES:
            return parse_text(value, where) or ""
    return None


def _settled_words(record: Record, where: str) -> list[str]:
    try:
        return [str(each["word"]) for each in record["settled"]]
    except (LookupError, TypeError):
        raise Refused(f"{where}: `settled` must be a list of objects with a `word`.") from None


def _find_value(record: Record, names: tuple[str, ...]) -> Any:
    """Return the value under the first of these names, however the record spells it."""
    values = {normalize_name(str(key)): value for key, value in record.items()}
    return next((values[name] for name in names if name in values), None)
