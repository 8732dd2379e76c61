"""Download the LibriSpeech parts that the config names, and MUSAN if it is used."""

from pathlib import Path

from asr_core.data import download_folder, fetch_archive, missing_corpus
from asr_core.launcher import launch

from data import DataConfig
from train import Config

# OpenSLR's number for the resource, and the MD5 that it publishes for the archive.
PARTS = {
    "dev-clean": (12, "42e2234ba48799c1f50f24a7926300a1"),
    "dev-other": (12, "c8d0bcc9cca99d4f8b62fcc847357931"),
    "test-clean": (12, "32fa31d27d2e1cad72775fee3f4849a9"),
    "test-other": (12, "fb5a50374b501bb3bac4815ee91d3135"),
    "train-clean-100": (12, "2a93770f6d5c6c964bc36631d331a522"),
    "train-clean-360": (12, "c0e676e450a7ff2f54aeade5171606fa"),
    "train-other-500": (12, "d1a0fd59409feb2c614ce4d30c387708"),
    "dev-clean-2": (31, "6d7ab67ac6a1d2c993d050e16d61080d"),
    "train-clean-5": (31, "5df7d4e78065366204ca6845bb08f490"),
}
MUSAN = (17, "0c472d4fc0c5141eca47ad1ffeb2a7df")


def download_one(destination: Path, site: str, inside: Path, number: int, md5: str) -> None:
    """`inside` is the folder to take from the archive, which is named after it."""
    url = f"{site}/{number}/{inside.name}.tar.gz"

    def fetch(staging: Path) -> Path:
        fetch_archive(url, staging, md5=md5, strict=site == DataConfig.download_url)
        return staging / inside

    download_folder(destination, url, fetch)


def download(cfg: Config) -> None:
    site = cfg.data.download_url
    for part in dict.fromkeys(cfg.data.train + cfg.data.dev + cfg.data.test):
        folder = Path(cfg.data.corpus_dir, part)
        if part in PARTS:
            download_one(folder, site, Path("LibriSpeech", part), *PARTS[part])
        elif not folder.is_dir():
            raise missing_corpus(folder, f"{part}, which is no part of the published corpus")
    if cfg.data.musan_dir:
        download_one(Path(cfg.data.musan_dir), site, Path("musan"), *MUSAN)


if __name__ == "__main__":
    launch(download, Config, stage="prepare")
