"""Lattice-free MMI over a CTC topology and a token bigram."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

import k2
import numpy as np
import torch
from torch import Tensor

from asr_core.lattices.checks import explaining_checks
from asr_core.lattices.fsa import FINAL, dense_scores, make_fsa
from asr_core.lm.kneser_ney import estimate
from asr_core.lm.ngram import END, SPECIAL_WORDS, START

# Past these k2 narrows the beam of the whole batch, and one utterance would affect another.
_MOST_STATES, _MOST_ARCS = 15_000_000, 1 << 30
_UNPRUNED = 1e9


def token_bigram(transcripts: Iterable[Sequence[int]], vocab_size: int) -> np.ndarray:
    """(previous, next) log probabilities, all finite. 0, the blank, stands for start and end."""
    tokens = list(map(str, range(1, vocab_size)))
    model = estimate((list(map(str, each)) for each in transcripts), 2, tokens)
    unigrams, bigrams = model.levels
    table = unigrams.backoffs[:, None] + unigrams.log_probs
    table.flat[bigrams.keys] = bigrams.log_probs
    ids = list(range(len(SPECIAL_WORDS), len(model.words)))
    table = table[np.ix_([START, *ids], [END, *ids])]
    return table - np.logaddexp.reduce(table, axis=1, keepdims=True)  # no token is an unseen word


def ctc_scores(log_probs: Tensor, lengths: list[int], transcripts: list[list[int]]) -> Tensor:
    """(batch,) log-likelihoods over all alignments. The lengths must not rise."""
    graphs = k2.ctc_graph(transcripts, modified=False, device=log_probs.device)
    return _total_scores(graphs, log_probs, lengths, _UNPRUNED)


class Mmi:
    """The summed loss: `den_scale` * the log score of all paths, less that of the transcript's."""

    @explaining_checks
    def __init__(self, bigram: np.ndarray, *, beam: float, den_scale: float) -> None:
        self._bigram, self._beam, self._den_scale = bigram, beam, den_scale
        size = len(bigram)
        previous, token = np.divmod(np.arange(size * size), size)
        labels = np.where(token, token, FINAL)
        grammar = make_fsa(previous, np.where(token, token, size), labels, bigram.ravel(), labels)
        graph = k2.compose(k2.ctc_topo(size - 1, modified=False), grammar)
        del graph.aux_labels
        self._denominator = k2.create_fsa_vec([k2.arc_sort(k2.connect(graph))])
        states, arcs = self._denominator.arcs.tot_size(1), self._denominator.num_arcs
        self._most_frames = min(_MOST_STATES // states, _MOST_ARCS // arcs)

    @explaining_checks
    def __call__(
        self, log_probs: Tensor, lengths: list[int], transcripts: list[list[int]]
    ) -> Tensor:
        """`log_probs` is (batch, frames, vocabulary).

        The gradient is taken here and now, so no lattice is alive in the model's backward pass.
        """
        if not log_probs.isfinite().all():  # k2 fails on these; the trainer traces a NaN
            return log_probs.sum() * float("nan")
        scores = log_probs.detach().float().requires_grad_(log_probs.requires_grad)
        total = scores.new_zeros((), dtype=torch.float64)
        for rows in self._groups(lengths):
            chosen = [lengths[row] for row in rows], [transcripts[row] for row in rows]
            loss = self._loss(scores[rows], *chosen)
            if loss.requires_grad:
                loss.backward()
            total += loss.detach()
        if scores.grad is None:
            return total.float()
        return total.float() + ((log_probs - log_probs.detach()) * scores.grad).sum()

    def _groups(self, lengths: list[int]) -> Iterator[list[int]]:
        rows = sorted(range(len(lengths)), key=lambda row: -lengths[row])
        while rows:
            count = max(1, self._most_frames // (lengths[rows[0]] + 2))
            yield rows[:count]
            rows = rows[count:]

    def _loss(self, log_probs: Tensor, lengths: list[int], transcripts: list[list[int]]) -> Tensor:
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
    lattices = k2.intersect_dense(graphs, dense, beam, _MOST_STATES, _MOST_ARCS)
    return lattices.get_tot_scores(use_double_scores=True, log_semiring=True)
