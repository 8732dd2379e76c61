"""Estimation of an n-gram model, with interpolated modified Kneser-Ney smoothing."""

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
    """Estimate a back-off model from text, without pruning.

    Args:
        sentences: The words of each sentence, without <s> and </s>.
        order: The length of the longest n-grams.
        words: Words that follow the special ones in the vocabulary, even if no sentence has them.
    """
    ids = {word: n for n, word in enumerate(dict.fromkeys([*SPECIAL_WORDS, *words]))}
    text = array("q")
    for sentence in sentences:
        known = (ids.setdefault(word, len(ids)) for word in sentence)
        text.extend([START, *(word for word in known if word not in (START, END)), END])
    counted = _count(np.asarray(text), order, len(ids))

    levels: list[Level] = []
    lower = np.array([1 / (len(ids) - 1)])  # Below the unigrams, all words but <s> are alike.
    for n, (keys, counts, suffixes) in enumerate(counted, 1):
        if n < order:
            # Lower orders count the different words that come before, where there can be any.
            contexts = np.bincount(counted[n].suffixes, minlength=len(keys))
            counts = np.where(contexts > 0, contexts, counts)
        histories = keys // len(ids)
        discounts = _estimate_discounts(counts)[counts.clip(max=3)]
        totals = np.bincount(histories, counts, len(lower))
        reserved = np.bincount(histories, discounts, len(lower))
        backoffs = np.where(totals > 0, reserved / totals.clip(min=1), 1.0)
        discounted = (counts - discounts) / totals[histories].clip(min=1)
        lower = discounted + backoffs[histories] * lower[suffixes]
        if levels:
            levels[-1].backoffs[:] = np.log(backoffs)
        levels.append(Level(keys, np.log(lower).astype(np.float32), np.zeros(len(keys), "f")))
    levels[0].log_probs[START] = -99 * np.log(10)  # This is how ARPA files say "never".
    return NGram(list(ids), levels)


def _count(text: Ids, order: int, size: int) -> list[_Counts]:
    unigrams = np.bincount(text[text != START], minlength=size)
    counted = [_Counts(np.arange(size), unigrams, np.zeros(size, np.int64))]
    # The index of the n-gram that ends at each place, or -1 if it would cross a <s>.
    ending = text
    for _ in range(1, order):
        places = 1 + np.flatnonzero((ending[:-1] >= 0) & (text[1:] != START))
        keys, first, indices, counts = np.unique(
            ending[places - 1] * size + text[places],
            return_index=True,
            return_inverse=True,
            return_counts=True,
        )
        counted.append(_Counts(keys, counts, ending[places[first]]))
        ending = np.full(len(text), -1)
        ending[places] = indices
    return counted


def _estimate_discounts(counts: Ids) -> NDArray[np.float64]:
    """Return Chen and Goodman's discounts for counts of 0, 1, 2 and more.

    Little text can put them out of range, and then fixed ones are used.
    """
    n = np.bincount(counts.clip(max=5), minlength=5)  # n[k] n-grams occur k times.
    k = np.arange(1, 4)
    if n[1:5].all():
        discounts = k - (k + 1) * n[1] / (n[1] + 2 * n[2]) * n[2:5] / n[1:4]
        if (discounts > 0).all():
            return np.concatenate([[0.0], discounts])
    return _FALLBACK_DISCOUNTS
