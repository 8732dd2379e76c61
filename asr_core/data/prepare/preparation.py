"""Preparation: manifests and the tokenizer, cached under keys of what they are made from."""

import hashlib
import json
import logging
import math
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
from asr_core.data.prepare import bounds, dataset_records, review
from asr_core.data.prepare.acoustics import add_acoustics
from asr_core.data.prepare.dataset_records import DatasetRecord, InitialDatasets
from asr_core.data.prepare.length_filter import drop_unalignable
from asr_core.data.prepare.sets import SetCache, make_record
from asr_core.errors import Refused
from asr_core.features.augment import Augmentation
from asr_core.storage import cache, files
from asr_core.tokenizer import UNKNOWN, Tokenizer, TokenizerConfig

log = logging.getLogger(__name__)
_MAX_LOGGED_ALIKE = 5  # for one and the same reason, such as being a copy at another speed
_MAX_LOGGED = 100
_MAX_CHECKED_TEXTS = 20_000


@dataclass(frozen=True)
class TrainingData:
    """The prepared sets of a run, with their tokenizer and augmentation.

    Args:
        train: The training set.
        dev: The dev set.
        tokenizer: Encodes their texts. With None, batches have no tokens.
        augmentation: What is done to the training utterances.
    """

    train: Manifest
    dev: Manifest
    tokenizer: Tokenizer | None
    augmentation: Augmentation
    _origin: "_Origin | None" = field(default=None, repr=False, compare=False, kw_only=True)


@dataclass
class _Origin:
    """The call of `prepare_training` that has given some data, which a recipe may have changed."""

    result: TrainingData
    records: dict[str, DatasetRecord]
    initial: InitialDatasets | None
    prepare_again: Callable[[], TrainingData] | None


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
    """Prepare all that training needs, or find it prepared.

    Args:
        data: The `data` settings. Their filters apply to `train` alone.
        tokenizer: The settings of the tokenizer to train. With None, batches have no tokens.
        train: The training utterances.
        dev: The dev utterances.
        augmentation: What is done to the training utterances, unless `data.augment` is false.
            `data.noise_dir` and `data.rir_dir` are added to it.
        frame_rate: The encoder's frames a second. If it is given, transcripts that are too long
            for their audio are left out here. Otherwise the trainer sets them aside in each epoch.
        _crop_seconds: The length of a crop, which only `prepare_untranscribed` passes.
    """
    prepare_again = partial(
        prepare_training,
        data,
        tokenizer,
        train=train,
        dev=dev,
        augmentation=augmentation,
        frame_rate=frame_rate,
        _crop_seconds=_crop_seconds,
    )
    initial = dataset_records.get_initial_datasets()
    train_cache = _open_cache(data, "train", train, is_training=True)
    train_set = full_set = train_cache.get_for_training(initial, data.io_retry_seconds)
    # The bounds are for data that a run is about to take on, and for training on transcripts.
    is_bounded = tokenizer is not None and not (initial and initial.keeps_train)
    if is_bounded:
        bounds.require_texts(data, full_set)
    trained_tokenizer = None
    if tokenizer:
        trained_tokenizer = _prepare_tokenizer(Path(data.prepared_dir), full_set, tokenizer)
        if frame_rate:
            train_set = drop_unalignable(full_set, trained_tokenizer, frame_rate)
    _log_summary("train", train_set)
    if is_bounded:
        bounds.require_hours(data, train_set)
    train_set.crop(_crop_seconds)

    if _crop_seconds and isinstance(dev, DrawnListing):
        # The split is one of pieces, so it depends on the lengths of the training recordings.
        dev = replace(dev, key=f"{dev.key} {full_set.fingerprint}")
    dev_cache = _open_cache(data, "dev", dev)
    dev_set, dev_record = dev_cache.get_for_validation(initial, data.io_retry_seconds)
    dev_set.is_drawn = isinstance(dev, DrawnListing)
    _log_summary("dev", dev_set)
    dev_set.crop(_crop_seconds)

    applied = add_acoustics(augmentation, data, train_set) if data.augment else Augmentation()
    result = TrainingData(train_set, dev_set, trained_tokenizer, applied)
    records = {"train": make_record(full_set), "dev": dev_record}
    return replace(result, _origin=_Origin(result, records, initial, prepare_again))


def prepare_set(data: DataConfig, name: str, utterances: Sequence[Utterance] | Listing) -> Manifest:
    """Prepare a dev or test set, unfiltered, or find it prepared.

    Unreadable files will count as errors, unless `split_dev` has drawn the set.

    Args:
        data: The `data` settings, which say where sets are cached.
        name: The set's name, for its folder and for the log.
        utterances: Its utterances.
    """
    prepared = _open_cache(data, name, utterances).get_current()
    prepared.is_drawn = isinstance(utterances, DrawnListing)
    _log_summary(name, prepared)
    return prepared


def get_dataset_records(data: TrainingData) -> dict[str, DatasetRecord]:
    """Return the records of the sets in `data`, or none if the recipe has made its own set."""
    origin = data._origin
    return origin.records if origin and data.train is origin.result.train else {}


