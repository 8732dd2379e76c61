"""Download the LibriSpeech parts that the config names, and MUSAN if it is used."""

from functools import partial
from pathlib import Path

from lhotse.recipes import download_librispeech, download_musan
from lhotse.recipes.librispeech import LIBRISPEECH, MINI_LIBRISPEECH

from asr_core.data import download_folder, missing_corpus
from asr_core.launcher import launch

from train import Config


def fetch_part(part: str, base_url: str, staging: Path) -> Path:
    return Path(download_librispeech(staging, [part], base_url=base_url), part)


def download(cfg: Config) -> None:
    base_url = cfg.data.download_url
    for part in dict.fromkeys(cfg.data.train + cfg.data.dev + cfg.data.test):
        folder = Path(cfg.data.corpus_dir, part)
        if part in LIBRISPEECH + MINI_LIBRISPEECH:
            url = f"{base_url}/{12 if part in LIBRISPEECH else 31}/{part}.tar.gz"
            download_folder(folder, url, partial(fetch_part, part, base_url))
        elif not folder.is_dir():
            raise missing_corpus(folder, f"{part}, which is no part of the published corpus")
    if cfg.data.musan_dir:
        url = f"{base_url}/17/musan.tar.gz"
        download_folder(Path(cfg.data.musan_dir), url, partial(download_musan, url=url))


if __name__ == "__main__":
    launch(download, Config, stage="prepare")
