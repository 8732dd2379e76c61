"""Lattice-free MMI over a CTC topology and a token bigram."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

import k2
import numpy as np
import torch
from torch import Tensor

from asr_core.lattices.checks import explain_k2_errors
from asr_core.lattices.fsa import FINAL, dense_scores, make_fsa
from asr_core.lm.kneser_ney import estimate
from asr_core.lm.ngram import END, SPECIAL_WORDS, START

# Past these k2 narrows the beam of the whole batch, and one utterance would affect another.
_MAX_STATES = 15_000_000
_MAX_ARCS = 1 << 30
_UNPRUNED = 1e9


def token_bigram(transcripts: Iterable[Sequence[int]], vocab_size: int) -> np.ndarray:
    """Estimate a smoothed bigram over `vocab_size` tokens from the token ids of `transcripts`.

    Returns:
        Log probabilities as (previous token, next token), all finite. Token 0, the blank, stands
        for the start and the end of a transcript.
    """
    vocabulary = [str(token) for token in range(1, vocab_size)]
    sentences = ([str(token) for token in tokens] for tokens in transcripts)
    model = estimate(sentences, 2, vocabulary)
    unigrams, bigrams = model.levels
    table = unigrams.backoffs[:, None] + unigrams.log_probs
    table.flat[bigrams.keys] = bigrams.log_probs
    ids = list(range(len(SPECIAL_WORDS), len(model.words)))
    table = table[np.ix_([START, *ids], [END, *ids])]
    # No token is <unk>, so its share goes to the others.
    return table - np.logaddexp.reduce(table, axis=1, keepdims=True)


def ctc_scores(log_probs: Tensor, lengths: list[int], transcripts: list[list[int]]) -> Tensor:
    """Return each transcript's log-likelihood over all its CTC alignments, as (batch,).

    `log_probs` is (batch, frames, vocabulary), and `transcripts` holds token ids. k2 needs the
    `lengths`, in frames, in descending order.
    """
    graphs = k2.ctc_graph(transcripts, modified=False, device=log_probs.device)
    return _total_scores(graphs, log_probs, lengths, _UNPRUNED)


class Mmi:
    """The LF-MMI loss: `den_scale` times the log score of all paths, less the transcript's.

    Args:
        bigram: The result of `token_bigram`, from which the denominator graph is built.
        beam: The pruning beam of the denominator's lattices.
        den_scale: The weight of the denominator's score.
    """

    @explain_k2_errors
    def __init__(self, bigram: np.ndarray, *, beam: float, den_scale: float) -> None:
        self._bigram = bigram
        self._beam = beam
        self._den_scale = den_scale
        size = len(bigram)
        previous, token = np.divmod(np.arange(size * size), size)
        labels = np.where(token, token, FINAL)
        grammar = make_fsa(previous, np.where(token, token, size), labels, bigram.ravel(), labels)
        graph = k2.compose(k2.ctc_topo(size - 1, modified=False), grammar)
        del graph.aux_labels
        self._denominator = k2.create_fsa_vec([k2.arc_sort(k2.connect(graph))])
        states = self._denominator.arcs.tot_size(1)
        arcs = self._denominator.num_arcs
        self._max_frames = min(_MAX_STATES // states, _MAX_ARCS // arcs)

    @explain_k2_errors
    def __call__(
        self, log_probs: Tensor, lengths: list[int], transcripts: list[list[int]]
    ) -> Tensor:
        """Return the loss of `log_probs` (batch, frames, vocabulary), summed over the batch.

        The gradient is computed at once, so that no lattice is alive in the model's backward pass.
        """
        if not log_probs.isfinite().all():  # k2 would fail, whereas the trainer can trace a NaN.
            return log_probs.sum() * float("nan")
        scores = log_probs.detach().float().requires_grad_(log_probs.requires_grad)
        total = scores.new_zeros((), dtype=torch.float64)
        for rows in self._group_by_length(lengths):
            group_lengths = [lengths[row] for row in rows]
            group_transcripts = [transcripts[row] for row in rows]
            loss = self._compute_loss(scores[rows], group_lengths, group_transcripts)
            if loss.requires_grad:
                loss.backward()
            total += loss.detach()
        if scores.grad is None:
            return total.float()
        # The second term is zero, and carries the gradient back to `log_probs`.
        return total.float() + ((log_probs - log_probs.detach()) * scores.grad).sum()

    def _group_by_length(self, lengths: list[int]) -> Iterator[list[int]]:
        """Yield the batch's rows, longest first, in groups that stay within k2's limits."""
        rows = sorted(range(len(lengths)), key=lambda row: -lengths[row])
        while rows:
            count = max(1, self._max_frames // (lengths[rows[0]] + 2))
            yield rows[:count]
            rows = rows[count:]

    def _compute_loss(
        self, log_probs: Tensor, lengths: list[int], transcripts: list[list[int]]
    ) -> Tensor:
        # A transcript has one spelling, so the bigram adds the same to each of its paths.
        pairs = (pair for tokens in transcripts for pair in pairwise([0, *tokens, 0]))
        prior = sum(float(self._bigram[pair]) for pair in pairs)
        numerator = ctc_scores(log_probs, lengths, transcripts).sum() + prior
        self._denominator = self._denominator.to(log_probs.device)
        copies = torch.zeros(len(lengths), dtype=torch.int32, device=log_probs.device)
        graphs = k2.index_fsa(self._denominator, copies)
        denominator = _total_scores(graphs, log_probs, lengths, self._beam).sum()
        return self._den_scale * denominator - numerator


def _total_scores(graphs: k2.Fsa, log_probs: Tensor, lengths: list[int], beam: float) -> Tensor:
    dense = dense_scores(log_probs, lengths)
    lattices = k2.intersect_dense(graphs, dense, beam, _MAX_STATES, _MAX_ARCS)
    return lattices.get_tot_scores(use_double_scores=True, log_semiring=True)
