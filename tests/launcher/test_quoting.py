import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser

from asr_core.launcher.quoting import add_quotes
from tests.speech import audio_of
from tests.support import ROOT, Run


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
    assert OverridesParser.create().parse_override(add_quotes(typed)).value() == value


@pytest.mark.parametrize(
    "pattern", [r"\[.*?\]", r"\(\w+\)", "[0-9]", "x{1,3}", r"\\", '"[^"]*"', r"l\'|a b", "1"]
)
def test_a_regular_expression_reaches_hydra_as_it_was_typed(pattern):
    quoted = add_quotes(f"text.remove={pattern}")
    assert OverridesParser.create().parse_override(quoted).value() == pattern
    assert add_quotes(quoted) == quoted


@pytest.mark.parametrize("typed", ["text.remove=null", "text.remove='a','b'"])
def test_a_regular_expression_can_be_unset_and_swept(typed):
    assert add_quotes(typed) == typed


@pytest.mark.parametrize("typed", ["-m", "--cfg=job", "~a", "a=1,2", "a=range(1,3)", "a=[b"])
def test_all_else_is_left_to_hydra(typed):
    assert add_quotes(typed) == typed


@pytest.fixture
def odd_folder(tmp_path, corpus):
    """A folder that is named like an interpolation, with a manifest of one word."""
    folder = tmp_path / "take${x}"
    folder.mkdir()
    (folder / "all.csv").write_text(f"path,text\n{audio_of(corpus, '1-1-0000')},GO\n")
    return folder


def train_and_decode(folder, **overrides):
    custom = ROOT / "recipes/custom"
    run = Run(folder, None, data__test=None, **overrides)
    return run.here(recipe=custom, train__max_steps=1).here("decode.py", recipe=custom)


def test_a_path_may_look_like_an_interpolation_whether_it_is_escaped_or_not(tmp_path, odd_folder):
    lists = {"data__train": "[take${x}/all.csv]", "data__dev": "[take\\${x}/all.csv]"}
    assert train_and_decode(tmp_path, **lists).result("greedy")["words"] == 1


def test_a_run_can_start_in_such_a_folder_and_live_under_a_path_that_needs_quotes(
    tmp_path, odd_folder, monkeypatch
):
    monkeypatch.setenv("HOME", str(tmp_path))
    lists = {"data__train": "[all.csv]", "data__dev": "[all.csv]"}
    run = train_and_decode(odd_folder, exp_dir="~/été (1)", **lists)
    run.exp_dir = tmp_path / "été (1)"
    assert run.result("greedy")["words"] == 1
