"""Download AN4, unless data.corpus_dir has it."""

import hashlib
import logging
import tarfile
from functools import partial
from pathlib import Path

from asr_core.data import download_folder, fetch_archive
from asr_core.launcher import launch

from data import DataConfig
from train import Config

log = logging.getLogger(__name__)
# GitHub packs an archive on request, and its bytes may change. So the digest is of the files:
#   find etc wav -type f | LC_ALL=C sort | xargs sha256sum | sha256sum
SHA256 = "81c613612ac721cc800932276eec1defb30958a5fc8bf2a765ba63549a208c3e"


def digest_of(corpus: Path) -> str:
    paths = [*corpus.glob("etc/**/*"), *corpus.glob("wav/**/*")]
    names = sorted(str(path.relative_to(corpus)) for path in paths if path.is_file())
    sums = (f"{hashlib.sha256((corpus / x).read_bytes()).hexdigest()}  {x}\n" for x in names)
    return hashlib.sha256("".join(sums).encode(errors="surrogateescape")).hexdigest()


def fetch(url: str, staging: Path) -> Path:
    fetch_archive(url, staging)
    listing = next(staging.glob("*/etc/an4_train.fileids"), None)
    if listing is None:
        raise tarfile.ReadError("it has no etc/an4_train.fileids")
    corpus = listing.parent.parent
    if digest_of(corpus) != SHA256:
        if url == DataConfig.download_url:
            raise tarfile.ReadError("its files are not those of the published corpus")
        log.warning(f"The files in {url} are not those of the published corpus.")
    return corpus


def download(cfg: Config) -> None:
    url = cfg.data.download_url
    download_folder(Path(cfg.data.corpus_dir), url, partial(fetch, url))


if __name__ == "__main__":
    launch(download, Config, stage="prepare")
