"""The first entries that a start makes in the run's records."""

from typing import Any

from asr_core.checkpoint.format import CONFIG
from asr_core.checkpoint.store import Store, passed_over
from asr_core.records.journal import Records
from asr_core.run.heartbeat import RANKS_FOLDER
from asr_core.run.history import History, review
from asr_core.storage import files
from asr_core.trainer.startup.plan import StartupPlan


def open_records(
    records: Records,
    config: str,
    beginning: StartupPlan,
    events: list[dict[str, Any]],
    *,
    will_train: bool,
) -> History:
    origin, step = beginning.origin, beginning.state.progress.step
    exp_dir = records.exp_dir
    if origin.kind == "resume" and origin.checkpoint:  # its settings hold until the next is saved
        config = (origin.checkpoint.folder / CONFIG).read_text(encoding="utf-8")
    if will_train or not (exp_dir / CONFIG).exists():
        files.write_text(exp_dir / CONFIG, config)
    records.open(step, validates=beginning.state.progress.validation_due)
    for path, problem in (origin.damaged | origin.damaged_source).items():
        kept = Store(exp_dir).set_apart(path) if path in origin.damaged else path
        message = f"{passed_over(path, problem)} It is kept as {kept}."
        records.event(step, event="damaged_checkpoint", message=message)
    history, incidents = review(exp_dir, exp_dir / RANKS_FOLDER, step)
    for event in (*events, *incidents):
        records.event(step, **event)
    if origin.kind != "resume":
        for each in beginning.left_out:
            records.set_aside(step, *each)
    return history
