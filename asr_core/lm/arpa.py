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
_MIN_LOG10_PROB = -99.0
_BINARY_MAGIC = (b"mmap lm ", b"SRILM_BINARY")
_HEADING = re.compile(r"^[ \t]*(\\.*?|ngram[ \t].*?)[ \t]*$", re.MULTILINE)
_LINE_END = "\0"  # No text has this character.


class _Chunk(NamedTuple):
    """A heading or a count by itself, or else any number of other lines."""

    path: Path
    line: int
    text: str

    def where(self, row: int = 0) -> str:
        """Return `file:line` for a `row` of this chunk, counted from 0."""
        return f"{self.path}:{self.line + row}"


class _Entries(NamedTuple):
    words: NDArray[np.int32]  # (count, order)
    weights: NDArray[np.float32]  # (count, 2): the log probability, and the back-off weight


def write_arpa(model: NGram, path: Path) -> None:
    """Write `model` to `path` as an ARPA file, with logarithms to base 10."""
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
    """Read the ARPA file at `path`, which may be compressed.

    A model that lacks <unk> gets one, as likely as its rarest word. A faulty file is refused, with
    its line where there is one.
    """
    chunks = _read_chunks(path)
    if not any(chunk.text == "\\data\\" for chunk in chunks):
        raise Refused(f"{path} is not an ARPA model: it has no line \\data\\.")
    counts = []
    chunk = _next_chunk(chunks, path)
    while match := re.fullmatch(r"ngram\s+\d+\s*=\s*(\d+)", chunk.text):
        counts.append(int(match[1]))
        chunk = _next_chunk(chunks, path)
    if not counts:
        raise Refused(f"{chunk.where()} must be `ngram 1=COUNT`. Correct the ARPA model.")
    ids = {word: n for n, word in enumerate(SPECIAL_WORDS)}
    model = NGram([], [])
    for order, count in enumerate(counts, 1):
        heading = f"\\{order}-grams:"
        if chunk.text != heading and not any(counts[order - 1 :]):
            break  # Pruning has emptied the highest orders.
        if chunk.text != heading:
            raise Refused(f"{chunk.where()} must be {heading}, as the header has {count} of them.")
        parsed = [_Entries(np.zeros((0, order), np.int32), np.zeros((0, 2), np.float32))]
        chunk = _next_chunk(chunks, path)
        while not chunk.text.startswith("\\"):
            parsed.append(_parse(chunk, order, ids))
            chunk = _next_chunk(chunks, path)
        entries = _Entries(*map(np.concatenate, zip(*parsed, strict=True)))
        del parsed
        found = len(entries.words)
        if found != count:
            raise Refused(f"{path} has {found} {order}-grams, and its header says {count}.")
        if order == 1:
            entries = _ensure_unknown(path, ids, entries)
            model.words = [*SPECIAL_WORDS, *(word for word, n in ids.items() if n > UNSEEN)]
        model.levels.append(_build_level(path, model, entries))
    if chunk.text != "\\end\\":
        raise Refused(f"{chunk.where()} must be \\end\\, as the header has {len(counts)} orders.")
    return model


def _read_chunks(path: Path) -> Iterator[_Chunk]:
    if path.is_file():
        with suppress(OSError), path.open("rb") as file:
            if file.read(32).startswith(_BINARY_MAGIC):
                raise Refused(
                    f"{path} is in KenLM's or SRILM's binary format. Give the ARPA file that it "
                    "was made from."
                )
    for number, block in numbered_blocks(path):
        has_headings = "\\" in block or "ngram" in block
        for text in _HEADING.split(block) if has_headings else [block]:
            if text.strip():
                lines = text.lstrip(" \t\n")  # Any other white space may be a word.
                yield _Chunk(path, number + text.count("\n", 0, len(text) - len(lines)), lines)
            number += text.count("\n")


def _next_chunk(chunks: Iterator[_Chunk], path: Path) -> _Chunk:
    chunk = next(chunks, None)
    if chunk is None:
        raise Refused(f"{path} is cut short: it has no line \\end\\. Restore the file.")
    return chunk


