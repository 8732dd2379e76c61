"""What more data gives on AN4: pseudo-labels and noise. Also the cost of Parquet."""

import argparse
import csv
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import soundfile

from asr_core.data import NoiseMixer, Utterance
from asr_core.drill.jobs import Job
from asr_core.inference import Recognizer
from asr_core.system.resources import RECIPES
from benchmarks import mixing
from benchmarks.shared import RATE, Commands, read_an4, wait_for_peak_bytes, wer, write_csv


def pseudo_labels(args: argparse.Namespace) -> None:
    """Train on a fifth of the transcripts, on those with a teacher's for the rest, and on all."""
    train, dev = _write_tables(args)
    labels = args.dir / "pseudo.csv"
    rest = [each for number, each in enumerate(train) if number % 5]
    if not labels.exists():
        command = [sys.executable, "-m", "asr_core.cli", "transcribe", args.teacher, "--format"]
        command += ["csv", *(str(each.audio) for each in rest)]
        labels.write_bytes(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    truth = {str(each.audio): each.text for each in rest}
    with labels.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    for limit in (0, 0.95):
        sure = [row for row in rows if float(row["confidence"]) >= limit]
        rate = wer([truth[row["path"]] for row in sure], [row["text"].upper() for row in sure])
        print(f"{len(sure)} labels have a confidence of {limit} or more: WER {rate:.2f}")
    tables = {"fifth": "fifth.csv", "student": "fifth.csv,pseudo.csv", "all": "all.csv"}
    rates = {}
    for name, table in tables.items():
        rates[name] = _measure_wer(Recognizer(_run(_custom_job(args, name, table)).exp_dir), dev)
        print(f"{name}: dev WER {rates[name]:.2f}")
    share = (rates["fifth"] - rates["student"]) / (rates["fifth"] - rates["all"])
    print(f"The student closes {share:.0%} of the gap.")


def noise(args: argparse.Namespace) -> None:
    """Train the AN4 recipe with and without noise, and score its dev set in other noises."""
    dev = read_an4(args.corpus, "dev")
    models = []
    for name, folder in {"plain": "null", "noisy": args.heard.absolute()}.items():
        settings = [f"data.corpus_dir={args.corpus.absolute()}", f"data.noise_dir={folder}"]
        models.append(Recognizer(_run(_make_job(args, name, "an4/train.py", settings)).exp_dir))
    folders = {folder.name: folder for folder in args.unheard}
    for kind in ("pink", "babble"):
        folders[kind] = args.dir / kind
        folders[kind].mkdir(exist_ok=True)
        babblers = read_an4(args.corpus, "test")
        samples = mixing.make_noise(kind, 120 * RATE, babblers, np.random.default_rng(0))
        soundfile.write(folders[kind] / "noise.wav", 0.1 * samples / samples.std(), RATE)
    print("noise, SNR: WER without and with data.noise_dir")
    print("clean:", *(f"{_measure_wer(model, dev):.2f}" for model in models))
    for snr_db in (10, 5):
        rates = []
        for name, folder in folders.items():
            mixer = NoiseMixer(folder, probability=1, snr_db=(snr_db, snr_db))
            rates.append([_measure_wer(model, dev, mixer) for model in models])
            print(f"{name}, {snr_db} dB:", *(f"{rate:.2f}" for rate in rates[-1]))
        before, after = np.mean(rates, axis=0)
        print(f"all, {snr_db} dB: {before:.2f} {after:.2f}, {1 - after / before:.0%} fewer errors")


def parquet(args: argparse.Namespace) -> None:
    """Compare AN4 from its files and from Parquet, which the package `datasets` writes.

    Then prepare 10 and 100 copies of it.
    """
    train, _ = _write_tables(args)
    _write_parquet(train, args.dir / "x1", copies=1)
    jobs = {}
    for name, source in {"files": "all.csv", "parquet": "x1"}.items():
        settings = ["train.max_steps=200", "train.log_utterances=true"]
        jobs[name] = _run(_custom_job(args, f"from-{name}", source), *settings)
        speed = sum(jobs[name].column("audio_seconds")) / sum(jobs[name].column("wall_seconds"))
        print(f"{name}: {speed:.1f} s of audio a second")
    is_same = [jobs["files"].column(x) == jobs["parquet"].column(x) for x in ("utterances", "loss")]
    print(f"The same utterances and losses in each update: {all(is_same)}")
    for copies in (1, 10, 100):
        folder = args.dir / f"x{copies}"
        _write_parquet(train, folder, copies)
        size = sum(path.stat().st_size for path in folder.iterdir())
        with tempfile.TemporaryDirectory(dir=args.dir) as prepared:
            job = _custom_job(args, f"prepare-{copies}", folder.name, "prepare.py")
            began = time.perf_counter()
            process = job.start(f"data.prepared_dir={prepared}")
            peak = wait_for_peak_bytes(process, job.output)
            seconds = time.perf_counter() - began
        print(f"{copies} x, {size / 1e6:.0f} MB: prepared in {seconds:.1f} s, {peak / 1e6:.0f} MB")


def _write_parquet(utterances: list[Utterance], folder: Path, copies: int) -> None:
    """Write the `utterances` so many times over, with ten copies in a shard."""
    import datasets

    if folder.exists():
        return
    rows = []
    for copy in range(copies):
        for each in utterances:
            name = f"{copy}-{each.audio.name}" if copy else each.audio.name
            audio = {"bytes": each.audio.read_bytes(), "path": name}
            rows.append({"audio": audio, "text": each.text})
    features = datasets.Features({"audio": datasets.Audio(), "text": datasets.Value("string")})
    size = 10 * len(utterances)
    for first in range(0, len(rows), size):
        shard = datasets.Dataset.from_list(rows[first : first + size]).cast(features)
        shard.to_parquet(folder / f"train-{first // size:05}.parquet")


def _write_tables(args: argparse.Namespace) -> tuple[list[Utterance], list[Utterance]]:
    args.dir = args.dir.resolve()
    args.dir.mkdir(parents=True, exist_ok=True)
    train = read_an4(args.corpus, "train")
    dev = read_an4(args.corpus, "dev")
    for name, part in {"all": train, "fifth": train[::5], "dev": dev}.items():
        write_csv(args.dir / f"{name}.csv", ["path", "text"], ([x.audio, x.text] for x in part))
    return train, dev


def _make_job(args: argparse.Namespace, name: str, script: str, settings: list[str]) -> Job:
    """Return a job that keeps to one core."""
    folder = args.dir.resolve()
    common = [f"data.prepared_dir={folder / 'prepared'}", "distributed.threads=1"]
    return Job(RECIPES / script, folder / name, [*common, "data.num_workers=0", *settings])


def _custom_job(args: argparse.Namespace, name: str, train: str, script: str = "train.py") -> Job:
    settings = [f"data.corpus_dir={args.dir}", f"data.train=[{train}]", "data.dev=[dev.csv]"]
    return _make_job(args, name, f"custom/{script}", settings)


def _run(job: Job, *settings: str) -> Job:
    if job.run(*settings):
        sys.exit(f"The job has failed: see {job.output}")
    return job


def _measure_wer(model: Recognizer, dev: list[Utterance], mixer: NoiseMixer | None = None) -> float:
    random.seed(0)  # Each model gets the same noise.
    clips = [soundfile.read(each.audio, dtype="float32")[0] for each in dev]
    if mixer:
        clips = [mixer(clip, RATE) for clip in clips]
    return wer([each.text for each in dev], [model.transcribe(clip, RATE) for clip in clips])


def main() -> None:
    """Run the subcommand that the command line names."""
    commands = Commands("benchmarks.data", __doc__)
    parsers = {function: commands.add(function) for function in (pseudo_labels, noise, parquet)}
    for parser in parsers.values():
        parser.add_argument("corpus", type=Path, help="AN4's folder, with etc/ and wav/")
        parser.add_argument("dir", type=Path, help="where to write. Finished runs there are used")
    teacher = "nvidia/parakeet-ctc-0.6b"
    parsers[pseudo_labels].add_argument("--teacher", default=teacher, help="a model's name")
    parsers[noise].add_argument("heard", type=Path, help="a folder of noise to train with")
    parsers[noise].add_argument("unheard", type=Path, nargs="+", help="folders of other noise")
    commands.run()


if __name__ == "__main__":
    main()
