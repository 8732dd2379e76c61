import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser

from asr_core.launcher.quoting import with_quotes
from tests.support import ROOT, Run, audio_of


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        ("a=~/x", "~/x"),
        ("+a.b=/données/Anna's (2)", "/données/Anna's (2)"),
        ("a=[~/my list.csv, 録音.tsv,'x,y']", ["~/my list.csv", "録音.tsv", "x,y"]),
        ("a=[1,null]", [1, None]),
        ("a=${b}/é", "${b}/é"),
    ],
)
def test_a_value_reaches_hydra_as_it_was_typed(typed, value):
    assert OverridesParser.create().parse_override(with_quotes(typed)).value() == value


@pytest.mark.parametrize(
    "pattern", [r"\[.*?\]", r"\(\w+\)", "[0-9]", "x{1,3}", r"\\", '"[^"]*"', r"l\'|a b", "1"]
)
def test_a_regular_expression_reaches_hydra_as_it_was_typed(pattern):
    quoted = with_quotes(f"text.remove={pattern}")
    assert OverridesParser.create().parse_override(quoted).value() == pattern
    assert with_quotes(quoted) == quoted


@pytest.mark.parametrize("typed", ["text.remove=null", "text.remove='a','b'"])
def test_a_regular_expression_can_be_unset_and_swept(typed):
    assert with_quotes(typed) == typed


@pytest.mark.parametrize("typed", ["-m", "--cfg=job", "~a", "a=1,2", "a=range(1,3)", "a=[b"])
def test_all_else_is_left_to_hydra(typed):
    assert with_quotes(typed) == typed


@pytest.mark.parametrize("typed", ["take${x}/all.csv", "take\\${x}/all.csv", None])
def test_a_folder_may_be_named_like_an_interpolation(tmp_path, corpus, typed):
    folder, custom = tmp_path / "take${x}", ROOT / "recipes/custom"
    folder.mkdir()
    (folder / "all.csv").write_text(f"path,text\n{audio_of(corpus, '1-1-0000')},GO\n")
    lists = dict.fromkeys(["data__train", "data__dev"], f"[{typed or 'all.csv'}]")
    run = Run(tmp_path if typed else folder, None, exp_dir="exp", data__test=None, **lists)
    run.here(recipe=custom, train__max_steps=1).here("decode.py", recipe=custom)
    assert run.result("greedy")["words"] == 1


def test_a_run_can_live_under_such_a_path(tmp_path, corpus, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    Run(tmp_path, corpus, exp_dir="~/été (1)").here(train__max_steps=1).here("decode.py")
    assert (tmp_path / "été (1)/decode/dev/greedy/wer.json").exists()
