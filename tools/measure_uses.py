"""Measure transcription, hours of audio, hotwords, ONNX or the audit, with a model of AN4."""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pysubs2
import sherpa_onnx
import soundfile

from asr_core.data import Utterance
from asr_core.inference import Recognizer, Transcript, export_model

from an4_joined import PAUSES, RATE, Spoken, auc, counterparts, join, shuffled, wer
from an4_tables import read_set

_SLACK_SECONDS = 0.25  # by which a line may reach into the pauses beside its utterance
_RARE = 20  # so often at most the training set has a rare word


@dataclass
class Bench:
    model: Path
    corpus: Path
    utterances: list[Utterance]
    folder: Path

    @property
    def texts(self) -> list[str]:
        return [each.text for each in self.utterances]

    def singly(self, **options: Any) -> list[str]:
        found = Recognizer(self.model, **options).recognize_all(x.audio for x in self.utterances)
        return [each.text if isinstance(each, Transcript) else "" for each in found]


def transcription(bench: Bench) -> None:
    recognizer, audio = Recognizer(bench.model), bench.folder / "joined.wav"
    print(f"singly: WER {wer(bench.texts, bench.singly()):.2f} %")
    for name, noise in PAUSES.items():
        spoken = join(iter(bench.utterances), audio, noise)
        found = recognizer.recognize(audio)
        said = [(word, each) for each in spoken for word in each.text.split()]
        places = counterparts([word for word, _ in said], [word.text for word in found.words])
        inside, confidences = 0, {True: list[float](), False: list[float]()}
        for word, place in zip(found.words, places, strict=True):
            owners = spoken if place is None else [said[place][1]]  # an inserted one has none
            inside += any(x.start <= word.start and word.end <= x.end for x in owners)
            confidences[place is not None and said[place][0] == word.text].append(word.confidence)
        for kind in ("srt", "vtt"):
            cues = pysubs2.SSAFile.from_string(found.format(kind), kind)
            assert " ".join(cue.plaintext for cue in cues).split() == found.text.split()
        print(
            f"joined by {name}: WER {wer([' '.join(bench.texts)], [found.text]):.2f} %; "
            f"{inside} of {len(found.words)} words in their utterance; "
            f"AUC {auc(*confidences.values()):.3f}; {len(cues)} cues read back"
        )


def is_in_place(start: float | None, end: float | None, spoken: Spoken) -> bool:
    if start is None or end is None:
        return False
    return spoken.start - _SLACK_SECONDS <= start and end <= spoken.end + _SLACK_SECONDS


def peak_megabytes(process: subprocess.Popen[bytes]) -> float:
    """Not by `wait4`, whose figure starts from that of this process."""
    peak = 0
    while process.poll() is None:
        status = Path(f"/proc/{process.pid}/status").read_text()
        peak = max([peak, *map(int, re.findall(r"VmHWM:\s*(\d+)", status))])
        time.sleep(0.02)
    assert process.returncode == 0
    return peak * 1024 / 1e6


def run_command(*arguments: str | Path, output: Path) -> str:
    """Run `asr` with these arguments, and describe the time and the memory that it took."""
    command = [sys.executable, "-m", "asr_core.cli", *map(str, arguments)]
    with output.open("w") as file:
        started = time.monotonic()
        peak = peak_megabytes(subprocess.Popen(command, stdout=file))
    return f"{time.monotonic() - started:.1f} s, {peak:.0f} MB"


def hours(bench: Bench) -> None:
    """Transcribe and align a short and a long recording, to show how time and memory grow."""
    audio = bench.folder / "long.flac"
    text = bench.folder / "long.txt"
    result = bench.folder / "long.json"
    for minutes in (18, 180):
        spoken = join(
            shuffled(bench.utterances), audio, PAUSES["faint noise"], seconds=60 * minutes
        )
        text.write_text("".join(f"{each.text}\n" for each in spoken))
        cost = run_command("transcribe", bench.model, audio, "--format=json", output=result)
        rate = wer([" ".join(x.text for x in spoken)], [json.loads(result.read_text())["text"]])
        print(f"{minutes} minutes, transcribe: {cost}; WER {rate:.2f} %")
        cost = run_command("align", bench.model, audio, text, output=result)
        lines = zip(json.loads(result.read_text())["segments"], spoken, strict=True)
        placed = sum(is_in_place(line["start"], line["end"], each) for line, each in lines)
        print(f"{minutes} minutes, align: {cost}; {placed} of {len(spoken)} lines in place")


