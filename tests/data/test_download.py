"""Downloads from a server on loopback."""

import io
import json
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.support import RECIPE, ROOT, Run, run_sh, write_part


@pytest.fixture
def server():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            start = int(self.headers["Range"].removeprefix("bytes=").rstrip("-"))
            site.requests.append((self.path, start))
            if self.path not in site.archives:
                return self.send_error(404)
            content = site.archives[self.path][start:]
            self.send_response(206)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            return self.wfile.write(content[: len(content) // 2] if site.breaks_off else content)

    with HTTPServer(("127.0.0.1", 0), Handler) as site:
        site.archives, site.requests, site.breaks_off = {}, [], False
        site.url = f"http://127.0.0.1:{site.server_port}"
        threading.Thread(target=site.serve_forever, daemon=True).start()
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
    arguments = run.arguments(train__max_steps=2, data__musan_dir="data/musan")

    server.breaks_off = True
    failed = run_sh(RECIPE, tmp_path, *arguments)
    assert failed.returncode == 2 and "Traceback" not in failed.stdout
    assert "by hand" in failed.stdout and "data/LibriSpeech/train-clean-5" in failed.stdout
    assert not (tmp_path / "data/LibriSpeech/train-clean-5").exists()

    server.breaks_off = False
    done = run_sh(RECIPE, tmp_path, *arguments)
    assert done.returncode == 0, done.stdout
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
