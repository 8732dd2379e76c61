"""The page of commands, from their argument parsers."""

import argparse

from asr_core.cli.arguments import COMMANDS, Command
from tools.manual.markdown import escape, fence, join

_INTRODUCTION = """# Commands

`asr COMMAND --help` prints the same descriptions. A recipe's `run.sh` and scripts take
[keys](keys.md) instead: see [Recipes and settings](../guides/recipes.md)."""


def render() -> str:
    """Return the page."""
    return join(_INTRODUCTION, *(_render_command(*each) for each in COMMANDS.items()))


def list_arguments(command: Command) -> list[argparse.Action]:
    """Return the positional arguments of `command`, and then its options."""
    parser = argparse.ArgumentParser(add_help=False)
    command.add_arguments(parser)
    return sorted(parser._actions, key=lambda action: bool(action.option_strings))


def _render_command(name: str, command: Command) -> str:
    arguments = list_arguments(command)
    words = [_format_argument(each) for each in arguments if not each.option_strings]
    if len(words) < len(arguments):
        words.append("[OPTIONS]")
    usage = " ".join(["asr", name, *words])
    items = [f"- `{_format_argument(each)}`: {escape(each.help or '')}." for each in arguments]
    summary = f"{command.summary[0].upper()}{command.summary[1:]}."
    return join(f"## asr {name}", summary, fence("text", usage), "\n".join(items))


def _format_argument(action: argparse.Action) -> str:
    value = str(action.metavar or action.dest).upper()
    if action.choices:
        value = "{" + ",".join(action.choices) + "}"
    if action.option_strings:
        flags = ", ".join(action.option_strings)
        return flags if action.nargs == 0 else f"{flags} {value}"
    forms = {None: "{}", "?": "[{}]", "+": "{}..."}
    return forms.get(action.nargs, "[{}...]").format(value)  # type: ignore[arg-type]
