# ruff: noqa: RUF001
"""The sentences here are model-written."""

import json
import shutil
import unicodedata

import pytest
import regex
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from asr_core.decoding.candidates import Weights
from asr_core.decoding.prefix_beam import PrefixBeamSearch
from asr_core.errors import Refused
from asr_core.lm.kneser_ney import estimate
from asr_core.lm.words import WordModel
from asr_core.scoring.rates import RATES, choose_rate
from asr_core.tokenizer import UNKNOWN, TextConfig, Tokenizer, TokenizerConfig
from tests.corpora.support import prepared, table_of
from tests.speech import audio_of
from tests.support import ROOT, Run, asr

# The language; a sentence; its words in lower case, if they differ by more than that; its rate.
SENTENCES = [
    ("en", "Don’t pay 3.50, she said.", "don't pay 3.50 she said", "wer"),
    ("de", "Trink in Maßen, nicht in Massen!", "trink in maßen nicht in massen", "wer"),
    ("tr", "İzmir’de ılık bir Işık var.", "izmir'de ılık bir ışık var", "wer"),
    ("ca", "La col·lecció és d'ell.", "la col·lecció és d'ell", "wer"),
    ("fi", "EU:n jäsen sanoi: hyvä.", "eu:n jäsen sanoi hyvä", "wer"),
    ("vi", "Tôi học tiếng Việt.", "tôi học tiếng việt", "wer"),
    ("yo", "Ẹ káàárọ̀, ọ̀rẹ́ mi.", "ẹ káàárọ̀ ọ̀rẹ́ mi", "wer"),
    ("el", "Ο δρόμος είναι ίσιος;", "ο δρόμος είναι ίσιος", "wer"),
    ("ru", "Ёжик, где твой чай?", "ёжик где твой чай", "wer"),
    ("uk", "Її м’яч — на ґанку.", "її м'яч на ґанку", "wer"),
    ("hy", "Ինչո՞ւ եկար։", "ինչու եկար", "wer"),
    ("he", "דו״ח על צ׳יפס טעים.", "דו״ח על צ׳יפס טעים", "wer"),
    ("ar", "هَلْ أَنْتَ بِخَيْرٍ؟", "هَلْ أَنْتَ بِخَيْرٍ", "wer"),
    ("fa", "کتاب\u200cها را می\u200cخواهم، لطفاً.", "کتاب\u200cها را می\u200cخواهم لطفاً", "wer"),
    ("hi", "मैं हिंदी पढ़ता हूँ।", "मैं हिंदी पढ़ता हूँ", "wer"),
    ("bn", "আমি বাংলায় গান গাই।", "আমি বাংলায় গান গাই", "wer"),
    ("ta", "நான் தமிழ் பேசுகிறேன்.", "நான் தமிழ் பேசுகிறேன்", "wer"),
    ("si", "ශ්\u200dරී ලංකාව ලස්සනයි.", "ශ්\u200dරී ලංකාව ලස්සනයි", "wer"),
    ("am", "ሰላም፡ነው።", "ሰላም ነው", "wer"),
    ("ko", "저는 한국어를 배워요.", "저는 한국어를 배워요", "wer"),
    ("th", "เด็กๆ ดื่มน้ำที่กรุงเทพฯ", "เด็กๆ ดื่มน้ำที่กรุงเทพฯ", "cer"),
    ("my", "သူ၏စာအုပ်ဖြစ်သည်။", "သူ၏စာအုပ်ဖြစ်သည်", "cer"),
    ("bo", "བཀྲ་ཤིས་བདེ་ལེགས།", "བཀྲ་ཤིས་བདེ་ལེགས", "cer"),
    ("zh", "今天，请输入数字。", "今天 请输入数字", "cer"),
    ("ja", "時々、コーヒーを飲みます。", "時々 コーヒーを飲みます", "cer"),
    ("zh", "我用iPhone打call。", "我用iphone打call", "mer"),
]


def write(path, *texts):
    path.write_text("".join(f"u{n} {text}\n" for n, text in enumerate(texts)), encoding="utf-8")
    return path


def figures(folder, refs, hyps, *options):
    files = write(folder / "ref", *refs), write(folder / "hyp", *hyps)
    return json.loads(asr("score", *files, "--json", *options))


