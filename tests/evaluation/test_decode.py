import shutil

import pytest
import torch
import yaml

from asr_core.decoding.prefix_beam import PrefixBeamSearch
from asr_core.lm.arpa import read_arpa
from tests.speech import audio_of, write_part
from tests.support import RECIPE, Run, run_sh
from tests.trainer.direct import DirectRun

WITH_WORDS = {"decode__lm": "train", "decode__lexicon": "lm"}


@pytest.fixture
def own_corpus(beeps, tmp_path):
    return shutil.copytree(beeps, tmp_path / "corpus")


@pytest.mark.parametrize("method", ["prefix_beam", "attention_rescoring"])
def test_a_search_scores_each_set_with_weights_from_dev_alone(
    tmp_path, trained, own_corpus, method
):
    write_part(own_corpus / "test", [1.5, 2.0], speaker=3, beeps=True)
    run = DirectRun.copy_of(trained, tmp_path)
    options = {"data__corpus_dir": own_corpus, "data__test": "[test]", "decode__method": method}
    run.here("decode.py", **options, **WITH_WORDS)
    dev = run.result(method)
    test = run.result(method, "test")
    assert dev["wer"] < 50 and dev["interval"][0] <= dev["wer"] <= dev["interval"][1]
    assert test["utterances"] == run.result("greedy", "test")["utterances"] == 2
    assert "Chosen on dev:" in run.output and dev["weights"] == test["weights"]

    assert "Chosen" not in run.here("decode.py", **options, **WITH_WORDS).output  # it is current
    (own_corpus / "test/3/1/3-1.trans.txt").write_text("3-1-0000 SOL\n3-1-0001 SOL\n")
    run.here("decode.py", **options, **WITH_WORDS)
    assert run.result(method, "test")["weights"] == dev["weights"]
    (arpa,) = tmp_path.glob("data/prepared/*/lm3-*/lm.arpa")
    assert sorted(read_arpa(arpa).words[3:]) == ["DO", "FA", "MI", "RE"]

    fixed = {f"decode__{name}": value for name, value in dev["weights"].items()}
    run.here("decode.py", **options, **WITH_WORDS, **fixed, decode__name="fixed")
    assert run.result(f"{method}__fixed")["wer"] == dev["wer"]


def test_a_given_model_lexicon_and_weights_are_obeyed(tmp_path, trained):
    run = DirectRun.copy_of(trained, tmp_path)
    arpa = tmp_path / "my.arpa"
    options = {"decode__method": "prefix_beam", "decode__lm": arpa, "decode__word_bonus": 0}
    for banned in ("DO", "MI"):
        rows = [
            f"{-40 if w == banned else -0.1} {w}" for w in ["<s>", "</s>", "DO", "RE", "MI", "FA"]
        ]
        arpa.write_text("\n".join(["\\data\\", "ngram 1=6", "\\1-grams:", *rows, "\\end\\"]))
        run.here("decode.py", decode__lm_weight=1, decode__lexicon="lm", **options)
        words = set(" ".join(run.hypotheses("prefix_beam").values()).split())
        assert words == {"DO", "RE", "MI", "FA"} - {banned} and "Chosen" not in run.output
    (tmp_path / "words").write_text("re\nfa\nzoë\n")
    run.here("decode.py", decode__method="prefix_beam", decode__lexicon=tmp_path / "words")
    assert set(" ".join(run.hypotheses("prefix_beam").values()).split()) == {"RE", "FA"}
    assert "cannot spell 1 words, such as ZOË" in run.output


def test_running_out_of_memory_in_a_search_changes_no_word(tmp_path, trained, monkeypatch):
    run = DirectRun.copy_of(trained, tmp_path)
    options = {"decode__method": "attention_rescoring", **WITH_WORDS}
    expected = run.here("decode.py", **options).hypotheses("attention_rescoring")
    shutil.rmtree(run.exp_dir / "decode")
    search = PrefixBeamSearch._search
    calls = iter(range(1000))

    def short_of_memory(*arguments):
        torch.empty(1 << 60 if next(calls) in (2, 11) else 0, dtype=torch.uint8)
        return search(*arguments)

    monkeypatch.setattr(PrefixBeamSearch, "_search", short_of_memory)
    assert run.here("decode.py", **options).hypotheses("attention_rescoring") == expected
    assert [each["phase"] for each in run.events("oom")] == ["decoding"] * 2


