"""Whisper: its speed and its WER beside `Seq2SeqTrainer`, and its exports in faster-whisper."""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch

from asr_core.audio import Samples
from asr_core.data import Utterance
from asr_core.data.load.windows import make_noise
from asr_core.drill.jobs import Job
from asr_core.inference import Recognizer, export_model
from asr_core.models import SearchContext
from asr_core.models.loading import find_model
from asr_core.models.whisper import network
from asr_core.models.whisper.features import find_floors
from asr_core.models.whisper.padding import find_sinks, sample_frames
from asr_core.system.resources import RECIPES
from asr_core.text import TextConfig
from asr_core.tokenizer import FIRST_PIECE
from benchmarks.shared import (
    BARE,
    RATE,
    Commands,
    match_words,
    read_an4,
    read_halves,
    wer,
    write_csv,
)

_FESTVOX_LINE = re.compile(r'\( (\S+) "(.*)" \)')
_HELD_OUT_EVERY = 12


def speed(args: argparse.Namespace) -> None:
    """Measure the seconds of speech that are trained in a second, by both trainers."""
    is_an4 = (args.corpus / "etc").is_dir()
    halves = [read_an4(args.corpus, "train")] if is_an4 else read_halves(args.corpus).values()
    utterances = [each for half in halves for each in half]
    _write_tables(args.dir, train=utterances, dev=utterances[:1])
    stock = _train_seq2seq(args, "seq2seq", "en", [f"--steps={args.stock_steps}"])["speed"]
    print(f"Seq2SeqTrainer: {stock:.2f} s of speech a second")
    lines = _train_ours(args, "ours", "en", []).metrics[1:]
    ours = sum(x["audio_seconds"] for x in lines) / sum(x["wall_seconds"] for x in lines)
    print(f"asr-core: {ours:.2f} s of speech a second, {ours / stock:.1f} times as many")


def russian(args: argparse.Namespace) -> None:
    """Train both on festvox-ru for the same CPU time, and score held-out sentences.

    Each is trained with each learning rate, side by side, and the best on a dev set is tested.
    Ours has no loader workers here, so its time includes reading the audio and making features.
    """
    utterances = []
    for line in (args.corpus / "etc/txt.done.data").read_text("utf-8").splitlines():
        if match := _FESTVOX_LINE.fullmatch(line.strip()):
            text = BARE.normalize(match[2].replace("+", "").replace("ё", "\u0435"))  # + is stress.
            utterances.append(Utterance(match[1], args.corpus / f"wav/{match[1]}.wav", text))
    test = utterances[::_HELD_OUT_EVERY]
    dev = utterances[1 :: 2 * _HELD_OUT_EVERY]
    held_out = {each.text for each in dev + test}
    _write_tables(args.dir, train=[x for x in utterances if x.text not in held_out], dev=dev[:1])

    def train_ours(lr: float) -> float:
        lines = _train_ours(
            args, f"ours-{lr}", "ru", ["data.num_workers=0", f"optim.lr={lr}"]
        ).metrics
        seconds = args.threads * sum(line["wall_seconds"] for line in lines)
        heard = sum(line["audio_seconds"] for line in lines)
        print(f"asr-core, lr {lr}: {heard:.0f} s of speech in {seconds:.0f} CPU seconds")
        return float(seconds)

    def train_theirs(lr: float) -> None:
        options = [f"--cpu-seconds={cpu_seconds}", f"--lr={lr}"]
        print(f"Seq2SeqTrainer, lr {lr}: {_train_seq2seq(args, f'seq2seq-{lr}', 'ru', options)}")

    def score(model: str | Path, sentences: list[Utterance]) -> float:
        found = _transcribe(Recognizer(model, language="ru"), [each.audio for each in sentences])
        references = [each.text for each in sentences]
        rate = wer(references, [text.replace("ё", "\u0435") for text in found])
        print(f"{model}: WER {rate:.1f} % of {len(' '.join(references).split())} words", flush=True)
        return rate

    with ThreadPoolExecutor() as pool:
        cpu_seconds = max(pool.map(train_ours, args.lrs))
        list(pool.map(train_theirs, args.lrs))
    print("On the dev set:")
    best = [
        min((args.dir / f"{name}-{lr}" for lr in args.lrs), key=lambda model: score(model, dev))
        for name in ("ours", "seq2seq")
    ]
    print("On the test set:")
    for model in (*best, args.model):
        score(model, test)