@pytest.mark.parametrize(("language", "sentence", "words", "rate"), SENTENCES)
def test_a_sentence_keeps_its_words_up_to_its_score(tmp_path, language, sentence, words, rate):
    words = unicodedata.normalize("NFC", words)
    lower, upper = (
        TextConfig(x, punctuation="remove", language=language) for x in ("lower", "upper")
    )
    text = upper.normalize(sentence)
    assert lower.normalize(sentence) == lower.normalize(unicodedata.normalize("NFD", sentence))
    assert lower.normalize(sentence) == words == lower.normalize(text)
    for kind in ("char", "unigram", "bpe"):
        tokenizer = Tokenizer.train([text], TokenizerConfig(kind, 100))
        assert UNKNOWN not in (tokens := tokenizer.encode(text))
        assert tokenizer.decode(tokens) == text
    units = RATES[rate].split(text)
    shorter = " ".join(units[:-1])
    found = figures(
        tmp_path, [words] * 2, [text, shorter], "--case", "upper", "--language", language
    )
    assert found["rate"] == rate and found[rate] == pytest.approx(100 / (2 * len(units)))


@settings(max_examples=300)
@given(st.text(st.characters(categories=["L", "M"]), min_size=1, max_size=6))
def test_no_letter_or_mark_of_any_script_is_lost(word):
    config = TextConfig("keep", punctuation="remove")
    assert config.normalize(f"«{word}», {word}.") == unicodedata.normalize("NFC", f"{word} {word}")


def test_no_two_letters_become_one_unless_unicode_calls_them_the_same():
    letters = regex.findall(r"\p{Ll}", "".join(map(chr, range(0x20000))))
    seen = {}
    config = TextConfig(language="tr")
    for letter in letters:
        other = seen.setdefault(config.normalize(letter), letter)
        assert config.normalize(other.casefold()) == config.normalize(letter.casefold())
    assert config.normalize("ß") != config.normalize("ss")


@pytest.mark.parametrize(
    ("settings", "texts", "expected"),
    [
        ({"language": "tr"}, ["kır kir", "İzmir ılık"], ["KIR KİR", "İZMİR ILIK"]),
        ({"language": "tr-TR", "case": "lower"}, ["İzmir ılık"], ["izmir ılık"]),
        ({}, ["in Maßen", "in Massen"], ["IN MAẞEN", "IN MASSEN"]),
        ({}, ["Ինչո՞ւ եկար։", "צ׳יפס טעים", "דו״ח חדש"], ["ԻՆՉՈՒ ԵԿԱՐ", "צ׳יפס טעים", "דו״ח חדש"]),
        ({}, ["צה\"ל, ג'ורג'"], ["צה\"ל ג'ורג'"]),
        ({"language": "lt"}, ["i\u0307\u0300 ė"], ["Ì Ė"]),
    ],
)
def test_preparation_follows_the_language(tmp_path, corpus, settings, texts, expected):
    path = audio_of(corpus, "1-1-0000")
    table = table_of(tmp_path, *({"id": n, "path": path, "text": x} for n, x in enumerate(texts)))
    assert list(prepared(table, TextConfig(punctuation="remove", **settings)).texts()) == expected


def test_a_manifests_own_language_wins(tmp_path, corpus):
    path = audio_of(corpus, "1-1-0000")
    named = ["en", "", "Turkish", "aze", "?"]
    rows = ({"id": n, "path": path, "text": "kir", "locale": x} for n, x in enumerate(named))
    table = table_of(tmp_path, *rows)
    assert list(prepared(table).texts()) == ["KIR", "KIR", "KİR", "KİR", "KIR"]
    manifest = prepared(table, TextConfig(language="tr"))
    assert list(manifest.texts()) == ["KIR", *["KİR"] * 4] and manifest.about(1).language == "tr"


def test_a_language_that_is_none_is_refused():
    with pytest.raises(Refused, match=r"text\.language=False .* put quotes around 'no'"):
        TextConfig(language="False")


