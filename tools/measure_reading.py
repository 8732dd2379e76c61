"""Time the segments of a long compressed recording, and the indexing of Shar.

python tools/measure_reading.py --speech A_LONG_RECORDING.flac
"""

import argparse
import logging
import random
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import av
import lhotse
import numpy as np
import soundfile
from lhotse.shar import SharWriter

from asr_core import audio
from asr_core.corpora import ReadOptions, read_corpus
from asr_core.data import DataConfig, Manifest, prepare_set
from asr_core.system.tables import format_table
from asr_core.tokenizer import TextConfig

SEGMENTS, CUTS_IN_A_SHARD = 1000, 100
CODECS = {"mp3": "libmp3lame", "m4a": "aac", "webm": "libopus"}


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    started = time.perf_counter()
    result = work()
    return time.perf_counter() - started, result


def prepared(manifest: Path, folder: Path) -> Manifest:
    listing = read_corpus([manifest], TextConfig(), ReadOptions())
    return prepare_set(DataConfig(prepared_dir=str(folder / "prepared")), "all", listing)


def write_long(path: Path, speech: np.ndarray, rate: int, channels: int, hours: float) -> None:
    layout = ("mono", "stereo")[channels - 1]
    options = {"live": "1"} if path.suffix == ".webm" else {}  # no index, as from a browser
    with av.open(str(path), "w", container_options=options) as output:
        stream: Any = output.add_stream(CODECS[path.suffix[1:]], rate, layout=layout)
        stream.bit_rate = 2000 * channels * (rate // 1000)
        for start in range(0, round(hours * 3600) * 16_000, 16_000):
            second = speech.take(range(start, start + 16_000), mode="wrap")
            frame = av.AudioFrame.from_ndarray(second[None], "fltp", "mono")
            frame.rate, frame.pts = 16_000, start
            output.mux(stream.encode(frame))
        output.mux(stream.encode(None))


def measure_segments(path: Path, hours: float) -> list[str]:
    """The segments cover all of the recording, and are read in a random order."""
    size = hours * 3600 / SEGMENTS
    rows = "".join(f"{path.name},{n * size:.2f},{size:.2f},A\n" for n in range(SEGMENTS))
    (table := path.with_suffix(".csv")).write_text("path,start,duration,text\n" + rows)
    preparing, manifest = timed(lambda: prepared(table, path.parent))
    order = random.Random(0).sample(range(SEGMENTS), SEGMENTS)
    reading, _ = timed(lambda: sum(manifest.cut(row).load_audio().size for row in order))

    def with_pyav() -> int:
        with av.open(str(path)) as file:
            return sum(frame.to_ndarray().size for frame in file.decode(audio=0))

    def with_libsndfile() -> int:
        return soundfile.read(path, dtype="float32")[0].size

    decoders = [with_pyav, with_libsndfile] if path.suffix == ".mp3" else [with_pyav]
    once = [f"{(x := timed(each)[0]):.1f} s ({reading / x:.2f})" for each in decoders]
    return [f"{preparing:.1f} s", f"{reading:.1f} s", *once, ""][:4]


def measure_shards(folder: Path, speech: np.ndarray, shards: int) -> tuple[float, float]:
    """The best of three times: for the index alone, and for all of preparation."""
    soundfile.write(folder / "clip.flac", speech[:16_000], 16_000)
    cut = lhotse.Recording.from_file(folder / "clip.flac").to_cut()
    (shar := folder / f"shar-{shards}").mkdir()
    with SharWriter(shar, {"recording": "flac"}, CUTS_IN_A_SHARD) as writer:
        for name in map(str, range(shards * CUTS_IN_A_SHARD)):
            cut.id, cut.supervisions = name, [lhotse.SupervisionSegment(name, name, 0, 1, text="A")]
            writer.write(cut)
    listing = read_corpus([shar], TextConfig(), ReadOptions())
    indexing = min(timed(partial(list, listing))[0] for _ in range(3))
    return indexing, min(timed(partial(prepared, shar, shar / n))[0] for n in "abc")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--speech", type=Path, required=True, help="is repeated as needed")
    parser.add_argument("--hours", type=float, default=2.0, help="0 for Shar alone")
    parser.add_argument("--dir", type=Path, help="keeps the long recordings for another run")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    samples, rate = soundfile.read(arguments.speech, dtype="float32")
    speech, rows = audio.resample(audio.mono(samples.T), rate, 16_000), []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        kinds = ("mp3", 16_000, 1), ("mp3", 44_100, 2), ("m4a", 16_000, 1), ("webm", 48_000, 1)
        for suffix, rate, channels in kinds if arguments.hours else ():
            made = (arguments.dir or folder) / f"made-{arguments.hours}-{rate}.{suffix}"
            if not made.exists():
                write_long(made, speech, rate, channels, arguments.hours)
            (path := folder / f"{rate}.{suffix}").symlink_to(made.absolute())
            rows.append([suffix, rate, channels, *measure_segments(path, arguments.hours)])
        header = ["format", "rate", "channels", "preparing", f"{SEGMENTS} segments"]
        print(format_table([*header, "once with PyAV (ratio)", "once with libsndfile"], rows))
        few, many = (measure_shards(folder, speech, shards) for shards in (20, 200))
        for name, a, b in zip(("index", "prepare"), few, many, strict=True):
            print(f"To {name} Shar: 20 shards {a:.2f} s, 200 shards {b:.2f} s, {b / a:.1f} times")


if __name__ == "__main__":
    main()
