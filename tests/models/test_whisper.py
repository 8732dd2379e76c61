"""Whisper's parts, on a small random model. `test_whisper_tiny.py` has the published one."""

import itertools
import json
import math
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from asr_core.data.load.batch import TimedTokens, Timeline
from asr_core.data.load.windows import make_noise
from asr_core.decoding.hotwords import NO_MATCH, Hotwords
from asr_core.errors import Refused
from asr_core.inference import Recognizer, load_model
from asr_core.inference.words import decode_words
from asr_core.models import SearchContext
from asr_core.models.loading import find_model
from asr_core.models.whisper import network
from asr_core.models.whisper.decoding import Hypothesis, Request, WindowDecoder
from asr_core.models.whisper.features import find_floors
from asr_core.models.whisper.guards import guard, is_steady
from asr_core.models.whisper.padding import find_sinks, sample_frames
from asr_core.models.whisper.rules import TokenRules
from asr_core.models.whisper.targets import IGNORED, TargetFormat
from asr_core.models.whisper.word_times import find_path
from asr_core.tokenizer import FIRST_PIECE
from tests.inference.beeping import RATE, say
from tests.models.small_whisper import POSITIONS, WINDOW_SECONDS, write_whisper
from tests.support import asr

CPU = torch.device("cpu")
FRAMES = 50 * WINDOW_SECONDS


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_whisper(tmp_path_factory.mktemp("whisper"))


@pytest.fixture(scope="module")
def loaded(folder):
    return find_model(folder).load(trust_code=False, weights=None)


@pytest.fixture
def decoder(loaded):
    whisper = loaded.model.whisper
    rules = TokenRules(loaded.tokenizer, loaded.model.generation, whisper.config.vocab_size, CPU)
    with torch.no_grad():
        yield WindowDecoder(whisper, loaded.tokenizer, rules)


def noise(samples, seed=0):
    return np.random.RandomState(seed).normal(0, 0.1, samples).astype(np.float32)


def to_batch(loaded, clips):
    rows = [loaded.extractor(clip) for clip in clips]
    lengths = torch.tensor([len(row) for row in rows])
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True), lengths


def ids(codec, text):
    return [token - FIRST_PIECE for token in codec.encode(text)]


@pytest.mark.parametrize("bins", [80, 128])
@torch.no_grad()
def test_a_batch_gives_the_logits_of_transformers_on_each_padded_clip(tmp_path, bins):
    loaded = find_model(write_whisper(tmp_path, num_mel_bins=bins)).load(
        trust_code=False, weights=None
    )
    stock = transformers.WhisperForConditionalGeneration.from_pretrained(tmp_path)
    extractor = transformers.WhisperFeatureExtractor(bins, chunk_length=WINDOW_SECONDS)
    tokens = torch.tensor([[258, 5, 9, 300]])
    for sizes in ([900, 16_001, 16_161], [63_000, 63_700], [63_999, 64_000, 2000]):
        clips = [noise(size, size) * 10.0 ** -(size % 3) for size in sizes]
        hidden = loaded.model(*to_batch(loaded, clips)).hidden
        whisper = loaded.model.whisper
        ours = network.decode(whisper.model.decoder, tokens.expand(len(clips), -1), hidden)
        padded = extractor(clips, sampling_rate=16_000, return_tensors="pt").input_features
        theirs = stock.model(padded, decoder_input_ids=tokens.expand(len(clips), -1))
        torch.testing.assert_close(hidden, theirs.encoder_last_hidden_state, atol=1e-3, rtol=0)
        torch.testing.assert_close(ours, theirs.last_hidden_state, atol=1e-3, rtol=0)