def _parse(chunk: _Chunk, order: int, ids: dict[str, int]) -> _Entries:
    """Parse all lines at once; only if that fails, one by one, to name the faulty line."""
    with suppress(ValueError, KeyError):
        return _parse_lines(chunk.text, order, ids)
    lines = [(row, line) for row, line in enumerate(chunk.text.split("\n")) if line.strip()]
    for row, line in lines:
        try:
            _parse_lines(line, order, ids)
        except KeyError as error:
            problem = f"has the word {error.args[0]}, which is not among the 1-grams"
            raise Refused(f"{chunk.where(row)} {problem}.") from None
        except ValueError:
            expected = f"a log probability, {order} words, and perhaps a back-off weight"
            raise Refused(f"{chunk.where(row)} must hold {expected}.") from None
    # No line is faulty, so the failure came from one with nothing but white space.
    return _parse_lines("\n".join(line for _, line in lines), order, ids)


def _parse_lines(text: str, order: int, ids: dict[str, int]) -> _Entries:
    # Only spaces and tabs separate fields, since a word may hold a no-break space.
    spaced = f"{text}\n".replace("\t", " ").replace("\n", f" {_LINE_END} ")
    fields = np.array(list(filter(None, spaced.split(" "))), object)
    ends = np.flatnonzero(fields == np.array(_LINE_END, object))
    sizes = np.diff(ends, prepend=-1) - 1
    starts = (ends - sizes)[sizes > 0]
    sizes = sizes[sizes > 0]
    if not np.isin(sizes, (order + 1, order + 2)).all():
        raise ValueError
    weights = np.zeros((len(starts), 2))
    has_backoff = sizes == order + 2
    weights[:, 0] = fields[starts].astype(float)
    weights[has_backoff, 1] = fields[starts[has_backoff] + order + 1].astype(float)
    if not (weights < math.inf).all():
        raise ValueError
    words: Any = fields[starts[:, None] + np.arange(1, order + 1)].ravel().tolist()
    if order == 1:
        for word in words:
            ids.setdefault(word, len(ids))
    numbers = np.fromiter(map(ids.__getitem__, words), np.int32, len(words))
    return _Entries(
        numbers.reshape(-1, order), (weights.clip(min=_MIN_LOG10_PROB) * _LN_10).astype("f")
    )


def _ensure_unknown(path: Path, ids: dict[str, int], unigrams: _Entries) -> _Entries:
    """Give the unigrams an <unk> if they lack one, and renumber `ids` to match.

    Kaldi's recipes call it <UNK>. Beside KenLM's own <unk>, that is a word like any other.
    """
    words, weights = unigrams
    if START not in words or END not in words:
        raise Refused(f"{path} lacks <s> or </s>. Estimate the model on whole sentences.")
    if UNSEEN in words:
        return unigrams
    other = ids.get("<UNK>")
    if other:
        renumbered = [*range(other), UNSEEN, *range(other, len(ids) - 1)]
        ids.update({word: renumbered[n] for word, n in ids.items()})
        return _Entries(np.array(renumbered, np.int32)[words], weights)
    rarest = weights[words[:, 0] != START, 0].min()
    added = np.array([[rarest, 0]], np.float32)
    return _Entries(np.insert(words, len(words), UNSEEN, axis=0), np.concatenate([weights, added]))


def _build_level(path: Path, model: NGram, entries: _Entries) -> Level:
    ngrams, weights = entries
    keys = _ensure_prefixes(model, ngrams[:, :-1]) * len(model.words) + ngrams[:, -1]
    rows = keys.argsort()
    keys = keys[rows]
    repeated = rows[1:][keys[1:] == keys[:-1]]
    if len(repeated):
        ngram = " ".join(model.words[word] for word in ngrams[repeated[0]])
        raise Refused(f'{path} has "{ngram}" twice. Correct the model.')
    return Level(keys, weights[rows, 0], weights[rows, 1])


def _ensure_prefixes(model: NGram, ngrams: NDArray[np.integer]) -> Ids:
    """Return the index of each n-gram in its level, after restoring those that were pruned.

    They get the probability that backing off gives them, and no weight, so no score changes.
    """
    indices = model.locate(ngrams)
    size = len(model.words)
    missing = np.unique(ngrams[indices < 0], axis=0)
    if not len(missing):
        return indices
    order = ngrams.shape[1]
    keys = _ensure_prefixes(model, missing[:, :-1]) * size + missing[:, -1]
    old = model.levels[order - 1]
    places = old.keys.searchsorted(keys)  # `missing` is sorted as the keys are.
    new = Level(
        np.insert(old.keys, places, keys),
        np.insert(old.log_probs, places, model.log_probs(missing)),
        np.insert(old.backoffs, places, 0),
    )
    model.levels[order - 1] = new
    if order < model.order:  # The next level's keys hold indices into this one.
        above = model.levels[order].keys
        above[:] = new.keys.searchsorted(old.keys)[above // size] * size + above % size
    return model.locate(ngrams)
