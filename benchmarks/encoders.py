"""Parakeet and w2v-BERT: their words beside transformers', fine-tuning, and the TDT loss."""

import argparse
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
from torch import Tensor, nn

from asr_core.audio import Samples
from asr_core.drill.jobs import Job
from asr_core.inference import Recognizer, export_model
from asr_core.losses.tdt import tdt_losses
from asr_core.system.resources import RECIPES
from benchmarks.shared import (
    BARE,
    RATE,
    Commands,
    match_words,
    read_halves,
    wait_for_peak_bytes,
    wer,
)

_DURATIONS = [0, 1, 2, 3, 4]


def untrained(args: argparse.Namespace) -> None:
    """Compare a published Parakeet with transformers on each clip, and transcribe them joined."""
    texts, clips = _read_clips(args.corpus)
    recognizer = Recognizer(args.model, window_seconds=60)
    started = time.perf_counter()
    ours = [recognizer.recognize(clip, RATE) for clip in clips]
    seconds = time.perf_counter() - started
    del recognizer
    started = time.perf_counter()
    theirs = _transcribe_with_transformers(args.model, clips)
    print(f"asr-core takes {seconds:.0f} s, and transformers {time.perf_counter() - started:.0f}.")
    pairs = list(zip(ours, theirs, strict=True))
    different = [(our.text, their) for our, their in pairs if our.text.split() != their.split()]
    print(f"{len(clips) - len(different)} of {len(clips)} clips have the same words.", *different)
    print(f"Clips: WER {wer(texts, [BARE.normalize(each.text) for each in ours]):.2f} %")

    joined = np.concatenate(clips)
    whole = Recognizer(args.model).recognize(joined, RATE)
    rate = wer([" ".join(texts)], [BARE.normalize(whole.text)])
    print(f"Joined, they last {len(joined) / RATE:.0f} s: WER {rate:.2f} %")
    offsets = np.cumsum([0, *map(len, clips)]) / RATE
    alone = [(x, offset) for each, offset in zip(ours, offsets, strict=False) for x in each.words]
    places = match_words([word.text for word, _ in alone], [word.text for word in whole.words])
    gaps = [
        abs(word.start - alone[place][0].start - alone[place][1])
        for word, place in zip(whole.words, places, strict=True)
        if place is not None
    ]
    median, high = np.percentile(gaps, [50, 99])
    print(
        f"The starts of {len(gaps)} words differ from those in the single clips by {median:.2f} s "
        f"in the median, and by {high:.2f} s at the 99th percentile."
    )


def sherpa(args: argparse.Namespace) -> None:
    """Export Parakeet CTC to ONNX, and score it in sherpa-onnx."""
    import sherpa_onnx

    print(export_model(args.model, args.dir, format="onnx", int8=True), flush=True)
    texts, clips = _read_clips(args.corpus)
    for name in ("model.onnx", "model.int8.onnx"):
        paths = str(args.dir / name), str(args.dir / "tokens.txt")
        runtime = sherpa_onnx.OfflineRecognizer.from_nemo_ctc(*paths, torch.get_num_threads())
        found = []
        started = time.perf_counter()
        for clip in clips:
            stream = runtime.create_stream()
            stream.accept_waveform(RATE, clip)
            runtime.decode_stream(stream)
            found.append(BARE.normalize(stream.result.text))
        print(f"{name}: WER {wer(texts, found):.2f} % in {time.perf_counter() - started:.0f} s")


def an4(args: argparse.Namespace) -> None:
    """Fine-tune on AN4, and give the dev scores before and after, the time and the memory."""
    settings = [f"data.corpus_dir={args.corpus.absolute()}", "device=cpu", "data.num_workers=0"]
    settings += [f"data.prepared_dir={args.dir / 'prepared'}", "train.batch_seconds=16"]
    settings += ["train.validate_every_epochs=null", "checkpoint.keep_last=1"]
    settings += ["checkpoint.keep_best=0", *args.settings]
    job = Job(RECIPES / "an4/train.py", args.dir / "an4", settings)
    for steps in (0, args.steps):
        started = time.perf_counter()
        peak = wait_for_peak_bytes(job.start(f"train.max_steps={steps}"), job.output)
        minutes = (time.perf_counter() - started) / 60
        print(job.events("validation")[-1]["message"].splitlines()[0], flush=True)
    speed = sum(job.column("audio_seconds")) / sum(job.column("wall_seconds"))
    print(f"{minutes:.1f} minutes, {speed:.1f} s of speech a second, {peak / 1e9:.1f} GB")