def hotwords(bench: Bench) -> None:
    """The hotwords come from the training text, so most of them are not spoken."""
    counts = Counter(word for x in read_set(bench.corpus, "train") for word in x.text.split())
    rare = {word for word, count in counts.items() if count <= _RARE}
    for weight in (0, 0.5, 1, 2):
        heard = bench.singly(hotwords=rare, hotword_weight=weight)
        right, said, made = Counter[bool](), Counter[bool](), 0
        for ours, theirs in zip(map(str.split, heard), map(str.split, bench.texts), strict=True):
            pairs = zip(ours, counterparts(theirs, ours), strict=True)
            right.update(word in rare for word, n in pairs if n is not None and theirs[n] == word)
            said.update(word in rare for word in theirs)
            made += sum(word in rare for word in ours)
        print(
            f"{len(rare)} hotwords at {weight}: {right[True]} of {said[True]} found, and "
            f"{made - right[True]} false; {right[False]} of {said[False]} other words right; WER "
            f"{wer(bench.texts, heard):.2f} %"
        )


def onnx(bench: Bench) -> None:
    """The real-time factor is on one thread, from samples to text, and the best of three passes."""
    print(export_model(bench.model, folder := bench.folder / "onnx", format="onnx", int8=True))
    print(f"torch: WER {wer(bench.texts, ours := bench.singly()):.2f} %")
    sounds = [soundfile.read(each.audio, dtype="float32")[0] for each in bench.utterances]
    load, tokens = sherpa_onnx.OfflineRecognizer, str(folder / "tokens.txt")
    names = [
        x for x in ("model", "encoder", "decoder", "joiner") if (folder / f"{x}.onnx").exists()
    ]
    for suffix in (".onnx", ".int8.onnx"):
        paths, times = [folder / f"{name}{suffix}" for name in names], []
        build = load.from_transducer if names[1:] else load.from_zipformer_ctc
        theirs = build(*map(str, paths), tokens, num_threads=1)
        for _ in range(3):
            started, heard = time.perf_counter(), []
            for sound in sounds:
                (stream := theirs.create_stream()).accept_waveform(RATE, sound)
                theirs.decode_stream(stream)
                heard.append(" ".join(stream.result.text.split()))
            times.append(time.perf_counter() - started)
        print(
            f"{suffix}, {sum(path.stat().st_size for path in paths) / 1e6:.1f} MB: "
            f"WER {wer(bench.texts, heard):.2f} %, "
            f"{sum(map(str.__eq__, heard, ours))} of {len(ours)} utterances as torch's; real-time "
            f"factor {min(times) * RATE / sum(map(len, sounds)):.4f}"
        )


def audit(bench: Bench) -> None:
    """The corpus is one that `an4_swapped.py` has written."""
    swapped = set((bench.corpus / "swapped.txt").read_text().split())
    findings = Recognizer(bench.model).audit(bench.corpus / "train.csv")
    ranks = [rank for rank, each in enumerate(findings, 1) if each.id in swapped]
    print(
        f"{sum(10 * rank <= len(findings) for rank in ranks)} of {len(swapped)} swapped ones are "
        f"in the top tenth of {len(findings)}; the last are at {ranks[-5:]}"
    )
    for limit in (2, 0.5, 0.1, 0.02):
        above = Counter(each.id in swapped for each in findings if (each.misfit or 0) > limit)
        print(f"above {limit}: {above[True]} swapped ones, and {above[False]} others")


def main() -> None:
    parts = {x.__name__: x for x in (transcription, hours, hotwords, onnx, audit)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("corpus", type=Path, help="the folder with etc/ and wav/")
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--set", choices=("dev", "test"), default="dev")
    arguments = parser.parse_args()
    utterances = read_set(arguments.corpus, arguments.set)
    for part in arguments.parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[part](Bench(arguments.model, arguments.corpus, utterances, Path(folder)))


if __name__ == "__main__":
    main()
