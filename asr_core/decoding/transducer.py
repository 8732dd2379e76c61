"""Searching a transducer's output, for a whole batch at once. A frame emits one token at most."""

from collections.abc import Sequence
from itertools import islice

import torch
from torch import Tensor

from asr_core.decoding.beam import Beam, choices_of
from asr_core.decoding.candidates import Candidate, Emission
from asr_core.layers import Encoding, Transducer, padding_mask
from asr_core.tokenizer import FIRST_PIECE, Tokenizer


def greedy_search(
    transducer: Transducer, encoding: Encoding, tokenizer: Tokenizer
) -> list[Candidate]:
    """All of it runs on the device, which the host waits for only at the end."""
    frames = transducer.joiner.from_encoder(encoding.hidden)
    contexts = torch.tensor([transducer.decoder.start] * len(frames), device=frames.device)
    steps = []
    for frame in frames.unbind(1):
        steps.append(best := _log_probs(transducer, frame, contexts).max(1, keepdim=True))
        moved = torch.cat([contexts[:, 1:], best.indices], 1)
        contexts = moved.where(best.indices >= FIRST_PIECE, contexts)
    log_probs, tokens = (torch.cat(column, 1).cpu() for column in zip(*steps, strict=True))
    emits = (tokens >= FIRST_PIECE) & ~padding_mask(encoding.lengths, tokens)
    found = []
    for row, kept in enumerate(emits):
        path, times = tuple(tokens[row, kept].tolist()), kept.nonzero()[:, 0].tolist()
        emissions = tuple(map(Emission, times, log_probs[row, kept].tolist()))
        found.append(Candidate(tokenizer.decode(path), 0.0, tokens=path, emissions=emissions))
    return found


def advance(transducer: Transducer, encoding: Encoding, beams: Sequence[Beam]) -> None:
    """Modified beam search: take each utterance's beam through its frames.

    One call of the joiner serves a frame of all hypotheses.
    """
    frames, lengths = transducer.joiner.from_encoder(encoding.hidden), encoding.lengths.tolist()
    for time in range(max(lengths)):
        active = [row for row, length in enumerate(lengths) if time < length]
        rows = [(row, *x.context) for row in active for x in beams[row].hypotheses]
        table = torch.tensor(rows).to(frames.device, non_blocking=True)
        log_probs = _log_probs(transducer, frames[table[:, 0], time], table[:, 1:])
        choices = iter(choices_of(log_probs, beams[0].size + 1))
        for row in active:
            beams[row].advance(list(islice(choices, len(beams[row].hypotheses))))


def _log_probs(transducer: Transducer, frames: Tensor, contexts: Tensor) -> Tensor:
    logits = transducer.joiner(frames, transducer.predict(contexts))
    return logits.log_softmax(1, dtype=torch.promote_types(logits.dtype, torch.float32))
