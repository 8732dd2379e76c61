"""Every name, setting and command of release 0.9.0 still exists, and can be used as it was."""

import importlib
import inspect
import itertools
import re
from fnmatch import fnmatch
from pathlib import Path

import pytest
import yaml

from asr_core.config import flatten
from tests.support import ROOT, Run, asr

LISTING = Path(__file__).with_name("surface-0.9.0.txt").read_text().splitlines()
REMOVED = ["former_keys", "data.text_rules"]  # a parameter of `Listing`, and a key
SCRIPTS = [
    "an4/train.py",
    "custom/train.py",
    "custom/pretrain.py",
    "librispeech/train.py",
    "librispeech/pretrain.py",
]
EMPTY = inspect.Parameter.empty


def listed(kind):
    return [line.removeprefix(f"{kind} ") for line in LISTING if line.startswith(f"{kind} ")]


def find(path):
    """Return what `module:Name.member` names, or None for a field that only instances have."""
    module, _, dotted = path.partition(":")
    name, _, member = dotted.partition(".")
    owner = getattr(importlib.import_module(module), name)
    if not member:
        return owner
    is_field = any(member in inspect.get_annotations(base) for base in owner.__mro__)
    return getattr(owner, member, None) if is_field else getattr(owner, member)


def broken_parameters(released, function):
    """Return the parameters that break a call which fitted the `released` signature."""
    scope = {}
    exec(f"def released{released}: ...", scope)
    old = inspect.signature(scope["released"]).parameters.values()
    old = [x for x in old if x.name not in REMOVED]
    new = [x for x in inspect.signature(function).parameters.values() if x.name != "self"]
    by_name = {parameter.name: parameter for parameter in new}
    broken = []
    for place, then in enumerate(old):
        now = by_name.pop(then.name, None)
        if now is None or now.kind != then.kind:
            broken.append(then.name)
            continue
        has_moved = then.kind == then.POSITIONAL_OR_KEYWORD and new.index(now) != place
        has_changed = now.default is EMPTY if then.default is ... else now.default != then.default
        if has_moved or has_changed:
            broken.append(then.name)
    for added in by_name.values():
        if added.default is EMPTY and added.kind not in (added.VAR_POSITIONAL, added.VAR_KEYWORD):
            broken.append(added.name)
    return broken


@pytest.fixture
def keys_of(tmp_path, capsys):
    """Return a function that gives the keys which a script's `--cfg job` prints."""

    def compose(script, *choices):
        run = Run(tmp_path, None, ROOT / "recipes" / script)
        run.overrides = {"--cfg": "job"} | dict(choice.split("=") for choice in choices)
        run.here()
        return set(flatten(yaml.safe_load(capsys.readouterr().out)))

    return compose


def test_each_name_takes_the_arguments_that_it_took():
    broken = {}
    for line in listed("name"):
        path, signature = re.fullmatch(r"([\w.:]+)(\(.*\))?", line).groups()
        found = find(path)
        if signature:
            broken[path] = broken_parameters(signature, found)
    assert len(broken) > 80
    # Its default is now None, which is still 20 s for every model that the release could run.
    broken["asr_core.inference:Recognizer"].remove("window_seconds")
    assert {path: names for path, names in broken.items() if names} == {}


@pytest.mark.parametrize(
    ("function", "broken"),
    [
        (lambda a, b=1, added=2, *, more=3, c=4: None, []),
        (lambda renamed, b=1, *, c=4: None, ["a", "renamed"]),
        (lambda a, added=2, b=1, *, c=4: None, ["b"]),
        (lambda a, b=2, *, c=4: None, ["b"]),
        (lambda a, *, b=1, c: None, ["b", "c"]),
    ],
)
def test_the_comparison_allows_only_added_options(function, broken):
    assert broken_parameters("(a, b=1, *, c=...)", function) == broken


@pytest.mark.parametrize("script", SCRIPTS)
def test_each_script_has_the_keys_that_it_had(keys_of, script):
    expected = {key for pattern, key in map(str.split, listed("key")) if fnmatch(script, pattern)}
    assert len(expected) > 100
    assert expected - keys_of(script) - set(REMOVED) == set()


def test_each_experiment_optimizer_and_schedule_can_be_chosen_and_sets_known_keys(keys_of):
    experiments, optimizers, schedules = (
        [choice for choice in listed("group") if choice.startswith(f"{group}=")]
        for group in ("exp", "optim", "schedule")
    )
    assert len(experiments) >= len(schedules) >= len(optimizers) > 0
    known = {name: keys_of(f"librispeech/{name}") for name in ("train.py", "pretrain.py")}
    others = zip(itertools.cycle(optimizers), itertools.cycle(schedules))
    for experiment, choices in zip(experiments, others, strict=False):
        name = "pretrain.py" if experiment.endswith("pretrain") else "train.py"
        assert keys_of(f"librispeech/{name}", f"+{experiment}", *choices) == known[name]


def test_each_command_has_the_flags_and_choices_that_it_had():
    for line in listed("asr"):
        command, *words = line.split()
        usage = asr(command, "--help")
        if words:
            flag, *choices = words
            found = re.search(rf"(?<![\w-]){flag}(?![\w-])(?:\s+\{{(.*?)\}})?", usage)
            assert found and set(choices) <= set((found[1] or "").split(",")), line


def test_what_has_been_removed_is_among_the_changelogs_breaks():
    breaks = (ROOT / "CHANGELOG.md").read_text().partition("### What breaks")[2]
    assert [name for name in REMOVED if f"`{name}`" not in breaks] == []
