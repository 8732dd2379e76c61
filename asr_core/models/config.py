"""The base of every recipe's `model` settings: dropout, and those of a pretrained model."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import ClassVar

from asr_core.data import TrainingData
from asr_core.errors import (
    require,
    require_choice,
    require_fraction,
    require_not_negative,
    require_positive,
)
from asr_core.features.config import FeatureConfig
from asr_core.features.extractor import FeatureExtractor, build_extractor
from asr_core.models.base import SpeechModel
from asr_core.models.encoders.fine_tuning import Tuning
from asr_core.models.encoders.start import PretrainedStart
from asr_core.models.whisper.codec import load_codec
from asr_core.models.whisper.description import build_config, describe
from asr_core.models.whisper.features import WhisperFeatures
from asr_core.models.whisper.model import Whisper
from asr_core.tokenizer import TextConfig, Tokenizer

_SIZES = ("dim", "heads", "hidden_dim", "layers", "kernel_size", "subsampling_channels")
_COUNTS = ("attention_locality", "decoder_layers", "freeze_updates", "lora_rank", "joiner_dim")


@dataclass(kw_only=True)
class ModelConfig:
    """The base of a recipe's `model` settings.

    A subclass adds the sizes of its model. Those that are named like the conformer's are checked.

    Attributes:
        dropout (probability): The dropout rate. 0 turns off all randomness in the model, also a
            pretrained model's masks and layer drop, and all that a Zipformer skips. A Zipformer's
            dropout starts at three times this rate.
        pretrained: A model to fine-tune in place of the recipe's own: a name on the Hugging Face
            hub, which may be `NAME@REVISION`, or a folder from `save_pretrained`. For wav2vec 2.0
            it may also be a run or checkpoint of asr-core, or a fairseq file. For the Zipformer it
            is icefall's checkpoint, or a folder with that and its `bpe.model`.
        family: The kind of that model, which the presets set: `whisper`; `encoder` for any that
            has a CTC or transducer head in transformers, such as Parakeet, w2v-BERT, MMS and
            wav2vec 2.0; or `zipformer`, which replaces the recipe's model also without one.
        head: For a pretrained model: `own` keeps its output layer and vocabulary, `extend` also
            adds the letters or pieces that your text needs, and `new` starts a layer for your
            text's tokens. `auto` keeps or extends it, unless the model has none or its tokens do
            not suit the text. Whisper always keeps its own.
        freeze_updates (updates): For so long only a pretrained model's head, or Whisper's decoder,
            is trained. It is fairseq's `freeze_finetune_updates`.
        freeze_feature_extractor: Whether a pretrained model's convolutions stay frozen. They then
            get no gradient buffer and no optimizer state.
        layer_drop (probability): The chance of skipping each layer of a pretrained encoder, apart
            from the first. It is drawn once for a whole update.
        mask_time (fraction): About the share of the frames that are masked within wav2vec 2.0,
            MMS or w2v-BERT, in spans of 10. The first two have no SpecAugment.
        mask_channels (fraction): About the share of those models' channels that are masked, in
            spans of 64.
        lora_rank (rank): Above 0, a pretrained model's transformer is frozen, and LoRA adapters of
            this rank are trained, with a scale of 2. It needs the extra `lora`.
        adapter_only: Whether an MMS model is frozen but for the adapter and the head of
            `text.language`.
    """

    families: ClassVar[tuple[str, ...]] = ("encoder", "whisper")

    dropout: float = 0.1
    pretrained: str | None = None
    family: str = "encoder"
    head: str = "auto"
    freeze_updates: int = 0
    freeze_feature_extractor: bool = True
    layer_drop: float = 0.1
    mask_time: float = 0.3
    mask_channels: float = 0.25
    lora_rank: int = 0
    adapter_only: bool = False

    def __post_init__(self) -> None:
        require_choice("model.family", self.family, self.families)
        require_choice("model.head", self.head, ("auto", "own", "extend", "new"))
        require_fraction("model", self, "dropout", "layer_drop", "mask_time", "mask_channels")
        given = {name: x for name, x in vars(self).items() if isinstance(x, int | float)}
        require_positive("model", self, *(name for name in _SIZES if name in given))
        require_not_negative("model", self, *(name for name in _COUNTS if name in given))
        dim = given.get("dim", 0)
        heads = given.get("heads", 1)
        kernel = given.get("kernel_size", 1)
        require(dim % heads == 0, "model.dim", dim, f"a multiple of model.heads={heads}")
        require(kernel % 2 == 1, "model.kernel_size", kernel, "odd")
        has_effect = bool(self.pretrained) or not self.lora_rank
        require(has_effect, "model.lora_rank", self.lora_rank, "0 without model.pretrained")

    @property
    def is_whisper(self) -> bool:
        """True if the model to fine-tune is Whisper, which has a loss of its own."""
        return bool(self.pretrained) and self.family == "whisper"

    @property
    def needs_language(self) -> bool:
        """True for Whisper and for an adapter of MMS, which must be told what is spoken."""
        return self.is_whisper or (bool(self.pretrained) and self.adapter_only)

    def fit_to(self, data: TrainingData, text: TextConfig) -> None:
        """Show the training data to a pretrained model, whose `head` is chosen or extended by it.

        Args:
            data: The prepared data. Call this before `prepare_data` returns it.
            text: The `text` settings.
        """
        self._start.data = data
        self._start.language = text.language

    @cached_property
    def _start(self) -> PretrainedStart:
        return PretrainedStart(self.pretrained or "", self.head)

    def build_pretrained(self, vocab_size: int) -> SpeechModel:
        """Build the model that `pretrained` names, for the `vocab_size` tokens of the run.

        It keeps as much of the pretrained head as `own_tokenizer` has kept of the vocabulary.
        """
        require(bool(self.pretrained), "model.pretrained", "null", "a model's name or folder")
        if self.is_whisper:
            return Whisper(
                self.pretrained or "",
                freeze_updates=self.freeze_updates,
                freeze_convolutions=self.freeze_feature_extractor,
                dropout=self.dropout,
                lora_rank=self.lora_rank,
            )
        tuning = Tuning(**{each.name: getattr(self, each.name) for each in fields(Tuning)})
        return self._start.build_model(vocab_size, tuning)

    def own_tokenizer(self, text: TextConfig) -> Tokenizer | None:
        """Return the tokenizer of a pretrained model's head, kept or extended, for `text`.

        With a new head it returns None, and the tokenizer is learnt from the training text.
        """
        if self.is_whisper:
            return load_codec(self.pretrained or "")
        return self._start.build_tokenizer(text) if self.pretrained else None

    def own_features(self, features: FeatureConfig) -> FeatureExtractor:
        """Return a pretrained model's own features, or else those that `features` describes."""
        if self.is_whisper:
            return WhisperFeatures(features, build_config(describe(self.pretrained or "")))
        if self.pretrained:
            return self._start.build_features(features)
        return build_extractor(features)
