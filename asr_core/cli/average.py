"""`asr average`: one model from several checkpoints of a run."""

import sys
from pathlib import Path

from asr_core.checkpoint import average
from asr_core.checkpoint.publishing import describe_needed_paths
from asr_core.checkpoint.store import describe_skipped, open_checkpoint
from asr_core.errors import Refused, require
from asr_core.models.loading import are_icefalls, average_epochs
from asr_core.storage import files


def average_checkpoints(
    paths: list[Path], *, last: int | None, best: int | None, output: Path | None
) -> None:
    """Write the average of some checkpoints' weights.

    Args:
        paths: One exp_dir, or several checkpoints of one run. They may be icefall's.
        last: With an exp_dir, the number of its newest checkpoints to take.
        best: In place of `last`, the number of its best checkpoints by `train.best_by`.
        output: The folder to write, by default one in the run's `averages/`.
    """
    if are_icefalls(paths):
        require(best is None, "--best", best, "left out for icefall's epochs, which have no scores")
        print(average_epochs(paths, last, output))
        return
    by = "last" if best is None else "best"
    count = last if best is None else best
    if count is None and len(paths) > 1:
        opened = [open_checkpoint(path, "asr average") for path in paths]
        chosen = [checkpoint for checkpoint, _ in opened]
        _warn_of_damage(
            {path: problem for _, damaged in opened for path, problem in damaged.items()}
        )
        steps = "-".join(map(str, sorted(checkpoint.step for checkpoint in chosen)))
        output = output or chosen[0].folder.absolute().parent.with_name("averages") / steps
    elif count is not None and len(paths) == 1:
        require(count > 0, f"--{by}", count, "above 0")
        chosen, damaged = average.select(paths[0], by, count)
        _warn_of_damage(damaged)
        if len(chosen) < count:
            raise average.too_few_error(paths[0], by, count, len(chosen))
        output = output or paths[0] / "averages" / f"{by}-{count}"
    else:
        raise Refused(
            "Give one exp_dir with --last N or --best N, or else several checkpoints of one run."
        )
    output = output.resolve()
    files.make_folder(output.parent, "--output")
    with files.lock_beside(output):
        average.write_average(chosen, output)
    print(f"Averaged steps {', '.join(str(checkpoint.step) for checkpoint in chosen)} in {output}")
    sentence = describe_needed_paths(chosen[-1])
    if sentence:
        print(f"Warning:{sentence}", file=sys.stderr)


def find_best_checkpoint(exp_dir: Path) -> Path:
    """Return the folder of the run's whole checkpoint with the best dev score."""
    (best,), damaged = average.select(exp_dir, "best", 1)
    _warn_of_damage(damaged)
    return best.folder


def _warn_of_damage(damaged: dict[Path, str]) -> None:
    for path, problem in damaged.items():
        print(f"Warning: {describe_skipped(path, problem)}", file=sys.stderr)
