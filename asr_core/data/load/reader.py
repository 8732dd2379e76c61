"""From a planned item to an example: audio, augmentation, features and tokens."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from lhotse.audio import AudioLoadingError, DurationMismatchError
from lhotse.augmentation import Speed
from lhotse.cut.data import DataCut
from torch import Tensor
from torch.nn import functional as F

from asr_core import audio
from asr_core.audio import Samples, Unreadable
from asr_core.data.cuts import LOUDNESS
from asr_core.data.load.batch import Example
from asr_core.data.load.deferred import MARGIN, defer_features
from asr_core.data.load.plan import Item, Layout
from asr_core.data.load.windows import join_samples, make_noise, make_timeline
from asr_core.data.manifest import Manifest, UtteranceInfo
from asr_core.data.sources import to_lhotse, try_decode
from asr_core.features.augment import Augmentation
from asr_core.features.config import FeatureConfig
from asr_core.features.extractor import FeatureExtractor, build_extractor
from asr_core.seeds import derive_seed
from asr_core.system.randomness import seed_all
from asr_core.tokenizer import Tokenizer

_SAMPLED_FILES = 9
_SAMPLED_RATES = 100
_MAX_PROBED_BYTES = 1 << 30  # An archive may be far larger.
_FILE_ERRORS = (OSError, AudioLoadingError, DurationMismatchError)


@dataclass
class Reader:
    """The reader of one set, which gives the same example for an item in any process at any time.

    Args:
        manifest: The set.
        extractor: Computes the features.
        tokenizer: Encodes the texts. With None, examples have no tokens.
        augmentation: What is done to the items that have an epoch.
        seed: The run's seed, from which that of each utterance's augmentation is derived.
        retry_seconds: How long to wait for a file that gives an I/O error.
        defers_features: Return samples and `DeferredFeatures`, and leave the rest to a `FrontEnd`.
            Stored features are still read as usual.
    """

    manifest: Manifest
    extractor: FeatureExtractor
    tokenizer: Tokenizer | None
    augmentation: Augmentation
    seed: int
    retry_seconds: float
    defers_features: bool = False

    def __post_init__(self) -> None:
        if self.manifest.info.get("ffmpeg"):
            audio.load_ffmpeg()
        self._timed_out_rows: set[int] = set()  # These are not waited for again.

    def load_resampler(self) -> None:
        """Import the resampler if the audio may need its filters. Under a cap that can hang."""
        rate = self.extractor.config.sampling_rate
        cuts = [self.manifest.entry(row) for row in self._sample_rows(_SAMPLED_RATES)]
        rates = {cut["recording"]["sampling_rate"] for cut in cuts if "recording" in cut}
        is_normalized = any(LOUDNESS in cut.get("custom", ()) for cut in cuts)
        if rates - {rate} or is_normalized or self.augmentation.waveform:  # Noise has any rate.
            audio.resample(np.zeros(100, np.float32), 2 * rate, rate)

    def read(self, item: Item, heartbeat: Callable[[], None]) -> Example | Unreadable:
        """Read `item`, retrying after I/O errors. `heartbeat` is called while waiting."""
        if item.layout is not None:
            return self._read_window(item, item.layout, heartbeat)
        cut = to_lhotse(self.manifest.entry(item.row))
        repeat = [item.repeat] if item.repeat else []  # The first has the seed it has unweighted.
        seed = derive_seed(self.seed, str(item.epoch), cut.id, *repeat)
        deadline = time.monotonic()
        if item.row not in self._timed_out_rows:
            deadline += self.retry_seconds
        load = self._load_audio if cut.has_recording else self._load_stored_features
        problem = None
        pause = 0.1
        has_decoded_again = False
        while True:
            with _deterministic(seed):
                features = load(cut, item)
                if not isinstance(features, Unreadable):
                    self._timed_out_rows.discard(item.row)
                    return self._make_example(cut, item, features, problem)
            path = self.manifest.audio_path(item.row)
            io_error = _probe_file(path)
            problem = f"{path}: {io_error or features.reason}"
            seconds_left = deadline - time.monotonic()
            if io_error is None:  # The bytes are there: the error has passed, or they are damaged.
                if has_decoded_again:
                    return Unreadable(problem)
                has_decoded_again = True
            elif seconds_left > 0:
                time.sleep(min(pause, seconds_left))
                pause = min(2 * pause, 1.0)
                heartbeat()
            else:
                is_storage_gone = self._storage_is_gone()
                # The file is probed once more, as the storage may have come back meanwhile.
                if is_storage_gone or _probe_file(path):
                    self._timed_out_rows.add(item.row)
                    return Unreadable(problem, is_storage_gone)

    def _read_window(
        self, window: Item, layout: Layout, heartbeat: Callable[[], None]
    ) -> Example | Unreadable:
        assert self.tokenizer is not None
        placed = []
        for part in filter(None, (*layout.parts, layout.cut_off)):
            example = self._sample_reader.read(part.item, heartbeat)
            if isinstance(example, Unreadable):
                return example
            placed.append((part, example))
        examples = [example for _, example in placed[: len(layout.parts)]]
        name = "+".join(x.id for x in examples) or f"noise beside {self.manifest.id(window.row)}"
        rate = self.extractor.config.sampling_rate
        count = round(window.seconds * rate)
        with _deterministic(derive_seed(self.seed, str(window.epoch), name, window.repeat)):
            samples = join_samples(placed, count, rate) if placed else make_noise(count, rate)
            features = self._augment_features(self.extractor(samples), window)
        text = " ".join(x.info.text for x in examples if x.info.text)
        return Example(
            name,
            features,
            [token for x in examples for token in x.tokens],
            next((x.recovered_from for _, x in placed if x.recovered_from), None),
            window.seconds,
            self.manifest.about(window.row)._replace(text=text),
            timeline=make_timeline(window, placed, self.manifest, self.tokenizer),
        )

    @cached_property
    def _sample_reader(self) -> "Reader":
        """The reader of a window's parts, whose examples hold their augmented samples."""
        config = FeatureConfig(self.extractor.config.sampling_rate, kind="waveform")
        reader = replace(self, extractor=build_extractor(config))
        reader._timed_out_rows = self._timed_out_rows
        return reader

    def _make_example(
        self, cut: DataCut, item: Item, features: Tensor, recovered_from: str | None
    ) -> Example:
        supervision = cut.supervisions[0]
        text = supervision.text
        tokens = self.tokenizer.encode(text) if self.tokenizer else []
        columns = supervision.custom or {}
        info = UtteranceInfo(text, supervision.speaker, supervision.language, columns)
        example = Example(cut.id, features.numpy(), tokens, recovered_from, item.seconds, info)
        if self.defers_features and cut.has_recording:
            deferred = defer_features(len(features), item, self.extractor, self.augmentation)
            return replace(example, features=np.pad(example.features, MARGIN), deferred=deferred)
        return replace(example, features=self._augment_features(features, item))

    def _load_audio(self, cut: DataCut, item: Item) -> Tensor | Unreadable:
        """Return the features of the augmented waveform, or with `defers_features` its samples."""
        rate = self.extractor.config.sampling_rate
        channels = try_decode(cut.load_audio)
        if isinstance(channels, Unreadable):
            return channels
        samples = audio.resample(audio.to_mono(channels), cut.sampling_rate, rate)
        if self.manifest.crop_seconds:
            count = round(self.manifest.crop_seconds * rate)
            samples = _crop(samples, count, at_random=item.epoch is not None)
        if self.defers_features:
            return torch.from_numpy(samples)
        if item.speed != 1:
            samples = Speed(item.speed)(samples[None], rate)[0]
        if item.epoch is not None and self.augmentation.waveform:
            try:
                samples = self.augmentation.waveform(samples, rate)
            except _FILE_ERRORS as error:
                if not audio.is_file_error(error):
                    raise
                return Unreadable("its noise cannot be read: " + str(error).partition("\n")[0])
        return self.extractor(samples)

    def _load_stored_features(self, cut: DataCut, item: Item) -> Tensor | Unreadable:
        mismatch = self.extractor.stored_mismatch(cut.features)
        if mismatch:
            return Unreadable(mismatch)
        stored = try_decode(cut.load_features)
        if isinstance(stored, Unreadable):
            return stored
        features = torch.tensor(stored, dtype=torch.float32)
        if item.speed != 1:  # Without the audio, a speed can only stretch the features in time.
            frames = max(1, round(len(features) / item.speed))
            features = F.interpolate(features.T[None], frames, mode="linear")[0].T
        return self.extractor.normalize(features)

    def _augment_features(self, features: Tensor, item: Item) -> Samples:
        """Return the example's final features, which are augmented if the item has an epoch."""
        if item.epoch is not None and self.augmentation.features and self.extractor.is_spectral:
            features = self.augmentation.features(features)
        return features.contiguous().numpy()

    def _sample_rows(self, max_rows: int) -> set[int]:
        return set(np.linspace(0, len(self.manifest) - 1, max_rows, dtype=int).tolist())

    def _storage_is_gone(self) -> bool:
        rows = self._sample_rows(_SAMPLED_FILES)
        unreadable = [row for row in rows if _probe_file(self.manifest.audio_path(row))]
        return 2 * len(unreadable) > len(rows)


def _crop(samples: Samples, count: int, *, at_random: bool) -> Samples:
    spare = max(0, len(samples) - count)
    start = int(torch.randint(spare + 1, ())) if at_random else spare // 2
    return samples[start : start + count]


def _probe_file(path: Path) -> str | None:
    """Read the file's bytes, and return the I/O error that this gives, if any."""
    try:
        with path.open("rb") as file:
            while file.read(1 << 18) and file.tell() < _MAX_PROBED_BYTES:
                pass
    except OSError as error:
        return error.strerror or str(error)
    return None


@contextmanager
def _deterministic(seed: int) -> Iterator[None]:
    """Seed all generators, and use one thread as a worker does, so that even rounding is equal."""
    seed_all(seed, torch.device("cpu"))
    threads = torch.get_num_threads()
    if threads > 1:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if threads > 1:
            torch.set_num_threads(threads)
