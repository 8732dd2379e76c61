"""Searches of a transducer's output, for a whole batch at once. A frame emits one token at most."""

from collections.abc import Sequence
from itertools import islice

import torch

from asr_core.decoding.beam import Beam, select_choices
from asr_core.layers import Encoding, Transducer
from asr_core.tokenizer import FIRST_PIECE


def greedy_search(transducer: Transducer, encoding: Encoding) -> list[list[int]]:
    """Return the tokens that `transducer` emits for each utterance of `encoding`, taken greedily.

    The search runs on the device, which the host waits for only at the end.
    """
    frames = transducer.joiner.from_encoder(encoding.hidden)
    contexts = torch.tensor([transducer.decoder.start] * len(frames), device=frames.device)
    steps = []
    for frame in frames.unbind(1):
        best = transducer.joiner(frame, transducer.predict(contexts)).argmax(1, keepdim=True)
        contexts = torch.cat([contexts[:, 1:], best], 1).where(best >= FIRST_PIECE, contexts)
        steps.append(best)
    rows = zip(torch.cat(steps, 1).tolist(), encoding.lengths.tolist(), strict=True)
    return [[token for token in row[:length] if token >= FIRST_PIECE] for row, length in rows]


def advance(transducer: Transducer, encoding: Encoding, beams: Sequence[Beam]) -> None:
    """Run modified beam search: take each of `beams` through its utterance of `encoding`.

    One call of the joiner of `transducer` serves a frame of all hypotheses.
    """
    frames = transducer.joiner.from_encoder(encoding.hidden)
    lengths = encoding.lengths.tolist()
    for time in range(max(lengths)):
        active = [row for row, length in enumerate(lengths) if time < length]
        rows = [(row, *x.context) for row in active for x in beams[row].hypotheses]
        table = torch.tensor(rows).to(frames.device, non_blocking=True)
        logits = transducer.joiner(frames[table[:, 0], time], transducer.predict(table[:, 1:]))
        choices = iter(select_choices(logits.float().log_softmax(1), beams[0].size + 1))
        for row in active:
            beams[row].advance(list(islice(choices, len(beams[row].hypotheses))))
