"""The written pages name only links, keys, presets and flags that exist."""

import re
import shlex

import pytest
import yaml

from asr_core.cli.arguments import COMMANDS, build_parser
from asr_core.config import flatten
from tests.docs.pages import DOCS, PAGES, ROOT, find_blocks, prose
from tools.manual.commands import list_arguments
from tools.manual.markdown import NOTICE

# `python -m tools.manual --check` holds this page to the code.
KEYS = set(re.findall(r"^### `(.+)`", (DOCS / "reference/keys.md").read_text(), re.MULTILINE))
SECTIONS = {key.rpartition(".")[0] for key in KEYS} - {""}
# Keys that the research page adds to its copy of a recipe, and the fields of a `Loss`.
OTHER_NAMES = {"loss.middle_weight", "loss.teacher", "loss.total", "loss.parts"}
FILE_NAME = re.compile(r".*\.(py|csv|log|list|onnx|onnx.data|safetensors|model|bin|json)")
FLAGS = {
    name: {flag: action for action in list_arguments(command) for flag in action.option_strings}
    for name, command in COMMANDS.items()
}
# The flags of run.sh, Hydra, the GPU check, sbatch, torchrun and fairseq that pages name alone.
OTHER_FLAGS = {"--help", "--parts", "--ranks", "--recipe", "--wait", "--time", "--signal"}
OTHER_FLAGS |= {"--signals-to-handle", "--shutdown-timeout", "--max-restarts", "--reset-optimizer"}
OTHER_FLAGS |= {"--nnodes"}
# The changelog names what has been removed, and the generated pages have no commands.
WRITTEN = [x for x in PAGES if x.name != "CHANGELOG.md" and NOTICE not in x.read_text()]


def name_of(page):
    return str(page.relative_to(ROOT))


def anchors(path):
    titles = re.findall(r"^#+ (.*)", prose(path.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def find_dead_links(text, folder):
    dead = []
    for link in re.findall(r'(?:\]\(|src=")([^):"]+)[)"]', prose(text)):
        name, _, anchor = link.partition("#")
        target = folder / name
        if not target.is_file() or (anchor and anchor not in anchors(target)):
            dead.append(link)
    return dead


def find_commands(text):
    """Return the words of each command in the shell's blocks of a page."""
    scripts = (x.text.replace("\\\n", "") for x in find_blocks(text) if x.language == "sh")
    lines = (line for script in scripts for line in script.splitlines())
    commands = (command for line in lines for command in re.split(r" (?:&&|\|) ", line))
    return [shlex.split(command.partition(" > ")[0], comments=True) for command in commands]


def find_spans(text):
    return re.findall(r"`([^`]+)`", prose(text))


def is_known_setting(word):
    """Tell whether `word` is right, if it looks like a key, an override or a preset."""
    key, is_override, value = word.removeprefix("+").partition("=")
    if is_override and key in ("exp", "optim", "schedule"):
        names = value.split(",") if value.islower() else []
        own = {"deep", "gru"}  # The pages define these.
        return all(x in own or (ROOT / "conf" / key / f"{x}.yaml").exists() for x in names)
    if key.partition(".")[0] not in SECTIONS or "." not in key or FILE_NAME.fullmatch(key):
        return True
    key = re.sub(r"(?<=\.args)\..*", "", key.removesuffix(".*"))
    return key in KEYS | SECTIONS | OTHER_NAMES


def find_unknown_settings(text):
    words = [word.strip("'\"") for span in find_spans(text) for word in span.split()]
    unknown = []
    for command in find_commands(text):
        words += command
        overrides = (re.match(r"([a-z_.]+)=(?!=)", word) for word in command)
        sections = {x[1].partition(".")[0] for x in overrides if x}
        unknown += sorted(sections - KEYS - SECTIONS - {"hydra"})
    for block in find_blocks(text):
        if block.language == "yaml":
            words += flatten(yaml.safe_load(block.text))
    return unknown + [word for word in words if not is_known_setting(word)]


def find_unknown_flags(text):
    unknown = []
    for command in find_commands(text):
        if command[:1] == ["asr"]:
            try:
                build_parser().parse_args(command[1:])
            except SystemExit:
                unknown.append(shlex.join(command))
        elif command[:2] == ["python", "-m"] and command[2].startswith(("benchmarks", "tests")):
            module = ROOT / command[2].replace(".", "/")
            source = module / "__main__.py" if module.is_dir() else module.with_suffix(".py")
            flags = [word for word in command if word.startswith("--")]
            unknown += [flag for flag in flags if f'"{flag}"' not in source.read_text()]
        elif command and command[0].endswith("run.sh"):
            flags = [word for word in command if word.startswith("--")]
            unknown += [flag for flag in flags if flag not in ("--stage", "--stop-stage")]
    ours = {flag for flags in FLAGS.values() for flag in flags}
    for first, *rest in filter(None, map(str.split, find_spans(text))):
        if first == "asr" and rest:
            known = FLAGS.get(rest[0])
            if known is None:
                unknown.append(rest[0])
            unknown += [x for x in rest if x.startswith("--") and x not in (known or ())]
        elif re.match(r"--\w", first) and first.partition("=")[0] not in ours | OTHER_FLAGS:
            unknown.append(first)
    return unknown


def our_part(page):
    """Return a page's text, without the column of other toolkits' words."""
    text = page.read_text()
    return re.sub(r"(?m)^\|[^|]*\|", "|", text) if page.name == "coming-from.md" else text


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_link_leads_to_a_page_and_its_heading(page):
    assert find_dead_links(page.read_text().replace("](#", f"]({page.name}#"), page.parent) == []


@pytest.mark.parametrize("page", WRITTEN, ids=name_of)
def test_every_key_preset_and_flag_exists(page):
    assert find_unknown_settings(our_part(page)) == []
    assert find_unknown_flags(our_part(page)) == []


@pytest.mark.parametrize(
    "text",
    [
        "[a](guides/nowhere.md)",
        '<img src="nothing.png">',
        "[a](guides/speed.md#no-such-heading)",
        "Set `train.batch_second`.",
        "Take `+exp=huge`.",
        "```sh\npython train.py \\\n  'data.speed=[1]'\n```",
        "```sh\npython train.py trian.max_steps=1\n```",
        "```sh\n./run.sh --start-stage 1\n```",
        "```yaml\nmodel:\n  depth: 3\n```",
        "```sh\nasr export exp/mine out --format tflite\n```",
        "```sh\npython -m benchmarks.training --fast\n```",
        "Run `asr inspect --int8`.",
        "Run `asr deploy`.",
        "Add `--quickly`.",
    ],
)
def test_each_kind_of_mistake_is_found(text):
    assert find_dead_links(text, DOCS) + find_unknown_settings(text) + find_unknown_flags(text)


def test_every_page_is_in_the_sites_menu_and_in_the_contents():
    menu = set(re.findall(r"\S+\.md", (DOCS / "site.yml").read_text()))
    pages = {name_of(page) for page in [*ROOT.glob("*.md"), *DOCS.rglob("*.md")]}
    assert menu == pages
    contents = (DOCS / "README.md").read_text()
    assert [x for x in DOCS.glob("*/*.md") if f"({x.relative_to(DOCS)})" not in contents] == []
