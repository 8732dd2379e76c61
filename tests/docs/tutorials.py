"""Run the tutorials as they are printed, from an installed wheel outside the checkout.

Each command must end with the status that its page gives, and print the lines that the page shows,
apart from their numbers. The last tutorial starts a SLURM on loopback, which needs root.
"""

import argparse
import csv
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from tests.docs.pages import DOCS, ROOT, apply_edit, find_blocks
from tests.slurm import cluster

TUTORIALS = ["first-model", "your-recordings", "fine-tuning", "whisper"]
TUTORIALS += ["your-architecture", "cluster"]
# What a hurried user's table might have, by the ids of AN4.
FAULTS = {
    "an253-fash-b": {"text": "[noise] go"},
    "an254-fash-b": {"path": "train/fash/lost.flac"},
    "cen7-fash-b": {"text": "2 six eight four four one eight"},
    "an255-fash-b": {"text": "start"},
}


class Shell:
    """One bash, which keeps its folder and its environment from block to block."""

    def __init__(self, home, folder):
        environment = {name: x for name, x in os.environ.items() if name != "PYTHONPATH"}
        cache = os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")
        environment |= {"HOME": str(home), "XDG_CACHE_HOME": str(cache)}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen("bash", cwd=folder, env=environment, **pipes)
        self.process.stdin.write("trap 'status=$?' ERR\n")

    @property
    def folder(self):
        return Path(f"/proc/{self.process.pid}/cwd").resolve()

    def run(self, commands, log):
        """Return the status of the last of the `commands` to fail, or 0."""
        script = f"status=0\n{{\n{commands}}} </dev/null >'{log}' 2>&1\necho $status\n"
        self.process.stdin.write(script)
        self.process.stdin.flush()
        return int(self.process.stdout.readline())

    def close(self):
        self.process.communicate()


def find_unprinted(shown, output):
    """Return the `shown` lines that `output` lacks. Numbers may differ, and `...` is any text."""

    def mask(text):
        text = re.sub(r"\d+(?:[.,:]\d+)*(?:e-\d+)?", "0", text)
        return re.sub(r"[ \t]+", " ", re.sub(r"-{3,}", "-", text))

    def is_printed(line):
        pattern = ".*".join(re.escape(part) for part in mask(line).strip().split("..."))
        return re.search(pattern, mask(output))

    return [line for line in shown.splitlines() if not is_printed(line)]


def copy_checkout(folder):
    """Copy the files that a clone would have, with any that are not yet committed."""
    command = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(command, cwd=ROOT, text=True).splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)


def write_recordings(an4, folder):
    """Copy AN4 into `folder`, with the two tables that the tutorial asks for."""
    for name, audio in {"train": "an4_clstk", "test": "an4test_clstk"}.items():
        shutil.copytree(an4 / "wav" / audio, folder / name, copy_function=shutil.copyfile)
        paths = {path.stem: path.relative_to(folder) for path in (folder / name).glob("*/*")}
        with (folder / f"{name}.csv").open("w", newline="") as file:
            table = csv.DictWriter(file, ["path", "text", "speaker"])
            table.writeheader()
            for line in (an4 / f"etc/an4_{name}.transcription").read_text().splitlines():
                text, key = re.fullmatch(r"(.*)\((.*)\)\s*", re.sub("</?s>", "", line)).groups()
                row = {"path": paths[key], "text": text.strip().lower()}
                table.writerow(row | {"speaker": paths[key].parent.name} | FAULTS.get(key, {}))


def follow(name, shell, logs):
    """Do what the tutorial `name` says, and return the lines that it shows and were not printed."""
    unprinted = []
    for number, block in enumerate(find_blocks((DOCS / "tutorials" / f"{name}.md").read_text())):
        if block.language == "sh":
            log = logs / f"{name}-{number}.txt"
            started = time.monotonic()
            status = shell.run(block.text, log)
            print(f"{log.name}: status {status}, {time.monotonic() - started:.0f} s", flush=True)
            if status != block.exit_status:
                sys.exit(f"The page gives the status {block.exit_status} for:\n{block.text}")
        elif block.language == "text":
            unprinted += [f"{log.name}: {x}" for x in find_unprinted(block.text, log.read_text())]
        else:
            apply_edit(block, shell.folder)
    return unprinted


def main():
    parser = argparse.ArgumentParser("python -m tests.docs.tutorials", description=__doc__)
    parser.add_argument("--dir", type=Path, required=True, help="the reader's new home folder")
    parser.add_argument("--an4", type=Path, required=True, help="AN4, in FLAC")
    parser.add_argument("pages", nargs="*", default=TUTORIALS, help="to go on in an earlier --dir")
    options = parser.parse_args()
    home = options.dir.resolve()
    logs = home / "logs"
    logs.mkdir(parents=True, exist_ok=True)
    if not (home / "recordings").exists():
        write_recordings(options.an4, home / "recordings")
    # pip builds the wheel inside the checkout, so it gets a copy, which is gone once it has.
    checkout = home / "checkout"
    copy_checkout(checkout)
    unprinted = []
    with ExitStack() as stack:
        if "cluster" in options.pages:
            shutil.rmtree(home / "slurm", ignore_errors=True)
            cluster.start(stack, home / "slurm")
        shell = Shell(home, checkout)
        stack.callback(shell.close)
        stack.callback(shutil.rmtree, checkout, ignore_errors=True)
        shell.run("source ~/asr-env/bin/activate\n", os.devnull)
        for name in options.pages:
            unprinted += follow(name, shell, logs)
            shutil.rmtree(checkout, ignore_errors=True)
    for line in unprinted:
        print(f"Not printed: {line}")
    return 1 if unprinted else 0


if __name__ == "__main__":
    sys.exit(main())
