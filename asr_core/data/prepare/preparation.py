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

from asr_core.corpora.split import DrawnListing
from asr_core.corpora.utterance import Listing, Utterance
from asr_core.data import manifest
from asr_core.data.config import DataConfig
from asr_core.data.manifest import Manifest
from asr_core.data.prepare import bounds, dataset_records, indexing, review
from asr_core.data.prepare.dataset_records import DatasetRecord, InitialDatasets
from asr_core.data.prepare.sets import TOO_LONG, Sets, record_of
from asr_core.errors import Refused
from asr_core.features.augment import Augmentation
from asr_core.storage import cache, files
from asr_core.tokenizer import UNKNOWN, Tokenizer, TokenizerConfig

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
    pins: dict[str, DatasetRecord]
    run: InitialDatasets | None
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
    again = partial(
        prepare_training,
        data,
        tokenizer,
        train=train,
        dev=dev,
        augmentation=augmentation,
        frame_rate=frame_rate,
        _crop_seconds=_crop_seconds,
    )
    run = dataset_records.initial_datasets()
    root = Path(data.prepared_dir)
    limits = data.min_seconds, data.max_seconds
    sets = _sets(data, "train", train, data.keeps, limits, keeps_parts=data.weights is not None)
    train_set = whole = sets.for_training(run, data.io_retry_seconds)
    # The bounds are for data that a run is about to take on, and for training on transcripts.
    is_bounded = tokenizer is not None and not (run and run.keeps_train)
    if is_bounded:
        bounds.require_texts(data, whole)
    pieces = _prepare_tokenizer(root, whole, tokenizer) if tokenizer else None
    if frame_rate and pieces:
        train_set = _alignable(whole, pieces, frame_rate)
    _announce("train", train_set)
    if is_bounded:
        bounds.require_hours(data, train_set)
    train_set.crop(_crop_seconds)
    if _crop_seconds and isinstance(dev, DrawnListing):
        # The split is one of pieces, so it depends on the lengths of the training recordings.
        dev = replace(dev, key=f"{dev.key} {whole.fingerprint}")
    dev_set, dev_pin = _sets(data, "dev", dev).for_validation(run, data.io_retry_seconds)
    dev_set.is_drawn = isinstance(dev, DrawnListing)
    _announce("dev", dev_set).crop(_crop_seconds)
    applied = augmentation if data.augment else Augmentation()
    given = TrainingData(train_set, dev_set, pieces, applied)
    found = {"train": record_of(whole), "dev": dev_pin}
    return replace(given, _source=_Source(given, found, run, again))


def prepare_set(data: DataConfig, name: str, utterances: Sequence[Utterance] | Listing) -> Manifest:
    """Prepare a dev or test set, unfiltered.

    Unreadable files will count as errors, unless `split_dev` has drawn the set.
    """
    found = _sets(data, name, utterances).current()
    found.is_drawn = isinstance(utterances, DrawnListing)
    return _announce(name, found)


def records_of(data: TrainingData) -> dict[str, DatasetRecord]:
    """Empty if the recipe has put its training set together by itself."""
    source = data._source
    return source.pins if source and data.train is source.given.train else {}


def match_initial_datasets(data: TrainingData, run: InitialDatasets | None) -> TrainingData:
    """`data` with the sets that `run` has begun with, if they are of the same manifests."""
    if (source := data._source) is None or source.again is None:
        return data
    if run == source.run or not records_of(data):
        return data
    keeps_both = run and run.keeps_train and run.keeps_dev
    if run and keeps_both and _fingerprints(run.pins) == _fingerprints(source.pins):
        return data
    log.info("Looking for the sets that this run goes on with.")
    with dataset_records.using_initial_datasets(run):
        found = source.again()
    return replace(
        data,
        train=found.train,
        dev=found.dev if data.dev is source.given.dev else data.dev,
        tokenizer=found.tokenizer if data.tokenizer is source.given.tokenizer else data.tokenizer,
        _source=found._source,
    )


