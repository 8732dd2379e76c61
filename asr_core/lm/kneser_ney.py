"""Estimating an n-gram model, with interpolated modified Kneser-Ney smoothing."""

from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from asr_core.lm.ngram import END, SPECIAL_WORDS, START, Ids, Level, NGram

_FALLBACK_DISCOUNTS = np.array([0.0, 0.5, 1.0, 1.5])


class _Counts(NamedTuple):
    keys: Ids
    counts: Ids
    suffixes: Ids  # the index of the last n - 1 words, in the level below


def estimate(sentences: Iterable[Sequence[str]], order: int, words: Iterable[str] = ()) -> NGram:
    """`words` follow the special ones in the vocabulary, also if no sentence has them."""
    ids = {word: n for n, word in enumerate(dict.fromkeys([*SPECIAL_WORDS, *words]))}
    text = array("q")
    for sentence in sentences:
        known = (ids.setdefault(word, len(ids)) for word in sentence)
        text.extend([START, *(word for word in known if word not in (START, END)), END])
    counted = _count(np.asarray(text), order, len(ids))

    levels: list[Level] = []
    lower = np.array([1 / (len(ids) - 1)])  # below the unigrams, all words but <s> are alike
    for n, (keys, counts, suffixes) in enumerate(counted, 1):
        if n < order:  # count the words that come before instead, where there can be any
            contexts = np.bincount(counted[n].suffixes, minlength=len(keys))
            counts = np.where(contexts > 0, contexts, counts)
        histories = keys // len(ids)
        discounts = _discounts(counts)[counts.clip(max=3)]
        totals = np.bincount(histories, counts, len(lower))
        freed = np.bincount(histories, discounts, len(lower))
        backoffs = np.where(totals > 0, freed / totals.clip(min=1), 1.0)
        own = (counts - discounts) / totals[histories].clip(min=1)
        lower = own + backoffs[histories] * lower[suffixes]
        if levels:
            levels[-1].backoffs[:] = np.log(backoffs)
        levels.append(Level(keys, np.log(lower).astype(np.float32), np.zeros(len(keys), "f")))
    levels[0].log_probs[START] = -99 * np.log(10)  # how ARPA files say "never"
    return NGram(list(ids), levels)


def _count(text: Ids, order: int, size: int) -> list[_Counts]:
    unigrams = np.bincount(text[text != START], minlength=size)
    counted = [_Counts(np.arange(size), unigrams, np.zeros(size, np.int64))]
    ending = text  # the index of the n-gram that ends at each place; -1 if it would cross a <s>
    for _ in range(1, order):
        places = 1 + np.flatnonzero((ending[:-1] >= 0) & (text[1:] != START))
        keys, first, indices, counts = np.unique(
            ending[places - 1] * size + text[places], True, True, True
        )
        counted.append(_Counts(keys, counts, ending[places[first]]))
        ending = np.full(len(text), -1)
        ending[places] = indices
    return counted


def _discounts(counts: Ids) -> NDArray[np.float64]:
    """For counts of 0, 1, 2 and more. Little text can put Chen and Goodman's out of range."""
    have, times = np.bincount(counts.clip(max=5), minlength=5), np.arange(1, 4)
    if have[1:5].all():
        discounts = times - (times + 1) * have[1] / (have[1] + 2 * have[2]) * have[2:5] / have[1:4]
        if (discounts > 0).all():
            return np.concatenate([[0.0], discounts])
    return _FALLBACK_DISCOUNTS
