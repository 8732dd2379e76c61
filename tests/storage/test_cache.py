"""All that is stored in prepared_dir: damaged, read-only, or on a full disk."""

import errno
import itertools
import os
import shutil
import subprocess
from contextlib import contextmanager
from importlib.util import find_spec

import pytest

from asr_core.data import (
    Augmentation,
    DataConfig,
    Utterance,
    prepare_set,
    prepare_training,
)
from asr_core.decoding.config import DecodeConfig
from asr_core.decoding.language import LanguageResources
from asr_core.errors import Refused, Stopped
from asr_core.storage import cache
from asr_core.tokenizer import TextConfig, TokenizerConfig
from tests.seams import train_with
from tests.speech import audio_of
from tests.support import Run

LAST = "graph" if find_spec("k2") else "lexicon"


def flipped(content):
    return content[:-2] + bytes([content[-2] ^ 1]) + content[-1:]


DAMAGE = {
    "cut short": lambda content: content[: len(content) * 3 // 4 - 1],
    "emptied": lambda content: b"",
    "flipped": flipped,
    "wrong shape": lambda content: b"{}",
    "deleted": None,
}


def harm(path, how):
    if DAMAGE[how]:
        path.write_bytes(DAMAGE[how](path.read_bytes()))
    else:
        path.unlink()


def prepare_data(corpus, folder):
    train = [Utterance(f"u{n}", audio_of(corpus, f"1-1-000{n}"), "DO RE", part=0) for n in range(3)]
    train += [
        Utterance("wordy", train[0].audio, "MI FA " * 20, part=0),
        Utterance("lost", corpus / "lost.flac", "DO", part=0),
        Utterance("piped", corpus, "FA", command=f"cat {train[0].audio}", part=0),
    ]
    config = DataConfig(prepared_dir=str(folder), weights=[1], max_left_out=0.5)
    tokenizer = TokenizerConfig("char")
    return prepare_training(
        config, tokenizer, train=train, dev=train[:1], augmentation=Augmentation(), frame_rate=25
    )


def prepare_all(corpus, folder):
    """One of each kind of folder: sets, a command's output, a tokenizer and language models."""
    data = prepare_data(corpus, folder)
    decode = DecodeConfig(method="hlg", lm="train", lexicon="lm")
    LanguageResources(decode, data.tokenizer, TextConfig(), folder, lambda: data.train).prepare(
        LAST
    )
    return data


def contents(folder):
    paths = (x for x in folder.rglob("[!.]*") if x.is_file() and x.name != cache.CHECKSUMS)
    return {x: x.read_bytes() if x.name != "commands.jsonl" else b"..." for x in paths}


@contextmanager
def mounted(folder, size="4m"):
    folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", folder]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs the right to mount a tmpfs, as `unshare -rm` gives")
    try:
        yield (
            lambda options: subprocess.run(["mount", "-o", f"remount,{options}", folder]).returncode
        )
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def test_any_damaged_file_is_made_again_with_a_warning(tmp_path, corpus, caplog):
    prepare_all(corpus, tmp_path)
    intact = contents(tmp_path)
    kinds = {"audio", "parts.npy", "too_long.json", "tokenizer.model", "lm.arpa", "lexicon.txt"}
    assert kinds < {path.name for path in intact}
    # A flipped bit is the hardest to notice, so each file gets one. The other kinds take turns.
    paths = sorted(path for path in intact if path.stat().st_size)
    cases = [(path, "flipped") for path in paths]
    coarse = itertools.cycle(how for how in DAMAGE if how != "flipped")
    cases += zip([*paths, *sorted(tmp_path.rglob(cache.CHECKSUMS))], coarse, strict=False)
    for path, how in cases:
        harm(path, how)
        caplog.clear()
        prepare_all(corpus, tmp_path)
        assert f"{path.parent} is damaged" in caplog.text, (path, how)
        assert contents(tmp_path) == intact, (path, how)


@pytest.mark.parametrize("how", DAMAGE)
@pytest.mark.parametrize("name", ["entry", cache.CHECKSUMS])
def test_each_kind_of_damage_to_a_file_or_its_checksums_is_noticed(tmp_path, caplog, name, how):
    def get():
        return cache.get_or_create(tmp_path / "a", "entry", lambda path: path.write_text("content"))

    harm(get().with_name(name), how)
    assert get().read_text() == "content" and "is damaged" in caplog.text


