"""The generator of the reference, and the site's strict build."""

import re
import shutil
from dataclasses import dataclass, field

import pytest

from tests.docs.pages import DOCS, ROOT
from tools.manual import site
from tools.manual.__main__ import find_outdated
from tools.manual.keys import Key, describe_fields
from tools.manual.markdown import NOTICE, escape


@dataclass
class Base:
    """Settings.

    Attributes:
        wait (seconds of audio): How long
            to wait.
    """

    wait: float = 1e-9


@dataclass
class Section(Base):
    """More settings.

    Attributes:
        names: Whom to wait for.
    """

    names: list[str] = field(default_factory=list)


def test_a_key_has_its_meaning_unit_and_default_also_from_a_base_class():
    @dataclass
    class Config:
        queue: Section

    assert list(describe_fields(Config, {"queue.wait": None, "queue.names": ["a", "b"]})) == [
        Key("queue.wait", "How long\nto wait.", "seconds of audio", "null"),
        Key("queue.names", "Whom to wait for.", None, "[a, b]"),
    ]


@pytest.mark.parametrize(
    ("docstring", "problem"),
    [("Settings.", "Describe size"), ("Settings.\n\nAttributes:\n    size: It.", "unit of size")],
)
def test_a_key_without_a_meaning_or_a_number_without_a_unit_is_an_error(docstring, problem):
    @dataclass
    class Config:
        size: int | None = None

    Config.__doc__ = docstring
    with pytest.raises(ValueError, match=problem):
        list(describe_fields(Config, {"size": None}))


def test_a_changed_missing_or_abandoned_page_is_out_of_date_but_a_written_one_is_not(tmp_path):
    for name in ("same", "changed", "abandoned"):
        (tmp_path / f"{name}.md").write_text(NOTICE)
    (tmp_path / "written.md").write_text("# By hand")
    pages = {tmp_path / "same.md": NOTICE, tmp_path / "missing.md": NOTICE}
    pages[tmp_path / "changed.md"] = f"{NOTICE} and more"
    outdated = [path.stem for path in find_outdated(pages, tmp_path)]
    assert outdated == ["abandoned", "changed", "missing"]


def test_a_docstrings_signs_stay_text():
    assert escape("An <unk> in [x],\n 2**h or `a[*]`") == r"An &lt;unk> in \[x\], 2\*\*h or `a[*]`"


def test_the_reference_shows_every_name_of_the_last_release():
    listing = (ROOT / "tests/surface-0.9.0.txt").read_text()
    names = re.findall(r"^name asr_core\.(\w+):(\w+)\.?(\w*)", listing, re.MULTILINE)
    assert len(names) > 150
    for module, name, member in names:
        page = (DOCS / f"reference/python/{module}.md").read_text()
        section = page.partition(f"\n## `{name}`\n")[2].partition("\n## ")[0]
        assert section and (not member or f"{member}`" in section), (name, member)


@pytest.mark.parametrize(("link", "status"), [("#title", 0), ("#nowhere", 1)])
def test_a_broken_link_fails_the_build(tmp_path, link, status):
    (tmp_path / "docs").mkdir()
    settings = (DOCS / "site.yml").read_text().partition("\nnav:")[0]
    (tmp_path / "docs/site.yml").write_text(settings)
    shutil.copy(DOCS / "site.css", tmp_path / "docs")
    (tmp_path / "README.md").write_text(f"# Home\n\n[A page](docs/page.md{link})\n")
    (tmp_path / "docs/page.md").write_text("# Title\n")
    assert site.build(tmp_path, tmp_path / "build") == status
