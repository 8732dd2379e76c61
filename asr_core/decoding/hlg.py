"""Decoding through a compiled HLG graph, with k2."""

import inspect
from collections.abc import Sequence

import k2
import numpy as np
import torch
from torch import Tensor

from asr_core.decoding.candidates import Candidate, Weights
from asr_core.decoding.config import DecodeConfig
from asr_core.lattices.checks import explain_k2_errors
from asr_core.lattices.fsa import dense_scores
from asr_core.layers import Encoding

_MIN_ACTIVE_STATES = 30
# Audio that stops inside a word still gets a path, but not from k2 before 1.24.
_OPTIONS = inspect.signature(k2.intersect_dense_pruned).parameters
_PARTIAL = {"allow_partial": True} if "allow_partial" in _OPTIONS else {}
_BYTES_PER_ARC = 24
_UNPRUNED_FRAMES = 64


class GraphSearch:
    """A search that makes lattices under the first weights, and takes their best paths under each.

    Args:
        graph: The arrays from `compile_graph`.
        words: The lexicon's words, in the order that the graph was compiled with.
        config: The beams, and the limit on active states.
        device: Where the graph is kept and searched.
    """

    @explain_k2_errors
    def __init__(
        self,
        graph: dict[str, np.ndarray],
        words: list[str],
        config: DecodeConfig,
        device: torch.device,
    ) -> None:
        arcs, outputs, splits = (torch.tensor(graph[k]) for k in ("arcs", "words", "word_splits"))
        shape = k2.ragged.create_ragged_shape2(row_splits=splits, cached_tot_size=len(outputs))
        fsa = k2.Fsa(arcs, k2.RaggedTensor(shape, outputs))
        fsa.lm_scores = fsa.scores.clone()
        fsa.word_counts = splits.diff().float()
        self._graph = k2.create_fsa_vec([fsa]).to(device)
        self._words = words
        self._config = config
        self._active_arcs = len(arcs) * min(1.0, config.max_active_states / fsa.shape[0])

    @explain_k2_errors
    def __call__(self, encoding: Encoding, weights: Sequence[Weights]) -> list[list[Candidate]]:
        """Return each utterance's different best paths; none if it is empty or not finite."""
        lengths = encoding.lengths.tolist()
        finite = encoding.log_probs.isfinite().flatten(1).all(dim=1).tolist()
        rows = [row for row, length in enumerate(lengths) if length and finite[row]]
        found: dict[int, list[Candidate]] = {}
        if rows:
            lattices = self._make_lattices(
                encoding.log_probs[rows], [lengths[n] for n in rows], weights[0]
            )
            lattices.acoustic_scores = lattices.scores - _graph_scores(lattices, weights[0])
            paths = [self._find_best_paths(lattices, each) for each in weights]
            for row, candidates in zip(rows, zip(*paths, strict=True), strict=True):
                found[row] = list(dict.fromkeys(candidates))
        return [found.get(row, []) for row in range(len(lengths))]

    def _make_lattices(self, log_probs: Tensor, lengths: list[int], weights: Weights) -> k2.Fsa:
        config = self._config
        dense = dense_scores(log_probs, lengths)
        self._graph.scores = _graph_scores(self._graph, weights)
        # k2 prunes on a thread of its own, where a failed allocation would end the process. So
        # the memory that it may need is requested first, where a failure can be recovered from.
        frames = sum(min(length, _UNPRUNED_FRAMES) for length in lengths)
        log_probs.new_empty(int(frames * self._active_arcs * _BYTES_PER_ARC), dtype=torch.uint8)
        return k2.intersect_dense_pruned(
            self._graph,
            dense,
            config.search_beam,
            config.lattice_beam,
            _MIN_ACTIVE_STATES,
            config.max_active_states,
            **_PARTIAL,
        )

    def _find_best_paths(self, lattices: k2.Fsa, weights: Weights) -> list[Candidate]:
        lattices.scores = lattices.acoustic_scores + _graph_scores(lattices, weights)
        paths = k2.shortest_path(lattices, use_double_scores=True).to("cpu")
        candidates = []
        for row in range(paths.shape[0]):
            path = paths[row]
            words = [self._words[word - 1] for word in path.aux_labels.values.tolist()]
            acoustic = float(path.acoustic_scores.sum())
            lm = float(path.lm_scores.sum())
            candidates.append(Candidate(" ".join(words), acoustic, lm, len(words)))
        return candidates


def _graph_scores(fsa: k2.Fsa, weights: Weights) -> Tensor:
    return weights.lm_weight * fsa.lm_scores + weights.word_bonus * fsa.word_counts