def test_a_large_file_is_read_again_only_if_touched_or_found_damaged(
    tmp_path, corpus, monkeypatch, caplog
):
    monkeypatch.setattr(cache, "ALWAYS_READ_BYTES", 100)
    cuts = prepare_data(corpus, tmp_path).train.folder / "cuts.jsonl"
    os.utime(cuts, ns=(1, 1))  # as by a copy
    prepare_data(corpus, tmp_path)
    cuts.write_bytes(cuts.read_bytes().replace(b"DO RE", b"DO RD", 1))
    os.utime(cuts, ns=(1, 1))
    train = prepare_data(corpus, tmp_path).train
    assert "is damaged" not in caplog.text
    with pytest.raises(Stopped, match="line 1 of cuts"):
        train.text(0)
    assert prepare_data(corpus, tmp_path).train.text(0) == "DO RE"


@pytest.mark.parametrize("how", ["cut short", "emptied", "flipped", "deleted"])
def test_an_open_set_gives_what_was_written_or_stops(tmp_path, corpus, how):
    for path in sorted(prepare_data(corpus, tmp_path).train.folder.iterdir()):
        train = prepare_data(corpus, tmp_path).train

        def view(train=train):
            return [*map(train.entry, range(len(train))), train.milliseconds.tolist()]

        before = view()
        harm(path, how)
        if how != "deleted" and path.stem in ("cuts", "offsets"):
            with pytest.raises(Stopped, match="has been damaged"):
                view()
        elif path.stem != "line_checksums":
            assert view() == before


def test_a_set_damaged_under_a_run_stops_it_and_the_same_command_goes_on(tmp_path, corpus):
    run = Run(tmp_path, corpus, train__max_steps=10_000)
    process = run.start()
    run.wait_for_step(2, process)
    (cuts,) = tmp_path.glob("data/prepared/*/train-*/cuts.jsonl")
    harm(cuts, "emptied")
    run.finish(process, expect=75)
    assert "The next start prepares it again" in run.status["message"]
    assert run.steps == [len(run.metrics)]
    assert "is made again" in run.here(train__max_steps=run.steps[0] + 1).output


def test_a_set_damaged_while_an_update_is_computed_costs_no_update(tmp_path, corpus):
    def empty_it(loss, model, batch):
        if batch.step == 2:
            harm(next(tmp_path.glob("data/prepared/*/train-*/cuts.jsonl")), "emptied")

    run = train_with(Run(tmp_path, corpus), loss=empty_it, expect=75)
    assert run.steps == [2] and len(run.column("utterances")) == 2


def test_a_read_only_folder_works_until_something_must_be_written(tmp_path, own_corpus, caplog):
    with mounted(folder := tmp_path / "prepared") as remount:
        fingerprint = prepare_all(own_corpus, folder).train.fingerprint
        for path in list(folder.rglob("*.lock")):
            path.unlink()
        assert remount("ro") == 0
        assert prepare_all(own_corpus, folder).train.fingerprint == fingerprint
        shutil.copy(audio_of(own_corpus, "1-1-0000"), own_corpus / "lost.flac")
        assert prepare_all(own_corpus, folder).train.fingerprint == fingerprint
        assert "audio that has turned up stays left out" in caplog.text
        other = [Utterance("other", own_corpus / "lost.flac", "")]
        with pytest.raises(Refused, match=r"test-\w+ must be made.*Read-only.*data\.prepared_dir"):
            prepare_set(DataConfig(prepared_dir=str(folder)), "test", other)


def test_a_disk_that_fills_at_any_point_leaves_nothing_half_made(tmp_path, corpus, caplog):
    with mounted(folder := tmp_path / "prepared", "4k") as remount:
        for kilobytes in range(8, 1000, 4):
            try:
                data = prepare_all(corpus, folder)
                break
            except OSError as error:
                assert error.errno == errno.ENOSPC and str(folder) in error.filename
            assert all(path.suffix == ".lock" for path in folder.rglob(".*"))
            remount(f"size={kilobytes}k")
        assert kilobytes > 100 and list(data.train.unreadable) == ["lost"]
        assert "is damaged" not in caplog.text
