"""Downloads from a server on loopback."""

import hashlib
import io
import json
import random
import re
import shutil
import stat
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from lhotse.recipes import download_librispeech

from asr_core.data import download_folder, fetch_archive
from asr_core.errors import Refused
from tests.speech import write_part
from tests.support import RECIPE, ROOT, Run, run_sh

PART = "/31/dev-clean-2.tar.gz"


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            start = int(self.headers["Range"].removeprefix("bytes=").rstrip("-"))
            site.requests.append((self.path, start))
            if self.path not in site.archives:
                return self.send_error(404)
            content = site.archives[self.path]
            if site.has_ranges and start >= len(content):
                self.send_response(416)
                self.send_header("Content-Range", f"bytes */{len(content)}")
                return self.end_headers()
            content = content[start:] if site.has_ranges else content
            self.send_response(206 if site.has_ranges else 200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            return self.wfile.write(content[: len(content) // 2] if site.breaks_off else content)

    with HTTPServer(("127.0.0.1", 0), Handler) as site:
        site.archives = {}
        site.requests = []
        site.breaks_off = False
        site.has_ranges = True
        site.url = f"http://127.0.0.1:{site.server_port}"
        threading.Thread(target=site.serve_forever, args=[0.01], daemon=True).start()
        yield site
        site.shutdown()


def archive_of(folder, name):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz") as archive:
        archive.add(folder, name)
    return content.getvalue()


def test_a_broken_download_is_continued_and_run_sh_goes_on_to_a_wer(server, corpus, tmp_path):
    for path, part in (("train-clean-5", "train"), ("dev-clean-2", "dev")):
        server.archives[f"/31/{path}.tar.gz"] = archive_of(corpus / part, f"LibriSpeech/{path}")
    write_part(tmp_path / "noise", [2.0])
    server.archives["/17/musan.tar.gz"] = archive_of(tmp_path / "noise", "musan/noise")
    defaults = dict.fromkeys(["data__train", "data__dev", "data__test", "data__corpus_dir"])
    run = Run(tmp_path, None, data__subset="mini", data__download_url=server.url, **defaults)
    small = {"model__decoder_layers": 0}
    arguments = run.arguments(train__max_steps=1, data__musan_dir="data/musan", **small)

    server.breaks_off = True
    failed = run_sh(RECIPE, tmp_path, *arguments)
    assert failed.returncode == 2 and "Traceback" not in failed.stdout
    assert "by hand" in failed.stdout and "data/LibriSpeech/train-clean-5" in failed.stdout
    assert not (tmp_path / "data/LibriSpeech/train-clean-5").exists()

    server.breaks_off = False
    done = run_sh(RECIPE, tmp_path, *arguments)
    assert done.returncode == 0, done.stdout
    assert done.stdout.count("is not the published archive") == 3
    assert server.requests[1][1] > 0 and len(server.requests) == 4
    result = run.exp_dir / "decode/dev-clean-2/greedy/wer.json"
    assert json.loads(result.read_text())["words"] == 14

    written = result.stat().st_mtime_ns
    assert run_sh(RECIPE, tmp_path, *arguments).returncode == 0
    assert len(server.requests) == 4 and result.stat().st_mtime_ns == written


def test_an4_is_unpacked_only_from_a_sound_archive(server, tmp_path):
    (tmp_path / "release/etc").mkdir(parents=True)
    (tmp_path / "release/etc/an4_train.fileids").write_text("a/b/c\n")
    arguments = ["--stop-stage", "0", f"data.download_url={server.url}/an4.tar.gz"]
    for content, code in [(b"<html>", 2), (archive_of(tmp_path / "release", "an4-master"), 0)]:
        server.archives["/an4.tar.gz"] = content
        assert run_sh(ROOT / "recipes/an4", tmp_path, *arguments).returncode == code
        assert (tmp_path / "data/an4").exists() == (code == 0)
    assert (tmp_path / "data/an4/etc/an4_train.fileids").exists()


@pytest.fixture
def part(server, tmp_path):
    """A served archive of a file that does not compress, as FLAC does not."""
    (tmp_path / "part").mkdir()
    (tmp_path / "part/a.flac").write_bytes(random.Random(0).randbytes(200_000))
    server.archives[PART] = archive_of(tmp_path / "part", "LibriSpeech/dev-clean-2")
    return server.archives[PART]


def download(server, folder, **options):
    def fetch(staging):
        fetch_archive(server.url + PART, staging, **options)
        return staging / "LibriSpeech/dev-clean-2"

    download_folder(folder / "got", server.url + PART, fetch)
    assert (folder / "got/a.flac").read_bytes() == (folder / "part/a.flac").read_bytes()


def flipped(content, place):
    return content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :]


@pytest.mark.parametrize("damage", ["header", "audio", "checksum", "short"])
def test_a_damaged_archive_installs_nothing_and_is_fetched_anew(server, part, tmp_path, damage):
    place = {"header": 40, "audio": 100_000, "checksum": len(part) - 6}.get(damage)
    server.archives[PART] = flipped(part, place) if place else part[:-4]
    with pytest.raises(Refused, match="damaged"):
        download(server, tmp_path)
    assert not (tmp_path / "got").exists()
    server.archives[PART] = part
    download(server, tmp_path)


@pytest.fixture(params=["as it is", "without a filter"])
def _any_tarfile(request, monkeypatch):
    if request.param == "without a filter":
        monkeypatch.delattr(tarfile, "data_filter", raising=False)
        unchanged = staticmethod(lambda member, folder: member)
        monkeypatch.setattr(tarfile.TarFile, "extraction_filter", unchanged, raising=False)


@pytest.mark.usefixtures("_any_tarfile")
@pytest.mark.parametrize("names", [["link", "link/stray"], ["../.got.download-stray"]])
def test_an_archive_writes_nothing_outside_its_folder(server, tmp_path, names):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz") as archive:
        for member in map(tarfile.TarInfo, names):
            if member.name == "link":
                member.type = tarfile.SYMTYPE
                member.linkname = str(tmp_path)
            archive.addfile(member)
    server.archives[PART] = content.getvalue()
    with pytest.raises(Refused, match=f"'{names[0]}'"):
        download(server, tmp_path)
    assert not list(tmp_path.glob("*stray"))


@pytest.mark.usefixtures("_any_tarfile")
def test_an_archive_grants_no_privileges(server, part, tmp_path):
    (tmp_path / "part/a.flac").chmod(0o4777)
    server.archives[PART] = archive_of(tmp_path / "part", "LibriSpeech/dev-clean-2")
    download(server, tmp_path)
    assert not (tmp_path / "got/a.flac").stat().st_mode & (stat.S_ISUID | stat.S_IWOTH)


def test_a_recipe_that_unpacks_by_itself_has_its_archive_checked_too(server, part, tmp_path):
    def fetch(staging):
        return download_librispeech(staging, ["dev-clean-2"], base_url=server.url) / "dev-clean-2"

    server.archives[PART] = flipped(part, 100_000)
    with pytest.raises(Refused, match="CRC"):
        download_folder(tmp_path / "got", server.url, fetch)
    server.archives[PART] = part
    download_folder(tmp_path / "got", server.url, fetch)
    assert (tmp_path / "got/a.flac").exists()


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_half_is_not_taken_for_a_wrong_digest(server, part, tmp_path, has_ranges):
    md5 = hashlib.md5(part).hexdigest()
    server.breaks_off = True
    server.has_ranges = has_ranges
    with pytest.raises(Refused, match="connection ended"):
        download(server, tmp_path, md5=md5)
    server.breaks_off = False
    download(server, tmp_path, md5=md5)
    assert server.requests == [(PART, 0), (PART, len(part) // 2)]


@pytest.mark.parametrize(("surplus", "requests"), [(b"", 1), (b"of another archive", 2)])
def test_a_whole_archive_from_a_killed_start_is_used(server, part, tmp_path, surplus, requests):
    (tmp_path / ".got.download").mkdir()
    (tmp_path / ".got.download/dev-clean-2.tar.gz").write_bytes(part + surplus)
    download(server, tmp_path, md5=hashlib.md5(part).hexdigest())
    assert len(server.requests) == requests


def test_an_archive_of_something_else_and_a_bad_address_are_named(server, part, tmp_path):
    server.archives[PART] = archive_of(tmp_path / "part", "other")
    with pytest.raises(Refused, match="no folder dev-clean-2"):
        download(server, tmp_path)
    server.url = "no-scheme"
    with pytest.raises(Refused, match="is no URL"):
        download(server, tmp_path)


@pytest.mark.parametrize(("name", "words"), [("librispeech", "6d7ab67a"), ("an4", "not those of")])
def test_the_default_address_must_give_the_published_corpus(server, part, tmp_path, name, words):
    (tmp_path / "part/etc").mkdir()
    (tmp_path / "part/etc/an4_train.fileids").write_text("a/b/c\n")
    server.archives["/an4"] = archive_of(tmp_path / "part", "an4")
    url, parts = (f"{server.url}/an4", "[dev]") if name == "an4" else (server.url, "[dev-clean-2]")
    recipe = shutil.copytree(ROOT / "recipes" / name, tmp_path / "recipe")
    source, count = re.subn(
        r"(download_url: str = ).*", rf'\1"{url}"', (recipe / "data.py").read_text()
    )
    assert count == 1
    (recipe / "data.py").write_text(source)
    run = Run(tmp_path, tmp_path / "corpus", data__train=parts, data__dev=parts, data__test=parts)
    assert words in run.here("download.py", expect=2, recipe=recipe).output
    assert not list(tmp_path.glob("corpus/**/*.flac"))


def test_what_another_address_has_left_is_not_mixed_in(tmp_path):
    def fetch(staging, name):
        (staging / "corpus").mkdir(exist_ok=True)
        (staging / "corpus" / name).touch()
        if name == "first":
            raise ConnectionError("broken off")
        return staging / "corpus"

    with pytest.raises(Refused):
        download_folder(tmp_path / "corpus", "first", lambda staging: fetch(staging, "first"))
    download_folder(tmp_path / "corpus", "second", lambda staging: fetch(staging, "second"))
    assert [path.name for path in (tmp_path / "corpus").iterdir()] == ["second"]
