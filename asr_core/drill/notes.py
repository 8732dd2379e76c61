"""What the probes write down in a job, and how the drill reads it."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from asr_core.records.journal import read_records

_WIDTH, _PIECE = 256, 1 << 16


def sketch(tensors: Iterable[Tensor]) -> Tensor:
    """A fixed random projection to (256,). It is linear, and keeps distances to about a tenth."""
    total, signs = torch.zeros(_WIDTH, dtype=torch.float64), torch.Generator().manual_seed(0)
    for tensor in tensors:
        part = torch.zeros_like(total, device=tensor.device)
        for piece in tensor.detach().reshape(-1).split(_PIECE):  # so that it takes little memory
            rows = torch.nn.functional.pad(piece.double(), (0, -len(piece) % _WIDTH))
            rows = rows.nan_to_num_(0.0, 0.0, 0.0).view(-1, _WIDTH)
            drawn = torch.randint(2, (len(rows), 1), generator=signs) * 2 - 1
            part += (rows * drawn.to(rows)).sum(0)
        total += part.cpu()
    return total


def numbers_in(tree: object) -> list[Tensor]:
    """The real numbers in nested lists and dicts, but for tensors that are still to be computed."""
    leaves = (torch.tensor(float(x)) if type(x) in (int, float) else x for x in tree_leaves(tree))
    plain = (x for x in leaves if type(x) in (Tensor, torch.nn.Parameter))
    return [x for x in plain if x.layout == torch.strided and not x.is_complex()]


class Notes:
    """A file for each rank. Of several notes on the same thing, the last counts."""

    def __init__(self, exp_dir: Path) -> None:
        self._exp_dir = exp_dir

    def write(self, rank: int, kind: str, step: int = 0, **details: Any) -> None:
        line = json.dumps({"kind": kind, "step": step, **details}, default=Tensor.tolist)
        with (self._exp_dir / f"drill-{rank}.jsonl").open("a") as file:
            file.write(f"{line}\n")

    def last(self, kind: str) -> dict[str, Any]:
        """Rank 0's; empty if there is none."""
        return next(reversed(self._read(0, kind)), {})

    def updates(self, rank: int = 0) -> dict[int, dict[str, Any]]:
        return {note["step"]: note for note in self._read(rank, "update")}

    def features(self) -> dict[tuple[int, str], int]:
        """The checksum of each step's utterances, on whichever rank they were."""
        ranks = range(len(list(self._exp_dir.glob("drill-*.jsonl"))))
        notes = (note for rank in ranks for note in self.updates(rank).values())
        return {(x["step"], name): crc for x in notes for name, crc in x["features"].items()}

    def forget(self) -> None:
        for path in self._exp_dir.glob("drill-*.jsonl"):
            path.unlink()

    def _read(self, rank: int, kind: str) -> list[dict[str, Any]]:
        return [x for x in read_records(self._exp_dir / f"drill-{rank}.jsonl") if x["kind"] == kind]
