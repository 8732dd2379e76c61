"""The manual is held to the code."""

import importlib
import inspect
import re
import statistics

import pytest

from asr_core.losses import Metric
from asr_core.trainer import Validation
from tests.seams import train_with
from tests.support import ROOT, Run

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("recipes/*/README.md")]
PAGES.append(ROOT / "benchmarks" / "README.md")
REFERENCE = (ROOT / "docs" / "reference.md").read_text()
MODULES = dict(each.split("`\n", 1) for each in REFERENCE.split("\n## `")[1:])


def prose(page):
    return re.sub(r"```.*?```", "", page, flags=re.DOTALL)


def anchors(path):
    titles = re.findall(r"^#+ (.*)", prose(path.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def outline(function):
    """Each public parameter's name, kind and default, which is `...` unless it is a plain value."""

    def plain(value):
        is_plain = value is inspect.Parameter.empty or isinstance(value, int | float | str | tuple)
        return value if is_plain or value is None else ...

    parameters = inspect.signature(function).parameters.values()
    public = [x for x in parameters if x.name != "self" and not x.name.startswith("_")]
    return [(x.name, x.kind, plain(x.default)) for x in public]


def test_every_link_leads_to_a_page_and_its_heading():
    links = [(x, to) for x in PAGES for to in re.findall(r"\]\(([^):]+)\)", prose(x.read_text()))]
    assert len(links) > 100
    for page, link in links:
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (page, link)


@pytest.mark.parametrize("name", MODULES)
def test_the_reference_has_each_public_name_with_its_real_signature(name):
    module = importlib.import_module(name)
    public = set(getattr(module, "__all__", vars(module)))
    spans = [re.fullmatch(r"([\w.]+)(\(.*\))?", x) for x in prose(MODULES[name]).split("`")[1::2]]
    ours = [(x[1], x[2]) for x in spans if x and x[1].partition(".")[0] in public]
    assert ours and {path for path, _ in ours} >= set(getattr(module, "__all__", ()))
    for path, parameters in ours:
        owner, _, member = path.partition(".")
        real = getattr(module, owner)
        if member and member not in getattr(real, "__annotations__", ()):
            real = getattr(real, member)
        if parameters:
            exec(f"def written{parameters}: ...", scope := {})
            assert outline(scope["written"]) == outline(real), path


def test_the_references_own_validation_runs(tmp_path, corpus):
    scope = {"statistics": statistics, "Metric": Metric, "Validation": Validation}
    exec(re.search(r"# validation.py\n(.*?)```", REFERENCE, re.DOTALL)[1], scope)
    run = Run(tmp_path, corpus, train__max_steps=1, train__best_by="median_rate")
    train_with(run, build_validation=scope["build_validation"])
    assert 4 < run.status["best_score"] < 6  # 25 frames and two words of two letters a second
