import json
import re
import shutil
from unittest import mock

import matplotlib.figure
import matplotlib.image
import numpy as np
import pytest

from asr_core.cli.curves import draw_curves
from tests.support import FIXTURES, RECIPE, ROOT, Run, asr


def report(tmp_path, *runs):
    """Return the rows of the runs and those of the means, by column, and all that was printed."""
    # Drawing the curves takes longer than all the rest.
    stubs = {"draw_curves": mock.Mock(), "save_picture": mock.Mock()}
    with mock.patch.multiple("asr_core.cli.report", **stubs):
        printed = asr("report", *(run.exp_dir for run in runs), "-o", tmp_path / "report.png")
    tables = [[], []]
    for rows, text in zip(tables, printed.split("over the seeds"), strict=False):
        cells = [re.split(r" *\| *", line)[1:-1] for line in text.splitlines() if line[:1] == "|"]
        rows += [dict(zip(cells[0], row, strict=True)) for row in cells[2:]]
    return *tables, printed


def seeds(tmp_path, corpus, count):
    return [Run(tmp_path / str(n), corpus, seed=n, train__max_steps=1) for n in range(count)]


@pytest.fixture(scope="module")
def decoded_seeds(tmp_path_factory, corpus):
    return [run.here().here("decode.py") for run in seeds(tmp_path_factory.mktemp("s"), corpus, 2)]


@pytest.fixture
def runs(tmp_path, decoded_seeds):
    """Copies of two runs of one update that differ in their seed, and have been decoded."""
    copies = []
    for number, run in enumerate(decoded_seeds):
        copies.append(run.copy(tmp_path / str(number)))
    return copies


def test_a_sweep_is_one_table_and_its_incidents_are_marked(tmp_path, corpus, monkeypatch):
    adam, madam = (Run(tmp_path, corpus, optim=name) for name in ("adam", "madam"))
    for run in (adam, madam):
        run.exp_dir = run.overrides["exp_dir"] = tmp_path / "sweep" / run.overrides["optim"]
    adam.train(script=ROOT / "tests/faulty_train.py").here(
        "decode.py", decode__method="prefix_beam"
    )
    madam.here(train__max_steps=3).train(
        faults=[{"at": "forward", "step": 6, "times": 1, "do": "oom"}]
    )
    adam.here(exp_dir=tmp_path / "sweep/refused", model__dim=15, expect=2)
    figures = []
    save = matplotlib.figure.Figure.savefig
    monkeypatch.setattr(
        matplotlib.figure.Figure,
        "savefig",
        lambda x, *a, **k: [figures.append(x), save(x, *a, **k)],
    )
    table = asr("report", tmp_path / "sweep", "-o", tmp_path / "curves.png").splitlines()
    header, _, *rows = (
        [cell.strip() for cell in x.split("|")[1:-1]] for x in table if x[:1] == "|"
    )
    assert header[:3] == ["run", "optim.name", "status"] and header[-1] == "dev WER"
    assert [(row[0], row[2], row[4], row[5]) for row in rows] == [
        ("adam", "finished", "none", "greedy"),
        ("", "", "", "prefix_beam"),
        ("madam", "finished", "1 oom", ""),
        ("refused", "refused", "none", ""),
    ]
    assert rows[1][-1].startswith(f"{adam.result('prefix_beam')['wer']:.2f} (")
    marks = [each.get_offsets()[:, 0].tolist() for each in figures[0].axes[0].collections]
    assert marks == [[3], [6]] and matplotlib.image.imread(tmp_path / "curves.png").std() > 0
    assert "no run in" in asr("report", tmp_path / "data", expect=2)


def test_a_figure_names_its_step_and_an_outdated_one_is_in_no_mean(tmp_path, runs):
    for run in runs:
        run.overrides["train.max_steps"] = 3
        run.here()
    runs[1].here("decode.py")
    (stale, fresh), (mean,), _ = report(tmp_path, *runs)
    assert "at step 1, outdated: the run is at step 3" in stale["dev WER"]
    assert fresh["dev WER"].endswith("at step 3")
    assert mean["dev WER"] == f"{runs[1].result('greedy')['wer']:.2f} (1 of 2) at step 3"

    runs[0].here("decode.py", decode__checkpoint=runs[0].checkpoint(1))  # now a choice
    assert report(tmp_path, runs[0])[0][0]["dev WER"].endswith("at step 1")
    runs[0].here("decode.py", decode__checkpoint=runs[1].checkpoint(3))
    assert "of another run" in report(tmp_path, runs[0])[0][0]["dev WER"]


