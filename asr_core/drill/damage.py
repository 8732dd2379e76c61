"""Seeded ways to damage a file. Each changes it, and returns a description of what it did."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from random import Random

_WRONG_SHAPES: list[object] = [[], {}, None, 7, "text", [1, 2], {"step": "x"}]


def truncate(path: Path, rng: Random) -> str:
    """Cut the file `path` to a length that `rng` draws."""
    size = path.stat().st_size
    new_size = rng.randrange(min(1, size - 1), size)
    os.truncate(path, new_size)
    return f"{path.name} cut to {new_size} of {size} bytes"


def empty(path: Path, rng: Random) -> str:
    """Empty the file `path`. `rng` is not used."""
    os.truncate(path, 0)
    return f"{path.name} emptied"


def flip_bit(path: Path, rng: Random) -> str:
    """Flip one bit of the file `path`, which `rng` draws."""
    offset = rng.randrange(path.stat().st_size)
    with path.open("r+b") as file:
        (byte,) = os.pread(file.fileno(), 1, offset)
        os.pwrite(file.fileno(), bytes([byte ^ (1 << rng.randrange(8))]), offset)
    return f"a bit flipped in {path.name}"


def delete(path: Path, rng: Random) -> str:
    """Delete the file `path`. `rng` is not used."""
    path.unlink()
    return f"{path.name} deleted"


def replace_json(path: Path, rng: Random) -> str:
    """Replace the file `path` with valid JSON of the wrong shape, which `rng` draws."""
    before = path.read_bytes().strip()
    texts = [json.dumps(value) for value in _WRONG_SHAPES]
    text = rng.choice([each for each in texts if each.encode() != before])
    path.write_text(f"{text}\n")
    return f"{path.name} replaced by {text}"


Damage = Callable[[Path, Random], str]


def applicable_methods(path: Path) -> list[Damage]:
    """Return the kinds of damage that would change the file `path`."""
    methods: list[Damage] = [truncate, empty, flip_bit] if path.stat().st_size else []
    methods.append(delete)
    if path.suffix in (".json", ".jsonl"):
        methods.append(replace_json)
    return methods


def damage(path: Path, rng: Random) -> str:
    """Damage the file `path` in a way that `rng` draws."""
    return rng.choice(applicable_methods(path))(path, rng)
