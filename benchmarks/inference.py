"""Transcription, hotwords, streaming, ONNX and the audit, with a model that was trained on AN4."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pysubs2
import sherpa_onnx
import soundfile
import torch

from asr_core.audio import Samples
from asr_core.data import Utterance
from asr_core.features.config import FRAMES_PER_SECOND
from asr_core.inference import Recognizer, Transcript, Word, export_model
from asr_core.layers.streaming import get_chunking
from asr_core.models.loading import load_model
from benchmarks.mixing import join
from benchmarks.shared import auc, mark_correct, match_words, read_an4, wait_for_peak_bytes, wer
from benchmarks.synthetic import RATE

_GAP_NOISE = {"silence": 0.0, "faint noise": 1e-4, "noise": 2e-3}  # standard deviations
_SLACK_SECONDS = 0.25  # A line may reach so far into the gaps beside its utterance.
_MAX_RARE_COUNT = 20  # A word is rare if the training set has it at most so often.
_TAIL_SECONDS = 0.07  # sherpa-onnx needs a chunk, the lookahead and this to reach the last frame.


@dataclass
class Setup:
    """The model and the data that all parts use. `folder` is for scratch files."""

    model: Path
    corpus: Path
    utterances: list[Utterance]
    chunk_ms: int
    folder: Path

    @property
    def texts(self) -> list[str]:
        """The reference transcripts."""
        return [each.text for each in self.utterances]

    def read_audio(self) -> list[Samples]:
        """Return the samples of each utterance."""
        return [soundfile.read(each.audio, dtype="float32")[0] for each in self.utterances]

    def transcribe(self, **options: Any) -> list[str]:
        """Transcribe each utterance by itself, with these `options` of `Recognizer`."""
        results = Recognizer(self.model, **options).recognize_all(x.audio for x in self.utterances)
        return [each.text if isinstance(each, Transcript) else "" for each in results]


def _transcription(setup: Setup) -> None:
    """Measure the WER, word times and confidences of the utterances as one recording."""
    recognizer = Recognizer(setup.model)
    audio = setup.folder / "joined.wav"
    print(f"singly: WER {wer(setup.texts, setup.transcribe()):.2f} %")
    reference = " ".join(setup.texts)
    for name, noise in _GAP_NOISE.items():
        segments = join(setup.utterances, audio, noise)
        word_segments = [segment for segment in segments for _ in segment.text.split()]
        result = recognizer.recognize(audio)
        words = [word.text for word in result.words]
        inside = 0
        for word, index in zip(result.words, match_words(reference.split(), words), strict=True):
            allowed = segments if index is None else [word_segments[index]]
            if any(x.start <= word.start and word.end <= x.end for x in allowed):
                inside += 1
        for kind in ("srt", "vtt"):
            cues = pysubs2.SSAFile.from_string(result.format(kind), kind)
            assert " ".join(cue.plaintext for cue in cues).split() == result.text.split()
        area = auc([x.confidence for x in result.words], mark_correct(reference.split(), words))
        print(
            f"joined by {name}: WER {wer([reference], [result.text]):.2f} %; "
            f"{inside} of {len(words)} words in their utterance; "
            f"AUC {area:.3f}; {len(cues)} cues read back"
        )


def _hours(setup: Setup) -> None:
    """Transcribe and align a short and a long recording, to show how time and memory grow."""
    audio = setup.folder / "long.flac"
    text = setup.folder / "long.txt"
    output = setup.folder / "long.json"

    def shuffle_forever() -> Iterator[Utterance]:
        random = np.random.default_rng(0)
        while True:
            yield from (setup.utterances[n] for n in random.permutation(len(setup.utterances)))

    def run_asr(*arguments: str | Path) -> tuple[str, Any]:
        command = [sys.executable, "-m", "asr_core.cli", *arguments]
        with output.open("w") as file:
            started = time.monotonic()
            peak = wait_for_peak_bytes(subprocess.Popen(command, stdout=file), output)
        cost = f"{time.monotonic() - started:.1f} s, {peak / 1e6:.0f} MB"
        return cost, json.loads(output.read_text())

    for minutes in (18, 180):
        segments = join(shuffle_forever(), audio, _GAP_NOISE["faint noise"], 60 * minutes)
        text.write_text("".join(f"{each.text}\n" for each in segments))
        cost, result = run_asr("transcribe", setup.model, audio, "--format=json")
        rate = wer([" ".join(x.text for x in segments)], [result["text"]])
        print(f"{minutes} minutes, transcribe: {cost}; WER {rate:.2f} %")
        cost, result = run_asr("align", setup.model, audio, text)
        placed = 0
        for line, truth in zip(result["segments"], segments, strict=True):
            if line["start"] is None:
                continue
            if max(truth.start - line["start"], line["end"] - truth.end) <= _SLACK_SECONDS:
                placed += 1
        print(f"{minutes} minutes, align: {cost}; {placed} of {len(segments)} lines in place")


def _hotwords(setup: Setup) -> None:
    """Boost the rare words of the training text, most of which are not spoken."""
    counts = Counter(word for x in read_an4(setup.corpus, "train") for word in x.text.split())
    rare = {word for word, count in counts.items() if count <= _MAX_RARE_COUNT}
    # This counter and those below are by whether a word is rare.
    spoken = Counter(word in rare for word in " ".join(setup.texts).split())
    for weight in (0, 0.5, 1, 2):
        hypotheses = setup.transcribe(hotwords=rare, hotword_weight=weight)
        right = Counter[bool]()
        wrong = Counter[bool]()
        for reference, hypothesis in zip(setup.texts, hypotheses, strict=True):
            words = hypothesis.split()
            for word, correct in zip(words, mark_correct(reference.split(), words), strict=True):
                counter = right if correct else wrong
                counter[word in rare] += 1
        print(
            f"{len(rare)} hotwords at {weight}: {right[True]} of {spoken[True]} found, and "
            f"{wrong[True]} false; {right[False]} of {spoken[False]} other words right; WER "
            f"{wer(setup.texts, hypotheses):.2f} %"
        )


def _audit(setup: Setup) -> None:
    """Rank the wrong transcripts of a corpus that `benchmarks.an4 swap` has written."""
    swapped = set((setup.corpus / "swapped.txt").read_text().split())
    findings = Recognizer(setup.model).audit(setup.corpus / "train.csv")
    ranks = [rank for rank, each in enumerate(findings, 1) if each.id in swapped]
    print(
        f"{sum(10 * rank <= len(findings) for rank in ranks)} of {len(swapped)} swapped ones are "
        f"in the top tenth of {len(findings)}; the last are at {ranks[-5:]}"
    )
    for limit in (2, 0.5, 0.1, 0.02):
        above = Counter(each.id in swapped for each in findings if (each.misfit or 0) > limit)
        print(f"above {limit}: {above[True]} swapped ones, and {above[False]} others")


def _stream_words(recognizer: Recognizer, pieces: list[Samples]) -> list[Word]:
    stream = recognizer.stream(RATE)
    words = [word for piece in pieces for word in stream.feed(piece).settled]
    return [*words, *stream.finish().settled]


def _stream_text(recognizer: Recognizer, samples: Samples) -> str:
    return " ".join(word.text for word in _stream_words(recognizer, [samples]))


def _streaming(setup: Setup) -> None:
    """Compare streams, in pieces from one sample to a second, with the masked offline pass."""
    recognizer = Recognizer(setup.model, chunk_ms=setup.chunk_ms)
    random = np.random.default_rng(0)
    num_equal = 0
    confidences = []
    is_correct = []
    for samples, reference in zip(setup.read_audio(), setup.texts, strict=True):
        ends = np.cumsum(RATE ** random.random(len(samples) // 100)).astype(int)
        words = _stream_words(recognizer, np.split(samples, ends[ends < len(samples)]))
        hypothesis = [word.text for word in words]
        if hypothesis == recognizer.transcribe(samples, RATE).split():
            num_equal += 1
        confidences += [word.confidence for word in words]
        is_correct += mark_correct(reference.split(), hypothesis)
    print(
        f"{setup.chunk_ms} ms, in random pieces: {num_equal} of {len(setup.texts)} utterances have "
        f"the masked pass's words; AUC {auc(confidences, is_correct):.3f}"
    )


def _streaming_hour(setup: Setup) -> None:
    """Measure the memory and speed of one stream of an hour, with a beam, in pieces of 0.1 s."""
    recognizer = Recognizer(setup.model, chunk_ms=setup.chunk_ms, method="modified_beam", beam=4)
    stream = recognizer.stream(RATE)
    samples = np.concatenate(setup.read_audio())
    piece = RATE // 10
    sizes = []
    started = time.process_time()
    for number in range(36_000):
        start = number % (len(samples) // piece) * piece
        stream.feed(samples[start : start + piece])
        if (number + 1) % 6000 == 0:
            sizes.append(f"{psutil.Process().memory_info().rss / 1e6:.1f}")
    factor = (time.process_time() - started) / stream.seconds
    print(f"MB by ten minutes: {', '.join(sizes)}; real-time factor {factor:.3f}")


def _onnx(setup: Setup) -> None:
    """Compare an offline export in sherpa-onnx with the model in torch."""
    print(export_model(setup.model, setup.folder, format="onnx", int8=True))
    expected = setup.transcribe()
    print(f"torch: WER {wer(setup.texts, expected):.2f} %")
    _compare_with_sherpa(setup, setup.read_audio(), expected, is_online=False)


def _streaming_onnx(setup: Setup) -> None:
    """Compare a streaming export in sherpa-onnx with the model in torch.

    sherpa-onnx drops an unfinished chunk, so both sides get silence after the end.
    """
    export_model(setup.model, setup.folder, format="onnx", int8=True, chunk_ms=setup.chunk_ms)
    recognizer = Recognizer(setup.model, chunk_ms=setup.chunk_ms)
    lookahead = get_chunking(load_model(setup.model)).lookahead / FRAMES_PER_SECOND
    tail = round(RATE * (setup.chunk_ms / 1000 + lookahead + _TAIL_SECONDS))
    padded = [np.pad(samples, (0, tail)) for samples in setup.read_audio()]
    expected = [_stream_text(recognizer, samples) for samples in padded]
    print(f"torch, {setup.chunk_ms} ms: WER {wer(setup.texts, expected):.2f} %")
    _compare_with_sherpa(setup, padded, expected, is_online=True)


def _compare_with_sherpa(
    setup: Setup, audio: list[Samples], expected: list[str], *, is_online: bool
) -> None:
    """Decode with the export in `setup.folder`, on one thread, and time the best of three."""
    kind = sherpa_onnx.OnlineRecognizer if is_online else sherpa_onnx.OfflineRecognizer
    for suffix in (".onnx", ".int8.onnx"):
        paths = [setup.folder / f"{name}{suffix}" for name in ("encoder", "decoder", "joiner")]
        if paths[0].exists():
            files = {path.name.removesuffix(suffix): str(path) for path in paths}
            build = kind.from_transducer
        else:
            paths = [setup.folder / f"model{suffix}"]
            files = {"model": str(paths[0])}
            build = kind.from_zipformer_ctc
        recognizer = build(tokens=str(setup.folder / "tokens.txt"), num_threads=1, **files)
        times = []
        for _ in range(3):
            started = time.perf_counter()
            hypotheses = [_decode_with_sherpa(recognizer, each, is_online) for each in audio]
            times.append(time.perf_counter() - started)
        num_equal = sum(a == b for a, b in zip(hypotheses, expected, strict=True))
        print(
            f"{suffix}, {sum(path.stat().st_size for path in paths) / 1e6:.1f} MB: "
            f"WER {wer(setup.texts, hypotheses):.2f} %, {num_equal} of {len(expected)} utterances "
            f"as torch's; real-time factor {min(times) * RATE / sum(map(len, audio)):.4f}"
        )


def _decode_with_sherpa(recognizer: Any, samples: Samples, is_online: bool) -> str:
    stream = recognizer.create_stream()
    stream.accept_waveform(RATE, samples)
    if not is_online:
        recognizer.decode_stream(stream)
        return " ".join(stream.result.text.split())
    stream.input_finished()
    while recognizer.is_ready(stream):
        recognizer.decode_stream(stream)
    return " ".join(recognizer.get_result(stream).split())


_PARTS = {
    "transcription": _transcription,
    "hours": _hours,
    "hotwords": _hotwords,
    "audit": _audit,
    "onnx": _onnx,
    "streaming": _streaming,
    "streaming-hour": _streaming_hour,
    "streaming-onnx": _streaming_onnx,
}


def main() -> None:
    """Run the parts that the command line names."""
    parser = argparse.ArgumentParser("python -m benchmarks.inference", description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("corpus", type=Path, help="the folder with etc/ and wav/")
    parser.add_argument("parts", nargs="+", choices=_PARTS)
    parser.add_argument("--set", choices=("dev", "test"), default="dev")
    parser.add_argument("--chunk-ms", type=int, default=320, help="for the streaming parts")
    args = parser.parse_args()
    utterances = read_an4(args.corpus, args.set)
    default_threads = torch.get_num_threads()
    for part in args.parts:
        torch.set_num_threads(1 if part.startswith("streaming") else default_threads)
        with tempfile.TemporaryDirectory() as folder:
            _PARTS[part](Setup(args.model, args.corpus, utterances, args.chunk_ms, Path(folder)))


if __name__ == "__main__":
    main()
