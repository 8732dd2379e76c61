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
    """Each part is made when it is first needed. With a `folder`, it is kept there for later."""

    def __init__(
        self,
        config: DecodeConfig,
        tokenizer: Tokenizer,
        text: TextConfig,
        folder: Path | None = None,
        prepare_train: Callable[[], Manifest] | None = None,
    ) -> None:
        self.config, self.tokenizer, self._text = config, tokenizer, text
        self._folder, self._prepare_train = folder, prepare_train

    @cached_property
    def arpa(self) -> Path | None:
        source, order = self.config.lm_source, self.config.lm_order
        if source != "train":
            return _existing("decode.lm", source, "train, or an ARPA file") if source else None
        if self._prepare_train is None:
            raise Refused("There is no training text here to estimate from. Name an ARPA model.")
        train = self._prepare_train()
        # A graph spells each word with the space before it, so it cannot go by characters.
        by_characters = self.config.method != "hlg" and lacks_word_spaces(train.some_texts())
        split = split_mixed if by_characters else str.split

        def write(path: Path) -> None:
            write_arpa(estimate(map(split, train.texts()), order), path)

        kind = f"lm{order}-characters" if by_characters else f"lm{order}"
        return self._kept(f"{kind}-{train.fingerprint[:16]}-{__version__}", "lm.arpa", write)

    @cached_property
    def ngram(self) -> NGram | None:
        return self._file.ngram if self._file else None

    @cached_property
    def digest(self) -> str:
        """Identifies all that the lexicon and the graph are made from."""
        listed = self._word_list
        inputs = [self._file and self._file.sha256, listed and files.sha256(listed)]
        described = f"{__version__} {inputs} {bool(self.config.lexicon_source)} {self._text.key}"
        return hashlib.sha256(described.encode() + self.tokenizer.model).hexdigest()[:16]

    @cached_property
    def lexicon(self) -> dict[str, list[int]] | None:
        """The words that may be recognised, with their tokens."""
        if not self.config.lexicon_source:
            return None
        if self._word_list:
            words = read_word_list(self._word_list, self._text)
        elif self._file:
            words = set(self._file.word_ids)
        else:
            raise Refused("decode.lexicon=lm takes the words of decode.lm. Set that as well.")
        spellings = spell(words, self.tokenizer, str(self._word_list or self.arpa))
        if lost := sorted(words - spellings.keys()):
            log.warning(f"The tokenizer cannot spell {len(lost)} words, such as {lost[-1]}.")
        if self._folder:
            pieces = self.tokenizer.pieces
            rows = (" ".join([w, *(pieces[n] for n in ids)]) + "\n" for w, ids in spellings.items())
            text = "".join(rows)
            write = partial(files.write_text, text=text)
            self._kept(f"lexicon-{self.digest}", "lexicon.txt", write)
        return spellings

    def words(self, added: Iterable[str] = ()) -> WordModel:
        ids = self._file.word_ids if self._file else None
        return WordModel(self.ngram, self.lexicon, self._text, ids=ids, added=added)

    @cached_property
    def graph(self) -> dict[str, np.ndarray] | None:
        if self.config.method != "hlg":
            return None
        from asr_core.lattices.graph import compile_graph

        def build() -> dict[str, np.ndarray]:
            return compile_graph(self.words(), self.lexicon or {}, self.tokenizer)

        if not self._folder:
            return build()

        def write(path: Path) -> None:
            path.write_bytes(save(build()))

        path = self._kept(f"graph-{self.digest}", "hlg.safetensors", write)
        return load(path.read_bytes())

    def prepare(self, last_stage: str | None) -> None:
        """Make the parts in turn, up to `last_stage`."""
        for stage, part in (("lm", "ngram"), ("lexicon", "lexicon"), ("graph", "graph")):
            getattr(self, part)
            if stage == last_stage:
                return

    @cached_property
    def _file(self) -> ArpaFile | None:
        return ArpaFile(self.arpa, self._text) if self.arpa else None

    @property
    def _word_list(self) -> Path | None:
        source = self.config.lexicon_source
        if source is None or source == "lm":
            return None
        return _existing("decode.lexicon", source, "lm, or a file with a word on each line")

    def _kept(self, key: str, name: str, write: Callable[[Path], object]) -> Path:
        assert self._folder is not None
        files.make_folder(self._folder, "data.prepared_dir")
        path = cache.get_or_create(self._folder / key, name, write)
        log.info(f"Using {path}")
        return path


def _existing(key: str, given: str, expected: str) -> Path:
    if not (path := Path(given).expanduser()).is_file():
        raise Refused(f"{key}={given} names no file. It must be null, {expected}.")
    return path