def forget_utterances(data: TrainingData) -> None:
    """Let go of the lists that `match_initial_datasets` needs, which may be large."""
    if data._source:
        data._source.again = None


def _fingerprints(some: dict[str, DatasetRecord]) -> dict[str, str]:
    return {name: pin.fingerprint for name, pin in some.items()}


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


def _sets(
    data: DataConfig,
    name: str,
    utterances: Sequence[Utterance] | Listing,
    keeps: Callable[[float], bool] = lambda seconds: True,
    limits: tuple[float | None, float | None] = (None, None),
    *,
    keeps_parts: bool = False,
) -> Sets:
    seconds = [limit and float(limit) for limit in limits]
    key = hashlib.sha256(json.dumps([manifest.VERSION, seconds, keeps_parts]).encode())
    if isinstance(utterances, Listing):
        key.update(utterances.key.encode())
    else:
        _check_ids(name, utterances, data)
        for each in utterances:
            key.update(_identity(each, keeps_parts))
    root = Path(data.prepared_dir)
    files.make_folder(root, "data.prepared_dir")
    return Sets(root, name, key.hexdigest()[:16], utterances, keeps, keeps_parts)


def _identity(each: Utterance, keeps_part: bool) -> bytes:
    try:
        said = json.dumps([each.id, each.text, each.speaker, each.language, each.columns])
    except TypeError as error:
        raise Refused(f"The columns of {each.id} must be plain values: {error}.") from error
    source = str(each.audio.absolute()), each.command, each.features, *each._place
    span = each.start, each.duration, each.channel
    rest = json.dumps([source, span, each.part if keeps_part else None], default=str)
    return (said + rest + ascii(review.key_of(each.text))).encode()


def _announce(name: str, prepared: Manifest) -> Manifest:
    count = sum(1 for _ in prepared.left_out())
    listed = f"; {count} left out, listed in {prepared.folder / manifest.LEFT_OUT}" if count else ""
    log.info(f"{name}: {len(prepared)} utterances, {prepared.hours:.2f} h{listed}")
    causes = Counter(prepared.info["causes"]).most_common()
    if by_cause := "; ".join(f"{cause}: {number}" for cause, number in causes if number):
        hours = sum(prepared.hours_left_out.values())
        log.warning(
            f"{name}: left out, by cause: {by_cause}. That is {hours:.2f} h, or "
            f"{prepared.share_left_out:.0%} of the audio."
        )
    for utterance, reason in islice(prepared.left_out(), _MOST_LISTED):
        log.warning(f"{name}: left out {utterance}: {reason}")
    review.announce(name, prepared.folder)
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
    # A set is made again under the same name if its recordings change, but not their lengths.
    names = manifest.INFO, manifest.LINE_CHECKSUMS
    contents = [files.sha256(train.folder / name) for name in names]
    key = hashlib.sha256(json.dumps([contents, frame_rate]).encode() + tokenizer.model)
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

    count = files.read_json(cache.get_or_create(folder, TOO_LONG, write))
    return Manifest(folder) if count else train


def _prepare_tokenizer(folder: Path, train: Manifest, config: TokenizerConfig) -> Tokenizer:
    kind = config.kind if config.kind == "char" else f"{config.kind}{config.vocab_size}"
    key = hashlib.sha256(f"{manifest.VERSION} {train.fingerprint}".encode()).hexdigest()
    folder /= f"tokenizer-{kind}-{key[:16]}"

    def write(path: Path) -> None:
        path.write_bytes(Tokenizer.train(train.texts(), config).model)

    tokenizer = Tokenizer(cache.get_or_create(folder, "tokenizer.model", write).read_bytes())
    if config.kind != "char" and len(tokenizer) < config.vocab_size:
        log.warning(
            f"The training text gives only {len(tokenizer)} pieces, not the "
            f"{config.vocab_size} of tokenizer.vocab_size. Going on with {len(tokenizer)}."
        )
    return tokenizer
