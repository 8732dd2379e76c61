"""The files in a checkpoint from which a family builds its model and its tokenizer again."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from asr_core.checkpoint.format import CODEC, TOKENIZER, Checkpoint
from asr_core.errors import Refused
from asr_core.tokenizer import TextCodec, Tokenizer

_checkpoint = ContextVar[Path | None]("checkpoint", default=None)


@contextmanager
def building_for(checkpoint: Path | None) -> Iterator[None]:
    """Tell the builders within where the weights will come from.

    Args:
        checkpoint: The folder of one of ours, an imported file, or None for fresh weights.
    """
    token = _checkpoint.set(checkpoint)
    try:
        yield
    finally:
        _checkpoint.reset(token)


def being_built_for() -> Path | None:
    """Return the checkpoint that `building_for` has named, if any."""
    return _checkpoint.get()


def saved_file(name: str) -> bytes | None:
    """Return the file `name` of the checkpoint that is being loaded, if it has one."""
    folder = _checkpoint.get()
    return (folder / name).read_bytes() if folder and (folder / name).exists() else None


def saved_tokenizer() -> bytes | None:
    """Return what `TextCodec.serialize` has stored, or None unless a checkpoint is being loaded."""
    return saved_file(CODEC)


def tokenizer_files(tokenizer: Tokenizer) -> dict[str, bytes]:
    """Return the files that hold `tokenizer` in a checkpoint."""
    if isinstance(tokenizer, TextCodec):
        return {TOKENIZER: tokenizer.model, CODEC: tokenizer.serialize()}
    return {TOKENIZER: tokenizer.model}


def load_tokenizer(checkpoint: Checkpoint, build: Callable[[], Tokenizer | None]) -> Tokenizer:
    """Return the tokenizer that `checkpoint` was trained with.

    Args:
        checkpoint: One that has a tokenizer, or else it is refused.
        build: The family's `build_tokenizer`. It is only called if that is a `TextCodec`.
    """
    if not checkpoint.has(CODEC):
        return checkpoint.tokenizer
    with building_for(checkpoint.folder):
        tokenizer = build()
    saved = checkpoint.pieces, (checkpoint.folder / CODEC).read_bytes()
    if not isinstance(tokenizer, TextCodec) or (tokenizer.pieces, tokenizer.serialize()) != saved:
        raise Refused(
            f"{checkpoint} was trained with a tokenizer of its own, which build_tokenizer does not "
            "give. Define that function in the model's file, let it read saved_tokenizer(), and "
            "pass it to start_training and decode_sets."
        )
    return tokenizer