def deploy(args: argparse.Namespace) -> None:
    """Compare a run on AN4 with its export in faster-whisper, on clips, single and joined."""
    from faster_whisper import WhisperModel

    folder = args.dir / "faster-whisper"
    export_model(args.run, folder, format="faster-whisper")
    stock = WhisperModel(str(folder), device="cpu", cpu_threads=torch.get_num_threads())
    ours = Recognizer(args.run)

    def run_stock(samples: Samples) -> list[Any]:
        return list(stock.transcribe(samples, language="en")[0])

    def to_text(segments: list[Any]) -> str:
        return BARE.normalize(" ".join(segment.text for segment in segments))

    def read(names: list[str]) -> tuple[list[str], list[Samples]]:
        utterances = [each for name in names for each in read_an4(args.corpus, name)]
        texts = [str(BARE.normalize(each.text)) for each in utterances]
        return texts, [soundfile.read(each.audio, dtype="float32")[0] for each in utterances]

    if args.clips:
        texts, clips = read(args.clips)
        print(f"Clips, asr-core: WER {wer(texts, _transcribe(ours, clips)):.2f} %")
        found = [to_text(run_stock(clip)) for clip in clips]
        print(f"Clips, faster-whisper: WER {wer(texts, found):.2f} %", flush=True)
    texts, clips = read(args.joined)
    joined = np.concatenate(clips)
    reference = [" ".join(texts)]
    print(f"Joined, they last {len(joined) / RATE:.0f} s.")
    for name, seconds in (("in windows", None), ("by timestamps", 3600)):
        found = _transcribe(Recognizer(args.run, window_seconds=seconds), [joined])
        print(f"Joined, asr-core {name}: WER {wer(reference, found):.2f} %")
    segments = run_stock(joined)
    print(f"Joined, faster-whisper: WER {wer(reference, [to_text(segments)]):.2f} %")
    edges = np.cumsum([0, *map(len, clips)]) / RATE
    gaps = [max(min(abs(edges[:-1] - x.start)), min(abs(edges[1:] - x.end))) for x in segments]
    for limit in (1.0, 0.25):
        share = 100 * statistics.mean(float(gap <= limit) for gap in gaps)
        print(f"{share:.1f} % of {len(gaps)} segments have both ends within {limit} s of a clip's.")
    noises = _make_noises()
    invented = sum(bool(to_text(run_stock(noise))) for noise in noises)
    print(f"faster-whisper finds text in {invented} of {len(noises)} noises.")


def untrained(args: argparse.Namespace) -> None:
    """Compare a published model with transformers' greedy search, and its times with CTC's."""
    import transformers

    transformers.logging.set_verbosity_error()
    stock = transformers.WhisperForConditionalGeneration.from_pretrained(args.model).eval()
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(args.model)
    loaded = find_model(args.model).load(trust_code=False, weights=None)
    assert loaded.tokenizer is not None
    context = SearchContext.greedy(loaded.tokenizer, TextConfig(language="en"))
    search = loaded.model.search(context)
    paths = sorted(args.corpus.glob("*/*/*/*.flac"))
    clips = [soundfile.read(path, dtype="float32")[0] for path in paths]
    equal = 0
    for clip in clips:
        padded = extractor(clip, sampling_rate=RATE, return_tensors="pt").input_features
        expected = stock.generate(padded, language="en", task="transcribe")[0]
        features = loaded.extractor(clip)
        with torch.no_grad():
            output = loaded.model(features[None], torch.tensor([len(features)]))
            equal += search(output, [])[0][0].tokens == tuple((expected + FIRST_PIECE).tolist())
    print(f"{equal} of {len(clips)} clips have transformers' tokens.", flush=True)
    whisper = Recognizer(args.model, language="en")
    noises = _make_noises()
    print(f"{sum(map(bool, _transcribe(whisper, noises)))} of {len(noises)} noises give text.")
    joined = whisper.recognize(np.concatenate(clips[:20]), RATE)
    texts = {each.audio: each.text for half in read_halves(args.corpus).values() for each in half}
    reference = [str(BARE.normalize(" ".join(texts[path.absolute()] for path in paths[:20])))]
    singly = " ".join(_transcribe(whisper, clips[:20]))
    print(
        f"20 clips have a WER of {wer(reference, [singly]):.1f} %, and joined of "
        f"{wer(reference, [BARE.normalize(joined.text)]):.1f} %, with {len(joined.strays)} strays."
    )
    ctc = Recognizer("facebook/wav2vec2-base-960h")
    gaps = []
    for clip in clips[::8]:
        first, second = (each.recognize(clip, RATE).words for each in (ctc, whisper))
        spelt = [[str(BARE.normalize(word.text)) for word in words] for words in (first, second)]
        for word, index in zip(second, match_words(*spelt), strict=True):
            if index is not None:
                gaps.append((word.start - first[index].start, word.end - first[index].end))
    median, worst = np.percentile(np.abs(gaps), [50, 90], axis=0).round(2)
    print(
        f"The starts and ends of {len(gaps)} words differ from CTC's by {median} s in the median,"
    )
    print(f"and by {worst} s at the 90th percentile.")


