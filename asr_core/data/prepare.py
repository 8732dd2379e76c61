"""Preparation: manifests and the tokenizer, locked and keyed by what they are made from."""

import hashlib
import json
import logging
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from asr_core import files
from asr_core.corpora.utterance import Listing, Utterance
from asr_core.data import indexing, manifest
from asr_core.data.augment import Augmentation
from asr_core.data.config import DataConfig
from asr_core.data.cuts import Cut, CutMaker, file_of
from asr_core.data.manifest import Manifest
from asr_core.errors import Refused
from asr_core.tokenizer import UNKNOWN, Tokenizer, TokenizerConfig

log = logging.getLogger(__name__)
_MOST_LISTED = 100
_CHECKED_TEXTS, _CHECKED_FOR_OVERLAP = 20_000, 300_000


@dataclass(frozen=True)
class TrainingData:
    train: Manifest
    dev: Manifest
    tokenizer: Tokenizer | None
    augmentation: Augmentation


def prepare_training(
    data: DataConfig,
    tokenizer: TokenizerConfig | None,
    *,
    train: Sequence[Utterance] | Listing,
    dev: Sequence[Utterance] | Listing,
    augmentation: Augmentation,
    frame_rate: float | None = None,
) -> TrainingData:
    """Prepare all that training needs, or find it prepared. The filters apply to `train` alone.

    Given the encoder's `frame_rate`, transcripts that are too long for their audio are left out
    here. Otherwise the trainer sets them aside in each epoch. Without a `tokenizer`, batches have
    no tokens.
    """
    filters, weighted = (data.min_seconds, data.max_seconds), data.weights is not None
    train_set = _prepare(data, "train", train, data.keeps, filters, keeps_parts=weighted)
    pieces = (
        _prepare_tokenizer(Path(data.prepared_dir), train_set, tokenizer) if tokenizer else None
    )
    if frame_rate and pieces:
        train_set = _alignable(train_set, pieces, frame_rate)
    return TrainingData(
        train=_announce("train", train_set),
        dev=prepare_set(data, "dev", dev),
        tokenizer=pieces,
        augmentation=augmentation if data.augment else Augmentation(),
    )


def prepare_set(data: DataConfig, name: str, utterances: Sequence[Utterance] | Listing) -> Manifest:
    """Prepare a dev or test set, unfiltered. Unreadable files will count as errors."""
    return _announce(name, _prepare(data, name, utterances, lambda seconds: True, None))


