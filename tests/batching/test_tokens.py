"""The memory model against what a transducer really takes."""

import math
from itertools import accumulate

import numpy as np
import torch

from asr_core.batching.cost import CostWithTokens
from asr_core.data.load.batch import Example, pack
from asr_core.data.load.plan import Item
from tests.seams import train_with
from tests.support import TRANSDUCER, Run, load_recipe, whole_loss


def peak_bytes(work):
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = [x for x in profile.profiler.kineto_results.events() if x.name() == "[memory]"]
    return max(accumulate(x.nbytes() for x in sorted(events, key=lambda x: x.start_ns())))


def test_the_cost_follows_the_real_peak_from_a_slow_talker_to_a_fast_one():
    recipe = load_recipe("librispeech")
    sizes = {"dim": 32, "heads": 2, "hidden_dim": 64, "layers": 2}
    config = recipe.ModelConfig(**sizes, subsampling_channels=4, decoder_layers=0, joiner_dim=32)
    model = recipe.build_model(config, 20, 30)
    with_tokens = []
    without = []
    for seconds, tokens in [(3, 5), (3, 60), (12, 20), (12, 250)]:
        example = Example("", np.zeros((100 * seconds, 20), np.float32), [3, 4] * (tokens // 2))
        batch = pack([example] * 4).batch(torch.device("cpu"), 1)
        peak = peak_bytes(lambda x=batch: whole_loss(recipe, model, x).total.backward())
        without.append(peak / (frames_alone := model.utterance_cost(seconds, tokens)))
        with_tokens.append(peak / (frames_alone + model.token_cost(seconds, tokens)))
    assert max(with_tokens) < 1.3 * min(with_tokens) and max(without) > 1.8 * min(without)


def test_a_micro_batch_is_padded_to_its_most_tokens():
    cost = CostWithTokens(
        lambda seconds, _: seconds, lambda seconds, tokens: seconds * tokens, lambda x: x.row
    )
    items = [Item(1, 4.0, 9), Item(1, 3.0, 9), Item(9, 2.0, 9)]
    assert cost.of(items) == 3 * (4 + 4 * 9)
    for limit, count in [(0, 1), (15, 1), (16, 2), (119, 2), (120, 3)]:
        assert cost.first_micro_batch(items, limit, math.inf) == items[:count]
    assert cost.first_micro_batch([], 1, math.inf) == []


def test_a_run_counts_tokens_and_not_characters(tmp_path, own_corpus):
    """The longer recording has a piece a word, and the other is spelt out."""
    listing = own_corpus / "train/1/1/1-1.trans.txt"
    texts = ["DO RE MI FA DO RE", "OD ER IM AF OF EM"]
    lines = listing.read_text().splitlines()
    lines[-2:] = f"1-1-0022 {texts[1]}", f"1-1-0023 {texts[0]}"
    listing.write_text("\n".join(lines))
    options = {"tokenizer__kind": "bpe", "tokenizer__vocab_size": 20, "data__augment": False}
    options |= {"train__batch_seconds": 100, "train__max_steps": 1}
    first = []

    def loss(loss, model, batch):
        first.append(batch.ids[0] if model.training and not batch.is_probe else None)

    for name, more in (("ctc", {}), ("transducer", TRANSDUCER)):
        first.clear()
        train_with(Run(tmp_path / name, own_corpus, **options | more), loss=loss)
        assert next(filter(None, first)) == ("1-1-0022" if more else "1-1-0023")