@torch.no_grad()
def padding(args: argparse.Namespace) -> None:
    """Measure how far a model's predictions move if its padding is sampled, or cut off."""
    loaded = find_model(args.model).load(trust_code=False, weights=None)
    model: Any = loaded.model
    codec: Any = loaded.tokenizer
    search = model.search(SearchContext.greedy(codec, TextConfig(language="en")))
    prefix = codec.prefix(codec.choose_language("en", None), timestamps=False)
    sinks = find_sinks(model.whisper)
    divergences = defaultdict[str, list[float]](list)
    for seed, utterance in enumerate(read_an4(args.corpus, "dev")[::10]):
        features = loaded.extractor(soundfile.read(utterance.audio, dtype="float32")[0])[None]
        lengths = torch.tensor([features.size(1)])
        output = model(features, lengths)
        text = [token - FIRST_PIECE for token in search(output, [])[0][0].tokens]
        tokens = torch.tensor([prefix + text])
        choices = {
            "whole": None,
            "cut off": network.Frames(torch.arange(features.size(1) // 2)[None], None),
            "sampled": sample_frames(
                lengths.tolist(), [seed], output.hidden.size(1), sinks, lengths.device
            ),
        }
        log_probs = {}
        for name, frames in choices.items():
            floors = find_floors(features, lengths)
            hidden = model.encode(features, lengths, floors, frames) if frames else output.hidden
            bias = frames.bias if frames else None
            decoded = network.decode(model.whisper.model.decoder, tokens, hidden, bias)
            log_probs[name] = model.whisper.proj_out(decoded[0, len(prefix) - 1 :]).log_softmax(1)
        whole = log_probs.pop("whole")
        for name, other in log_probs.items():
            divergences[name] += (whole.exp() * (whole - other)).sum(1).tolist()
    for name, values in divergences.items():
        print(f"{name}: a KL divergence of {statistics.mean(values):.2f} nats a token")


def _make_noises() -> list[Samples]:
    """Return silence, and noise of several colours and levels, from 1 to 45 s."""
    np.random.seed(1)
    noises = [make_noise(round(seconds * RATE), RATE) for seconds in np.geomspace(1, 45, 11)]
    return [np.zeros(5 * RATE, np.float32), *noises]


def _transcribe(recognizer: Recognizer, recordings: Sequence[Any]) -> list[str]:
    rate = None if isinstance(recordings[0], Path) else RATE
    texts = []
    for result in recognizer.recognize_all(recordings, rate):
        if isinstance(result, Exception):
            raise result
        texts.append(str(BARE.normalize(result.text)))
    return texts


def _write_tables(folder: Path, **sets: list[Utterance]) -> None:
    """Write each of `sets` in lower case, as Whisper's users would bring a corpus in capitals."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, utterances in sets.items():
        rows = ([each.audio.absolute(), each.text.lower()] for each in utterances)
        write_csv(folder / f"{name}.csv", ["path", "text"], rows)


def _train_ours(args: argparse.Namespace, name: str, language: str, extra: list[str]) -> Job:
    settings = ["+exp=whisper_quick", f"model.pretrained={args.model}", f"text.language={language}"]
    settings += [f"data.corpus_dir={args.dir}", f"data.prepared_dir={args.dir / 'prepared'}"]
    settings += ["data.train=train.csv", "data.dev=dev.csv", f"train.max_steps={args.steps}"]
    settings += ["device=cpu", f"distributed.threads={args.threads}", *extra]
    job = Job(RECIPES / "custom" / "train.py", args.dir / name, settings)
    if job.run():
        sys.exit(f"The job has failed: see {job.output}")
    return job


def _train_seq2seq(
    args: argparse.Namespace, name: str, language: str, extra: list[str]
) -> dict[str, float]:
    folder = args.dir / name
    command = [sys.executable, "-m", "benchmarks.seq2seq", str(args.dir / "train.csv"), str(folder)]
    command += [f"--model={args.model}", f"--language={language}", *extra]
    command += [f"--batch-size={args.batch_size}"]
    environment = os.environ | {"OMP_NUM_THREADS": str(args.threads)}
    with (args.dir / f"{name}.txt").open("w") as log:
        subprocess.run(command, check=True, env=environment, stdout=log, stderr=log)
    return json.loads((folder / "figures.json").read_text())


def main() -> None:
    """Run the subcommand that the command line names."""
    commands = Commands("benchmarks.whisper", __doc__)
    parsers = {each: commands.add(each) for each in (speed, russian, deploy, untrained, padding)}
    parsers[deploy].add_argument("run", type=Path, help="an exp_dir")
    for function, parser in parsers.items():
        parser.add_argument("corpus", type=Path, help="the corpus's folder")
        if function not in (untrained, padding):
            parser.add_argument("dir", type=lambda text: Path(text).absolute(), help="a new folder")
        if function is not deploy:
            parser.add_argument("--model", default="openai/whisper-tiny")
    for function, steps, batch_size in ((speed, 31, 16), (russian, 140, 4)):
        add = parsers[function].add_argument
        add("--threads", type=int, default=torch.get_num_threads())
        add("--steps", type=int, default=steps, help="our updates")
        add("--batch-size", type=int, default=batch_size, help="the clips in an update of theirs")
    parsers[russian].add_argument("--lrs", type=float, nargs="+", default=[1e-4, 3e-5])
    parsers[speed].add_argument("--stock-steps", type=int, default=4, help="their updates")
    add = parsers[deploy].add_argument
    add("--clips", nargs="*", default=["test"], help="the sets to decode clip by clip")
    add("--joined", nargs="+", default=["dev", "test"], help="the sets to join")
    commands.run()


if __name__ == "__main__":
    main()
