"""The stages before a search: the n-gram model, the lexicon and the graph."""

import hashlib
import logging
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from safetensors.numpy import load, save

from asr_core import __version__
from asr_core.data.manifest import Manifest
from asr_core.decoding.config import DecodeConfig
from asr_core.errors import Refused
from asr_core.lm.arpa import write_arpa
from asr_core.lm.cache import ArpaFile
from asr_core.lm.kneser_ney import estimate
from asr_core.lm.ngram import NGram
from asr_core.lm.words import WordModel, read_word_list, spell
from asr_core.storage import cache, files
from asr_core.text.scripts import lacks_word_spaces, split_mixed
from asr_core.tokenizer import TextConfig, Tokenizer

log = logging.getLogger(__name__)


class LanguageResources:
    """The n-gram model, the lexicon and the HLG graph of a search, each made when first needed.

    Args:
        config: The settings that say which of them are used, and where they come from.
        tokenizer: The acoustic model's tokenizer.
        text: The rules by which words are normalised.
        folder: Where to cache what is made. `decode.lm=train` needs one.
        prepare_train: Returns the training set, for `decode.lm=train`.
    """

    def __init__(
        self,
        config: DecodeConfig,
        tokenizer: Tokenizer,
        text: TextConfig,
        folder: Path | None = None,
        prepare_train: Callable[[], Manifest] | None = None,
    ) -> None:
        self.config = config
        self.tokenizer = tokenizer
        self.text = text
        self._folder = folder
        self._prepare_train = prepare_train

    @cached_property
    def arpa(self) -> Path | None:
        """The ARPA file, if one is used. For `decode.lm=train` it is estimated here."""
        source = self.config.lm_source
        order = self.config.lm_order
        if not source:
            return None
        if source != "train":
            return _require_file("decode.lm", source, "train, or an ARPA file")
        if self._prepare_train is None:
            raise Refused("There is no training text here to estimate from. Name an ARPA model.")
        train = self._prepare_train()
        # A graph spells each word with the space before it, so it cannot go by characters.
        by_characters = self.config.method != "hlg" and lacks_word_spaces(train.sample_texts())
        split = split_mixed if by_characters else str.split

        def write(path: Path) -> None:
            write_arpa(estimate(map(split, train.texts()), order), path)

        kind = f"lm{order}-characters" if by_characters else f"lm{order}"
        return self._get_or_create(
            f"{kind}-{train.fingerprint[:16]}-{__version__}", "lm.arpa", write
        )

    @cached_property
    def ngram(self) -> NGram | None:
        """The n-gram model, if one is used."""
        return self._file.ngram if self._file else None

    @cached_property
    def digest(self) -> str:
        """A hash of all that the lexicon and the graph are made from."""
        word_list = self._word_list
        inputs = [
            self._file.sha256 if self._file else None,
            files.sha256(word_list) if word_list else None,
        ]
        described = f"{__version__} {inputs} {bool(self.config.lexicon_source)} {self.text.key}"
        return hashlib.sha256(described.encode() + self.tokenizer.model).hexdigest()[:16]

    @cached_property
    def lexicon(self) -> dict[str, list[int]] | None:
        """The words that may be recognised, with their tokens; None if any word may be."""
        if not self.config.lexicon_source:
            return None
        if self._word_list:
            words = read_word_list(self._word_list, self.text)
        elif self._file:
            words = set(self._file.word_ids)
        else:
            raise Refused("decode.lexicon=lm takes the words of decode.lm. Set that as well.")
        spellings = spell(words, self.tokenizer, str(self._word_list or self.arpa))
        unspellable = sorted(words - spellings.keys())
        if unspellable:
            log.warning(
                f"The tokenizer cannot spell {len(unspellable)} words, such as {unspellable[-1]}."
            )
        if self._folder:
            pieces = self.tokenizer.pieces
            lines = []
            for word, tokens in spellings.items():
                lines.append(" ".join([word, *(pieces[token] for token in tokens)]) + "\n")
            write = partial(files.write_text, text="".join(lines))
            self._get_or_create(f"lexicon-{self.digest}", "lexicon.txt", write)
        return spellings

    def words(self, added: Iterable[str] = ()) -> WordModel:
        """Return the word-level scorer for a beam search, which also allows the `added` words."""
        ids = self._file.word_ids if self._file else None
        return WordModel(self.ngram, self.lexicon, self.text, ids=ids, added=added)

    @cached_property
    def graph(self) -> dict[str, np.ndarray] | None:
        """The arrays of the HLG graph, or None for any other method."""
        if self.config.method != "hlg":
            return None
        from asr_core.lattices.graph import compile_graph

        def build() -> dict[str, np.ndarray]:
            return compile_graph(self.words(), self.lexicon or {}, self.tokenizer)

        if not self._folder:
            return build()

        def write(path: Path) -> None:
            path.write_bytes(save(build()))

        path = self._get_or_create(f"graph-{self.digest}", "hlg.safetensors", write)
        return load(path.read_bytes())

    def prepare(self, last_stage: str | None) -> None:
        """Make the parts in turn, up to `last_stage`, or all of them if that is None."""
        for stage, part in (("lm", "ngram"), ("lexicon", "lexicon"), ("graph", "graph")):
            getattr(self, part)
            if stage == last_stage:
                return

    @cached_property
    def _file(self) -> ArpaFile | None:
        return ArpaFile(self.arpa, self.text) if self.arpa else None

    @property
    def _word_list(self) -> Path | None:
        source = self.config.lexicon_source
        if source is None or source == "lm":
            return None
        return _require_file("decode.lexicon", source, "lm, or a file with a word on each line")

    def _get_or_create(self, key: str, name: str, write: Callable[[Path], object]) -> Path:
        assert self._folder is not None
        files.make_folder(self._folder, "data.prepared_dir")
        path = cache.get_or_create(self._folder / key, name, write)
        log.info(f"Using {path}")
        return path


def _require_file(key: str, given: str, expected: str) -> Path:
    path = Path(given).expanduser()
    if not path.is_file():
        raise Refused(f"{key}={given} names no file. It must be null, {expected}.")
    return path
