"""A nested `state_dict` as an outline that JSON can hold, and the tensors that it names."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asr_core.errors import Refused


def split(tree: Any, what: str) -> tuple[Any, dict[str, Tensor]]:
    """Tensors are named by their paths, and one that occurs twice by the first.

    `what` names the tree in a refusal.
    """
    tensors: dict[str, Tensor] = {}
    names: dict[object, str] = {}

    def name_of(tensor: Tensor, path: str) -> str:
        view = tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
        if view not in names:
            while path in tensors:  # as for the keys 1 and "1"
                path += "+"
            names[view], tensors[path] = path, tensor.detach()
        return names[view]

    def outline(node: Any, path: str) -> Any:
        prefix = f"{path}/" if path else ""
        if isinstance(node, Tensor) and node.layout == torch.strided:
            return {"tensor": name_of(node, path)}
        if isinstance(node, np.generic):
            return outline(node.item(), path)
        if isinstance(node, np.ndarray) and node.dtype.kind in "biuf":
            return {"array": name_of(torch.from_numpy(node.copy()), path)}
        if node is None or type(node) in (bool, int, float, str):
            return node
        if isinstance(node, Mapping):
            return {
                "dict": [[outline(k, path), outline(v, f"{prefix}{k}")] for k, v in node.items()]
            }
        if type(node) in (list, tuple):
            return {type(node).__name__: [outline(x, f"{prefix}{n}") for n, x in enumerate(node)]}
        raise Refused(
            f"{what} cannot be saved: {path} is a {type(node).__name__}. Checkpoints hold no "
            "pickles, so use tensors, arrays, numbers, strings and None in dicts, lists or tuples."
        )

    return outline(tree, ""), tensors


def join(outline: Any, tensor: Callable[[str], Tensor]) -> Any:
    if not isinstance(outline, dict):
        return outline
    ((kind, content),) = outline.items()
    match kind:
        case "tensor":
            return tensor(content)
        case "array":
            return tensor(content).cpu().numpy()
        case "dict":
            return {join(key, tensor): join(value, tensor) for key, value in content}
    items = [join(each, tensor) for each in content]
    return items if kind == "list" else tuple(items)


def names_in(outline: Any) -> Iterator[str]:
    """Those of the tensors that `join` will ask for."""
    if isinstance(outline, list):
        for each in outline:
            yield from names_in(each)
    elif isinstance(outline, dict):
        ((kind, content),) = outline.items()
        yield from [content] if kind in ("tensor", "array") else names_in(content)


def apart(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """With a copy in place of each that overlaps another, which safetensors would refuse."""
    result, end = dict(tensors), 0
    for name in sorted(tensors, key=lambda name: tensors[name].data_ptr()):
        if (tensor := tensors[name]).is_contiguous():  # the others are copied for writing anyway
            if tensor.data_ptr() < end:
                result[name] = tensor.clone()
            end = max(end, tensor.data_ptr() + tensor.nbytes)
    return result
