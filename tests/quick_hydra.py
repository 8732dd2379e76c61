"""Shortcuts through Hydra, which otherwise takes half of a short run. They change no result.

Only third-party code is patched, and cold processes are left as they are.
"""

import copy
from functools import cache, partial

import omegaconf
import yaml
from hydra._internal import defaults_list
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.hydra import Hydra
from hydra.core.override_parser import overrides_parser
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, ListConfig, Node, OmegaConf, UnionNode

_load_yaml = yaml.load
_load_config = OmegaConf.load
_parse_interpolation = cache(omegaconf.grammar_parser.parse)
_read_dataclass = omegaconf._utils.get_dataclass_data
_compose = ConfigLoaderImpl._compose_config_from_defaults_list
_parse_rule = OverridesParser.parse_rule
_map_choices = defaults_list._create_interpolation_map
_create_functions = cache(overrides_parser.create_functions)
_structure = OmegaConf.structured
_results = {}


def speed_up_hydra(patch):
    """Install the shortcuts with `patch`, which is called like `setattr`."""
    # Hydra composes each config twice, the first time only to read `hydra.mode`. No test sets that.
    patch(Hydra, "get_mode", lambda self, config_name, overrides: None)
    patch(DictConfig, "__deepcopy__", _copy_config)
    patch(ListConfig, "__deepcopy__", _copy_config)
    patch(OmegaConf, "load", _load_config_once)
    patch(yaml, "load", _load_yaml_once)
    patch(omegaconf.base, "parse", _parse_interpolation)
    patch(omegaconf._utils, "parse", _parse_interpolation)
    patch(omegaconf._utils, "get_dataclass_data", _read_section_once)
    patch(ConfigLoaderImpl, "_compose_config_from_defaults_list", _compose_once)
    patch(OmegaConf, "structured", _structure_plain_once)
    patch(overrides_parser, "create_functions", _create_functions)
    patch(OverridesParser, "parse_rule", _parse_rule_once)
    patch(defaults_list, "_create_interpolation_map", _map_choices_if_needed)


def _once(key, make):
    if key not in _results:
        _results[key] = make()
    return copy.deepcopy(_results[key])


def _structure_plain_once(obj, *args, **options):
    if type(obj) is dict and not (args or options):
        return _once((repr(obj), "dict"), partial(_structure, obj))
    return _structure(obj, *args, **options)


def _parse_rule_once(parser, text, rule):
    return _once((text, rule), partial(_parse_rule, parser, text, rule))


def _map_choices_if_needed(overrides, defaults, self_added):
    if any(each.is_interpolation() for each in defaults):
        return _map_choices(overrides, defaults, self_added)
    return None


def _read_section_once(obj, allow_objects=None):
    read = partial(_read_dataclass, obj, allow_objects)
    return read() if isinstance(obj, type) else _once((type(obj), repr(obj), allow_objects), read)


def _compose_once(loader, defaults, repo):
    """Merge the files of each choice of groups once. The command's overrides are applied later."""
    key = tuple((repr(each), repr(repo.load_config(each.config_path).config)) for each in defaults)
    return _once(key, partial(_compose, loader, defaults, repo))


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


def _load_config_once(file):
    if not hasattr(file, "read"):
        with open(file, encoding="utf-8") as stream:
            return _load_config_once(stream)
    return _parse_once(_load_config, file, "config")


def _load_yaml_once(stream, Loader):
    # OmegaConf defines its loader anew for each file.
    return _parse_once(lambda source: _load_yaml(source, Loader), stream, Loader.__qualname__)


def _parse_once(parse, source, kind):
    text = source
    if hasattr(source, "read"):  # It is parsed from the stream, since errors name its file.
        start = source.tell()
        text = source.read()
        source.seek(start)
    return _once((text, kind), partial(parse, source))
