"""Building a model of this family: for a recipe, or where no recipe comes with the weights."""

from asr_core.checkpoint.format import Checkpoint
from asr_core.models import hub
from asr_core.models.base import LoadedModel
from asr_core.models.encoders.backbone import Backbone
from asr_core.models.encoders.ctc import CtcModel
from asr_core.models.encoders.description import describe
from asr_core.models.encoders.fine_tuning import FineTuned, Tuning
from asr_core.models.encoders.heads import Head, choose_head
from asr_core.models.encoders.pretraining.model import PretrainingConfig
from asr_core.models.encoders.source import PretrainedSource, find_source
from asr_core.models.encoders.transducer.model import TransducerModel
from asr_core.models.vocabulary import case_for
from asr_core.tokenizer import TextConfig


def build_model(source: PretrainedSource, vocab_size: int, head: Head, tuning: Tuning) -> FineTuned:
    """Build the model of `source` with the kind of head that it has. See `CtcModel`."""
    model_class = TransducerModel if source.is_transducer else CtcModel
    return model_class(source, vocab_size, head, tuning)


def load_from_transformers(name: str, language: str | None) -> LoadedModel:
    """Load the model `name`, which is a folder or a name on the hub, with its own head.

    The `language` chooses among the adapters of MMS, and is passed over by any other model.
    """
    source = PretrainedSource(describe(name), name)
    head = choose_head(source, "own", TextConfig(case="keep", language=language))
    assert head.tokenizer
    model = build_model(source, len(head.tokenizer), head, Tuning())
    text = hub.read_text_rules(name, source.description["config"]) or TextConfig()
    text.case = case_for(text, head.tokenizer)
    return LoadedModel(model.eval(), head.tokenizer, text, model.extractor)


def build_for_checkpoint(checkpoint: Checkpoint) -> Backbone:
    """Build the model of `checkpoint`, which holds no source code. It may be fairseq's file."""
    if not checkpoint.pieces:
        return PretrainingConfig().build()
    tuning = Tuning(lora_rank=checkpoint.config.get("model", {}).get("lora_rank", 0))
    return build_model(find_source(str(checkpoint)), len(checkpoint.pieces), Head(), tuning)
