"""AN4: spelled names, numbers and commands. Every tenth training speaker is held out as dev."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from asr_core import data
from asr_core.errors import Refused, require_choice
from asr_core.tokenizer import TextConfig, TokenizerConfig

_COMMIT = "b567d132f43304e70a2b2eca6077f22255311812"
_LINE = re.compile(r"(?:<s>)?(?P<words>.*?)(?:</s>)?\s*\((?P<id>[^()\s]+)\)")


@dataclass
class DataConfig(data.DataConfig):
    """AN4's settings. Its parts are `train`, `dev` and `test`.

    Attributes:
        download_url: Where the corpus is downloaded from. Change it to use a mirror.
    """

    corpus_dir: str = "data/an4"
    download_url: str = f"https://github.com/cmusphinx/an4/archive/{_COMMIT}.tar.gz"

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("train", "dev", "test"):
            for part in getattr(self, name):
                require_choice(f"data.{name}", part, ("train", "dev", "test"))


def read_list(corpus: Path, name: str, text: TextConfig) -> list[data.Utterance]:
    """etc/ has a list of files, `<set>/<speaker>/<id>`, and one of lines `words (id)`."""
    fileids, transcripts = (
        corpus / f"etc/an4_{name}.{end}" for end in ("fileids", "transcription")
    )
    for path in (fileids, transcripts):
        if not path.is_file():
            raise data.missing_corpus(path, "AN4's etc/ and wav/")
    stems = {Path(line).name: corpus / "wav" / line for _, line in data.read_lines(fileids)}
    suffix = ".flac" if any(corpus.glob("wav/*/*/*.flac")) else ".wav"
    utterances = []
    for where, line in data.read_lines(transcripts):
        if not (match := _LINE.fullmatch(line)) or match["id"] not in stems:
            raise Refused(f"{where} must end in an (id) that {fileids.name} lists. Correct it.")
        audio = Path(f"{stems[match['id']]}{suffix}")
        words = text.normalize(match["words"])
        utterances.append(data.Utterance(match["id"], audio, words, audio.parent.name))
    if missing := sorted(stems.keys() - {utterance.id for utterance in utterances}):
        raise Refused(f"{transcripts} has no line for {missing[0]}, which {fileids.name} lists.")
    return sorted(utterances, key=lambda utterance: utterance.id)


def read_parts(cfg: DataConfig, parts: list[str], text: TextConfig) -> list[data.Utterance]:
    corpus = Path(cfg.corpus_dir)
    utterances = []
    for part, name in enumerate(parts):
        listed = read_list(corpus, "test" if name == "test" else "train", text)
        if name != "test":
            held_out = sorted({str(utterance.speaker) for utterance in listed})[5::10]
            listed = [each for each in listed if (each.speaker in held_out) == (name == "dev")]
        utterances += [replace(each, part=part) for each in listed]
    return utterances


def training_data(
    cfg: DataConfig, text: TextConfig, tokenizer: TokenizerConfig | None
) -> data.TrainingData:
    train = read_parts(cfg, cfg.train, text)
    dev = read_parts(cfg, cfg.dev, text)
    augmentation = data.Augmentation(cfg.speeds, features=cfg.spec_augment.apply)
    return data.prepare_training(cfg, tokenizer, train=train, dev=dev, augmentation=augmentation)


def scored_sets(cfg: DataConfig, text: TextConfig) -> dict[str, data.Manifest]:
    parts = dict.fromkeys(cfg.dev + cfg.test)
    return {part: data.prepare_set(cfg, part, read_parts(cfg, [part], text)) for part in parts}
