"""Throughput of one rank on one core, and of two on two, with the same updates."""

import os

from asr_core.drill.jobs import wait_for

from benchmark_loops import CLASSES, MODEL
from jobs import Job, make_parser

_UPDATES = 5  # the first is not timed


def main() -> None:
    arguments, cores = make_parser(__doc__).parse_args(), sorted(os.sched_getaffinity(0))
    settings = [f"model.{key}={value}" for key, value in MODEL.items()]
    settings += ["tokenizer.kind=bpe", f"tokenizer.vocab_size={CLASSES}", "data.num_workers=0"]
    settings += ["distributed.threads=1", "train.validate_every_epochs=null"]
    speeds = []
    for ranks in (1, 2):
        os.sched_setaffinity(0, cores[:ranks])
        job = Job(arguments, f"{ranks}-ranks", *settings, f"distributed.nproc={ranks}")
        process = job.start()
        wait_for(lambda job=job: len(job.column("step")) >= _UPDATES, process, 0.5)  # type: ignore[misc]
        job.kill()
        audio, wall = (
            sum(job.column(key)[1:_UPDATES]) for key in ("audio_seconds", "wall_seconds")
        )
        speeds.append(audio / wall)
        print(f"{ranks} ranks: {speeds[-1]:.2f} audio s/s, {speeds[-1] / speeds[0]:.2f} times one")


if __name__ == "__main__":
    main()
