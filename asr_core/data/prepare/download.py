"""Downloads that can be resumed, and that appear only once they are complete and verified."""

import gzip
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

from tqdm import tqdm

from asr_core import __version__
from asr_core.errors import Refused
from asr_core.storage import files

log = logging.getLogger(__name__)
_TIMEOUT_SECONDS = 60
_CHUNK_BYTES = 1 << 16
_ADDRESS_FILE = ".address.json"
_DEMO_HINT = "To try the toolkit without a corpus, run tools/demo.sh or `asr demo`."
_DAMAGE_ERRORS = (tarfile.TarError, zlib.error, gzip.BadGzipFile)


def missing_corpus(path: Path, holds: str) -> Refused:
    """Return the refusal to raise for a corpus that is not there.

    Args:
        path: The file or folder that is missing.
        holds: What `data.corpus_dir` must hold, to complete "the folder that holds ...".
    """
    return Refused(
        f"The corpus is missing: there is no {path}. Set data.corpus_dir to the folder that holds "
        f"{holds}, or let the recipe's run.sh download it. {_DEMO_HINT}"
    )


def download_folder(destination: Path, url: str, fetch: Callable[[Path], Path]) -> None:
    """Create a folder atomically from a download, unless it has contents already.

    After a failure a partial archive stays in the staging folder, to be continued, unless the
    error is one of damage, such as a `tarfile.TarError`.

    Args:
        destination: The folder to create.
        url: The address, for messages and to tell whether a partial download is of the same one.
        fetch: Downloads and unpacks under the staging folder that it is given, and returns the
            folder that is to become `destination`.
    """
    if _has_contents(destination):
        return
    staging = files.hidden_sibling(destination, ".download")
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_TIMEOUT_SECONDS)
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        with files.lock_beside(destination):
            if not _has_contents(destination):
                log.info(f"Downloading {url} to {destination}")
                _prepare_staging(staging, url)
                unpacked = fetch(staging)
                _verify_unpacked(unpacked, staging)
                unpacked.rename(destination)
                shutil.rmtree(staging)
    except (OSError, EOFError, http.client.HTTPException, *_DAMAGE_ERRORS) as error:
        problem = " ".join(str(error).split())
        if isinstance(error, _DAMAGE_ERRORS):
            shutil.rmtree(staging, ignore_errors=True)
            problem = f"the archive is damaged or is another one ({problem}), and is discarded"
        raise Refused(
            f"Could not download {url}: {problem}. Run the command again, or fetch and unpack the "
            f"archive by hand so that its files are in {destination}. {_DEMO_HINT}"
        ) from error
    finally:
        socket.setdefaulttimeout(timeout)


def fetch_archive(url: str, staging: Path, *, md5: str | None = None, strict: bool = True) -> None:
    """Download a tar archive, verify it, and unpack it. This is for `download_folder`'s `fetch`.

    Args:
        url: The archive's address.
        staging: The folder to download into and to unpack in.
        md5: The published digest, if there is one.
        strict: Refuse another digest. Otherwise it gives a warning, since a mirror may have packed
            the files anew. The compression's own checksum must hold in either case.
    """
    name = url.rpartition("/")[2]
    path = staging / (name if name.endswith(".tar.gz") else "archive.tar.gz")
    _download(url, path)
    actual = None if md5 is None else files.hex_digest(path, "md5")
    if actual != md5:
        if strict:
            raise tarfile.ReadError(f"its MD5 is {actual}, and the published one is {md5}")
        log.warning(f"{url} is not the published archive: its MD5 is {actual}, not {md5}.")
    with _eof_as_damage(), tarfile.open(path) as archive:
        if hasattr(tarfile, "data_filter"):
            archive.extractall(staging, filter="data")
        else:  # before Python 3.10.12 and 3.11.4, as on Debian 12
            _extract_plain_files(archive, staging)
        _read_to_end(archive.fileobj)
    path.unlink()


def _extract_plain_files(archive: tarfile.TarFile, folder: Path) -> None:
    """Unpack without owners and modes, and refuse whatever could lead out of `folder`."""
    for member in archive:
        is_inside = (folder / member.name).resolve().is_relative_to(folder.resolve())
        if not (is_inside and (member.isfile() or member.isdir())):
            raise tarfile.ReadError(f"{member.name!r} is no plain file inside of it")
        archive.extract(member, folder, set_attrs=False)


def _prepare_staging(staging: Path, url: str) -> None:
    """Make the folder for `url`. What another address has left there cannot be continued."""
    address_file = staging / _ADDRESS_FILE
    if files.read_json_or(address_file, url) != url:
        shutil.rmtree(staging)
    staging.mkdir(exist_ok=True)
    files.write_json(address_file, url)


def _download(url: str, path: Path) -> None:
    """Continue the file at `path`, and return only once it is complete.

    lhotse's function returns when the connection breaks too, so a part that is worth keeping
    would look like a damaged archive.
    """
    offset = path.stat().st_size if path.exists() else 0
    headers = {"Range": f"bytes={offset}-", "User-Agent": f"asr-core/{__version__}"}
    try:
        response = urllib.request.urlopen(urllib.request.Request(url, headers=headers))
    except ValueError as error:
        raise urllib.error.URLError("it is no URL; check data.download_url") from error
    except urllib.error.HTTPError as error:
        if error.code != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE or not offset:
            raise
        if error.headers["Content-Range"] != f"bytes */{offset}":
            # Otherwise all of it is here already.
            path.unlink()
            _download(url, path)
        return
    if response.status != HTTPStatus.PARTIAL_CONTENT:  # The server sends all of it again.
        offset = 0
    length = response.headers.get("Content-Length", "")
    total = offset + int(length) if length.isdigit() else None
    bar = tqdm(desc=path.name, initial=offset, total=total, unit="B", unit_scale=True, disable=None)
    with response, bar, path.open("ab" if offset else "wb") as file:
        while chunk := response.read(_CHUNK_BYTES):
            bar.update(file.write(chunk))
    size = path.stat().st_size
    if total is not None and size < total:
        raise ConnectionError(f"the connection ended after {size:,} of {total:,} bytes")


def _verify_unpacked(folder: Path, staging: Path) -> None:
    # A `fetch` that unpacks by itself, as lhotse's do, has not looked at gzip's checksum.
    for path in staging.glob("*.tar.gz"):
        with _eof_as_damage(), tarfile.open(path) as archive:
            _read_to_end(archive.fileobj)
    if not folder.is_dir():
        raise tarfile.ReadError(f"it has no folder {folder.name}")


@contextmanager
def _eof_as_damage() -> Iterator[None]:
    """Report an early end as damage, since no more of the archive is to come."""
    try:
        yield
    except EOFError as error:
        raise tarfile.ReadError(str(error)) from error


def _read_to_end(stream: Any) -> None:
    """Read on to the checksum, which comes after the last member, where `tarfile` stops."""
    while stream.read(_CHUNK_BYTES):
        pass


def _has_contents(folder: Path) -> bool:
    return folder.is_dir() and any(folder.iterdir())
