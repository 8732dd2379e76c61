import pytest
import torch

from asr_core.features.config import FeatureConfig
from asr_core.features.extractor import build_extractor
from asr_core.layers import SpeechModel
from asr_core.models import signature
from asr_core.models.signature import compute_signature, differing_parts
from tests.support import load_recipe

FEATURES = build_extractor(FeatureConfig())
SIZES = {"dim": 32, "heads": 2, "hidden_dim": 32, "layers": 12, "subsampling_channels": 4}
SIZES |= {"decoder_layers": 1, "joiner_dim": 8}


def conformer(**settings):
    recipe = load_recipe("librispeech")
    return recipe.build_model(recipe.ModelConfig(**SIZES | settings), 80, 11)


def test_rounding_and_the_first_weights_stay_far_within_the_tolerance(monkeypatch):
    monkeypatch.setattr(signature, "_TOLERANCE", signature._TOLERANCE / 10)
    first = compute_signature(conformer(), FEATURES)
    second = compute_signature(conformer(shallow_start=True, dropout=0.5).double(), FEATURES)
    assert list(first) == ["encoder", "CTC output", "attention decoder", "transducer"]
    assert first.keys() == second.keys() and differing_parts(first, second) == []


@pytest.mark.parametrize(
    ("layer", "part"),
    [
        ("blocks.7.second_half", "encoder"),
        ("ctc_output", "CTC output"),
        ("decoder.norm", "attention decoder"),
        ("transducer.decoder", "transducer"),
    ],
)
def test_a_small_change_of_one_layer_shows_in_its_part(layer, part):
    changed = conformer()
    changed.get_submodule(layer).register_forward_hook(lambda *call: 1.02 * call[-1])
    parts = differing_parts(
        compute_signature(conformer(), FEATURES), compute_signature(changed, FEATURES)
    )
    assert parts[0] == part


def test_it_draws_no_random_number_and_a_model_that_takes_other_input_has_none():
    class Other(SpeechModel):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(2))

        def forward(self, features, lengths):
            return torch.rand(1) * features["audio"]

    before = torch.get_rng_state()
    assert compute_signature(Other(), FEATURES) == {} and torch.get_rng_state().equal(before)
