"""Compilation of HLG: the CTC topology, composed with a lexicon and an n-gram grammar."""

from collections import Counter

import k2
import numpy as np
from numpy.typing import ArrayLike

from asr_core.lattices.checks import explain_k2_errors
from asr_core.lattices.fsa import FINAL, make_fsa
from asr_core.lm.ngram import END, START, UNSEEN, Ids, NGram
from asr_core.lm.words import WordModel
from asr_core.tokenizer import WORD_START, Tokenizer

_ROOT = 0  # the grammar's state without a history


@explain_k2_errors
def compile_graph(
    words: WordModel, lexicon: dict[str, list[int]], tokenizer: Tokenizer
) -> dict[str, np.ndarray]:
    """Compile the decoding graph into arrays that can be stored without k2.

    Args:
        words: The word-level language model, which must have an n-gram model.
        lexicon: The tokens of each word that may be recognised.
        tokenizer: The acoustic model's tokenizer.

    Returns:
        k2's `arcs` (arcs, 4), and their output `words` as a ragged array whose row splits are
        `word_splits`. Words are numbered from 1, in the order of `lexicon`.
    """
    assert words.ngram is not None
    grammar = _build_grammar(
        words.ngram, np.array([words.ids.get(word, UNSEEN) for word in lexicon])
    )
    graph = k2.connect(k2.compose(_build_lexicon(list(lexicon.values()), tokenizer), grammar))
    graph = k2.connect(k2.determinize(graph))
    # The disambiguation symbols were needed only to determinise it.
    graph.labels = graph.labels.masked_fill(graph.labels >= len(tokenizer), 0)
    graph = k2.connect(k2.remove_epsilon(graph))
    graph.aux_labels = graph.aux_labels.remove_values_leq(0)
    topology = k2.ctc_topo(len(tokenizer) - 1, modified=False)
    graph = k2.arc_sort(k2.connect(k2.compose(topology, k2.arc_sort(graph))))
    outputs = graph.aux_labels.remove_values_leq(0)
    tensors = {
        "arcs": graph.arcs.values(),
        "words": outputs.values,
        "word_splits": outputs.shape.row_splits(1),
    }
    return {name: tensor.numpy().copy() for name, tensor in tensors.items()}


def _build_lexicon(spellings: list[list[int]], tokenizer: Tokenizer) -> k2.Fsa:
    """Build L, which maps tokens to words.

    The labels past the tokens are disambiguation symbols, for the grammar's back-off and for the
    end of each word.
    """
    backoff = len(tokenizer)
    pieces = tokenizer.pieces
    arcs = [(0, 0, backoff, len(spellings) + 1)]
    if not pieces[spellings[0][0]].startswith(WORD_START) and WORD_START in pieces:
        # With this tokenizer, the space is a token between words, and no part of them.
        arcs.append((0, 0, pieces.index(WORD_START), 0))
    states = 1
    homonyms = Counter[tuple[int, ...]]()
    for word, tokens in enumerate(spellings, 1):
        homonyms[tuple(tokens)] += 1
        path = [0, *range(states, states + len(tokens)), 0]
        labels = [*tokens, backoff + homonyms[tuple(tokens)]]
        arcs += zip(path, path[1:], labels, [word] + [0] * len(tokens), strict=False)
        states += len(tokens)
    sources, targets, inputs, outputs = zip(*arcs, (0, states, FINAL, FINAL), strict=True)
    return make_fsa(sources, targets, inputs, np.zeros(len(sources)), outputs)


def _build_grammar(ngram: NGram, ids: Ids) -> k2.Fsa:
    """Build G, with a state for each history. `ids` has the model's id for each lexicon word."""
    backoff = len(ids) + 1
    word_labels = np.zeros(len(ngram.words), np.int64)
    word_labels[ids] = np.arange(1, backoff)
    word_labels[[START, END, UNSEEN]] = 0, FINAL, 0
    *level_starts, final = np.cumsum([1, *(len(level.keys) for level in ngram.levels[:-1])])

    def find_states(histories: Ids) -> Ids:
        """Return for each of `histories` the state of its longest suffix that the model has."""
        states = np.full(len(histories), _ROOT)
        for length, first in enumerate(level_starts[: histories.shape[1]], 1):
            found = ngram.locate(histories[:, -length:])
            states = np.where(found < 0, states, first + found)
        return states

    arcs: list[tuple[ArrayLike, ...]] = []  # sources, targets, labels, scores
    for order, level in enumerate(ngram.levels, 1):
        ngrams = ngram.ngrams(order)
        labels = word_labels[ngrams[:, -1]]
        reached = find_states(ngrams)
        targets = np.where(labels == FINAL, final, reached)
        arcs.append((find_states(ngrams[:, :-1]), targets, labels, level.log_probs))
        if order < ngram.order:
            arcs.append((reached, find_states(ngrams[:, 1:]), backoff, level.backoffs))
    unseen = 1 + np.flatnonzero(ids == UNSEEN)
    arcs.append((_ROOT, _ROOT, unseen, ngram.levels[0].log_probs[UNSEEN]))
    groups = [np.broadcast_arrays(*group) for group in arcs]
    sources, targets, labels, scores = map(np.concatenate, zip(*groups, strict=True))

    # k2 starts in state 0, so that changes places with the state after <s>.
    start = find_states(np.array([[START]]))[0]
    renumbered = np.arange(final + 1)
    renumbered[[0, start]] = start, 0
    outputs = np.where(labels == backoff, 0, labels)
    columns = renumbered[sources], renumbered[targets], labels, scores, outputs
    return make_fsa(*(column[labels != 0] for column in columns))
