"""Preparation: manifests and the tokenizer, keyed by what they are made from."""

import hashlib
import json
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path

from asr_core import files, kept
from asr_core.corpora.split import DrawnListing
from asr_core.corpora.utterance import Listing, Place, Utterance
from asr_core.data import indexing, manifest, pins
from asr_core.data.augment import Augmentation
from asr_core.data.config import DataConfig
from asr_core.data.manifest import Manifest
from asr_core.data.noise import NoiseMixer
from asr_core.data.pins import Begun, Pin
from asr_core.data.sets import TOO_LONG, Sets
from asr_core.data.versions import Versions
from asr_core.errors import Refused
from asr_core.tokenizer import FIRST_PIECE, UNKNOWN, Tokenizer, TokenizerConfig

log = logging.getLogger(__name__)
_MOST_LISTED = 100
_CHECKED_TEXTS = 20_000


@dataclass(frozen=True)
class TrainingData:
    train: Manifest
    dev: Manifest
    tokenizer: Tokenizer | None
    augmentation: Augmentation
    _source: "_Source | None" = field(default=None, repr=False, compare=False, kw_only=True)


@dataclass
class _Source:
    """What `prepare_training` has given, which a recipe may have changed since, and how."""

    given: TrainingData
    pins: dict[str, Pin]
    run: Begun | None
    again: Callable[[], TrainingData] | None


def prepare_training(
    data: DataConfig,
    tokenizer: TokenizerConfig | None,
    *,
    train: Sequence[Utterance] | Listing,
    dev: Sequence[Utterance] | Listing,
    augmentation: Augmentation,
    frame_rate: float | None = None,
    _crop_seconds: float | None = None,
) -> TrainingData:
    """Prepare all that training needs, or find it prepared. The filters apply to `train` alone.

    Given the encoder's `frame_rate`, transcripts that are too long for their audio are left out
    here. Otherwise the trainer sets them aside in each epoch. Without a `tokenizer`, batches have
    no tokens.
    """
    run, root = pins.begun(), Path(data.prepared_dir)
    filters, weighted = (data.min_seconds, data.max_seconds), data.weights is not None
    sets = _sets(data, "train", train, data.keeps, filters, keeps_parts=weighted)
    for whole in sets.for_training(run, data.io_retry_seconds):
        train_set = _with_columns(whole, train)
        pieces = _prepare_tokenizer(root, train_set, tokenizer) if tokenizer else None
        if frame_rate and pieces:
            train_set = _alignable(train_set, pieces, frame_rate)
        if run and train_set.fingerprint == run.fingerprint:
            break
    train_set.crop(_crop_seconds)
    _announce("train", train_set)
    sets.warn_if_outdated(whole)
    dev_set, dev_pin = _dev_set(data, dev, train_set, run)
    applied = augmentation if data.augment else Augmentation()
    if whole.version == 1 and isinstance(applied.waveform, NoiseMixer):
        applied = replace(applied, waveform=applied.waveform.of_version_1())
    given = TrainingData(train_set, dev_set, pieces, applied)
    inputs = {"train": train, "dev": dev, "augmentation": augmentation, "frame_rate": frame_rate}
    inputs["_crop_seconds"] = _crop_seconds
    again = partial(prepare_training, data, tokenizer, **inputs)  # type: ignore[arg-type]
    found = {"train": sets.pin(whole), "dev": dev_pin}
    return replace(given, _source=_Source(given, found, run, again))


def prepare_set(data: DataConfig, name: str, utterances: Sequence[Utterance] | Listing) -> Manifest:
    """Prepare a dev or test set, unfiltered. Unreadable files will count as errors."""
    found = _sets(data, name, utterances, lambda seconds: True, None).for_scoring(pins.begun())
    found.is_drawn = isinstance(utterances, DrawnListing)
    return _announce(name, _with_columns(found, utterances))


def pins_of(data: TrainingData) -> dict[str, Pin]:
    """Empty if the recipe has put its training set together by itself."""
    source = data._source
    return source.pins if source and data.train is source.given.train else {}


def as_begun(data: TrainingData, run: Begun | None) -> TrainingData:
    """`data` with the sets that `run` has begun with, if they are of the same manifests."""
    if (source := data._source) is None or source.again is None:
        return data
    if run == source.run or not pins_of(data):
        return data
    keeps_both = run and run.keeps_train and run.keeps_dev
    if run and keeps_both and _fingerprints(run.pins) == _fingerprints(source.pins):
        return data
    log.info("Looking for the sets that this run goes on with.")
    with pins.keeping(run):
        found = source.again()
    return replace(
        data,
        train=found.train,
        dev=found.dev if data.dev is source.given.dev else data.dev,
        tokenizer=found.tokenizer if data.tokenizer is source.given.tokenizer else data.tokenizer,
        _source=found._source,
    )


def forget_utterances(data: TrainingData) -> None:
    """Let go of the lists that `as_begun` needs, which may be large."""
    if data._source:
        data._source.again = None


def _fingerprints(some: dict[str, Pin]) -> dict[str, tuple[str, int]]:
    return {name: (pin.fingerprint, pin.version) for name, pin in some.items()}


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


