"""Seeded ways to damage a file. Each changes its bytes, and says in words what it has done."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from random import Random

_WRONG_SHAPES: list[object] = [[], {}, None, 7, "text", [1, 2], {"step": "x"}]


def cut_short(path: Path, draw: Random) -> str:
    size = path.stat().st_size
    os.truncate(path, kept := draw.randrange(min(1, size - 1), size))
    return f"{path.name} cut to {kept} of {size} bytes"


def empty(path: Path, draw: Random) -> str:
    os.truncate(path, 0)
    return f"{path.name} emptied"


def flip_bit(path: Path, draw: Random) -> str:
    place = draw.randrange(path.stat().st_size)
    with path.open("r+b") as file:
        (byte,) = os.pread(file.fileno(), 1, place)
        os.pwrite(file.fileno(), bytes([byte ^ 1 << draw.randrange(8)]), place)
    return f"a bit flipped in {path.name}"


def delete(path: Path, draw: Random) -> str:
    path.unlink()
    return f"{path.name} deleted"


def wrong_shape(path: Path, draw: Random) -> str:
    """Valid JSON, but not what its reader expects."""
    before = path.read_bytes().strip()
    text = draw.choice([x for x in map(json.dumps, _WRONG_SHAPES) if x.encode() != before])
    path.write_text(f"{text}\n")
    return f"{path.name} replaced by {text}"


Damage = Callable[[Path, Random], str]


def ways_for(path: Path) -> list[Damage]:
    """Those that would change this file."""
    ways: list[Damage] = [cut_short, empty, flip_bit] if path.stat().st_size else []
    return [*ways, delete, *([wrong_shape] if path.suffix in (".json", ".jsonl") else [])]


def damage(path: Path, draw: Random) -> str:
    """In a way that is drawn too."""
    return draw.choice(ways_for(path))(path, draw)
