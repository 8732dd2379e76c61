"""Experiments that train small models on AN4."""

import argparse
import random
import shutil
import subprocess
import sys
from pathlib import Path

from asr_core.drill.jobs import Job
from asr_core.system.resources import RECIPES
from benchmarks.shared import Commands, read_an4, write_csv


def resets(args: argparse.Namespace) -> None:
    """Train the tiny model with Madam for 1,000 updates, then 300 more after each kind of reset."""
    common = ["+exp=tiny", "optim=madam", "schedule=gloam", "schedule.decay_per_epoch=1"]
    common += ["optim.lr=2e-3", "train.batch_seconds=12", "train.validate_every_steps=100"]
    common += [f"data.corpus_dir={args.corpus}", f"data.prepared_dir={args.dir / 'prepared'}"]
    base = args.dir / "base"
    restore = [f"checkpoint.restore_file={base}", "train.max_steps=1300"]
    runs = {"base": ["train.max_steps=1000"], "no_reset": restore}
    for flag in ("reset_optimizer", "reset_lr_scheduler", "reset_dataloader"):
        runs[flag] = [*restore, f"checkpoint.{flag}=true"]
    runs["finetune_from_model"] = [f"checkpoint.finetune_from_model={base}", "train.max_steps=300"]
    for name, settings in runs.items():
        job = Job(RECIPES / "an4" / "train.py", args.dir / name, [*common, *settings])
        if job.run(*args.overrides):
            sys.exit(f"The job has failed: see {job.output}")
        for each in job.events("validation")[-3:]:
            print(f"{name}, step {each['step']}: dev loss {each['loss']:.3f}, WER {each['wer']:g}")


def pretraining(args: argparse.Namespace) -> None:
    """Pretrain a small wav2vec 2.0, and fine-tune it on a tenth of the transcripts.

    Its random initial weights are fine-tuned too, for comparison.
    """
    folder = args.dir.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    train, dev, test = (read_an4(args.corpus, name) for name in ("train", "dev", "test"))
    write_csv(folder / "audio.csv", ["path"], ([each.audio] for each in train))
    for name, part in {"tenth": train[::10], "dev": dev, "test": test}.items():
        write_csv(folder / f"{name}.csv", ["path", "text"], ([x.audio, x.text] for x in part))
    common = [f"data.corpus_dir={folder}", f"data.prepared_dir={folder / 'prepared'}"]
    common += ["data.dev=[dev.csv]", *args.overrides]

    def run(script: str, name: str, *settings: str) -> None:
        command = [sys.executable, str(RECIPES / "custom" / script), *common, *settings]
        subprocess.run([*command, f"exp_dir={folder / name}"], check=True)

    pretrain = ["+exp=tiny_pretrain", "data.train=[audio.csv]"]
    run("pretrain.py", "random", *pretrain, "train.max_steps=0")
    run("pretrain.py", "pretrained", *pretrain)
    for name in ("pretrained", "random"):
        settings = ["+exp=tiny_finetune", "data.train=[tenth.csv]", "data.test=[test.csv]"]
        settings.append(f"model.pretrained={folder / name}")
        if name == "random":
            settings.append("model.freeze_feature_extractor=false")
        for script in ("train.py", "decode.py"):
            run(script, f"{name}-tuned", *settings)


def swap(args: argparse.Namespace) -> None:
    """Write a copy of AN4 in which some training utterances have one another's transcripts.

    They are a twentieth of the set. `swapped.txt` lists them, and `train.csv` is the whole set.
    """
    corpus = args.corpus.absolute()
    train = read_an4(corpus, "train")
    by_text = {each.text: each for each in train}  # Swapping equal transcripts would do nothing.
    chosen = random.Random(0).sample(list(by_text.values()), round(0.05 * len(train)))
    wrong = {each.id: chosen[n - 1].text for n, each in enumerate(chosen)}

    shutil.copytree(corpus / "etc", args.dir / "etc", copy_function=shutil.copyfile)
    (args.dir / "wav").symlink_to(corpus / "wav")
    lines = (f"{wrong.get(x.id, x.text)} ({x.id})\n" for x in train + read_an4(corpus, "dev"))
    (args.dir / "etc/an4_train.transcription").write_text("".join(lines), encoding="utf-8")
    (args.dir / "swapped.txt").write_text("".join(f"{x}\n" for x in wrong), encoding="utf-8")
    rows = ([each.id, each.audio, wrong.get(each.id, each.text)] for each in train)
    write_csv(args.dir / "train.csv", ["id", "path", "text"], rows)


def main() -> None:
    """Run the subcommand that the command line names."""
    commands = Commands("benchmarks.an4", __doc__)
    for function in (resets, pretraining, swap):
        parser = commands.add(function)
        parser.add_argument("corpus", type=Path, help="the folder with etc/ and wav/")
        parser.add_argument("dir", type=Path, help="where to write")
        if function is not swap:
            parser.add_argument("overrides", nargs="*", help="for every run")
    commands.run()


if __name__ == "__main__":
    main()