def _dev_set(
    data: DataConfig, utterances: Sequence[Utterance] | Listing, train: Manifest, run: Begun | None
) -> tuple[Manifest, Pin]:
    """The set to validate on now, and the one that the run is to remember."""
    sets = _sets(data, "dev", utterances, lambda seconds: True, None)
    found, pin = sets.for_validation(run, train, data.io_retry_seconds)
    prepared = _with_columns(found, utterances)
    prepared.is_drawn = isinstance(utterances, DrawnListing)
    prepared.crop(train.crop_seconds)
    _announce("dev", prepared)
    sets.warn_if_outdated(found)
    return prepared, pin


def _sets(
    data: DataConfig,
    name: str,
    utterances: Sequence[Utterance] | Listing,
    keeps: Callable[[float], bool],
    settings: object,
    *,
    keeps_parts: bool = False,
) -> Versions:
    def hashed(version: int, inputs: str = "") -> "hashlib._Hash":
        # What is younger than a version enters its key only where it is used, so old keys hold.
        parts = "with parts" if keeps_parts else ""
        return hashlib.sha256(f"{version} {settings}{parts}{inputs}".encode())

    if isinstance(utterances, Listing):
        former = utterances.keys_of_version_1(run.settings if (run := pins.begun()) else {})
        keys = [[hashed(1, each) for each in former], [hashed(manifest.VERSION, utterances.key)]]
    else:
        _check_ids(name, utterances, data)
        keys = [[hashed(1)], [hashed(manifest.VERSION)]]
        for line in (_identity(each, keeps_parts) for each in utterances):
            for (key,) in keys:
                key.update(line)
    files.make_folder(root := Path(data.prepared_dir), "data.prepared_dir")
    old, new = ([each.hexdigest()[:16] for each in some] for some in keys)
    today = Sets(root, name, new, utterances, keeps, keeps_parts)
    return Versions(today, Sets(root, name, old, utterances, keeps, keeps_parts, 1))


def _identity(each: Utterance, keeps_part: bool) -> bytes:
    line = f"{each.id}\t{each.audio.absolute()}\t{each.text}\t{each.speaker}\n"
    extras = each.start, each.duration, each.channel, each.command, each.features
    if any(x is not None for x in extras):
        line += str(extras)
    if each._place != Place():
        line += str(each._place)
    has_more = each.language or each.columns or keeps_part
    return line.encode() + (_as_json(each, keeps_part) if has_more else b"")


def _as_json(each: Utterance, keeps_part: bool) -> bytes:
    try:
        return json.dumps([each.language, each.columns, each.part if keeps_part else None]).encode()
    except TypeError as error:
        raise Refused(f"The columns of {each.id} must be plain values: {error}.") from error


def _with_columns(old: Manifest, listing: Sequence[Utterance] | Listing) -> Manifest:
    """A copy of a set from before 0.3, with its utterances, whatever has become of their audio."""
    if old.has_columns or not isinstance(listing, Listing):
        return old
    folder = old.folder.with_name(f"{old.folder.name}-columns-{old.fingerprint[:8]}")

    def write(path: Path) -> None:
        indexing.write_with_columns(path.parent, old, listing)

    kept.make_once(folder, manifest.CUTS, write, manifest.check)
    return Manifest(folder)


def _announce(name: str, prepared: Manifest) -> Manifest:
    count = sum(1 for _ in prepared.left_out())
    listed = f"; {count} left out, listed in {prepared.folder / manifest.LEFT_OUT}" if count else ""
    log.info(f"{name}: {len(prepared)} utterances, {prepared.hours:.2f} h{listed}")
    causes = Counter(prepared.info.get("causes", {})).most_common()
    if by_cause := "; ".join(f"{cause}: {number}" for cause, number in causes if number):
        log.warning(f"{name}: left out, by cause: {by_cause}")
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

    def check(path: Path) -> None:
        has_cuts = (folder / manifest.CUTS).exists()
        if has_cuts:
            manifest.check(folder / manifest.CUTS)
        if files.read_json(path) != (len(train) - len(Manifest(folder)) if has_cuts else 0):
            raise ValueError(f"{TOO_LONG} has the wrong number")

    count = files.read_json(kept.make_once(folder, TOO_LONG, write, check))
    return Manifest(folder) if count else train


def _prepare_tokenizer(folder: Path, train: Manifest, config: TokenizerConfig) -> Tokenizer:
    kind = config.kind if config.kind == "char" else f"{config.kind}{config.vocab_size}"
    folder /= f"tokenizer-{kind}-{train.fingerprint[:16]}"

    def write(path: Path) -> None:
        path.write_bytes(Tokenizer.train(train.texts(), config).model)

    def check(path: Path) -> None:
        model = path.read_bytes()
        # The pieces come first and the settings last, so a file that is cut short may still load.
        if b"identity" not in model[-100:] or len(Tokenizer(model)) < FIRST_PIECE:
            raise ValueError(f"{path.name} is cut short")

    tokenizer = Tokenizer(kept.make_once(folder, "tokenizer.model", write, check).read_bytes())
    if config.kind != "char" and len(tokenizer) < config.vocab_size:
        log.warning(
            f"The training text gives only {len(tokenizer)} pieces, not the "
            f"{config.vocab_size} of tokenizer.vocab_size. Going on with {len(tokenizer)}."
        )
    return tokenizer
