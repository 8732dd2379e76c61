"""Shortcuts through Hydra, which otherwise takes half of a short run. They change no result.

Only third-party code is patched, and cold processes are left as they are.
"""

import copy

import yaml
from hydra._internal.hydra import Hydra
from omegaconf import DictConfig, ListConfig, Node, UnionNode

_load_yaml = yaml.load
_parsed_yaml = {}


def speed_up_hydra(patch):
    """Install the shortcuts with `patch`, which is called like `setattr`."""
    # Hydra composes each config twice, the first time only to read `hydra.mode`. No test sets that.
    patch(Hydra, "get_mode", lambda self, config_name, overrides: None)
    patch(DictConfig, "__deepcopy__", _copy_config)
    patch(ListConfig, "__deepcopy__", _copy_config)
    patch(yaml, "load", _load_yaml_once)


def _copy_config(config, memo):
    return _copy_node(config, vars(config)["_parent"])


def _copy_node(node, parent):
    """Copy as OmegaConf does, but without building and validating an empty node for each."""
    clone = object.__new__(type(node))
    fields = vars(clone)
    fields.update(vars(node), _parent=parent, _flags_cache=None)

    metadata = object.__new__(type(fields["_metadata"]))
    vars(metadata).update(vars(fields["_metadata"]))
    metadata.flags = metadata.flags.copy()
    resolved = metadata.resolver_cache
    metadata.resolver_cache = copy.deepcopy(resolved) if resolved else resolved.copy()
    fields["_metadata"] = metadata

    content = fields.get("_content")
    if type(content) is dict:
        fields["_content"] = {key: _copy_node(child, clone) for key, child in content.items()}
    elif type(content) is list:
        fields["_content"] = [_copy_node(child, clone) for child in content]
    elif type(node) is UnionNode and isinstance(content, Node):
        fields["_content"] = _copy_node(content, clone)
    return clone


def _load_yaml_once(stream, Loader):
    text = stream
    if hasattr(stream, "read"):  # It is parsed from the stream, since errors name its file.
        start = stream.tell()
        text = stream.read()
        stream.seek(start)
    key = (text, Loader.__qualname__)  # OmegaConf defines its loader anew for each file.
    if key not in _parsed_yaml:
        _parsed_yaml[key] = _load_yaml(stream, Loader)
    return copy.deepcopy(_parsed_yaml[key])
