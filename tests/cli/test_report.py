import matplotlib.figure
import matplotlib.image

from tests.support import Run, asr


def test_a_sweep_is_one_table_and_its_incidents_are_marked(tmp_path, corpus, monkeypatch):
    adam, madam = (Run(tmp_path, corpus, optim=name) for name in ("adam", "madam"))
    for run in (adam, madam):
        run.exp_dir = run.overrides["exp_dir"] = tmp_path / "sweep" / run.overrides["optim"]
    adam.here().here("decode.py", decode__method="prefix_beam")
    madam.here(train__max_steps=3).train(
        faults=[{"at": "forward", "step": 6, "times": 1, "do": "oom"}]
    )
    adam.here(exp_dir=tmp_path / "sweep/refused", model__dim=15, expect=2)
    figures, save = [], matplotlib.figure.Figure.savefig
    monkeypatch.setattr(
        matplotlib.figure.Figure,
        "savefig",
        lambda x, *a, **k: [figures.append(x), save(x, *a, **k)],
    )
    table = asr("report", tmp_path / "sweep", "-o", tmp_path / "curves.png").splitlines()
    header, _, *rows = ([cell.strip() for cell in x.split("|")[1:-1]] for x in table[:-2])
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


def test_doctor_reports_the_machine():
    report = asr("doctor")
    assert all(words in report for words in ("torch  ", "GPUs", "k2  ", "GB free in /dev/shm"))