def match_initial_datasets(data: TrainingData, initial: InitialDatasets | None) -> TrainingData:
    """Return `data` with the `initial` sets of a run, if they are of the same manifests."""
    origin = data._origin
    if origin is None or origin.prepare_again is None:
        return data
    if initial == origin.initial or not get_dataset_records(data):
        return data
    keeps_both = initial and initial.keeps_train and initial.keeps_dev
    if initial and keeps_both and _fingerprints(initial.records) == _fingerprints(origin.records):
        return data
    log.info("Looking for the sets that this run goes on with.")
    with dataset_records.using_initial_datasets(initial):
        matched = origin.prepare_again()
    # What the recipe has replaced stays.
    dev = matched.dev if data.dev is origin.result.dev else data.dev
    tokenizer = matched.tokenizer if data.tokenizer is origin.result.tokenizer else data.tokenizer
    return replace(data, train=matched.train, dev=dev, tokenizer=tokenizer, _origin=matched._origin)


def forget_utterances(data: TrainingData) -> None:
    """Free the lists in `data` that only `match_initial_datasets` needs, which may be large."""
    if data._origin:
        data._origin.prepare_again = None


def warn_of_characters(name: str, prepared: Manifest, tokenizer: Tokenizer | None) -> None:
    """Log the characters of a set's texts that the tokenizer lacks.

    Args:
        name: The set's name, for the log.
        prepared: The set. Of a large one a sample is checked.
        tokenizer: The model's tokenizer. With None, nothing is checked.
    """
    if tokenizer is None:
        return
    rows = range(0, len(prepared), math.ceil(len(prepared) / _MAX_CHECKED_TEXTS))
    characters = {character for row in rows for character in prepared.text(row)}
    unknown = sorted(char for char in characters if UNKNOWN in tokenizer.encode(char))
    if unknown:
        log.warning(
            f"{name}: the tokenizer lacks {len(unknown)} characters, so words with them cannot be "
            f"recognised: {' '.join(unknown[:_MAX_LOGGED])}"
        )


def _fingerprints(records: dict[str, DatasetRecord]) -> dict[str, str]:
    return {name: record.fingerprint for name, record in records.items()}


def _open_cache(
    data: DataConfig,
    name: str,
    utterances: Sequence[Utterance] | Listing,
    *,
    is_training: bool = False,
) -> SetCache:
    """Return the cache of a set. Only the training set is filtered and weighted."""
    limits = (data.min_seconds, data.max_seconds) if is_training else (None, None)
    stores_parts = is_training and data.weights is not None
    seconds = [float(limit) if limit else limit for limit in limits]
    key = hashlib.sha256(json.dumps([manifest.VERSION, seconds, stores_parts]).encode())
    if isinstance(utterances, Listing):
        key.update(utterances.key.encode())
    else:
        _check_ids(name, utterances, data)
        for utterance in utterances:
            key.update(_serialize_for_key(utterance, stores_parts))
    root = Path(data.prepared_dir)
    files.make_folder(root, "data.prepared_dir")
    accepts = data.keeps if is_training else lambda seconds: True
    return SetCache(root, name, key.hexdigest()[:16], utterances, accepts, stores_parts)


def _serialize_for_key(utterance: Utterance, stores_part: bool) -> bytes:
    try:
        labels = json.dumps(
            [utterance.id, utterance.text, utterance.speaker, utterance.language, utterance.columns]
        )
    except TypeError as error:
        raise Refused(f"The columns of {utterance.id} must be plain values: {error}.") from error
    path = str(utterance.audio.absolute())
    source = path, utterance.command, utterance.features, *utterance._place
    span = utterance.start, utterance.duration, utterance.channel
    audio = json.dumps([source, span, utterance.part if stores_part else None], default=str)
    return (labels + audio + ascii(review.make_key(utterance.text))).encode()


def _log_summary(name: str, prepared: Manifest) -> None:
    count = sum(1 for _ in prepared.left_out())
    listed = f"; {count} left out, listed in {prepared.folder / manifest.LEFT_OUT}" if count else ""
    log.info(f"{name}: {len(prepared)} utterances, {prepared.hours:.2f} h{listed}")
    causes = Counter(prepared.info["causes"]).most_common()
    by_cause = "; ".join(f"{cause}: {number}" for cause, number in causes if number)
    if by_cause:
        hours = sum(prepared.hours_left_out.values())
        log.warning(
            f"{name}: left out, by cause: {by_cause}. That is {hours:.2f} h, or "
            f"{prepared.share_left_out:.0%} of the audio."
        )
    logged: Counter[str] = Counter()
    for utterance, reason in islice(prepared.left_out(), _MAX_LOGGED):
        logged[reason] += 1
        if logged[reason] <= _MAX_LOGGED_ALIKE:
            log.warning(f"{name}: left out {utterance}: {reason}")
    review.log_report(name, prepared.folder)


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


def _prepare_tokenizer(root: Path, train: Manifest, config: TokenizerConfig) -> Tokenizer:
    kind = config.kind if config.kind == "char" else f"{config.kind}{config.vocab_size}"
    key = hashlib.sha256(f"{manifest.VERSION} {train.fingerprint}".encode()).hexdigest()
    folder = root / f"tokenizer-{kind}-{key[:16]}"

    def write(path: Path) -> None:
        path.write_bytes(Tokenizer.train(train.texts(), config).model)

    tokenizer = Tokenizer(cache.get_or_create(folder, "tokenizer.model", write).read_bytes())
    if config.kind != "char" and len(tokenizer) < config.vocab_size:
        log.warning(
            f"The training text gives only {len(tokenizer)} pieces, not the "
            f"{config.vocab_size} of tokenizer.vocab_size. Going on with {len(tokenizer)}."
        )
    return tokenizer
