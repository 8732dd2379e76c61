"""Preparation: manifests and the tokenizer, locked and keyed by what they are made from."""

import hashlib
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from lhotse import AudioSource, MonoCut, Recording, SupervisionSegment
from tqdm import tqdm

from asr_core import files
from asr_core.data import manifest
from asr_core.data.audio import read_header
from asr_core.data.augment import Augmentation
from asr_core.data.config import DataConfig
from asr_core.data.manifest import Manifest
from asr_core.errors import Refused
from asr_core.tokenizer import Tokenizer, TokenizerConfig

log = logging.getLogger(__name__)
_READERS = 8
_CHUNK = 1024


@dataclass(frozen=True, slots=True)
class Utterance:
    """One audio file with its normalised transcript."""

    id: str
    audio: Path
    text: str
    speaker: str | None = None


@dataclass(frozen=True)
class TrainingData:
    train: Manifest
    dev: Manifest
    tokenizer: Tokenizer
    augmentation: Augmentation


def prepare_training(
    data: DataConfig,
    tokenizer: TokenizerConfig,
    *,
    train: Sequence[Utterance],
    dev: Sequence[Utterance],
    augmentation: Augmentation,
) -> TrainingData:
    """Prepare all that training needs, or find it prepared. The filters apply to `train` alone."""
    limits = (data.min_seconds, data.max_seconds)
    train_set = _prepare(data, "train", train, data.keeps, limits)
    return TrainingData(
        train=train_set,
        dev=prepare_set(data, "dev", dev),
        tokenizer=_prepare_tokenizer(Path(data.prepared_dir), train_set, tokenizer),
        augmentation=augmentation if data.augment else Augmentation(),
    )


def prepare_set(data: DataConfig, name: str, utterances: Sequence[Utterance]) -> Manifest:
    """Prepare a dev or test set, unfiltered. Unreadable files will count as errors."""
    return _prepare(data, name, utterances, lambda seconds: True, None)


def _prepare(
    data: DataConfig,
    name: str,
    utterances: Sequence[Utterance],
    keeps: Callable[[float], bool],
    settings: object,
) -> Manifest:
    _check_ids(name, utterances, data)
    key = hashlib.sha256(f"{manifest.VERSION} {settings}".encode())
    for each in utterances:
        key.update(f"{each.id}\t{each.audio.absolute()}\t{each.text}\t{each.speaker}\n".encode())
    files.make_folder(Path(data.prepared_dir), "data.prepared_dir")
    label = re.sub(r"[^\w.-]", "_", name)
    folder = Path(data.prepared_dir) / f"{label}-{key.hexdigest()[:16]}"
    with files.lock_beside(folder):
        if not _is_current(folder):
            with files.whole_folder(folder) as partial:
                _write(partial, name, utterances, keeps)
        prepared = Manifest(folder)
    filtered = f", {prepared.filtered} filtered by duration" if prepared.filtered else ""
    log.info(f"{name}: {len(prepared)} utterances, {prepared.hours:.2f} h{filtered}")
    for utterance, details in prepared.unreadable.items():
        log.warning(f"{name}: cannot read {utterance}: {details['reason']}")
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


def _is_current(folder: Path) -> bool:
    """Whether `folder` is whole, and none of the files that it left out has been repaired."""
    try:
        unreadable = Manifest(folder).unreadable
    except (OSError, ValueError, KeyError, EOFError):
        return False
    return all(
        isinstance(_read_header(Utterance(name, Path(details["audio"]), "")), str)
        for name, details in unreadable.items()
    )


def _write(
    folder: Path, name: str, utterances: Sequence[Utterance], keeps: Callable[[float], bool]
) -> None:
    unreadable: dict[str, dict[str, str]] = {}
    filtered = 0

    def kept_cuts() -> Iterator[MonoCut]:
        nonlocal filtered
        cuts = tqdm(_read_headers(utterances), name, len(utterances), leave=False, disable=None)
        for utterance, cut in zip(utterances, cuts, strict=True):
            if isinstance(cut, str):
                audio = str(utterance.audio.absolute())
                unreadable[utterance.id] = {"audio": audio, "text": utterance.text, "reason": cut}
            elif keeps(cut.duration):
                yield cut
            else:
                filtered += 1

    fingerprint = manifest.write_manifest(folder, kept_cuts())
    if filtered + len(unreadable) == len(utterances):
        example = next((f" ({each['reason']})" for each in unreadable.values()), "")
        raise Refused(
            f"The {name} set is empty: of {len(utterances)} utterances {filtered} are outside "
            f"data.min_seconds and data.max_seconds, and {len(unreadable)} are unreadable"
            f"{example}. Widen the limits, or restore the audio."
        )
    info = {"fingerprint": fingerprint, "filtered": filtered, "unreadable": unreadable}
    files.write_json(folder / "info.json", {"version": manifest.VERSION, **info})


def _read_headers(utterances: Sequence[Utterance]) -> Iterator[MonoCut | str]:
    with ThreadPoolExecutor(_READERS) as pool:
        for start in range(0, len(utterances), _CHUNK):
            yield from pool.map(_read_header, utterances[start : start + _CHUNK])


def _read_header(utterance: Utterance) -> MonoCut | str:
    """The utterance's cut, on its first channel; or why there is none."""
    path, name = utterance.audio.absolute(), utterance.id
    if isinstance(header := read_header(path), str):
        return header
    frames, rate, channels = header.frames, header.rate, list(range(header.channels))
    seconds = frames / rate
    recording = Recording(name, [AudioSource("file", channels, str(path))], rate, frames, seconds)
    text = SupervisionSegment(name, name, 0, seconds, 0, utterance.text, speaker=utterance.speaker)
    return MonoCut(name, 0, seconds, 0, [text], recording=recording)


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
