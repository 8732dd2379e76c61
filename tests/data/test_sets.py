"""A run keeps the sets that it began with, whatever has become of audio and prepared_dir."""

import logging
import shutil
import threading
from dataclasses import replace
from itertools import chain
from pathlib import Path

import pytest

from asr_core.data.prepare import dataset_records, preparation
from asr_core.errors import Refused
from asr_core.tokenizer import TextConfig, TokenizerConfig
from tests.speech import audio_of
from tests.support import Run, assert_identical, load_recipe

custom = load_recipe("custom")
IN_TRAIN = "1-1-0007"
IN_DEV = "1-1-0012"
OTHER = "1-1-0003"


class Recordings:
    """A table of tones. One has too long a text, so the training set is made in two stages."""

    def __init__(self, home, corpus):
        self.folder = shutil.copytree(corpus / "train/1/1", home / "tones")
        self.prepared = home / "prepared"
        self._away = home / "away"
        self._away.mkdir()
        lines = (self.folder / "1-1.trans.txt").read_text().splitlines()
        lines[0] += " DO RE MI" * 9
        rows = ("{}.flac,{}\n".format(*line.split(" ", 1)) for line in lines)
        (self.folder / "all.csv").write_text("path,text\n" + "".join(rows))

    def take(self, *names):
        for name in names:
            shutil.move(self.folder / f"{name}.flac", self._away)

    def put_back(self, *names):
        for name in names:
            shutil.move(self._away / f"{name}.flac", self.folder)

    def prepare(self, run=None, **options):
        options = {"io_retry_seconds": 0, "train": ["all.csv"]} | options
        config = custom.DataConfig(
            corpus_dir=str(self.folder), prepared_dir=str(self.prepared), **options
        )
        with dataset_records.using_initial_datasets(run):
            return custom.training_data(config, TextConfig(), TokenizerConfig("char"), 25)

    def begin(self, *, recorded=True):
        self.take(IN_TRAIN, IN_DEV)
        self.first = self.prepare()
        self.put_back(IN_TRAIN, IN_DEV)
        assert [*self.first.train.unreadable, *self.first.dev.unreadable] == [IN_TRAIN, IN_DEV]
        known = preparation.get_dataset_records(self.first) if recorded else {}
        return dataset_records.InitialDatasets(self.first.train.fingerprint, known)

    def damage(self, name="milliseconds.npy"):
        for path in self.prepared.glob(f"*/{name}"):
            path.write_bytes(b"")

    def assert_as_at_first(self, data):
        for ours, theirs in ((data.train, self.first.train), (data.dev, self.first.dev)):
            assert ours.fingerprint == theirs.fingerprint
            assert ours.unreadable.keys() == theirs.unreadable.keys()
            assert {ours.audio_path(row).parent for row in range(len(ours))} == {self.folder}
        assert data.tokenizer.model == self.first.tokenizer.model


@pytest.fixture
def tones(tmp_path, corpus):
    return Recordings(tmp_path, corpus)


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


def test_settings_that_leave_the_data_as_it_is_prepare_nothing(tones):
    tones.prepare()
    before = snapshot(tones.prepared)
    tones.prepare(num_workers=5, io_retry_seconds=3, augment=False, speeds=[1.0])
    assert snapshot(tones.prepared) == before


@pytest.mark.parametrize("recorded", [True, False])
def test_audio_that_turns_up_is_reported_to_a_run_and_taken_by_a_new_one(tones, caplog, recorded):
    run = tones.begin(recorded=recorded)
    before = snapshot(tones.prepared)
    tones.assert_as_at_first(tones.prepare(run))
    assert f"the audio of {IN_TRAIN} has turned up" in caplog.text
    assert snapshot(tones.prepared) == before
    new = tones.prepare()
    assert (len(new.train), len(new.dev)) == (len(tones.first.train) + 1, len(tones.first.dev) + 1)
    assert snapshot(tones.prepared).items() > before.items()
    tones.assert_as_at_first(tones.prepare(run))


@pytest.mark.parametrize("accident", ["moved", "damaged", "info", "deleted", "between renames"])
def test_the_set_is_made_again_as_it_was_though_audio_has_turned_up(tones, accident):
    run = tones.begin()
    if accident == "moved":
        tones.folder = Path(shutil.move(tones.folder, tones.folder.with_name("moved")))
    elif accident == "deleted":
        shutil.rmtree(tones.prepared)
    elif accident == "between renames":
        for folder in list(tones.prepared.glob("[!.]*")):
            shutil.copytree(folder, folder.with_name(f".{folder.name}.partial"))
            folder.rename(folder.with_name(f".{folder.name}.replaced"))
    else:
        tones.damage("info.json" if accident == "info" else "cuts.jsonl")
    tones.assert_as_at_first(tones.prepare(run))


def test_an_intact_set_is_kept_though_audio_has_gone(tones):
    run = tones.begin()
    tones.take(OTHER)
    tones.assert_as_at_first(tones.prepare(run))


def test_a_lost_set_without_its_audio_is_refused_until_the_data_are_reset(tones):
    run = tones.begin()
    tones.folder = Path(shutil.move(tones.folder, tones.folder.with_name("moved")))
    tones.take(OTHER)
    before = snapshot(tones.prepared)
    with pytest.raises(Refused, match=rf"{OTHER}.*No such file.*Put it back.*reset_dataloader"):
        tones.prepare(run)
    after = snapshot(tones.prepared)
    assert after.items() >= before.items()
    assert all(path.name.startswith(".") for path in after.keys() - before.keys())  # a lock
    assert list(tones.prepare(replace(run, keeps_train=False)).train.unreadable) == [OTHER]


