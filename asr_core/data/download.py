"""Downloads that end whole or not at all."""

import http.client
import logging
import shutil
import socket
import tarfile
import zlib
from collections.abc import Callable
from pathlib import Path

from asr_core import files
from asr_core.errors import Refused

log = logging.getLogger(__name__)
_TIMEOUT_SECONDS = 60
_DEMO = "To try the toolkit without a corpus, run tools/demo.sh or `asr demo`."


def missing_corpus(path: Path, holds: str) -> Refused:
    """The refusal for a corpus without `path`; `holds` says what data.corpus_dir must hold."""
    return Refused(
        f"The corpus is missing: there is no {path}. Set data.corpus_dir to the folder that holds "
        f"{holds}, or let the recipe's run.sh download it. {_DEMO}"
    )


def download_folder(destination: Path, url: str, fetch: Callable[[Path], Path]) -> None:
    """Create `destination`, unless it has contents already.

    `fetch(staging)` downloads `url` and unpacks it under `staging`, and returns the folder that
    is to become `destination`. After a failure a partial archive stays there, to be continued.
    """
    if _has_contents(destination):
        return
    staging = destination.with_name(f".{destination.name}.download")
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_TIMEOUT_SECONDS)
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        with files.lock_beside(destination):
            if not _has_contents(destination):
                log.info(f"Downloading {url} to {destination}")
                staging.mkdir(exist_ok=True)
                fetch(staging).rename(destination)
                shutil.rmtree(staging)
    except (OSError, EOFError, http.client.HTTPException, tarfile.TarError, zlib.error) as error:
        if isinstance(error, tarfile.TarError | zlib.error):  # not merely short, but damaged
            shutil.rmtree(staging, ignore_errors=True)
        raise Refused(
            f"Could not download {url}: {error}. Run the command again, or fetch and unpack the "
            f"archive by hand so that its files are in {destination}. {_DEMO}"
        ) from error
    finally:
        socket.setdefaulttimeout(timeout)


def _has_contents(folder: Path) -> bool:
    return folder.is_dir() and any(folder.iterdir())
