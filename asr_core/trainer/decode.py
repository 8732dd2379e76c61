"""Decoding and scoring sets with a run's checkpoint."""

import logging
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from asr_core import files
from asr_core.checkpoint.format import Checkpoint
from asr_core.checkpoint.store import Store, open_checkpoint
from asr_core.checkpoint.tensors import listed, load_weights
from asr_core.data.augment import Augmentation
from asr_core.data.manifest import Manifest
from asr_core.decoding.scoring import Transcript, alignments, score
from asr_core.errors import Refused
from asr_core.layers import SpeechModel
from asr_core.oom import is_out_of_memory
from asr_core.trainer.assemble import RANKS_FOLDER, make_reader
from asr_core.trainer.board import Board
from asr_core.trainer.config import RunConfig, differences
from asr_core.trainer.evaluation import Evaluator
from asr_core.trainer.learner import too_large
from asr_core.trainer.precision import check_precision
from asr_core.trainer.rank import Rank
from asr_core.trainer.records import append_event

log = logging.getLogger(__name__)


def decode_sets(
    cfg: RunConfig,
    *,
    prepare_sets: Callable[[], dict[str, Manifest]],
    build_model: Callable[[int], SpeechModel],
) -> dict[str, float]:
    """Write `decode/<set>/<method>/` for each set, unless it is current; return the WERs."""
    root = Path(cfg.exp_dir) / "decode"
    with Rank(cfg) as rank:
        group = rank.group
        checkpoint = Checkpoint(group.from_main(lambda: _choose(cfg).folder))
        sets = group.together(prepare_sets)
        rank.watch(root / RANKS_FOLDER)
        rank.defer_signals()
        build = partial(build_model, len(checkpoint.tokenizer))
        model = group.together(rank.unhurried(lambda: _load(rank, checkpoint, build)))
        wers = {}
        for name, manifest in sets.items():
            folder = root / name / cfg.decode.method
            inputs = {
                "step": checkpoint.step,
                "checkpoint_digest": checkpoint.digest,
                "data_fingerprint": manifest.fingerprint,
                "settings": {"precision": cfg.precision, "model": asdict(cfg).get("model")},
            }
            if not group.from_main(partial(_is_current, folder, inputs)):
                reader = make_reader(cfg, manifest, checkpoint.tokenizer, Augmentation())
                transcripts = Evaluator(rank, model, reader).evaluate(checkpoint.step).transcripts
                incidents = [each for some in group.gather(rank.take_incidents()) for each in some]
                group.from_main(partial(_write, cfg, name, transcripts, incidents, inputs))
            wers[name] = group.from_main(partial(_announce, folder))
        return wers


def _choose(cfg: RunConfig) -> Checkpoint:
    choice, exp_dir = cfg.decode.checkpoint, Path(cfg.exp_dir)
    if choice in ("last", "best"):
        checkpoint, damaged = open_checkpoint(exp_dir, "exp_dir")
    else:
        checkpoint, damaged = open_checkpoint(Path(choice), "decode.checkpoint")
    for path, problem in damaged.items():
        log.warning(f"{path} is damaged ({problem}), and is passed over.")
    if choice == "best":
        store = Store(exp_dir)
        if not (scores := store.scores(checkpoint.state["meters"]["since_step"])):
            raise Refused(f"No checkpoint in {exp_dir} is validated. Use decode.checkpoint=last.")
        checkpoint, _ = open_checkpoint(store.path(scores[0].step), "decode.checkpoint")
    if changes := differences(checkpoint.config, {"features": asdict(cfg.features)}):
        raise Refused(f"{checkpoint} was trained on other features ({listed(changes)}).")
    return checkpoint


def _load(rank: Rank, checkpoint: Checkpoint, build: Callable[[], SpeechModel]) -> SpeechModel:
    check_precision(rank.cfg.precision, rank.device)
    rank.memory.apply_cap()
    baseline = rank.memory.used_mb()
    try:
        model = build().to(rank.device)
        load_weights(checkpoint, model)
    except Exception as error:
        if is_out_of_memory(error):
            raise too_large(rank, build, baseline, copies=1) from error
        raise
    return model


def _is_current(folder: Path, inputs: dict[str, Any]) -> bool:
    done = files.read_json_or(folder / "wer.json", {})
    whole = all((folder / name).exists() for name in ("hyp.txt", "report.txt"))
    return whole and done.get("undecoded") == 0 and all(done.get(k) == inputs[k] for k in inputs)


def _write(
    cfg: RunConfig,
    name: str,
    transcripts: list[Transcript],
    incidents: list[dict[str, Any]],
    inputs: dict[str, Any],
) -> None:
    for utterance, _, _, problem in transcripts:
        if problem:
            message = f"{utterance} counts as errors: {problem}"
            incidents.append({"event": "not_decoded", "utterance": utterance, "message": message})
    if incidents:
        _record_incidents(Path(cfg.exp_dir), name, inputs["step"], incidents)
    total, folder = score(transcripts), Path(cfg.exp_dir, "decode", name, cfg.decode.method)
    heading = f"{name}, {cfg.decode.method}, step {inputs['step']}: {total}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with files.lock_beside(folder), files.whole_folder(folder) as partial_folder:
        lines = (f"{each.id} {each.hypothesis}".rstrip() + "\n" for each in transcripts)
        files.write_text(partial_folder / "hyp.txt", "".join(lines))
        report = "\n".join([heading + "\n", *alignments(transcripts)])
        files.write_text(partial_folder / "report.txt", report)
        files.write_json(partial_folder / "wer.json", {**total.as_dict(), "set": name, **inputs})


def _record_incidents(exp_dir: Path, name: str, step: int, incidents: list[dict[str, Any]]) -> None:
    with closing(Board(exp_dir / "tensorboard" / "decode")) as board:
        for incident in incidents:
            log.warning(f"{name}: {incident['message']}")
            append_event(exp_dir, step, set=name, **incident)
            board.text(step, f"incidents/{name}", incident["message"])


def _announce(folder: Path) -> float:
    with (folder / "report.txt").open(encoding="utf-8") as report:
        log.info(f"{report.readline().strip()}; see {folder}")
    return float(files.read_json(folder / "wer.json")["wer"])
