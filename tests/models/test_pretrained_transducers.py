"""The searches of Parakeet's RNN-T and TDT models."""

from types import SimpleNamespace

import pytest
import torch
import transformers

from asr_core.decoding.candidates import Weights
from asr_core.decoding.config import DecodeConfig
from asr_core.decoding.language import LanguageResources
from asr_core.errors import Refused
from asr_core.inference import Recognizer
from asr_core.models import SearchContext
from asr_core.tokenizer import TextConfig
from tests.models.small_encoders import (
    RATE,
    as_batch,
    load,
    noise,
    their_input,
    write_parakeet,
)


@pytest.fixture(scope="module", params=["RNNT", "TDT"])
def transducer(request, tmp_path_factory):
    folder = write_parakeet(tmp_path_factory.mktemp(request.param), request.param)
    theirs = getattr(transformers, f"AutoModelFor{request.param}").from_pretrained(folder)
    theirs.generation_config.max_new_tokens = 100
    return folder, theirs.eval()


def search(loaded, method, features, lengths):
    config = DecodeConfig(method=method, beam=30)
    context = SearchContext(LanguageResources(config, loaded.tokenizer, loaded.text))
    return loaded.model.search(context)(loaded.model(features, lengths), [Weights()])


@torch.no_grad()
def test_a_transducer_s_greedy_search_gives_the_tokens_and_frames_of_transformers(transducer):
    folder, theirs = transducer
    loaded = load(folder)
    sounds = [noise(30_000), noise(11_000, 1), noise(21_000, 2)]
    found = search(loaded, "greedy", *as_batch(loaded, *sounds))
    names = transformers.AutoTokenizer.from_pretrained(folder).convert_ids_to_tokens
    for sound, (best,) in zip(sounds, found, strict=True):
        output = theirs.generate(**their_input(folder, sound))
        starts = (output.durations.cumsum(1) - output.durations)[0].tolist()
        steps = zip(names(output.sequences[0].tolist()), starts, strict=True)
        expected = [step for step in steps if step[0] not in ("<blank>", "<|nospeech|>")]
        pieces = [loaded.tokenizer.pieces[token] for token in best.tokens]
        ours = list(zip(pieces, (x.frame for x in best.emissions), strict=True))
        if len(starts) > 100:  # transformers' TDT has no limit on the tokens in one frame.
            stuck = expected[-1][1]
            expected = expected[: [frame for _, frame in expected].index(stuck) + 3]
            assert ours[len(expected)][1] > stuck
            ours = ours[: len(expected)]
        assert ours == expected != []


@torch.no_grad()
def test_the_beam_of_a_transducer_without_doubts_follows_its_greedy_path(transducer):
    loaded = load(transducer[0])
    for layer in filter(None, (loaded.model.token_output, loaded.model.duration_output)):
        layer.weight *= 1000
        layer.bias *= 1000
    loaded.model.token_output.bias[3] = -1e9  # <|nospeech|>, which the beam never tries
    batch = as_batch(loaded, noise(30_000), noise(11_000, 1))
    found = (search(loaded, method, *batch) for method in ("greedy", "modified_beam"))
    for (greedy, *_), (beam, *_) in zip(*found, strict=True):
        assert beam.tokens == greedy.tokens != ()
        assert [x[::2] for x in beam.emissions] == [x[::2] for x in greedy.emissions]


@pytest.mark.parametrize("transducer", ["RNNT"], indirect=True)
@torch.no_grad()
def test_the_beam_sums_the_alignments_of_a_text_nearly_to_its_likelihood(transducer):
    loaded = load(transducer[0])
    model = loaded.model
    model.max_tokens_per_frame = 10  # At its limit the search moves on without a blank's cost.
    features, lengths = as_batch(loaded, noise(4000))
    (candidates,) = search(loaded, "modified_beam", features, lengths)
    assert len({each.tokens for each in candidates}) == len(candidates) > 5
    gaps = []
    for each in candidates[:5]:
        tokens = torch.tensor([each.tokens], dtype=torch.int64)
        text = {"tokens": tokens, "token_lengths": torch.tensor([len(each.tokens)])}
        loss = model.own_loss(SimpleNamespace(features=features, feature_lengths=lengths, **text))
        gaps.append(float(-loss.total - each.acoustic))
        assert len(each.emissions) == len(each.tokens)
    assert min(gaps) > -1e-4 and max(gaps) < 0.5


def test_a_transducer_takes_hotwords_and_a_lexicon_and_refuses_what_needs_ctc(transducer, tmp_path):
    folder = transducer[0]
    sound = noise(16_000)
    assert "fame" not in Recognizer(folder).transcribe(sound, RATE).split()
    boosted = Recognizer(folder, hotwords=["Fame"], hotword_weight=5, beam=20)
    assert "fame" in boosted.transcribe(sound, RATE).split()
    (tmp_path / "words").write_text("do\nre\n")
    words = Recognizer(folder, lexicon=str(tmp_path / "words"), word_bonus=3).recognize(sound, RATE)
    assert {"do", "re"} >= {word.text for word in words.words} != set()
    with pytest.raises(Refused, match="greedy or modified_beam"):
        Recognizer(folder, method="prefix_beam")
    (line,) = boosted.align(sound, [boosted.transcribe(sound, RATE)], RATE)
    assert line.confidence > 0.9


@torch.no_grad()
def test_a_transducer_s_text_is_scored_by_the_rules_of_the_references(transducer):
    loaded = load(transducer[0])
    batch = as_batch(loaded, noise(30_000))
    ((plain,),) = search(loaded, "greedy", *batch)
    ((upper,),) = search(loaded._replace(text=TextConfig(case="upper")), "greedy", *batch)
    assert upper.text == plain.text.upper() != plain.text and upper.tokens == plain.tokens
