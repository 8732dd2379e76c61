"""Finding icefall's files: the checkpoint in a folder, and the vocabulary that belongs to it."""

import re
from pathlib import Path

from asr_core.checkpoint.other_folders import is_ours
from asr_core.checkpoint.tensors import format_names
from asr_core.errors import Refused
from asr_core.storage.lines import numbered_lines
from asr_core.tokenizer import FIRST_PIECE, WORD_START, Tokenizer

PRETRAINED = "pretrained.pt"
PIECES = "bpe.model"
_TOKENS = "tokens.txt"
_BYTE_PIECES = "bbpe.model"
_SPECIAL = ["<blk>", "<sos/eos>", "<unk>"]
_EPOCH = re.compile(r"epoch-(\d+)\.pt")
_DISAMBIGUATION = re.compile(r"#\d+")
_STACK = re.compile(rb"encoder\.encoders\.0\.(encoder\.)?layers\.0\.")
_PICKLE_BYTES = 1 << 20  # The tensors' names come first.


def is_zipformer(path: Path) -> bool:
    """Tell whether `path` is icefall's file of any kind of Zipformer, even one cut short."""
    if not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            return bool(_STACK.search(file.read(_PICKLE_BYTES)))
    except OSError as error:
        raise Refused(f"Cannot read {path}: {error}. Check the storage.") from error


def find_checkpoint(path: Path) -> Path | None:
    """Return the Zipformer's file that `path` is, or that the folder `path` holds, if any."""
    if not path.is_dir():
        return path if is_zipformer(path) else None
    if is_ours(path):
        return None
    found = [x for x in sorted([*path.glob("*.pt"), *path.glob("exp/*.pt")]) if is_zipformer(x)]
    found = [each for each in found if each.name == PRETRAINED] or found
    if len(found) > 1:
        names = format_names(str(each.relative_to(path)) for each in found)
        raise Refused(
            f"{path} holds several of icefall's checkpoints: {names}. Name one, or average its "
            "epochs with `asr average`."
        )
    return found[0] if found else None


def find_epochs(folder: Path) -> dict[int, Path]:
    """Return the Zipformer's files epoch-N.pt in `folder`, by N."""
    matches = filter(None, (_EPOCH.fullmatch(each.name) for each in folder.glob("epoch-*.pt")))
    return {int(x[1]): folder / x[0] for x in matches if is_zipformer(folder / x[0])}


def find_vocabulary(checkpoint: Path, recorded: str, size: int) -> tuple[Path, Tokenizer]:
    """Return the file with the vocabulary of a `checkpoint`, and its tokenizer.

    It is looked for beside the checkpoint, then at the path that is `recorded` in it, and then in
    data/lang_*/, from each of the folders above. It must have `size` tokens.
    """
    checkpoint = checkpoint.absolute()
    above = checkpoint.parents[:3]
    places = [[checkpoint.parent]]
    places += [[(folder / recorded).parent] for folder in above if recorded]
    places += [sorted(folder.glob("data/lang*")) for folder in above]
    misfits = []
    for folders in places:
        paths = filter(None, map(_vocabulary_file, folders))
        read = {path: _read_vocabulary(path) for path in paths}
        fitting = {path: each for path, each in read.items() if len(each) == size}
        if len({tuple(each.pieces) for each in fitting.values()}) > 1:
            raise Refused(
                f"Each of {format_names(map(str, fitting))} may be the vocabulary of {checkpoint}. "
                "Copy the right one into the checkpoint's folder."
            )
        if fitting:
            return next(iter(fitting.items()))
        misfits += [f" {path} has {len(each)}." for path, each in read.items()]
    raise Refused(
        f"{checkpoint} needs its vocabulary of {size} tokens.{''.join(dict.fromkeys(misfits))} "
        f"Copy its {PIECES} into its folder, or for characters its {_TOKENS}."
    )


def _vocabulary_file(folder: Path) -> Path | None:
    paths = (folder / name for name in (_BYTE_PIECES, PIECES, _TOKENS))
    return next((path for path in paths if path.is_file()), None)


def _read_vocabulary(path: Path) -> Tokenizer:
    if path.name == _BYTE_PIECES:
        raise Refused(f"The pieces of {path} are bytes, and only those of text can be read.")
    return _read_pieces(path) if path.name == PIECES else _read_tokens(path)


def _read_pieces(path: Path) -> Tokenizer:
    from google.protobuf.message import DecodeError
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    try:
        model = ModelProto.FromString(path.read_bytes())
        _require_special(path, [each.piece for each in model.pieces])
        for each in model.pieces[: FIRST_PIECE - 1]:
            each.type = each.CONTROL  # In icefall's file they stand for text.
        model.trainer_spec.unk_surface = "<unk>"
        return Tokenizer(model.SerializeToString())
    except (DecodeError, OSError, RuntimeError) as error:
        raise Refused(f"{path} cannot be read as SentencePiece's model: {error}") from error


def _read_tokens(path: Path) -> Tokenizer:
    by_id = {}
    for number, line in numbered_lines(path):
        match line.split():
            case [symbol, token] if token.isdecimal() and int(token) not in by_id:
                by_id[int(token)] = symbol
            case []:
                continue
            case _:
                raise Refused(f"Line {number} of {path} is not a token and a number of its own.")
    symbols = [by_id.get(token, "") for token in range(len(by_id))]
    while symbols and _DISAMBIGUATION.fullmatch(symbols[-1]):
        symbols.pop()
    _require_special(path, symbols)
    if "" in symbols or len(set(symbols)) < len(symbols):
        raise Refused(f"{path} lacks a number, or has a token twice. Restore it.")
    has_words = any(symbol.startswith(WORD_START) for symbol in symbols)
    return Tokenizer.from_symbols(symbols[FIRST_PIECE:], leading_space=has_words)


def _require_special(path: Path, symbols: list[str]) -> None:
    if symbols[:FIRST_PIECE] != _SPECIAL:
        raise Refused(
            f"{path} must begin with {' '.join(_SPECIAL)}, as icefall's pieces and characters do. "
            f"It begins with {' '.join(symbols[:FIRST_PIECE]) or 'nothing'}."
        )
