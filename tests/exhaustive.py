"""Search by trying every alignment. This must also import beside k2's old torch."""

import itertools
from collections import defaultdict

import torch

from asr_core.lm.ngram import END, START
from asr_core.tokenizer import Tokenizer, TokenizerConfig

SENTENCES = ["A AB B", "AB AB", "B BB A", "A A B", "BA"]


def small_tokenizer(kind="char"):
    """The special tokens, a word's start, A and B; with "bpe" also one longer piece."""
    return Tokenizer.train(SENTENCES, TokenizerConfig(kind, 7))


def random_log_probs(seed, *shape):
    generator = torch.Generator().manual_seed(seed)
    return (1.5 * torch.randn(*shape, generator=generator)).log_softmax(-1)


def alignments_by_transcript(log_probs, tokens):
    """For each token sequence, the scores of all paths over `tokens` that collapse to it."""
    paths = list(itertools.product(tokens, repeat=len(log_probs)))
    rows = defaultdict(list)
    scores = log_probs.double()[torch.arange(len(log_probs)), torch.tensor(paths)].sum(1)
    for row, path in enumerate(paths):
        rows[tuple(token for token, _ in itertools.groupby(path) if token)].append(row)
    return {transcript: scores[chosen] for transcript, chosen in rows.items()}


def sentence_log_prob(ngram, words):
    ids = [START, *(ngram.words.index(w) if w in ngram.words else 2 for w in words), END]
    histories = (tuple(ids[max(0, n - ngram.order + 1) : n]) for n in range(1, len(ids)))
    return sum(map(ngram.log_prob, histories, ids[1:]))
