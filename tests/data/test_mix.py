"""`data.weights`."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from asr_core.data import Augmentation, SpecAugmentConfig
from asr_core.data.load.mix import Mix
from asr_core.data.load.plan import Plan, Position, item_at
from asr_core.errors import Refused
from tests.data.test_plan import Durations, epoch_of
from tests.data.test_reader import make_reader
from tests.support import ROOT, Run, assert_identical, assert_same_objective

CORPORA = st.lists(
    st.lists(st.integers(500, 9000), min_size=1, max_size=30), min_size=1, max_size=4
)


def make_plan(corpora, weights):
    lengths = np.array([length for corpus in corpora for length in corpus], np.int32)
    parts = np.repeat(np.arange(len(corpora)), list(map(len, corpora)))
    manifest = Durations(
        milliseconds=lengths, characters=lengths // 100, fingerprint="", parts=parts
    )
    mix = Mix(manifest, list("abcd")[: len(corpora)], weights)
    return Plan(manifest, seed=42, batch_seconds=60, speeds=[1.0], mix=mix), parts


@given(CORPORA, st.data())
def test_an_epoch_has_each_share_and_one_pass_over_the_corpus_that_repeats_least(corpora, data):
    weights = [1, *(data.draw(st.sampled_from([0, 0.5, 1, 3])) for _ in corpora[1:])]
    plan, parts = make_plan(corpora, weights)
    items = [item for update in epoch_of(plan, 2) for item in update.items]
    assert len({(item.row, item.repeat) for item in items}) == len(items)
    unit = max(sum(x) / weight for x, weight in zip(corpora, weights, strict=True) if weight)
    counts = Counter(item.row for item in items)
    for part, (corpus, weight) in enumerate(zip(corpora, weights, strict=True)):
        milliseconds = sum(1000 * item.seconds for item in items if parts[item.row] == part)
        assert abs(milliseconds - weight * unit) <= max(corpus) / 2 + 1
        times = [counts[row] for row in np.flatnonzero(parts == part)]
        assert max(times) - min(times) <= 1 and bool(min(times)) == bool(weight)


def test_the_part_of_a_pass_differs_between_epochs_and_the_order_never_changes():
    plan, _ = make_plan([range(1000, 3000, 10), range(1000, 3000, 25)], [1, 1])
    extra = [{x.row for u in epoch_of(plan, n) for x in u.items if x.repeat == 2} for n in (0, 1)]
    assert extra[0] != extra[1]
    found = [(item.row, item.repeat) for item in plan.update(Position(1, 3)).items[:3]]
    assert (plan.updates_in(1), found) == (14, [(1, 0), (200, 1), (0, 0)])


@pytest.mark.parametrize(
    ("corpora", "weights", "words"),
    [([[1000], []], [1, 1], "b a share, but it has no"), ([[1000]] * 2, [1e-9, 1], "an epoch has")],
)
def test_weights_that_cannot_be_met_are_refused(corpora, weights, words):
    with pytest.raises(Refused, match=words):
        make_plan(corpora, weights)


def test_each_repeat_has_augmentation_of_its_own(own_corpus):
    reader = make_reader(own_corpus, Augmentation(features=SpecAugmentConfig(probability=1).apply))
    items = [item_at(reader.manifest, 0, 1.0, 0)._replace(repeat=n) for n in (0, 1, 2, 1)]
    features = [reader.read(item, lambda: None).features.tobytes() for item in items]
    assert len(set(features)) == 3 and features[1] == features[3]


def test_corpora_of_ten_to_one_get_half_each_after_a_stop_and_on_two_ranks(tmp_path, speakers):
    options = {"data__train": "[train,more]", "data__weights": "[1,1]", "model__dropout": 0}
    options |= {"train__max_steps": None, "train__max_epochs": 1, "train__batch_seconds": 16}
    options |= {"model__decoder_layers": 0}
    reference, run, two = (Run(tmp_path / str(n), speakers, **options) for n in range(3))
    reference.here()
    assert "train: 0.01 h, 50.0% of the audio, 1.00 passes" in reference.output
    assert "more: 0.00 h, 50.0% of the audio, 10.00 passes" in reference.output
    seconds = Counter()
    for name in (name for names in reference.column("utterances") for name in names):
        seconds["more" in name] += 1.225 if "more" in name else 1 + 0.05 * int(name[-4:])
    assert [seconds[False], seconds[True]] == pytest.approx([36.75, 36.75])

    run.here(train__max_steps=2)
    assert_identical(run.here(train__max_steps="null", data__num_workers=1), reference)
    assert_same_objective(two.train(distributed__nproc=2), reference)
    for change in (
        {"data__weights": "[2,1]"},
        {"data__weights": "null"},
        {"data__train": "[more,train]"},
    ):
        output = run.here(expect=2, train__max_epochs=2, **change).output
        assert "plan has changed" in output and "checkpoint.reset_dataloader=true" in output


def test_the_custom_recipe_weights_its_manifests(tmp_path, speakers):
    for part in ("train", "more"):
        rows = (f"{path},do re\n" for path in sorted(speakers.glob(f"{part}/*/*/*.flac")))
        (tmp_path / f"{part}.csv").write_text("path,text\n" + "".join(rows))
    lists = {"data__train": "[train.csv,more.csv]", "data__dev": "[more.csv]", "data__test": None}
    run = Run(tmp_path, tmp_path, data__weights="[0,1]", train__max_steps=2, **lists)
    run.here(recipe=ROOT / "recipes/custom")
    assert all("more" in name for names in run.column("utterances") for name in names)
