"""N-gram models in the ARPA format."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from asr_core.errors import Refused
from asr_core.lm.ngram import END, SPECIAL_WORDS, START, UNSEEN, Ids, Level, NGram
from asr_core.storage.lines import numbered_blocks

_LN_10 = math.log(10)
_NEVER = -99.0
_BINARY = (b"mmap lm ", b"SRILM_BINARY")
_HEADING = re.compile(r"^[ \t]*(\\.*?|ngram[ \t].*?)[ \t]*$", re.MULTILINE)
_LINE_END = "\0"  # which no text has


class _Part(NamedTuple):
    """A heading or a count by itself, or else any number of other lines."""

    path: Path
    line: int
    text: str

    def where(self, row: int = 0) -> str:
        return f"{self.path}:{self.line + row}"


class _Entries(NamedTuple):
    words: NDArray[np.int32]  # (count, order)
    weights: NDArray[np.float32]  # (count, 2): the log probability, and the back-off weight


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
    parts = _parts(path)
    if not any(part.text == "\\data\\" for part in parts):
        raise Refused(f"{path} is not an ARPA model: it has no line \\data\\.")
    counts, part = [], _next(parts, path)
    while match := re.fullmatch(r"ngram\s+\d+\s*=\s*(\d+)", part.text):
        counts.append(int(match[1]))
        part = _next(parts, path)
    if not counts:
        raise Refused(f"{part.where()} must be `ngram 1=COUNT`. Correct the ARPA model.")
    ids = {word: n for n, word in enumerate(SPECIAL_WORDS)}
    model = NGram([], [])
    for order, count in enumerate(counts, 1):
        heading = f"\\{order}-grams:"
        if part.text != heading and not any(counts[order - 1 :]):
            break  # pruning has emptied the highest orders
        if part.text != heading:
            raise Refused(f"{part.where()} must be {heading}, as the header has {count} of them.")
        parsed = [_Entries(np.zeros((0, order), np.int32), np.zeros((0, 2), np.float32))]
        while not (part := _next(parts, path)).text.startswith("\\"):
            parsed.append(_parse(part, order, ids))
        entries = _Entries(*map(np.concatenate, zip(*parsed, strict=True)))
        del parsed
        if (found := len(entries.words)) != count:
            raise Refused(f"{path} has {found} {order}-grams, and its header says {count}.")
        if order == 1:
            entries = _settle_unknown(path, ids, entries)
            model.words = [*SPECIAL_WORDS, *(word for word, n in ids.items() if n > UNSEEN)]
        model.levels.append(_level(path, model, entries))
    if part.text != "\\end\\":
        raise Refused(f"{part.where()} must be \\end\\, as the header has {len(counts)} orders.")
    return model


def _parts(path: Path) -> Iterator[_Part]:
    if path.is_file():
        with suppress(OSError), path.open("rb") as file:
            if file.read(32).startswith(_BINARY):
                raise Refused(
                    f"{path} is in KenLM's or SRILM's binary format. Give the ARPA file that it "
                    "was made from."
                )
    for number, block in numbered_blocks(path):
        has_headings = "\\" in block or "ngram" in block
        for text in _HEADING.split(block) if has_headings else [block]:
            if text.strip():
                lines = text.lstrip(" \t\n")  # but a word may be any other blank
                yield _Part(path, number + text.count("\n", 0, len(text) - len(lines)), lines)
            number += text.count("\n")


def _next(parts: Iterator[_Part], path: Path) -> _Part:
    if (part := next(parts, None)) is None:
        raise Refused(f"{path} is cut short: it has no line \\end\\. Restore the file.")
    return part


def _parse(part: _Part, order: int, ids: dict[str, int]) -> _Entries:
    """All lines at once. Only if that fails are they tried in turn, to name the faulty one."""
    with suppress(ValueError, KeyError):
        return _parse_lines(part.text, order, ids)
    lines = [(row, line) for row, line in enumerate(part.text.split("\n")) if line.strip()]
    for row, line in lines:
        try:
            _parse_lines(line, order, ids)
        except KeyError as error:
            problem = f"has the word {error.args[0]}, which is not among the 1-grams"
            raise Refused(f"{part.where(row)} {problem}.") from None
        except ValueError:
            expected = f"a log probability, {order} words, and perhaps a back-off weight"
            raise Refused(f"{part.where(row)} must hold {expected}.") from None
    return _parse_lines("\n".join(line for _, line in lines), order, ids)  # the rest were blank


def _parse_lines(text: str, order: int, ids: dict[str, int]) -> _Entries:
    # Not at all white space: a word may hold a no-break space.
    spaced = f"{text}\n".replace("\t", " ").replace("\n", f" {_LINE_END} ")
    fields = np.array(list(filter(None, spaced.split(" "))), object)
    ends = np.flatnonzero(fields == np.array(_LINE_END, object))
    sizes = np.diff(ends, prepend=-1) - 1
    starts, sizes = (ends - sizes)[sizes > 0], sizes[sizes > 0]
    if not np.isin(sizes, (order + 1, order + 2)).all():
        raise ValueError
    weights, has_backoff = np.zeros((len(starts), 2)), sizes == order + 2
    weights[:, 0] = fields[starts].astype(float)
    weights[has_backoff, 1] = fields[starts[has_backoff] + order + 1].astype(float)
    if not (weights < math.inf).all():
        raise ValueError
    words: Any = fields[starts[:, None] + np.arange(1, order + 1)].ravel().tolist()
    if order == 1:
        for word in words:
            ids.setdefault(word, len(ids))
    numbers = np.fromiter(map(ids.__getitem__, words), np.int32, len(words))
    return _Entries(numbers.reshape(-1, order), (weights.clip(min=_NEVER) * _LN_10).astype("f"))


def _settle_unknown(path: Path, ids: dict[str, int], unigrams: _Entries) -> _Entries:
    """Kaldi's recipes call it <UNK>. Beside KenLM's own <unk>, that is a word like any other."""
    words, weights = unigrams
    if START not in words or END not in words:
        raise Refused(f"{path} lacks <s> or </s>. Estimate the model on whole sentences.")
    if UNSEEN in words:
        return unigrams
    if other := ids.get("<UNK>"):
        renumbered = [*range(other), UNSEEN, *range(other, len(ids) - 1)]
        ids.update({word: renumbered[n] for word, n in ids.items()})
        return _Entries(np.array(renumbered, np.int32)[words], weights)
    rarest = weights[words[:, 0] != START, 0].min()
    added = np.array([[rarest, 0]], np.float32)
    return _Entries(np.insert(words, len(words), UNSEEN, axis=0), np.concatenate([weights, added]))


def _level(path: Path, model: NGram, entries: _Entries) -> Level:
    ngrams, weights = entries
    keys = _prefixes(model, ngrams[:, :-1]) * len(model.words) + ngrams[:, -1]
    rows = keys.argsort()
    keys = keys[rows]
    if len(twice := rows[1:][keys[1:] == keys[:-1]]):
        ngram = " ".join(model.words[word] for word in ngrams[twice[0]])
        raise Refused(f'{path} has "{ngram}" twice. Correct the model.')
    return Level(keys, weights[rows, 0], weights[rows, 1])


def _prefixes(model: NGram, ngrams: NDArray[np.integer]) -> Ids:
    """The index of each in its level. Those that pruning has taken out are put back.

    They get the probability that backing off gives them, and no weight, so no score changes.
    """
    indices, size = model.locate(ngrams), len(model.words)
    if not len(missing := np.unique(ngrams[indices < 0], axis=0)):
        return indices
    order, keys = ngrams.shape[1], _prefixes(model, missing[:, :-1]) * size + missing[:, -1]
    old = model.levels[order - 1]
    places = old.keys.searchsorted(keys)  # `missing` is sorted as the keys are
    added = zip(old, (keys, model.log_probs(missing), np.zeros(len(keys))), strict=True)
    model.levels[order - 1] = new = Level(*(np.insert(x, places, more) for x, more in added))
    if order < model.order:  # the next level's keys hold indices into this one
        above = model.levels[order].keys
        above[:] = new.keys.searchsorted(old.keys)[above // size] * size + above % size
    return model.locate(ngrams)
