"""Downloads that end whole and verified, or not at all."""

import gzip
import hashlib
import http.client
import logging
import shutil
import socket
import tarfile
import urllib.error
import urllib.request
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any

from lhotse.utils import safe_extract
from tqdm import tqdm

from asr_core import __version__
from asr_core.errors import Refused
from asr_core.storage import files

log = logging.getLogger(__name__)
_TIMEOUT_SECONDS, _CHUNK = 60, 1 << 16
_ADDRESS = ".address.json"
_DEMO = "To try the toolkit without a corpus, run tools/demo.sh or `asr demo`."
_DAMAGE = (tarfile.TarError, zlib.error, gzip.BadGzipFile)


def missing_corpus(path: Path, holds: str) -> Refused:
    """The refusal for a corpus without `path`; `holds` says what data.corpus_dir must hold."""
    return Refused(
        f"The corpus is missing: there is no {path}. Set data.corpus_dir to the folder that holds "
        f"{holds}, or let the recipe's run.sh download it. {_DEMO}"
    )


def download_folder(destination: Path, url: str, fetch: Callable[[Path], Path]) -> None:
    """Create `destination`, unless it has contents already.

    `fetch(staging)` downloads `url` and unpacks it under `staging`, and returns the folder that
    is to become `destination`. After a failure a partial archive stays there, to be continued,
    unless the error is one of damage, such as a `tarfile.TarError`.
    """
    if _has_contents(destination):
        return
    staging = files.hidden_beside(destination, ".download")
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_TIMEOUT_SECONDS)
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        with files.lock_beside(destination):
            if not _has_contents(destination):
                log.info(f"Downloading {url} to {destination}")
                _claim(staging, url)
                _checked(fetch(staging), staging).rename(destination)
                shutil.rmtree(staging)
    except (OSError, EOFError, http.client.HTTPException, *_DAMAGE) as error:
        problem = " ".join(str(error).split())
        if isinstance(error, _DAMAGE):
            shutil.rmtree(staging, ignore_errors=True)
            problem = f"the archive is damaged or is another one ({problem}), and is discarded"
        raise Refused(
            f"Could not download {url}: {problem}. Run the command again, or fetch and unpack the "
            f"archive by hand so that its files are in {destination}. {_DEMO}"
        ) from error
    finally:
        socket.setdefaulttimeout(timeout)


def fetch_archive(url: str, staging: Path, *, md5: str | None = None, strict: bool = True) -> None:
    """Download a tar archive, verify it, and unpack it in `staging`.

    Another digest than `md5` is an error if `strict`, and else a warning: a mirror may have packed
    the files anew. The compression's own checksum must hold in either case.
    """
    name = url.rpartition("/")[2]
    path = staging / (name if name.endswith(".tar.gz") else "archive.tar.gz")
    _download(url, path)
    if md5 is not None and (found := _md5(path)) != md5:
        if strict:
            raise tarfile.ReadError(f"its MD5 is {found}, and the published one is {md5}")
        log.warning(f"{url} is not the published archive: its MD5 is {found}, not {md5}.")
    with _being_complete(), tarfile.open(path) as archive:
        if hasattr(tarfile, "data_filter"):
            archive.extractall(staging, filter="data")
        else:  # before Python 3.10.12
            safe_extract(archive, staging)
        _read_to_end(archive.fileobj)
    path.unlink()


def _claim(staging: Path, url: str) -> None:
    """Make the folder for `url`. What another address has left there cannot be continued."""
    note = staging / _ADDRESS
    if files.read_json_or(note, url) != url:
        shutil.rmtree(staging)
    staging.mkdir(exist_ok=True)
    files.write_json(note, url)


def _download(url: str, path: Path) -> None:
    """Continue the file at `path`, and return only once it is complete.

    lhotse's function returns when the connection breaks too, so a half that is worth keeping
    would look like a damaged whole.
    """
    have = path.stat().st_size if path.exists() else 0
    headers = {"Range": f"bytes={have}-", "User-Agent": f"asr-core/{__version__}"}
    try:
        response = urllib.request.urlopen(urllib.request.Request(url, headers=headers))
    except ValueError as error:
        raise urllib.error.URLError("it is no URL; check data.download_url") from error
    except urllib.error.HTTPError as error:
        if error.code != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE or not have:
            raise
        if error.headers["Content-Range"] != f"bytes */{have}":  # else all is here already
            path.unlink()
            _download(url, path)
        return
    if response.status != HTTPStatus.PARTIAL_CONTENT:  # the server sends all of it again
        have = 0
    length = response.headers.get("Content-Length", "")
    total = have + int(length) if length.isdigit() else None
    bar = tqdm(desc=path.name, initial=have, total=total, unit="B", unit_scale=True, disable=None)
    with response, bar, path.open("ab" if have else "wb") as file:
        while chunk := response.read(_CHUNK):
            bar.update(file.write(chunk))
    if total is not None and (size := path.stat().st_size) < total:
        raise ConnectionError(f"the connection ended after {size:,} of {total:,} bytes")


def _checked(folder: Path, staging: Path) -> Path:
    """A `fetch` that unpacks by itself, as lhotse's do, has not looked at gzip's checksum."""
    for path in staging.glob("*.tar.gz"):
        with _being_complete(), tarfile.open(path) as archive:
            _read_to_end(archive.fileobj)
    if not folder.is_dir():
        raise tarfile.ReadError(f"it has no folder {folder.name}")
    return folder


@contextmanager
def _being_complete() -> Iterator[None]:
    """No more of this archive is to come, so an early end is damage."""
    try:
        yield
    except EOFError as error:
        raise tarfile.ReadError(str(error)) from error


def _read_to_end(stream: Any) -> None:
    """`tarfile` stops after the last member, and the checksum comes after that."""
    while stream.read(_CHUNK):
        pass


def _md5(path: Path) -> str:
    digest = hashlib.md5(usedforsecurity=False)
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK):
            digest.update(chunk)
    return digest.hexdigest()


def _has_contents(folder: Path) -> bool:
    return folder.is_dir() and any(folder.iterdir())