@pytest.mark.parametrize("case", ["upper", "lower"])
def test_turkish_is_scored_by_its_own_case(tmp_path, case):
    refs = ["İzmir çok ılık", "Işık iyi"]
    options = ("--case", case, "--language", "tr")
    assert figures(tmp_path, refs, ["izmir çok ılık", "ışık iyi"], *options)["wer"] == 0
    assert figures(tmp_path, refs, ["İzmir çok ilik", "Işık iyi"], *options)["wer"] == 20


def test_systems_for_chinese_are_compared_by_characters(tmp_path):
    refs = [f"今天请输入第一组第{x}个数字" for x in "一二三四五" * 5]
    good = write(tmp_path / "good.txt", *(f"{x[:4]} {x[4:-1]}子" for x in refs))
    files = write(tmp_path / "ref.txt", *refs), write(tmp_path / "bad.txt", *"的" * 25), good
    report = asr("score", *files)
    assert "bad.txt: CER 100.00 %" in report and "good.txt: CER 7.69 %" in report
    assert "-92.31 points of CER" in report and "good.txt is better" in report
    assert "points of WER" in asr("score", *files, "--rate", "wer")


def test_a_stray_word_of_another_script_does_not_change_the_rate():
    assert choose_rate(["HE LIVES IN 京"] + ["ONE TWO THREE"] * 9).name == "wer"
    assert choose_rate(["看TV 2024"] + ["今天请输入"] * 9).name == "cer"


def test_a_model_of_characters_guides_a_search_in_text_without_spaces():
    tokenizer = Tokenizer.train(["输入数字", "输入数子"], TokenizerConfig("char"))
    tokens = tokenizer.encode("输入数子")
    log_probs = torch.full((len(tokens), len(tokenizer)), -30.0)
    log_probs[range(len(tokens)), tokens] = -0.5
    log_probs[-1, tokenizer.pieces.index("字")] = -1.0
    words = WordModel(estimate([list("输入数字")] * 3 + [["子"]], 2), None, TextConfig())
    (found,) = PrefixBeamSearch(tokenizer, words, 4)(log_probs[None], [len(tokens)], Weights())
    assert (found[0].text, found[0].words) == ("输入数字", 4)


def test_a_chinese_run_is_ranked_and_decoded_by_characters(tmp_path, beeps):
    folder = shutil.copytree(beeps / "train/1/1", tmp_path / "tones")
    custom = ROOT / "recipes/custom"
    chinese = {"DO": "输入", "RE": "停止", "MI": "开始", "FA": "是的"}
    lines = (line.split() for line in (folder / "1-1.trans.txt").read_text().splitlines())
    # No model can get the last character, so its WER is 100 % however well it learns.
    rows = [{"path": f"{x[0]}.flac", "text": "".join(map(chinese.get, x[1:]))} for x in lines]
    table_of(folder, *(row | {"text": row["text"] + "吧"} for row in rows[-6:])).rename(
        folder / "dev.csv"
    )
    table_of(folder, *(row for row in rows if len(row["text"]) > 5))
    lists = {"data__train": "[tones/list.csv]", "data__dev": "[tones/dev.csv]", "data__test": None}
    options = {"optim__lr": 2e-2, "schedule__warmup_steps": 5, "data__augment": False}
    options |= {"model__decoder_layers": 0, "model__dropout": 0}
    options |= {"train__max_steps": 60, "train__validate_every_steps": 20}
    run = Run(tmp_path, None, **lists, **options).here(recipe=custom)
    rates = {each["step"]: each["cer"] for each in run.events("validation")}
    assert min(each["wer"] for each in run.events("validation")) >= 100
    assert run.status["best_by"] == "cer" and run.status["best_score"] == min(rates.values()) < 90
    assert min(rates, key=rates.get) in run.steps and "characters without spaces" in run.output

    run.here("decode.py", recipe=custom, decode__method="prefix_beam", decode__lm="train")
    assert ", by CER" in run.output and "greedy, step 60: CER" in run.output
    assert run.result("greedy")["cer"] == rates[60]
    (model,) = tmp_path.glob("data/prepared/custom/lm*/lm.arpa")
    assert "\t输 入" in model.read_text(encoding="utf-8")
    assert f"CER {rates[60]:.2f} (" in asr("report", run.exp_dir, "-o", tmp_path / "report.png")