@pytest.mark.parametrize("away", ["one", "all"])
def test_a_set_that_cannot_be_made_without_some_audio_is_made_once_that_is_back(tones, away):
    run = tones.begin()
    names = [OTHER] if away == "one" else [path.stem for path in tones.folder.glob("*.flac")]
    tones.damage("cuts.jsonl")
    tones.take(*names)
    with pytest.raises(Refused, match=rf"must be prepared again, but the audio of .*{OTHER}"):
        tones.prepare(run)
    returning = threading.Timer(0.3, tones.put_back, names)
    returning.start()
    tones.assert_as_at_first(tones.prepare(run, io_retry_seconds=30))
    returning.join()


def test_the_dev_set_gets_back_a_file_that_was_away_while_it_was_made_again(tones):
    (tones.folder / "dev.csv").write_text(f"path,text\n{OTHER}.flac,do\n1-1-0004.flac,re\n")
    first = tones.prepare(dev=["dev.csv"])
    run = dataset_records.InitialDatasets(
        first.train.fingerprint, preparation.get_dataset_records(first)
    )
    shutil.rmtree(first.dev.folder)
    tones.take(OTHER)
    meanwhile = tones.prepare(run, dev=["dev.csv"])
    assert (
        list(meanwhile.dev.unreadable) == [OTHER]
        and preparation.get_dataset_records(meanwhile) == run.records
    )
    tones.put_back(OTHER)
    assert tones.prepare(run, dev=["dev.csv"]).dev.fingerprint == first.dev.fingerprint


def test_audio_that_is_away_for_a_moment_of_the_first_preparation_is_not_lost(tones):
    config = custom.DataConfig(prepared_dir=str(tones.prepared))
    utterances = [
        preparation.Utterance(f"u{n}", tones.folder / f"{OTHER if n else IN_DEV}.flac", "DO")
        for n in range(3000)  # more than are looked at in one go
    ]

    def read():
        yield from utterances
        if not (tones.folder / f"{IN_DEV}.flac").exists():
            tones.put_back(IN_DEV)

    tones.take(IN_DEV)
    assert len(preparation.prepare_set(config, "dev", preparation.Listing("key", read))) == 3000


def test_a_damaged_record_is_noticed(tones, tmp_path, caplog):
    run = tones.begin()
    dataset_records.write_records(tmp_path, run.fingerprint, run.records)
    assert dataset_records.read_records(tmp_path, run.fingerprint) == run.records
    record = (tmp_path / dataset_records.FILE_NAME).read_text()
    for damaged in (record.replace(IN_TRAIN, OTHER), record[:50], "[]", "{}"):
        (tmp_path / dataset_records.FILE_NAME).write_text(damaged)
        caplog.clear()
        assert dataset_records.read_records(tmp_path, run.fingerprint) == {}
        assert [record.levelno for record in caplog.records] == [logging.WARNING]


def test_a_run_resumes_on_its_sets_refuses_other_texts_and_moves_on_by_a_reset(
    tmp_path, own_corpus
):
    paths = [audio_of(own_corpus, name) for name in (IN_TRAIN, "2-1-0001")]
    for path in paths:
        path.rename(path.with_suffix(".away"))
    small = {"model__decoder_layers": 0, "train__batch_seconds": 16}
    clean = Run(tmp_path / "clean", own_corpus, train__max_steps=2, **small).here()
    run = Run(tmp_path / "run", own_corpus, **small).here(train__max_steps=1)
    for path in paths:
        path.with_suffix(".away").rename(path)
    shutil.rmtree(run.folder / "data")
    assert_identical(run.here(train__max_steps=2), clean)
    assert run.state()["dev"] == clean.state()["dev"] and "has turned up" in run.output

    listing = own_corpus / "train/1/1/1-1.trans.txt"
    listing.write_text((before := listing.read_text()).replace("DO", "RE", 1))
    assert "(its ids, durations or texts) has changed" in run.here(expect=2).output
    listing.write_text(before)
    run.here(checkpoint__reset_dataloader=True, train__max_steps=3)
    run.here(checkpoint__reset_dataloader=True, train__max_steps=5)
    assert IN_TRAIN in chain(*run.column("utterances")[2:])
    assert f"{IN_TRAIN} has turned up" not in run.output
    assert "dev: the audio of 2-1-0001 has turned up" in run.output  # the best scores are on that
    assert "turned up" not in run.here(checkpoint__reset_meters=True, train__max_steps=6).output


def test_ranks_that_see_different_audio_train_on_the_first_ones_set(tmp_path, own_corpus):
    """Each has a copy of the corpus, and the first one's lacks a file."""
    second = shutil.copytree(own_corpus, tmp_path / "corpus-1")
    first = own_corpus.rename(tmp_path / "corpus-0")
    audio_of(first, IN_TRAIN).unlink()
    one_epoch = {"train__max_epochs": 1, "train__batch_seconds": 20}
    run = Run(tmp_path, str(second)[:-1] + "${oc.env:RANK}", train__max_steps=None, **one_epoch)
    run.overrides["data.corpus_dir"] = f"'{run.overrides['data.corpus_dir']}'"
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    run.train(runner=[*torchrun, "--nproc-per-node=2"])
    assert len(set(chain(*run.column("utterances")))) == 23 and not run.events("set_aside")[1:]