def test_two_ranks_give_the_same_words_and_count_a_lost_file(tmp_path, trained, own_corpus):
    audio_of(own_corpus, "2-1-0001").unlink()
    run = DirectRun.copy_of(trained, tmp_path)
    options = {"decode__method": "prefix_beam", **WITH_WORDS}
    run.overrides["data.corpus_dir"] = own_corpus
    expected = run.here("decode.py", **options).hypotheses("prefix_beam")
    shutil.rmtree(run.exp_dir / "decode")
    assert run.decode(distributed__nproc=2, **options).hypotheses("prefix_beam") == expected
    assert expected["2-1-0001"] == "" and run.result("prefix_beam")["undecoded"] == 1


def test_run_sh_stops_after_the_stage_that_is_named(tmp_path, trained):
    run = trained.copy(tmp_path)
    arguments = run.arguments(decode__method="prefix_beam", **WITH_WORDS)
    ended = run_sh(RECIPE, tmp_path, "--stage", "lm", "--stop-stage", "lexicon", *arguments)
    assert ended.returncode == 0, ended.stdout
    (lexicon,) = tmp_path.glob("data/prepared/*/lexicon-*/lexicon.txt")
    assert lexicon.read_text().startswith("DO ▁DO\n") and not (run.exp_dir / "decode").exists()


def test_retention_keeps_what_decoding_averages_and_exp_dir_is_all_it_needs(tmp_path, corpus):
    run = Run(tmp_path, corpus, checkpoint__every_steps=1, checkpoint__keep_last=1)
    assert run.here(decode__average=4).steps == [5, 6, 7, 8]
    run.overrides = {"exp_dir": run.exp_dir}
    assert run.here("decode.py").result("greedy")["averaged_steps"] == [5, 6, 7, 8]
    assert "Averaging" not in run.here("decode.py").output
    assert "only 4 checkpoints" in run.here("decode.py", decode__average=5, expect=2).output
    run.here("decode.py", decode__average=1, decode__checkpoint="best")
    assert run.result("greedy")["averaged_steps"] == []


def test_a_run_older_than_a_setting_is_decoded_as_it_always_was(tmp_path, trained):
    run = trained.copy(tmp_path)
    fork = shutil.copytree(RECIPE, tmp_path / "fork")
    with (fork / "defaults.yaml").open("a") as defaults:
        defaults.write("decode:\n  average: 3\n")
    config = yaml.safe_load((run.exp_dir / "config.yaml").read_text())
    config["decode"] = {"method": "greedy", "checkpoint": "last"}
    (run.exp_dir / "config.yaml").write_text(yaml.safe_dump(config))
    assert run.here("decode.py", recipe=fork).result("greedy")["averaged_steps"] == []


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"decode__lm": "nowhere.arpa"}, "decode.lm=nowhere.arpa names no file"),
        ({"decode__lm": "exp/config.yaml"}, "not an ARPA model"),
        ({"decode__lexicon": "lm"}, "takes the words of decode.lm"),
        ({"decode__lexicon": "exp/status.json"}, "can spell none"),
    ],
)
def test_bad_language_settings_are_refused(tmp_path, trained, options, words):
    run = DirectRun.copy_of(trained, tmp_path).here(
        "decode.py", 2, decode__method="prefix_beam", **options
    )
    assert words in run.output


def test_rescoring_without_a_decoder_is_refused(tmp_path, corpus):
    run = DirectRun(tmp_path, corpus, model__decoder_layers=0, train__max_steps=1).here()
    run.here("decode.py", expect=2, decode__method="attention_rescoring")
    assert "needs an attention decoder" in run.output
