import shutil

import numpy as np
import pytest
import soundfile
import yaml

from asr_core.data import Manifest
from asr_core.text import TextConfig
from tests.support import ROOT, Run, asr

CUSTOM = ROOT / "recipes" / "custom"


@pytest.fixture
def run(tmp_path, corpus):
    """A folder of recordings with a table, and the command that trains on it."""
    folder = shutil.copytree(corpus / "train/1/1", tmp_path / "my recordings")
    rows = ["File;Text"]
    for line in (folder / "1-1.trans.txt").read_text().splitlines():
        rows.append("{}.flac;{}.".format(*line.lower().split(" ", 1)))
    (folder / "all.csv").write_text("\n".join(rows) + "\n")
    lists = {"data__train": "['my recordings/all.csv']", "data__dev": None, "data__test": None}
    return Run(tmp_path, None, train__max_steps=2, **lists)


def test_a_table_alone_trains_and_is_decoded_from_any_directory(run, tmp_path):
    run.here(recipe=CUSTOM)
    assert "train: 22 utterances" in run.output and "dev: 2 utterances" in run.output
    assert (
        yaml.safe_load((run.checkpoint() / "config.yaml").read_text())["text"]["punctuation"]
        == "remove"
    )
    (tmp_path / "elsewhere").mkdir()
    run.folder = tmp_path / "elsewhere"
    run.overrides = {"exp_dir": run.exp_dir}
    run.here("decode.py", recipe=CUSTOM, decode__method="prefix_beam", decode__lm="train")
    assert run.result("prefix_beam")["utterances"] == 2
    assert "." not in (run.exp_dir / "decode/dev/greedy/ref.txt").read_text()
    assert asr("transcribe", run.exp_dir, tmp_path / "my recordings/1-1-0003.flac").startswith(
        "1-1-0003\t"
    )


def test_preparation_names_what_it_leaves_out_and_warns_of_leaks(run, tmp_path):
    folder = tmp_path / "my recordings"
    (folder / "1-1-0001.flac").unlink()
    (folder / "1-1-0002.flac").write_bytes(b"not audio")
    soundfile.write(folder / "short.wav", np.zeros(3200), 16_000)
    soundfile.write(folder / "long.wav", np.zeros(41 * 8000), 8000)
    with (folder / "all.csv").open("a") as table:
        table.write("1-1-0003.flac;do\nshort.wav;do re mi fa do re\nlong.wav;do\n")
    (folder / "a.csv").write_text("id,path,text\nother,1-1-0005.flac,zoë\n")
    (folder / "b.csv").write_text("path,text\nlong.wav,do\n")
    sets = {"data__dev": "['my recordings/b.csv']", "data__test": "['my recordings/a.csv']"}
    sets["data__max_left_out"] = 1
    expected = [
        "train: 22 utterances, 0.01 h; 5 left out",
        "1-1-0001.flac: No such file",
        "1-1-0002.flac: Format not recognised",
        "all.csv:26 repeats the id and the audio of",
        "left out short: its text is too long",
        "left out long: its 41.00 s are outside",
        "test: 1 of its 1 utterances are also in the training set, so its WER will be too good",
        "test: the tokenizer lacks 2 characters, so words with them cannot be recognised: Z Ë",
    ]
    for _ in range(2):  # The second start finds the sets prepared, and says the same.
        run.here("prepare.py", recipe=CUSTOM, **sets)
        assert [words for words in expected if words not in run.output] == []
    assert not run.here(recipe=CUSTOM, train__max_steps=6, **sets).events("set_aside")[2:]


def test_preparation_is_redone_when_the_table_or_a_setting_changes(run, tmp_path):
    def prepare(**options):
        run.here("prepare.py", recipe=CUSTOM, **options)
        return {
            x: x.stat().st_mtime_ns for x in tmp_path.glob("data/prepared/*/train-*/cuts.jsonl")
        }

    assert prepare() == prepare() and len(prepare(text__case="lower")) == 2
    table = tmp_path / "my recordings/all.csv"
    table.write_text(table.read_text().replace("do", "sol"))
    assert len(prepare()) == 3 and len(prepare(data__dev_fraction=0.3)) == 4


def test_without_data_the_message_says_what_to_give(run):
    assert "data.train=[" in run.here(recipe=CUSTOM, expect=2, data__train=None).output
    assert (
        "in a CSV file" in run.here(recipe=CUSTOM, expect=2, data__train="['my recordings']").output
    )


def test_markers_go_and_signs_stay_unless_rules_from_the_command_say_otherwise(run, tmp_path):
    def texts(**rules):
        shutil.rmtree(tmp_path / "data", ignore_errors=True)
        run.here("prepare.py", recipe=CUSTOM, **rules)
        (folder,) = tmp_path.glob("data/prepared/custom/dev-*/cuts.jsonl")
        return list(Manifest(folder.parent).texts())

    (tmp_path / "my recordings/dev.csv").write_text(
        "path,text\n1-1-0000.flac,[noise] 5% (laughs) <i>or</i> # (so to speak).\n"
    )
    (tmp_path / "pairs.csv").write_text("%,percent\n#,hash\n")
    run.overrides["data.dev"] = "['my recordings/dev.csv']"
    assert texts() == ["5% OR # SO TO SPEAK"]
    assert texts(text__markers="keep") == ["[NOISE] 5% (LAUGHS) OR # SO TO SPEAK"]
    assert texts(text__remove=r"\(.*?\)", text__replace="pairs.csv") == ["5 PERCENT OR HASH"]
    assert "dev: text.remove changed 1 of 1" in run.output


def test_a_run_and_its_export_keep_their_pairs_when_the_file_is_gone(run, tmp_path):
    (tmp_path / "pairs.csv").write_text("do,ut\n/,over\n")
    run.here(recipe=CUSTOM, text__replace="pairs.csv")
    (tmp_path / "pairs.csv").unlink()
    run.here(recipe=CUSTOM, train__max_steps=3)
    asr("export", run.exp_dir, tmp_path / "model")
    saved = yaml.safe_load((tmp_path / "model/config.yaml").read_text())
    assert TextConfig(**saved["text"]).normalize("do 1/2") == "UT 1 OVER 2"
