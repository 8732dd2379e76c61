"""Runs that call a recipe's function without Hydra, which takes most of a short run's time."""

import copy
import dataclasses
import logging
import sys
import tempfile
import typing
from functools import cache
from pathlib import Path
from unittest import mock

import yaml

from asr_core.errors import Ended, Refused
from tests.support import RECIPE, Run

GROUPS = ("+exp", "optim", "schedule")


class DirectRun(Run):
    """A `Run` of the LibriSpeech recipe, or of a copy of it, whose `here` skips the launcher.

    So each start has just the settings that it is given, and inherits none from earlier starts.
    """

    @classmethod
    def copy_of(cls, source, folder):
        run = cls(folder, None)
        run.overrides = source.copy(folder).overrides
        return run

    def here(self, script=None, expect=0, recipe=RECIPE, **overrides):
        given = dict(each.split("=", 1) for each in self.arguments(**overrides))
        groups = tuple((name, given.pop(name)) for name in GROUPS if name in given)
        settings = copy.deepcopy(_defaults(groups))
        settings["data"]["prepared_dir"] = str(self.folder / "data/prepared/librispeech")
        for key, text in given.items():
            *sections, name = key.split(".")
            section = settings
            for each in sections:
                section = section[each]
            section[name] = yaml.safe_load(text)

        def launch(task, schema, **_):
            logging.getLogger().addHandler(logging.StreamHandler(sys.stderr))
            logging.getLogger().setLevel(logging.INFO)
            try:
                task(_build(schema, settings))
            except Ended as ending:
                print(ending, file=sys.stderr)
                sys.exit(ending.exit_code)

        with mock.patch("asr_core.launcher.launch", launch):
            return super().here(script, expect, recipe, **overrides)


@cache
def _defaults(groups):
    """Return the settings that the launcher composes for these choices of Hydra's groups."""
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch("asr_core.trainer.start_training", side_effect=Refused("Seen.")) as start,
    ):
        run = Run(Path(folder), None)
        run.overrides = dict(groups)
        run.here(expect=2)
    return dataclasses.asdict(start.call_args.args[0])


def _build(kind, value):
    if dataclasses.is_dataclass(kind):
        types = {field.name: field.type for field in dataclasses.fields(kind)}
        return kind(**{name: _build(types[name], each) for name, each in value.items()})
    if typing.get_origin(kind) is list and isinstance(value, list):
        return [_build(*typing.get_args(kind), each) for each in value]
    if value is not None and kind in (float, float | None):
        return float(value)
    return value