def warn_of_characters(name: str, prepared: Manifest, tokenizer: Tokenizer | None) -> None:
    """Name those in the set's text that the tokenizer lacks. A large set is sampled."""
    if tokenizer is None:
        return
    rows = range(0, len(prepared), -(-len(prepared) // _CHECKED_TEXTS))
    characters = {character for row in rows for character in prepared.text(row)}
    if lacking := sorted(each for each in characters if UNKNOWN in tokenizer.encode(each)):
        log.warning(
            f"{name}: the tokenizer lacks {len(lacking)} characters, so words with them cannot be "
            f"recognised: {' '.join(lacking[:_MOST_LISTED])}"
        )


def warn_of_overlap(name: str, prepared: Manifest, train: Manifest) -> None:
    """Name the set's utterances that training has too: the same audio, or a copy of it.

    Only those of the same length can match, and of very many such a sample is looked at.
    """
    cuts = map(prepared.entry, range(len(prepared)))
    known = {mark: cut["id"] for cut in cuts for mark in _marks(cut)}
    rows = np.flatnonzero(np.isin(train.milliseconds, prepared.milliseconds))
    suspects = map(train.entry, rows[:: 1 + len(rows) // _CHECKED_FOR_OVERLAP].tolist())
    shared = sorted({known[mark] for cut in suspects for mark in _marks(cut) if mark in known})
    if shared:
        some = ", ".join(shared[:10]) + (", ..." if len(shared) > 10 else "")
        log.warning(
            f"{name}: {len(shared)} of its {len(prepared)} utterances are also in the training "
            f"set, so its WER will be too good: {some}"
        )


def _marks(cut: Cut) -> list[tuple[object, ...]]:
    span, text = (round(cut["start"], 2), round(cut["duration"], 2)), cut["supervisions"][0]["text"]
    return [
        (os.path.normpath(file_of(cut)), cut.get("features", {}).get("storage_key"), span),
        (cut["id"], text, span),
    ]


def _prepare(
    data: DataConfig,
    name: str,
    utterances: Sequence[Utterance] | Listing,
    keeps: Callable[[float], bool],
    settings: object,
    *,
    keeps_parts: bool = False,
) -> Manifest:
    # Whatever is younger than version 1 enters the key only where it is used, so old keys hold.
    key = hashlib.sha256(f"{manifest.VERSION} {settings}".encode())
    if keeps_parts:
        key.update(b"with parts")
    if isinstance(utterances, Listing):
        key.update(utterances.key.encode())
    else:
        _check_ids(name, utterances, data)
        for each in utterances:
            extras = (each.start, each.duration, each.channel, each.command, each.features)
            line = f"{each.id}\t{each.audio.absolute()}\t{each.text}\t{each.speaker}\n"
            if any(x is not None for x in extras):
                line += str(extras)
            key.update(line.encode())
            if each.language or each.columns or keeps_parts:
                key.update(_as_json(each, keeps_parts))
    files.make_folder(root := Path(data.prepared_dir), "data.prepared_dir")
    label = re.sub(r"[^\w.-]", "_", name)
    make_cut = CutMaker(root / "commands", keeps_parts=keeps_parts)
    folder = root / f"{label}-{key.hexdigest()[:16]}"
    with files.lock_beside(folder):
        if not indexing.is_current(folder, make_cut):
            with files.whole_folder(folder) as partial:
                indexing.write_set(partial, name, utterances, keeps, make_cut)
        prepared = Manifest(folder)
    if isinstance(utterances, Listing) and not prepared.has_columns:
        return _with_columns(prepared, utterances)
    return prepared


def _as_json(each: Utterance, keeps_part: bool) -> bytes:
    try:
        return json.dumps([each.language, each.columns, each.part if keeps_part else None]).encode()
    except TypeError as error:
        raise Refused(f"The columns of {each.id} must be plain values: {error}.") from error


def _with_columns(old: Manifest, listing: Listing) -> Manifest:
    """A copy of a set from before 0.3, with its utterances, whatever has become of their audio."""
    folder = old.folder.with_name(f"{old.folder.name}-columns-{old.fingerprint[:8]}")
    files.make_once(
        folder, "info.json", lambda x: indexing.write_with_columns(x.parent, old, listing)
    )
    return Manifest(folder)


def _announce(name: str, prepared: Manifest) -> Manifest:
    count = sum(1 for _ in prepared.left_out())
    listed = f"; {count} left out, listed in {prepared.folder / manifest.LEFT_OUT}" if count else ""
    log.info(f"{name}: {len(prepared)} utterances, {prepared.hours:.2f} h{listed}")
    for utterance, reason in islice(prepared.left_out(), _MOST_LISTED):
        log.warning(f"{name}: left out {utterance}: {reason}")
    return prepared


def _check_ids(name: str, utterances: Sequence[Utterance], data: DataConfig) -> None:
    if not utterances:
        raise Refused(
            f"The {name} set is empty: it has no transcripts in {data.corpus_dir}. "
            "Check data.corpus_dir, and the parts in data.train, data.dev and data.test."
        )
    seen: set[str] = set()
    for utterance in utterances:
        if utterance.id in seen:
            raise Refused(
                f"The {name} set has the utterance {utterance.id} ({utterance.audio}) twice. "
                "Remove one of its transcripts."
            )
        seen.add(utterance.id)


def _alignable(train: Manifest, tokenizer: Tokenizer, frame_rate: float) -> Manifest:
    key = hashlib.sha256(f"{train.fingerprint} {frame_rate}".encode() + tokenizer.model)
    folder = train.folder.with_name(f"{train.folder.name}-{key.hexdigest()[:8]}")

    def write(path: Path) -> None:
        reasons = indexing.too_wordy(train, tokenizer, frame_rate)
        if len(reasons) == len(train):
            raise Refused(
                f"The train set is empty: all its utterances are left out, such as {train.id(0)}: "
                f"{reasons[0]}. Check the transcripts, or take longer tokens (tokenizer.kind=bpe)."
            )
        if reasons:
            indexing.write_without(path.parent, train, reasons)
        files.write_json(path, len(reasons))

    count = files.read_json(files.make_once(folder, "too_long.json", write))
    return Manifest(folder) if count else train


def _prepare_tokenizer(folder: Path, train: Manifest, config: TokenizerConfig) -> Tokenizer:
    kind = config.kind if config.kind == "char" else f"{config.kind}{config.vocab_size}"
    folder /= f"tokenizer-{kind}-{train.fingerprint[:16]}"

    def write(path: Path) -> None:
        path.write_bytes(Tokenizer.train(train.texts(), config).model)

    tokenizer = Tokenizer(files.make_once(folder, "tokenizer.model", write).read_bytes())
    if config.kind != "char" and len(tokenizer) < config.vocab_size:
        log.warning(
            f"The training text gives only {len(tokenizer)} pieces, not the "
            f"{config.vocab_size} of tokenizer.vocab_size. Going on with {len(tokenizer)}."
        )
    return tokenizer
