"""The log in which a job's probes record each update, with sketches in place of tensors."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from asr_core.records.journal import read_records

_WIDTH = 256
_PIECE_SIZE = 1 << 16


def sketch(tensors: Iterable[Tensor]) -> Tensor:
    """Project all values of `tensors` to a float64 vector of shape (256,).

    The projection is random but fixed. It is linear, and preserves distances to about a tenth.
    Values that are not finite count as 0.
    """
    total = torch.zeros(_WIDTH, dtype=torch.float64)
    generator = torch.Generator().manual_seed(0)
    for tensor in tensors:
        part = torch.zeros_like(total, device=tensor.device)
        for piece in tensor.detach().reshape(-1).split(_PIECE_SIZE):  # Pieces take little memory.
            rows = torch.nn.functional.pad(piece.double(), (0, -len(piece) % _WIDTH))
            rows = rows.nan_to_num_(0.0, 0.0, 0.0).view(-1, _WIDTH)
            signs = torch.randint(2, (len(rows), 1), generator=generator) * 2 - 1
            part += (rows * signs.to(rows)).sum(0)
        total += part.cpu()
    return total


def real_tensors(tree: object) -> list[Tensor]:
    """Return the real numbers in the nested lists and dicts of `tree`, as tensors.

    Subclasses of `Tensor` are left out, since they may stand for values not yet computed.
    """
    tensors = []
    for leaf in tree_leaves(tree):
        if type(leaf) in (int, float):
            tensors.append(torch.tensor(float(leaf)))
        is_plain = type(leaf) in (Tensor, torch.nn.Parameter)
        if is_plain and leaf.layout == torch.strided and not leaf.is_complex():
            tensors.append(leaf)
    return tensors


class ProbeLog:
    """A JSONL file for each rank, in a job's folder. A later record replaces an earlier one."""

    def __init__(self, exp_dir: Path) -> None:
        self._exp_dir = exp_dir

    def write(self, rank: int, kind: str, step: int = 0, **details: Any) -> None:
        """Append a record of `kind` for `step`, with `details`, to the file of `rank`."""
        line = json.dumps({"kind": kind, "step": step, **details}, default=Tensor.tolist)
        with (self._exp_dir / f"drill-{rank}.jsonl").open("a") as file:
            file.write(f"{line}\n")

    def last(self, kind: str) -> dict[str, Any]:
        """Return rank 0's last record of `kind`, or an empty dict."""
        records = self._read(0, kind)
        return records[-1] if records else {}

    def updates(self, rank: int = 0) -> dict[int, dict[str, Any]]:
        """Return the record of each update on `rank`, by step."""
        return {record["step"]: record for record in self._read(rank, "update")}

    def features(self) -> dict[tuple[int, str], int]:
        """Return the checksums of the features on all ranks, by step and utterance."""
        checksums = {}
        for rank in range(len(list(self._exp_dir.glob("drill-*.jsonl")))):
            for step, record in self.updates(rank).items():
                for name, checksum in record["features"].items():
                    checksums[step, name] = checksum
        return checksums

    def clear(self) -> None:
        """Delete the files of all ranks."""
        for path in self._exp_dir.glob("drill-*.jsonl"):
            path.unlink()

    def _read(self, rank: int, kind: str) -> list[dict[str, Any]]:
        return [x for x in read_records(self._exp_dir / f"drill-{rank}.jsonl") if x["kind"] == kind]
