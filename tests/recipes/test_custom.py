import hashlib
import shutil

import numpy as np
import pytest
import soundfile
import yaml

from asr_core import files
from asr_core.data import pins
from tests.support import ROOT, Run, asr

CUSTOM = ROOT / "recipes" / "custom"


@pytest.fixture
def run(tmp_path, corpus):
    """A folder of recordings with a table, and the command that trains on it."""
    folder, rows = shutil.copytree(corpus / "train/1/1", tmp_path / "my recordings"), ["File;Text"]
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
    run.folder, run.overrides = tmp_path / "elsewhere", {"exp_dir": run.exp_dir}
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
    for words in (
        "train: 22 utterances, 0.01 h; 5 left out",
        "1-1-0001.flac: No such file",
        "1-1-0002.flac: Format not recognised",
        "all.csv:26 repeats the id of",
        "left out short: its text is too long",
        "left out long: its 41.00 s are outside",
        "test: 1 of its 1 utterances are also in the training set, so its WER will be too good",
        "test: the tokenizer lacks 2 characters, so words with them cannot be recognised: Z Ë",
    ):
        assert words in run.here("prepare.py", recipe=CUSTOM, **sets).output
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


def key_of_0_1_0(table, name, workers, retry_seconds):
    """That release's folder name, which held all of `data.*`."""
    settings = (
        "DataConfig(audio_dir=None, audio_column=None, text_column=None, allow_commands=False, "
        f"corpus_dir='{table.parents[1]}', prepared_dir='{table.parents[1]}/data/prepared/custom', "
        "train=['my recordings/all.csv'], dev=[], test=[], min_seconds=None, max_seconds=40.0, "
        "augment=True, speeds=[0.9, 1.0, 1.1], spec_augment=SpecAugmentConfig(probability=0.5, "
        "time_warp=0, frequency_masks=2, frequency_mask_bins=15, time_masks=10, "
        f"time_mask_frames=10, time_mask_fraction=0.1), num_workers={workers}, "
        f"io_retry_seconds={retry_seconds}, dev_fraction=0.1)"
    )
    text = "TextConfig(case='upper', unicode='NFC', remove=None, punctuation='remove')"
    contents, bases = [files.sha256(table)], [(table.parent, table.parent)]
    listing = hashlib.sha256(f"1 {[table]} {contents} {bases} {text} {settings}".encode())
    filters = (None, 40.0) if name == "train" else None
    key = hashlib.sha256(f"1 {filters}{listing.hexdigest()} {name} 0.1".encode())
    return f"{name}-{key.hexdigest()[:16]}"


@pytest.mark.parametrize(("workers", "retry_seconds"), [(0, 15.0), (2, 15.0), (1, 3.0)])
def test_sets_under_the_keys_of_earlier_releases_are_found(run, tmp_path, workers, retry_seconds):
    """By those releases' defaults, or else by the settings of the run."""
    prepared, table = tmp_path / "data/prepared/custom", tmp_path / "my recordings/all.csv"
    run.here("prepare.py", recipe=CUSTOM, data__text_rules=1)
    for name in ("dev", "train"):
        (folder,) = (path.parent for path in prepared.glob(f"{name}-*/cuts.jsonl"))
        info = files.read_json(folder / "info.json")
        files.write_json(folder / "info.json", info | {"version": 1})
        (folder / "checksums.json").unlink()
        folder.rename(prepared / key_of_0_1_0(table, name, workers, retry_seconds))
    before = sorted(prepared.glob("*/cuts.jsonl"))
    saved = {"num_workers": 1, "io_retry_seconds": 3.0} if workers == 1 else {}
    with pins.keeping(pins.Begun(info["fingerprint"], {}, saved)):
        run.here("prepare.py", recipe=CUSTOM, data__num_workers=None, data__text_rules=1)
    assert sorted(prepared.glob("*/cuts.jsonl")) == before
