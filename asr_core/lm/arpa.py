"""N-gram models in the ARPA format."""

import math
import re
from array import array
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from asr_core.errors import Refused
from asr_core.lines import numbered_lines
from asr_core.lm.ngram import END, SPECIAL_WORDS, START, UNSEEN, Ids, Level, NGram

_LN_10 = math.log(10)
_NEVER = -99.0
_BINARY = (b"mmap lm ", b"SRILM_BINARY")
_Lines = Iterator[tuple[str, str]]


def write_arpa(model: NGram, path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.write("\\data\\\n")
        file.writelines(f"ngram {n}={len(each.keys)}\n" for n, each in enumerate(model.levels, 1))
        for order, level in enumerate(model.levels, 1):
            file.write(f"\n\\{order}-grams:\n")
            rows = zip(model.ngrams(order), level.log_probs, level.backoffs, strict=True)
            for ngram, log_prob, backoff in rows:
                words = " ".join(model.words[word] for word in ngram)
                weight = f"\t{backoff / _LN_10:.7g}" if backoff else ""
                file.write(f"{log_prob / _LN_10:.7g}\t{words}{weight}\n")
        file.write("\n\\end\\\n")


def read_arpa(path: Path) -> NGram:
    """A model that lacks <unk> gets one, as likely as its rarest word."""
    lines = _lines(path)
    if not any(line == "\\data\\" for _, line in lines):
        raise Refused(f"{path} is not an ARPA model: it has no line \\data\\.")
    counts, (where, heading) = [], _next(lines, path)
    while match := re.fullmatch(r"ngram\s+\d+\s*=\s*(\d+)", heading):
        counts.append(int(match[1]))
        where, heading = _next(lines, path)
    if not counts:
        raise Refused(f"{where} must be `ngram 1=COUNT`. Correct the ARPA model.")
    ids = {word: n for n, word in enumerate(SPECIAL_WORDS)}
    model = NGram([], [])
    for order, count in enumerate(counts, 1):
        if heading != f"\\{order}-grams:" and not any(counts[order - 1 :]):
            break  # pruning has emptied the highest orders
        if heading != f"\\{order}-grams:":
            raise Refused(f"{where} must be \\{order}-grams:, as the header has {count} of them.")
        words, weights = array("i"), array("f")
        where, heading = _next(lines, path)
        while not heading.startswith("\\"):
            _parse(where, heading, order, ids, words, weights)
            where, heading = _next(lines, path)
        if (found := len(words) // order) != count:
            raise Refused(f"{path} has {found} {order}-grams, and its header says {count}.")
        if order == 1:
            _settle_unknown(path, ids, words, weights)
            model.words = [*SPECIAL_WORDS, *(word for word, n in ids.items() if n > UNSEEN)]
        model.levels.append(_level(path, model, order, words, weights))
    if heading != "\\end\\":
        raise Refused(f"{where} must be \\end\\, as the header has {len(counts)} orders.")
    return model


def _lines(path: Path) -> _Lines:
    if path.is_file():
        with suppress(OSError), path.open("rb") as file:
            if file.read(32).startswith(_BINARY):
                raise Refused(
                    f"{path} is in KenLM's or SRILM's binary format. Give the ARPA file that it "
                    "was made from."
                )
    for number, line in numbered_lines(path):
        if line.strip():  # but only spaces and tabs are stripped: a word may be any other blank
            yield f"{path}:{number}", line.strip(" \t")


def _next(lines: _Lines, path: Path) -> tuple[str, str]:
    if (line := next(lines, None)) is None:
        raise Refused(f"{path} is cut short: it has no line \\end\\. Restore the file.")
    return line


def _parse(
    where: str,
    line: str,
    order: int,
    ids: dict[str, int],
    words: "array[int]",
    weights: "array[float]",
) -> None:
    # Not at all white space: a word may hold a no-break space.
    first, *fields = filter(None, line.replace("\t", " ").split(" "))
    try:
        (backoff,) = map(float, fields[order:] or "0")
        if len(fields) < order or not (float(first) < math.inf and backoff < math.inf):
            raise ValueError
    except ValueError:
        raise Refused(
            f"{where} must hold a log probability, {order} words, and perhaps a back-off weight."
        ) from None
    weights.extend((max(float(first), _NEVER) * _LN_10, max(backoff, _NEVER) * _LN_10))
    for word in fields[:order]:
        if order > 1 and word not in ids:
            raise Refused(f"{where} has the word {word}, which is not among the 1-grams.")
        words.append(ids.setdefault(word, len(ids)))


def _settle_unknown(
    path: Path, ids: dict[str, int], words: "array[int]", weights: "array[float]"
) -> None:
    """Kaldi's recipes call it <UNK>. Beside KenLM's own <unk>, that is a word like any other."""
    if START not in words or END not in words:
        raise Refused(f"{path} lacks <s> or </s>. Estimate the model on whole sentences.")
    if UNSEEN not in words and (other := ids.get("<UNK>")):
        renumbered = [*range(other), UNSEEN, *range(other, len(ids) - 1)]
        ids.update({word: renumbered[n] for word, n in ids.items()})
        words[:] = array("i", (renumbered[n] for n in words))
    if UNSEEN not in words:
        rarest = min(p for word, p in zip(words, weights[::2], strict=True) if word != START)
        words.append(UNSEEN)
        weights.extend((rarest, 0.0))


def _level(
    path: Path, model: NGram, order: int, words: "array[int]", weights: "array[float]"
) -> Level:
    ngrams = np.asarray(words).reshape(-1, order)
    keys = _prefixes(model, ngrams[:, :-1]) * len(model.words) + ngrams[:, -1]
    rows = keys.argsort()
    keys = keys[rows]
    if len(twice := rows[1:][keys[1:] == keys[:-1]]):
        ngram = " ".join(model.words[word] for word in ngrams[twice[0]])
        raise Refused(f'{path} has "{ngram}" twice. Correct the model.')
    return Level(keys, np.asarray(weights)[::2][rows], np.asarray(weights)[1::2][rows])


def _prefixes(model: NGram, ngrams: Ids) -> Ids:
    """The index of each in its level. Those that pruning has taken out are put back.

    They get the probability that backing off gives them, and no weight, so no score changes.
    """
    indices, size = model.locate(ngrams), len(model.words)
    if not len(missing := np.unique(ngrams[indices < 0], axis=0)):
        return indices
    order, keys = ngrams.shape[1], _prefixes(model, missing[:, :-1]) * size + missing[:, -1]
    log_probs = [model.log_prob(tuple(each[:-1]), each[-1]) for each in missing.tolist()]
    old = model.levels[order - 1]
    places = old.keys.searchsorted(keys)  # `missing` is sorted as the keys are
    added = zip(old, (keys, np.array(log_probs), np.zeros(len(keys))), strict=True)
    model.levels[order - 1] = new = Level(*(np.insert(x, places, more) for x, more in added))
    if order < model.order:  # the next level's keys hold indices into this one
        above = model.levels[order].keys
        above[:] = new.keys.searchsorted(old.keys)[above // size] * size + above % size
    return model.locate(ngrams)
