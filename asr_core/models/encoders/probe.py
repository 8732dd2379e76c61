"""Finding out at the start whether a model can keep the guarantees, by running it on noise.

An update is the same however its batch is split only if an utterance's output depends on nothing
else in the batch, and a failed attempt can be redone only if it has left no trace.
"""

import logging

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from asr_core.checkpoint.tensors import format_names, model_tensors
from asr_core.errors import Refused
from asr_core.models import hub
from asr_core.models.encoders.backbone import Backbone
from asr_core.system.oom import is_out_of_memory

log = logging.getLogger(__name__)
# The two short ones end in different phases of any stride, and the long one pads them.
_SECONDS = (0.33, 0.35, 0.6)
_TOLERANCE = 1e-4  # relative; rounding gives about 1e-6 in the models of 0.6 B parameters


def needs_single_runs(model: Backbone, name: str) -> bool:
    """Return True if the utterances of the model `name` cannot share a batch, and say why.

    A model whose state changes in a forward pass is refused, since nothing can make up for that.
    """
    was_training = model.training
    before = _state_sums(model)
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        try:
            gaps = _measure(model)
        except Exception as error:  # transformers' modules raise all kinds
            if isinstance(error, Refused) or is_out_of_memory(error):
                raise
            raise Refused(
                f"{name} cannot be run on its own features: {hub.one_line(error)}"
            ) from error
    model.train(was_training)
    changed = [key for key, total in _state_sums(model).items() if before.get(key) != total]
    if changed:
        raise Refused(
            f"A forward pass changes the state of {name}: {format_names(changed)}. An attempt that "
            "runs out of memory would leave its trace there, and a split batch would give another "
            "update, so the guarantees cannot hold for this model."
        )
    for cause, gap in gaps.items():
        if not gap <= _TOLERANCE:
            log.warning(
                f"In {name}, {cause} changes an utterance's output, by {gap:.2%}. So each one "
                "is run alone, which keeps the guarantees but is slower on a GPU."
            )
            return True
    return False


def _measure(model: Backbone) -> dict[str, float]:
    """Return how much a neighbour and padding change an output, relative to its size."""
    extractor = model.extractor
    rate = extractor.config.sampling_rate
    torch.default_generator.manual_seed(0)
    rows = [extractor((0.1 * torch.randn(round(x * rate))).numpy()) for x in _SECONDS]
    first, second, _ = rows

    def encode(*batch: Tensor) -> list[Tensor]:
        torch.default_generator.manual_seed(0)  # Batches of one shape get the same dropout.
        lengths = torch.tensor([len(row) for row in batch])
        hidden = model.encode(pad_sequence(list(batch), batch_first=True), lengths)
        frames = model.output_lengths(lengths).tolist()
        if hidden.size(1) != max(frames):
            raise ValueError(f"it gives {hidden.size(1)} frames, and promises {max(frames)}.")
        return [row[:count] for row, count in zip(hidden, frames, strict=True)]

    model.train()
    neighbour = _relative_gap(encode(first, second)[0], encode(first, 3 * second.flip(0))[0])
    model.eval()
    padded = torch.cat(encode(*rows)[:2])
    padding = _relative_gap(padded, torch.cat(encode(first) + encode(second)))
    return {"a neighbour in the batch": neighbour, "padding": padding}


def _relative_gap(first: Tensor, second: Tensor) -> float:
    return float((first - second).norm() / second.norm().clamp(min=1e-12))


def _state_sums(model: Backbone) -> dict[str, float]:
    return {name: float(x.sum().nan_to_num()) for name, x in model_tensors(model).items()}
