"""A nested `state_dict` as an outline that JSON can hold, and the tensors that it names."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asr_core.errors import Refused


def split(tree: Any, what: str) -> tuple[Any, dict[str, Tensor]]:
    """Split the nested state `tree` into an outline for JSON, and its tensors by name.

    A tensor is named by its path, and one that occurs twice by its first path. `what` names the
    tree in the refusal of a value that would need a pickle.
    """
    tensors: dict[str, Tensor] = {}
    names: dict[object, str] = {}

    def register(tensor: Tensor, path: str) -> str:
        view = (tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
        if view not in names:
            while path in tensors:  # Different keys, such as 1 and "1", can give the same path.
                path += "+"
            names[view] = path
            tensors[path] = tensor.detach()
        return names[view]

    def outline(node: Any, path: str) -> Any:
        prefix = f"{path}/" if path else ""
        if isinstance(node, Tensor) and node.layout == torch.strided:
            return {"tensor": register(node, path)}
        if isinstance(node, np.generic):
            return outline(node.item(), path)
        if isinstance(node, np.ndarray) and node.dtype.kind in "biuf":
            return {"array": register(torch.from_numpy(node.copy()), path)}
        if node is None or type(node) in (bool, int, float, str):
            return node
        if isinstance(node, Mapping):
            pairs = [[outline(k, path), outline(v, f"{prefix}{k}")] for k, v in node.items()]
            return {"dict": pairs}
        if type(node) in (list, tuple):
            items = [outline(item, f"{prefix}{index}") for index, item in enumerate(node)]
            return {type(node).__name__: items}
        raise Refused(
            f"{what} cannot be saved: {path} is a {type(node).__name__}. Checkpoints hold no "
            "pickles, so use tensors, arrays, numbers, strings and None in dicts, lists or tuples."
        )

    return outline(tree, ""), tensors


def join(outline: Any, load_tensor: Callable[[str], Tensor]) -> Any:
    """Rebuild the state that `split` made `outline` of. `load_tensor` gives a tensor by name."""
    if not isinstance(outline, dict):
        return outline
    ((kind, content),) = outline.items()
    match kind:
        case "tensor":
            return load_tensor(content)
        case "array":
            return load_tensor(content).cpu().numpy()
        case "dict":
            return {join(key, load_tensor): join(value, load_tensor) for key, value in content}
    items = [join(item, load_tensor) for item in content]
    return items if kind == "list" else tuple(items)


def tensor_names(outline: Any) -> Iterator[str]:
    """Yield the names of the tensors that `join` will load for `outline`."""
    if isinstance(outline, list):
        for item in outline:
            yield from tensor_names(item)
    elif isinstance(outline, dict):
        ((kind, content),) = outline.items()
        if kind in ("tensor", "array"):
            yield content
        else:
            yield from tensor_names(content)


def clone_overlapping(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return `tensors` with a copy of each that overlaps another, as safetensors refuses those."""
    result = dict(tensors)
    end_address = 0
    for name, tensor in sorted(tensors.items(), key=lambda item: item[1].data_ptr()):
        if tensor.is_contiguous():  # The others are copied for writing anyway.
            if tensor.data_ptr() < end_address:
                result[name] = tensor.clone()
            end_address = max(end_address, tensor.data_ptr() + tensor.nbytes)
    return result
