"""`asr`, and `python -m asr_core.cli`. Each command imports what it needs, so help is instant."""

import argparse
import signal
import sys
from pathlib import Path

from asr_core import __version__
from asr_core.errors import Ended


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="asr", description="Speech-recognition recipes.")
    parser.add_argument("--version", action="version", version=f"asr-core {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    demo = commands.add_parser("demo", help="train and score a small model on synthetic speech")
    demo.add_argument("--dir", type=Path, default=Path("demo"), help="where to write (./demo)")
    demo.add_argument("overrides", nargs="*", help="settings, such as train.max_steps=100")

    new = commands.add_parser("new", help="copy a recipe, to edit and run it")
    new.add_argument("recipe", help="the recipe to copy, such as librispeech")
    new.add_argument("folder", type=Path, help="a new or empty folder")

    inspect = commands.add_parser("inspect", help="show a checkpoint's or a run's state")
    inspect.add_argument("path", type=Path, help="an exp_dir, or one checkpoint's folder")
    return parser


def main() -> None:
    arguments = _parser().parse_args()
    try:
        if arguments.command == "demo":
            from asr_core.cli.demo import run_demo

            sys.exit(run_demo(arguments.dir, arguments.overrides))
        elif arguments.command == "new":
            from asr_core.cli.new import copy_recipe

            copy_recipe(arguments.recipe, arguments.folder)
        else:
            from asr_core.cli.inspection import inspect_path

            signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # end quietly under `| head`
            inspect_path(arguments.path)
    except Ended as ending:
        print(f"{ending.status.capitalize()}: {ending}", file=sys.stderr)
        sys.exit(ending.exit_code)


if __name__ == "__main__":
    main()
