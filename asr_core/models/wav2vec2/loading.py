"""Building a model of this family where no recipe's code comes with the weights."""

from asr_core.checkpoint.format import Checkpoint
from asr_core.features.config import FeatureConfig
from asr_core.features.extractor import build_extractor
from asr_core.models.base import LoadedModel, SpeechModel
from asr_core.models.wav2vec2 import vocabulary
from asr_core.models.wav2vec2.description import describe
from asr_core.models.wav2vec2.model import Wav2Vec2
from asr_core.models.wav2vec2.pretraining import PretrainingConfig
from asr_core.tokenizer import TextConfig


def load_from_transformers(name: str) -> LoadedModel:
    """Load the CTC model `name`, which is a folder or a name on the hub, with its own head."""
    description = describe(name)
    tokenizer = vocabulary.build_tokenizer(name, TextConfig(case="keep"))
    model = Wav2Vec2(name, len(tokenizer), own_head=True)
    features = FeatureConfig(description["sampling_rate"], kind="waveform")
    text = vocabulary.read_text_rules(name, description["config"], tokenizer)
    return LoadedModel(model.eval(), tokenizer, text, build_extractor(features))


def build_for_checkpoint(checkpoint: Checkpoint) -> SpeechModel:
    """Build the model of `checkpoint`, which is a pretraining run's or a file of fairseq's."""
    if not checkpoint.pieces:
        return PretrainingConfig().build()
    lora_rank = checkpoint.config.get("model", {}).get("lora_rank", 0)
    return Wav2Vec2(str(checkpoint), len(checkpoint.pieces), lora_rank=lora_rank)
