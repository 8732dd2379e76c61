"""Download AN4, unless data.corpus_dir has it."""

import tarfile
from functools import partial
from pathlib import Path

from lhotse.utils import resumable_download, safe_extract

from asr_core.data import download_folder
from asr_core.launcher import launch

from train import Config


def fetch(url: str, staging: Path) -> Path:
    # The archive is small, and made on request, so a half of it cannot be continued.
    path = staging / "an4.tar.gz"
    path.unlink(missing_ok=True)
    resumable_download(url, path)
    with tarfile.open(path) as archive:
        safe_extract(archive, staging)
    for listing in staging.glob("*/etc/an4_train.fileids"):
        return listing.parent.parent
    raise tarfile.ReadError("it has no etc/an4_train.fileids")


def download(cfg: Config) -> None:
    url = cfg.data.download_url
    download_folder(Path(cfg.data.corpus_dir), url, partial(fetch, url))


if __name__ == "__main__":
    launch(download, Config, stage="prepare")
