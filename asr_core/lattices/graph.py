"""Compiling HLG: the CTC topology, composed with a lexicon and an n-gram grammar."""

from collections import Counter

import k2
import numpy as np
from numpy.typing import ArrayLike

from asr_core.lattices.checks import explaining_checks
from asr_core.lattices.fsa import FINAL, make_fsa
from asr_core.lm.ngram import END, START, UNSEEN, Ids, NGram
from asr_core.lm.words import WordModel
from asr_core.tokenizer import WORD_START, Tokenizer

_ROOT = 0  # the grammar's state without a history


@explaining_checks
def compile_graph(
    words: WordModel, lexicon: dict[str, list[int]], tokenizer: Tokenizer
) -> dict[str, np.ndarray]:
    """The graph's `arcs`, and for each its `words`, which count from 1 along `lexicon`."""
    assert words.ngram is not None
    grammar = _grammar(words.ngram, np.array([words.ids.get(word, UNSEEN) for word in lexicon]))
    graph = k2.connect(k2.compose(_lexicon(list(lexicon.values()), tokenizer), grammar))
    graph = k2.connect(k2.determinize(graph))
    # The markers have made it determinisable, and are needed no more.
    graph.labels = graph.labels.masked_fill(graph.labels >= len(tokenizer), 0)
    graph = k2.connect(k2.remove_epsilon(graph))
    graph.aux_labels = graph.aux_labels.remove_values_leq(0)
    topology = k2.ctc_topo(len(tokenizer) - 1, modified=False)
    graph = k2.arc_sort(k2.connect(k2.compose(topology, k2.arc_sort(graph))))
    outputs = graph.aux_labels.remove_values_leq(0)
    tensors = graph.arcs.values(), outputs.values, outputs.shape.row_splits(1)
    names = "arcs", "words", "word_splits"
    return {name: each.numpy().copy() for name, each in zip(names, tensors, strict=True)}


def _lexicon(spellings: list[list[int]], tokenizer: Tokenizer) -> k2.Fsa:
    """Tokens to words. Labels past the tokens mark a back-off, and each word's end."""
    backoff, pieces = len(tokenizer), tokenizer.pieces
    arcs = [(0, 0, backoff, len(spellings) + 1)]
    if not pieces[spellings[0][0]].startswith(WORD_START) and WORD_START in pieces:
        arcs.append((0, 0, pieces.index(WORD_START), 0))  # it stands between words, not in them
    states, homonyms = 1, Counter[tuple[int, ...]]()
    for word, tokens in enumerate(spellings, 1):
        homonyms[tuple(tokens)] += 1
        path = [0, *range(states, states + len(tokens)), 0]
        labels = [*tokens, backoff + homonyms[tuple(tokens)]]
        arcs += zip(path, path[1:], labels, [word] + [0] * len(tokens), strict=False)
        states += len(tokens)
    sources, targets, inputs, outputs = zip(*arcs, (0, states, FINAL, FINAL), strict=True)
    return make_fsa(sources, targets, inputs, np.zeros(len(sources)), outputs)


def _grammar(ngram: NGram, ids: Ids) -> k2.Fsa:
    """A state for each history. `ids` gives the model's id for each word of the lexicon."""
    backoff = len(ids) + 1
    label_of = np.zeros(len(ngram.words), np.int64)
    label_of[ids] = np.arange(1, backoff)
    label_of[[START, END, UNSEEN]] = 0, FINAL, 0
    *firsts, final = np.cumsum([1, *(len(level.keys) for level in ngram.levels[:-1])])

    def state_of(histories: Ids) -> Ids:
        """That of the longest suffix that the model has."""
        states = np.full(len(histories), _ROOT)
        for length, first in enumerate(firsts[: histories.shape[1]], 1):
            found = ngram.locate(histories[:, -length:])
            states = np.where(found < 0, states, first + found)
        return states

    arcs: list[tuple[ArrayLike, ...]] = []  # sources, targets, labels, scores
    for order, level in enumerate(ngram.levels, 1):
        ngrams = ngram.ngrams(order)
        labels, reached = label_of[ngrams[:, -1]], state_of(ngrams)
        targets = np.where(labels == FINAL, final, reached)
        arcs.append((state_of(ngrams[:, :-1]), targets, labels, level.log_probs))
        if order < ngram.order:
            arcs.append((reached, state_of(ngrams[:, 1:]), backoff, level.backoffs))
    unseen = 1 + np.flatnonzero(ids == UNSEEN)
    arcs.append((_ROOT, _ROOT, unseen, ngram.levels[0].log_probs[UNSEEN]))
    columns = map(np.concatenate, zip(*(np.broadcast_arrays(*each) for each in arcs), strict=True))
    sources, targets, labels, scores = columns

    start, renumbered = state_of(np.array([[START]]))[0], np.arange(final + 1)
    renumbered[[0, start]] = start, 0
    outputs = np.where(labels == backoff, 0, labels)
    kept = renumbered[sources], renumbered[targets], labels, scores, outputs
    return make_fsa(*(column[labels != 0] for column in kept))
