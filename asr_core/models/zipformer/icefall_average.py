"""icefall's average over epochs, from which all its published results come."""

import shutil
from pathlib import Path

import torch

from asr_core.errors import Refused, require
from asr_core.models.zipformer.icefall import IcefallFile
from asr_core.models.zipformer.icefall_files import PRETRAINED, find_epochs, is_zipformer
from asr_core.storage import files

# Two files of one run agree in these settings, and the average needs some of them.
_RUN_SETTINGS = (
    "average_period",
    "seed",
    "feature_dim",
    "num_heads",
    "encoder_unmasked_dim",
    "chunk_size",
    "left_context_frames",
)


def are_icefalls(paths: list[Path]) -> bool:
    """Tell whether any of `paths` is icefall's checkpoint of a Zipformer, or a folder of epochs."""
    return any(is_zipformer(path) or find_epochs(path) for path in paths)


def average_epochs(paths: list[Path], last: int | None, output: Path | None) -> str:
    """Write the mean of the weights over a stretch of a run, and return a sentence on it.

    Each file holds the mean since the run began, so the two at the stretch's ends are enough.

    Args:
        paths: Those two files, or the run's folder.
        last: With a folder, the number of its last epochs.
        output: The folder to write, by default one in `averages/` beside the files.
    """
    first, second = sorted(map(IcefallFile, _choose_ends(paths, last)), key=_count_updates)
    start = _count_updates(first)
    end = _count_updates(second)
    settings = {key: second.settings[key] for key in _RUN_SETTINGS if key in second.settings}
    is_alike = first.architecture == second.architecture and first.vocab_size == second.vocab_size
    if not (is_alike and settings.items() <= first.settings.items()):
        raise Refused(f"{first} and {second} are not of one run. Average two files that are.")
    if start == end:
        raise Refused(f"{first} and {second} have both averaged {end} updates. Take another pair.")
    vocabulary, _ = second.vocabulary
    output = output or second.path.parent / "averages" / f"{first.path.stem}-to-{second.path.stem}"
    files.require_unused(output)
    earlier = first.stored_tensors("model_avg")
    weights = {}
    for name, stored in second.stored_tensors("model_avg").items():
        total = end * stored.read().double() - start * earlier[name].read().double()
        weights[name] = (total / (end - start)).float()
    files.make_folder(output.absolute().parent, "--output")
    with files.add_files_to(output.resolve()) as staging:
        with (staging / PRETRAINED).open("wb") as file:
            torch.save({"model": weights, **settings}, file)
        shutil.copyfile(vocabulary, staging / vocabulary.name)
    return f"Averaged icefall's updates {start} to {end} in {output}"


def _choose_ends(paths: list[Path], last: int | None) -> list[Path]:
    if last is None and len(paths) == 2 and all(map(is_zipformer, paths)):
        return paths
    epochs = find_epochs(paths[0])
    if last is None or len(paths) > 1 or not epochs:
        raise Refused(
            "To average icefall's epochs, give their folder with --last N, or the two files at the "
            "ends: epoch-21.pt and epoch-30.pt are its --epoch 30 --avg 9."
        )
    require(last > 0, "--last", last, "above 0")
    newest = max(epochs)
    if newest - last not in epochs:
        raise Refused(
            f"The last {last} epochs up to {epochs[newest]} begin with epoch-{newest - last}.pt, "
            f"which is not there. The earliest is epoch-{min(epochs)}.pt."
        )
    return [epochs[newest - last], epochs[newest]]


def _count_updates(file: IcefallFile) -> int:
    """Return the number of updates that the running mean in `file` covers."""
    if not (file.stored_tensors("model_avg") and "batch_idx_train" in file.settings):
        raise Refused(f"{file} has no running average, as an epoch-N.pt from training does.")
    period = int(file.settings.get("average_period", 200))
    return int(file.settings["batch_idx_train"]) // period * period
