"""What a recipe takes from `model.pretrained`: the features, the tokenizer and the model."""

import logging

from asr_core.checkpoint.format import TOKENIZER
from asr_core.data import TrainingData
from asr_core.errors import Refused
from asr_core.features.config import FeatureConfig
from asr_core.features.extractor import FeatureExtractor
from asr_core.models.encoders.features import build_features
from asr_core.models.encoders.fine_tuning import FineTuned, Tuning
from asr_core.models.encoders.heads import Head, choose_head
from asr_core.models.encoders.loading import build_model
from asr_core.models.encoders.source import PretrainedSource, find_source
from asr_core.models.encoders.vocabulary.languages import find_matches
from asr_core.models.extension import find_lacking
from asr_core.models.saved import being_built_for, saved_file
from asr_core.tokenizer import TextConfig, Tokenizer

log = logging.getLogger(__name__)


class PretrainedStart:
    """The link between the calls in which the trainer asks for those three.

    Only a run's first start asks for the tokenizer, and so reads the pretrained files. Later ones
    build all from their checkpoint.

    Args:
        name: The value of model.pretrained.
        choice: The value of model.head.

    Attributes:
        data: The training data, once the recipe has prepared it.
        language: The value of text.language, likewise.
    """

    def __init__(self, name: str, choice: str) -> None:
        self.data: TrainingData | None = None
        self.language: str | None = None
        self._name = name
        self._choice = choice
        self._source: PretrainedSource | None = None
        self._head = Head()

    def build_tokenizer(self, text: TextConfig) -> Tokenizer | None:
        """Choose the head, and return its tokenizer, or None for that of the training text."""
        self._head = choose_head(self._find_source(text), self._choice, text, self.data)
        return self._head.tokenizer

    def build_features(self, config: FeatureConfig) -> FeatureExtractor:
        """Return the model's extractor, under the run's `config`."""
        return build_features(self._find_source().description, config)

    def build_model(self, vocab_size: int, tuning: Tuning) -> FineTuned:
        """Build the model with the head that `build_tokenizer` has chosen."""
        source = self._find_source()
        self._require_extended()
        self._follow_language(source)
        return build_model(source, vocab_size, self._head, tuning)

    def _find_source(self, text: TextConfig | None = None) -> PretrainedSource:
        if being_built_for():
            return find_source(self._name)
        if self._source is None:  # Finding a checkpoint verifies all its bytes.
            self._source = find_source(self._name, text)
        return self._source

    def _require_extended(self) -> None:
        """Refuse model.head=extend where a checkpoint dictates a vocabulary that lacks letters."""
        if self._choice != "extend" or not (self.data and self.data.tokenizer):
            return
        saved = saved_file(TOKENIZER)
        lacking = find_lacking(Tokenizer(saved), self.data.tokenizer) if saved else []
        if lacking:
            raise Refused(
                f"The vocabulary of {being_built_for()} lacks {' '.join(lacking[:20])}, and "
                "model.head=extend cannot change that of a checkpoint. Run `asr export` on it, and "
                "start a new run with that folder as model.pretrained."
            )

    def _follow_language(self, source: PretrainedSource) -> None:
        """Give a trained adapter of MMS the name of the language that it now goes on with."""
        trained = source.description.get("language")
        if trained and self.language and not find_matches(self.language, [trained]):
            log.warning(
                f"This adapter was trained for {trained}, and goes on as that of {self.language}. "
                "To start from MMS's own for that language, begin a new run from MMS."
            )
            source.description["language"] = self.language