def test_rates_under_other_text_rules_or_on_other_sets_are_marked_and_kept_apart(
    tmp_path, corpus, runs
):
    _, (mean,), printed = report(tmp_path, *runs)
    assert "±" in mean["dev WER"] and "[" not in mean["dev WER"]
    assert runs[0].result("greedy")["text_rules"] in printed

    runs[1].here("decode.py", text__remove="DO")
    rows, (mean,), printed = report(tmp_path, *runs)
    assert [row["dev WER"][-9:] for row in rows] == ["[rules 1]", "[rules 2]"]
    assert "±" not in mean["dev WER"] and mean["dev WER"].count("(1 of 2)") == 2
    assert f"rules 2: {runs[1].result('greedy')['text_rules']}" in printed

    other = shutil.copytree(corpus / "train", tmp_path / "other/dev").parent
    runs[1].here("decode.py", data__corpus_dir=other)
    rows, (mean,), _ = report(tmp_path, *runs)
    marks = {re.search(r"set \w+\]", row["dev WER"])[0] for row in rows}
    assert len(marks) == 2 and "±" not in mean["dev WER"]


def test_seeds_that_were_searched_differently_are_not_averaged(tmp_path, runs):
    for beam, run in enumerate(runs, 2):
        run.here("decode.py", decode__method="prefix_beam", decode__beam=beam)
    greedy, searched = (row["dev WER"] for row in report(tmp_path, *runs)[1])
    assert "±" in greedy and "±" not in searched
    assert re.findall(r"decode\.\w+=\w+", searched) == ["decode.beam=2", "decode.beam=3"]


def test_runs_with_other_code_are_no_seeds_but_a_comment_is_no_other_code(tmp_path, corpus):
    fork = shutil.copytree(RECIPE, tmp_path / "librispeech", ignore=shutil.ignore_patterns("*.pyc"))
    source = (fork / "model.py").read_text()
    edits = [
        source,
        source.replace("macaron", "own") + "# A note.\n",
        source.replace("0.5 *", "2 *"),
    ]
    runs = seeds(tmp_path, corpus, 3)
    for run, text in zip(runs, edits, strict=True):
        (fork / "model.py").write_text(text)
        run.here(recipe=fork)
    config = runs[0].exp_dir / "config.yaml"  # the checkpoint says what the model is
    config.write_text(config.read_text().replace("streaming: false", "streaming: true"))
    rows, means, _ = report(tmp_path, *runs)
    assert rows[0]["model code"] == rows[1]["model code"] != rows[2]["model code"]
    assert [row["seeds"] for row in means] == ["0,1", "2"] and "model.streaming" not in rows[0]


def test_runs_with_another_loss_in_their_script_are_no_seeds(tmp_path, corpus):
    fork = shutil.copytree(RECIPE, tmp_path / "librispeech", ignore=shutil.ignore_patterns("*.pyc"))
    source = (fork / "train.py").read_text()
    (fork / "dataclasses").mkdir()  # a plain folder that is named as one of its imports
    edits = [source, source + "# A note.\n", source.replace("batch.tokens", "batch.tokens.flip(1)")]
    runs = seeds(tmp_path, corpus, 3)
    for run, text in zip(runs, edits, strict=True):
        (fork / "train.py").write_text(text)
        run.here(recipe=fork)
    rows, means, _ = report(tmp_path, *runs)
    assert rows[0]["recipe code"] == rows[1]["recipe code"] != rows[2]["recipe code"]
    assert [row["seeds"] for row in means] == ["0,1", "2"] and "model code" not in rows[0]


def test_a_result_of_a_release_is_shown_with_what_it_does_not_say_as_unknown(tmp_path, corpus):
    run = Run(tmp_path, corpus)
    shutil.copytree(FIXTURES / "run-0.9.0/exp", run.exp_dir)
    result = run.result("greedy")
    (row,), _, printed = report(tmp_path, run)
    assert row["dev WER"].startswith(f"{result['wer']:.2f}") and ": unknown" in printed
    assert f"at step {result['step']}, overlap unknown" in row["dev WER"]


@pytest.mark.parametrize("steps", [450, 601])
def test_a_curve_is_as_smooth_at_its_end_as_at_its_start(tmp_path, steps):
    lines = [{"step": n, "loss": n**2, "peak_memory_mb": 9 if n == 77 else 1} for n in range(steps)]
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(x) + "\n" for x in lines))
    axes = draw_curves({"run": tmp_path}).axes
    x, y = axes[0].lines[0].get_data()
    variances = y - x**2  # of the steps behind each point, which follows from their number
    assert variances[0] > 0 and np.allclose(variances, variances[0], atol=1e-6)
    assert x[0] < 2 and x[-1] > steps - 3 and axes[3].lines[0].get_ydata().max() == 9


def test_the_dev_loss_is_drawn_beside_the_training_loss(unbroken):
    expected = [[each["step"], each["loss"]] for each in unbroken.events("validation")]
    lines = draw_curves({"run": unbroken.exp_dir}).axes[0].lines
    assert expected and expected in [line.get_xydata().tolist() for line in lines]