def tdt(args: argparse.Namespace) -> None:
    """Measure the TDT loss and transformers', with the joiner and the backward pass."""
    figures = {}
    for name in ("asr-core", "transformers"):  # Each needs a process of its own for its peak.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            figures[name] = pool.submit(_measure_loss, name, args.clips).result()
        loss, _, seconds, megabytes = figures[name]
        print(f"{name}: loss {loss:.3f}, {seconds:.1f} s, {megabytes:.0f} MB", flush=True)
    ours, theirs = (each[1] for each in figures.values())
    gap = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
    print(f"The gradients differ by {gap:.1g}, relative to their size.")


def _read_clips(corpus: Path) -> tuple[list[str], list[Samples]]:
    utterances = [each for half in read_halves(corpus).values() for each in half]
    texts = [str(BARE.normalize(each.text)) for each in utterances]
    return texts, [soundfile.read(each.audio, dtype="float32")[0] for each in utterances]


def _transcribe_with_transformers(name: str, clips: list[Samples]) -> list[str]:
    import transformers

    (architecture,) = transformers.AutoConfig.from_pretrained(name).architectures
    model = getattr(transformers, architecture).from_pretrained(name, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(name)
    texts = []
    for clip in clips:
        output = model.generate(**processor(clip, sampling_rate=RATE))
        tokens = getattr(output, "sequences", output)
        texts += processor.batch_decode(tokens, skip_special_tokens=True)
    return texts


def _measure_loss(name: str, clips: int) -> tuple[float, np.ndarray, float, float]:
    """Return the loss, its gradient, the seconds, and the rise of the peak memory in MB."""
    from transformers.loss.loss_tdt import tdt_loss

    time_steps, count, vocab_size, dim = 188, 60, 8193, 640  # 188 frames are 15 s.
    torch.manual_seed(0)
    output = nn.Linear(dim, vocab_size + len(_DURATIONS))
    frames = torch.randn(clips, time_steps, dim, requires_grad=True)
    predictions = torch.randn(clips, count + 1, dim, requires_grad=True)
    tokens = torch.randint(1, vocab_size, (clips, count))
    sizes: dict[str, Any] = {"lengths": [time_steps] * clips, "token_lengths": [count] * clips}

    def join(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        logits = output((x + y).relu())
        return logits[..., :vocab_size], logits[..., vocab_size:]

    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    started = time.perf_counter()
    if name == "transformers":
        logits = join(frames[:, :, None], predictions[:, None])
        lengths = map(torch.tensor, sizes.values())
        loss = tdt_loss(*logits, tokens, *lengths, 0, _DURATIONS, reduction="sum")
        del logits
    else:
        sizes |= {"vocab_size": vocab_size, "durations": _DURATIONS}
        loss = tdt_losses(frames, predictions, join, tokens, **sizes).sum()
    gradients = torch.autograd.grad(loss, [frames, predictions, *output.parameters()])
    seconds = time.perf_counter() - started
    rise = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024 / 1e6
    return loss.item(), torch.cat([each.flatten() for each in gradients]).numpy(), seconds, rise


def main() -> None:
    """Run the subcommand that the command line names."""
    commands = Commands("benchmarks.encoders", __doc__)
    commands.add(tdt).add_argument("--clips", type=int, default=8)
    for function in (untrained, sherpa, an4):
        add = commands.add(function).add_argument
        add("corpus", type=Path, help="the corpus's folder")
        if function is not untrained:
            add("dir", type=lambda text: Path(text).absolute(), help="a new folder")
        if function in (untrained, sherpa):
            add("--model", default="nvidia/parakeet-ctc-0.6b")
        else:
            add("settings", nargs="*", help="overrides, such as +exp=parakeet")
            add("--steps", type=int, default=60)
    commands.run()


if __name__ == "__main__":
    main()