def test_sampled_frames_stand_for_the_whole_window_in_any_batch():
    lengths = [1, 100, 281, 2819, 2821, 3000]
    sinks = [100, 565, 566, 1499]
    frames = sample_frames(lengths, range(6), 1500, sinks, CPU)
    weights = frames.bias[:, 0, 0].exp()
    assert weights.sum(1).tolist() == pytest.approx([1500] * 6)
    for row, length in enumerate(lengths):
        positions = frames.positions[row][weights[row] > 0].tolist()
        assert len(positions) == len(set(positions))
        assert [weights[row, positions.index(sink)] for sink in sinks] == [1] * 4
        assert positions[length // 2] == length // 2 if length < 3000 else len(positions) == 1500
        alone = sample_frames([length], [row], 1500, sinks, CPU)
        expected = alone.positions[0, : len(positions)] if alone else torch.arange(1500)
        assert positions == expected.tolist()


@torch.no_grad()
def test_sampled_padding_is_exact_if_it_is_all_alike_but_for_its_sinks(folder):
    loaded = find_model(folder).load(trust_code=False, weights=None)
    whisper = loaded.model.whisper
    features, lengths = to_batch(loaded, [noise(9000), noise(20_000)])
    floors = find_floors(features, lengths)
    tokens = torch.tensor([[258, 5, 9]] * 2)

    def run(frames, bias):
        hidden = network.encode(whisper.model.encoder, features, lengths, floors, frames)
        return network.decode(whisper.model.decoder, tokens, hidden, bias)

    whisper.model.encoder.embed_positions.weight[50:] = 0.5
    whisper.model.encoder.embed_positions.weight[140] = torch.arange(16.0)
    frames = sample_frames(lengths.tolist(), [1, 2], FRAMES, [140, FRAMES - 1], CPU)
    torch.testing.assert_close(run(frames, frames.bias), run(None, None), atol=1e-4, rtol=0)
    assert not torch.allclose(run(frames, None), run(None, None), atol=1e-2)


@torch.no_grad()
def test_a_position_that_draws_the_attention_is_found_as_a_sink(folder):
    whisper = load_model(folder).whisper
    encoder = whisper.model.encoder
    sink = next(position for position in range(100, FRAMES) if position not in find_sinks(whisper))
    encoder.embed_positions.weight[sink, 0] = 100
    attention = encoder.layers[0].self_attn
    attention.k_proj.weight[0, 0] = attention.q_proj.bias[0] = 10
    assert sink in find_sinks(whisper)


def test_text_stays_text_and_words_of_bytes_get_their_tokens(loaded):
    codec = loaded.tokenizer
    for text in ("Привет, мир", "a <|endoftext|> <|0.00|> b", "你好 吗", "x\u2581y"):
        assert codec.decode(codec.encode(text)) == text and max(ids(codec, text)) < codec.end
    words = decode_words(codec, codec.encode("Да 你好"))
    assert [(x.text, x.end, x.spaced) for x in words] == [
        ("Да", 5, True),
        ("你", 9, True),
        ("好", 12, False),
    ]


def test_an_utterances_language_wins_unless_it_has_no_token(loaded, tmp_path):
    codec = loaded.tokenizer
    assert codec.choose_language("ru-RU", "en") == codec.languages["ru"]
    assert codec.choose_language("Russian", None) == codec.languages["ru"]
    assert codec.choose_language("nb", None) == codec.languages["no"]
    assert codec.choose_language("fo", "no") == codec.languages["no"]
    with pytest.raises(Refused, match="no token for the language fo"):
        codec.choose_language("fo", None)
    english = write_whisper(tmp_path, multilingual=False)
    codec = find_model(english).load(trust_code=False, weights=None).tokenizer
    assert codec.prefix(codec.choose_language("en-GB", None), timestamps=True) == [codec.start]
    with pytest.raises(Refused, match="English alone"):
        Recognizer(english, language="ru")


def test_targets_have_whispers_format(loaded):
    codec = loaded.tokenizer
    form = TargetFormat(codec, FRAMES, POSITIONS)
    ru = codec.languages["ru"]
    prefix = [codec.start, ru, codec.transcribe]
    a, b = ids(codec, "a"), ids(codec, "b")
    segments = [TimedTokens(0.1, 1.0, codec.encode("a")), TimedTokens(1.5, 2.0, codec.encode("b"))]
    at = lambda frame: codec.first_time + frame  # noqa: E731

    plain = form.build(Timeline(segments, None, []), ru, timestamps=False)
    assert plain.inputs == [*prefix, codec.no_times, *a, *b]
    assert plain.labels == [ru, IGNORED, IGNORED, *a, *b, codec.end]

    cut = form.build(Timeline(segments, 3.0, segments[1:]), ru, timestamps=False)
    body = [at(5), *a, at(50), at(75), *b, at(100), at(150)]
    prompt = [codec.earlier, at(75), *b, at(100)]
    assert cut.inputs == [*prompt, *prefix, *body]
    assert cut.labels == [*[IGNORED] * len(prompt), ru, IGNORED, *body, codec.end]

    silent = form.build(Timeline([], None, []), ru, timestamps=True)
    assert silent == ([*prefix, at(0)], [codec.no_speech, IGNORED, at(0), codec.end])

    for count in range(1, POSITIONS - 4, 10):
        long = [TimedTokens(0.0, 9.0, [FIRST_PIECE] * count)]
        target = form.build(Timeline(long, None, long * 200), ru, timestamps=True)
        assert len(target.inputs) == len(target.labels) <= POSITIONS
        assert max(target.inputs) <= at(FRAMES) and target.labels.count(0) == count


def test_the_rules_of_timestamps_are_those_of_transformers(decoder):
    codec = decoder.codec
    config = transformers.GenerationConfig(
        no_timestamps_token_id=codec.no_times,
        eos_token_id=codec.end,
        max_initial_timestamp_index=50,
    )
    stock = transformers.WhisperTimeStampLogitsProcessor(config, begin_index=0)
    torch.manual_seed(0)
    for _ in range(20):
        history = []
        while len(history) < 12 and codec.end not in history:
            logits = 3 * torch.randn(1, decoder.whisper.config.vocab_size)
            logits[:, [1, *range(codec.end + 1, codec.first_time)]] = -math.inf
            logits[:, codec.first_time + 15 * len(history) + 60 :] -= 20
            ours = decoder.rules.apply(logits, [history], True)
            theirs = stock(torch.tensor([history], dtype=torch.long), logits).log_softmax(1)
            torch.testing.assert_close(ours, theirs)
            history.append(int(ours.argmax()))


def test_searches_agree_with_a_whole_pass_and_do_not_depend_on_the_batch(loaded, decoder):
    hidden = loaded.model(*to_batch(loaded, [noise(9000), noise(30_000), noise(5000)])).hidden
    prompt = decoder.codec.prefix(decoder.codec.languages["en"], timestamps=False)
    requests = [Request(prompt, limit) for limit in (3, 9, 6)]
    for temperature in (0.0, 1.0):
        together = decoder.sample(hidden, requests, temperature)
        alone = [
            decoder.sample(row, [request], temperature)[0]
            for row, request in zip(hidden.split(1), requests, strict=True)
        ]
        assert [x.tokens for x in together] == [x.tokens for x in alone]
    greedy = decoder.sample(hidden, requests)[1]
    assert greedy.tokens != together[1].tokens
    assert decoder.beam_search(hidden[1:2], requests[1], 1, None).tokens == greedy.tokens
    best = decoder.beam_search(hidden[1:2], requests[1], 8, None)
    assert best.mean_score > greedy.mean_score
    inputs = torch.tensor([prompt + best.tokens])
    output = network.decode(decoder.whisper.model.decoder, inputs, hidden[1:2])
    logits = decoder.whisper.proj_out(output)[:, len(prompt) - 1 :]
    again = [
        float(decoder.rules.apply(logits[:, n], [best.tokens[:n]], False)[0, token])
        for n, token in enumerate(best.tokens)
    ]
    assert again == pytest.approx(best.log_probs[: len(again)], abs=1e-4)


def test_a_hotword_counts_before_punctuation_but_not_inside_a_word(loaded):
    hotwords = Hotwords(["Оля", "O'Neil"], loaded.tokenizer, 1.0)

    def bonus(text):
        return hotwords.bonus(hotwords.advance_by_text(NO_MATCH, text))

    assert [bonus(x) for x in (" «Оля», да", " O'Neil.", " Оляпка", " O, Neil")] == [3, 6, 0, 0]


def test_the_guards_redo_loops_and_drop_what_is_invented(loaded):
    codec = loaded.tokenizer

    def hypothesis(text, log_prob=-0.1, no_speech=0.0, has_ended=True):
        tokens = ids(codec, text)
        return Hypothesis(tokens, [log_prob] * (len(tokens) + has_ended), no_speech)

    def run(first, *others):
        return guard(first, lambda temperature: others[round(5 * temperature) - 1], codec, False)

    good = hypothesis("it is a sentence", -0.5)
    loop = hypothesis("again " * 20)
    digits = hypothesis(" ".join(("ONE", "TWO")[bin(n).count("1") % 2] for n in range(40)))
    assert run(good) is good and run(digits) is digits
    stuck = hypothesis("so " + "again " * 20, has_ended=False)
    assert run(*[stuck] * 6).tokens == ids(codec, "so again")
    assert run(loop, hypothesis("cut", has_ended=False), good) is good
    unlikely = [hypothesis("what", -log_prob) for log_prob in (3, 4, 2, 5, 6, 7)]
    assert run(*unlikely) is unlikely[2]
    assert run(hypothesis("you", -0.44, no_speech=0.94)) is None
    assert run(hypothesis("it is a sentence", -1.2, no_speech=0.7)) is None
    assert run(replace(good, no_speech=0.9)).tokens == good.tokens


def test_steady_noise_is_told_from_faint_sounds_in_it(loaded):
    np.random.seed(0)
    for seconds in np.geomspace(0.5, 30, 40):
        assert is_steady(loaded.extractor(make_noise(round(seconds * RATE), RATE)))
    beeps = say("DO RE").astype(np.float32)
    faint = beeps / beeps.std() * 0.03 + noise(len(beeps))  # 10 dB below the noise
    assert not is_steady(loaded.extractor(faint))
    assert not is_steady(loaded.extractor(noise(2000)))  # It is too short to tell.


def test_the_path_is_the_cheapest_of_all():
    def cost(costs, starts, takes_corner):
        ends = [*(x + corner for x, corner in zip(starts[1:], takes_corner, strict=True)), 5]
        return sum(
            row[start:end].sum() for row, start, end in zip(costs, starts, ends, strict=True)
        )

    def cheapest(costs, starts):
        steps = itertools.pairwise(starts)
        corners = itertools.product(*([1] if a == b else [0, 1] for a, b in steps))
        return min(cost(costs, starts, each) for each in corners)

    for seed in range(30):
        costs = np.random.RandomState(seed).normal(size=(4, 5))
        paths = ([0, *rest] for rest in itertools.combinations_with_replacement(range(5), 3))
        best = min(cheapest(costs, starts) for starts in paths)
        assert cheapest(costs, find_path(costs)) == pytest.approx(best)


def test_long_form_goes_on_from_the_last_finished_segment(loaded, monkeypatch):
    codec = loaded.tokenizer
    at = lambda frame: codec.first_time + frame  # noqa: E731
    a, b, c, d = (ids(codec, word) for word in "abcd")
    script = [
        [at(0), *a, at(60), at(70), *ids(codec, "unfinished")],
        [at(0), *b, at(50), at(50), *c, at(100)],
        [at(0), *d, at(20)],
    ]
    requests = []

    def sample(self, hidden, given):
        requests.extend(given)
        tokens = script[len(requests) - 1]
        return [Hypothesis(list(tokens), [-0.1] * (len(tokens) + 1))]

    monkeypatch.setattr(WindowDecoder, "sample", sample)
    context = SearchContext.greedy(codec, replace(loaded.text, language="en"))
    search = loaded.model.search(replace(context, needs_times=True))
    clip = noise(7 * RATE) * (np.arange(7 * RATE) // 8000 % 2).astype(np.float32)
    with torch.no_grad():
        ((found,),) = search(loaded.model(*to_batch(loaded, [clip])), [])
    assert found.text == "a b c d"
    frames = [each.frame for each in found.emissions[1::2]]
    assert frames[0] < 60 <= frames[1] <= frames[2] < 260 <= frames[3] < 350
    prefix = codec.prefix(codec.languages["en"], timestamps=True)
    assert requests[0].prompt == prefix
    assert requests[1].prompt == [codec.earlier, at(0), *a, at(60), *prefix]


def test_speech_with_more_tokens_than_the_decoder_holds_is_decoded_in_parts(loaded, monkeypatch):
    codec = loaded.tokenizer
    letters = np.random.RandomState(0).randint(65, 90, 200).tolist()
    limits = []

    def sample(self, hidden, requests):
        limits.append(requests[0].max_tokens)
        if requests[0].max_tokens > 90:
            tokens = letters[: limits[-1]]
            return [Hypothesis(tokens, [-0.1] * len(tokens))]
        return [Hypothesis([codec.first_time, *ids(codec, "a"), codec.first_time + 9], [-0.1] * 5)]

    monkeypatch.setattr(WindowDecoder, "sample", sample)
    search = loaded.model.search(SearchContext.greedy(codec, replace(loaded.text, language="en")))
    with torch.no_grad():
        ((found,),) = search(loaded.model(*to_batch(loaded, [say("DO RE MI FA").astype("f")])), [])
    assert found.text.startswith("a a") and limits[:3] == [POSITIONS - 4, POSITIONS - 3, 70]


def test_heads_that_the_model_lacks_give_way_to_its_upper_layers(folder, tmp_path):
    model = shutil.copytree(folder, tmp_path / "distilled")
    (model / "generation_config.json").write_text('{"alignment_heads": [[7, 0]]}')
    assert load_model(model).generation["alignment_heads"] == [[1, 0], [1, 1]]


def test_a_model_that_cannot_serve_is_refused_with_the_reason(folder, tmp_path):
    def transcribe(model, *options):
        return asr("transcribe", model, tmp_path / "unread.wav", *options, expect=2)

    assert "no CTC output" in asr("align", folder, "a.wav", "a.txt", expect=2)
    assert "greedy or beam" in transcribe(folder, "--method", "prefix_beam")
    assert "no token for the language de" in transcribe(folder, "--language", "de")
    assert "BCP 47" in transcribe(folder, "--language", "no such one")
    assert "no export for onnx" in asr("export", folder, tmp_path / "x", "--format=onnx", expect=2)
    broken = shutil.copytree(folder, tmp_path / "broken")
    weights = load_file(broken / "model.safetensors")
    del weights["model.encoder.conv1.bias"]
    save_file(weights, broken / "model.safetensors")
    assert "lacks 1 of its weights" in transcribe(broken)
    (broken / "tokenizer.json").unlink()
    assert "has no tokenizer" in transcribe(broken)
    (broken / "config.json").write_text('{"model_type": "mine", "auto_map": {"AutoConfig": "a.B"}}')
    assert "It is: mine" in transcribe(broken)


def test_no_code_of_a_model_is_run(folder, tmp_path):
    model = shutil.copytree(folder, tmp_path / "model")
    (model / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    for name, entry in (
        ("config.json", {"AutoConfig": "own.Config", "AutoModel": "own.Model"}),
        ("tokenizer_config.json", {"AutoTokenizer": ["own.Tokenizer", None]}),
    ):
        settings = json.loads((model / name).read_text()) | {"auto_map": entry}
        (model / name).write_text(json.dumps(settings))
    (model / "custom_generate").mkdir()
    shutil.copy(model / "own.py", model / "custom_generate/generate.py")
    clip = say("DO")
    assert Recognizer(model).transcribe(clip, RATE) == Recognizer(folder).transcribe(clip, RATE)
    assert not (tmp_path / "ran").exists()
