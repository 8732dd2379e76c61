"""Decoding and scoring sets with a run's checkpoint."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from asr_core import files
from asr_core.batching.share import start_workers
from asr_core.checkpoint import average
from asr_core.checkpoint.format import Checkpoint
from asr_core.checkpoint.store import open_checkpoint
from asr_core.checkpoint.tensors import listed, load_weights
from asr_core.config import RunConfig, differences
from asr_core.data.augment import Augmentation
from asr_core.data.manifest import Manifest
from asr_core.decoding.candidates import Weights, best_text, choose_weights, weight_grid
from asr_core.decoding.language import Language
from asr_core.decoding.search import build_search
from asr_core.errors import Refused
from asr_core.evaluation import results
from asr_core.evaluation.evaluator import Evaluation, Evaluator, not_decoded
from asr_core.layers import SpeechModel
from asr_core.layers.speech_model import building_for
from asr_core.optim import precision
from asr_core.run.rank import Rank
from asr_core.scoring.alignment import word_errors
from asr_core.trainer.assemble import RANKS_FOLDER, make_reader
from asr_core.trainer.learner import under_the_cap

log = logging.getLogger(__name__)


def decode_sets(
    cfg: RunConfig,
    *,
    prepare_sets: Callable[[], dict[str, Manifest]],
    build_model: Callable[[int], SpeechModel],
    prepare_train: Callable[[], Manifest] | None = None,
    dev_sets: Sequence[str] | None = None,
) -> dict[str, float]:
    """Write `decode/<set>/<method>/` for each set, unless it is current; return the WERs.

    `prepare_train` gives the text for decode.lm=train. Weights are chosen on the sets that
    `dev_sets` names, which are those of data.dev by default.
    """
    with Rank(cfg) as rank:
        group = rank.group
        checkpoint = Checkpoint(group.from_main(lambda: _choose(cfg).folder))
        cfg.precision = precision.for_decoding(cfg.precision, checkpoint.config["precision"], group)
        folder = Path(cfg.data.prepared_dir)
        language = Language(cfg.decode, checkpoint.tokenizer, cfg.text, folder, prepare_train)
        group.together(lambda: language.prepare(cfg.decode.stop_after))
        if cfg.decode.stop_after:
            return {}
        sets = group.together(prepare_sets)
        rank.watch(Path(cfg.exp_dir, "decode", RANKS_FOLDER))
        rank.defer_signals()
        dev = {name: sets[name] for name in dev_sets or cfg.data.dev if name in sets}
        build = partial(build_model, len(checkpoint.tokenizer))
        start = partial(_Job, rank, checkpoint, build, language, sets, dev)
        job = group.together(rank.unhurried(start))
        return {name: job.score(name, manifest) for name, manifest in sets.items()}


class _Job:
    def __init__(
        self,
        rank: Rank,
        checkpoint: Checkpoint,
        build: Callable[[], SpeechModel],
        language: Language,
        sets: dict[str, Manifest],
        dev: dict[str, Manifest],
    ) -> None:
        self._rank, self._cfg, self._checkpoint = rank, rank.cfg, checkpoint
        self._language, self._dev = language, dev
        if rank.cfg.decode.free_weights and not dev:
            keys = " and ".join(f"decode.{name}" for name in rank.cfg.decode.free_weights)
            raise Refused(f"There is no dev set here on which to choose {keys}. Set them.")
        self._readers = {
            name: make_reader(rank.cfg, manifest, checkpoint.tokenizer, Augmentation())
            for name, manifest in sets.items()
        }
        self._workers = start_workers(rank, list(self._readers.values()))
        with building_for(checkpoint.folder), under_the_cap(rank, build, copies=1):
            self._model = build().to(rank.device)
            load_weights(checkpoint, self._model)
            self._search = build_search(self._model, language)

    def score(self, name: str, manifest: Manifest) -> float:
        """The greedy result costs nothing more, so it is written beside that of any method."""
        group, method = self._rank.group, self._cfg.decode.method
        folders = {m: Path(self._cfg.exp_dir, "decode", name, m) for m in ("greedy", method)}
        inputs = {m: self._inputs(m, manifest) for m in folders}
        if not group.from_main(
            lambda: all(results.is_current(folders[m], inputs[m]) for m in folders)
        ):
            weights = self._weights
            evaluation = self._evaluate(name, [weights])
            self._record(name, not_decoded(evaluation.transcripts))
            searched = [
                each._replace(hypothesis=best_text(evaluation.candidates.get(each.id, []), weights))
                for each in evaluation.transcripts
            ]
            outputs = {method: searched, "greedy": evaluation.transcripts}
            if method != "greedy":
                inputs[method]["weights"] = weights._asdict()
            for each, folder in folders.items():
                group.from_main(partial(results.write, folder, outputs[each], inputs[each]))
        return group.from_main(lambda: [results.announce(each) for each in folders.values()][-1])

    @cached_property
    def _weights(self) -> Weights:
        """Chosen by ranking one search's candidates anew under each choice."""
        config = self._cfg.decode
        if not config.free_weights:
            return config.weights
        grid, utterances = weight_grid(config.weights, config.free_weights), []
        for name in self._dev:
            evaluation = self._evaluate(name, grid)
            for each in evaluation.transcripts:
                found = evaluation.candidates.get(each.id, [])
                utterances.append((found, [word_errors(each.reference, c.text) for c in found]))
        weights = choose_weights(utterances, grid)
        chosen = " ".join(f"decode.{key}={getattr(weights, key):g}" for key in config.free_weights)
        log.info(f"Chosen on {'+'.join(self._dev)}: {chosen}")
        return weights

    def _evaluate(self, name: str, weights: list[Weights]) -> Evaluation:
        rank, reader = self._rank, self._readers[name]
        evaluator = Evaluator(
            rank, self._model, reader, self._workers, search=lambda x: self._search(x, weights)
        )
        evaluation = evaluator.evaluate(self._checkpoint.step)
        self._record(name, [x for some in rank.group.gather(rank.take_incidents()) for x in some])
        return evaluation

    def _record(self, name: str, incidents: list[dict[str, Any]]) -> None:
        if incidents and self._rank.group.is_main:
            results.record_incidents(
                Path(self._cfg.exp_dir), name, self._checkpoint.step, incidents
            )

    def _inputs(self, method: str, manifest: Manifest) -> dict[str, Any]:
        cfg, checkpoint = self._cfg, self._checkpoint
        settings = {"precision": cfg.precision, "model": asdict(cfg).get("model")}
        if method != "greedy":
            settings["decode"], settings["language"] = asdict(cfg.decode), self._language.digest
            settings["dev"] = [each.fingerprint for each in self._dev.values()]
        return {
            "step": checkpoint.step,
            "averaged_steps": [each["step"] for each in checkpoint.state.get("averaged", [])],
            "checkpoint_digest": checkpoint.digest,
            "data_fingerprint": manifest.fingerprint,
            "settings": settings,
        }


def _choose(cfg: RunConfig) -> Checkpoint:
    choice, count, exp_dir = cfg.decode.checkpoint, cfg.decode.average, Path(cfg.exp_dir)
    if choice in ("last", "best"):
        chosen, damaged = average.select(exp_dir, choice, count)
    else:
        checkpoint, damaged = open_checkpoint(Path(choice), "decode.checkpoint")
        chosen, count = [checkpoint], 1
    for path, problem in damaged.items():
        log.warning(f"{path} is damaged ({problem}), and is passed over.")
    if changes := differences(chosen[-1].config, {"features": asdict(cfg.features)}):
        raise Refused(f"{chosen[-1]} was trained on other features ({listed(changes)}).")
    if len(chosen) < count:
        if (
            getattr(cfg.checkpoint, f"keep_{choice}")
            > chosen[-1].config["checkpoint"][f"keep_{choice}"]
        ):
            raise average.too_few(exp_dir, choice, count, len(chosen))
        log.warning(f"The run has saved too few to average {count}. Taking {len(chosen)}.")
    if len(chosen) == 1:
        return chosen[0]
    folder = exp_dir / "averages" / f"{choice}-{count}"
    files.make_folder(folder.parent, "exp_dir")
    with files.lock_beside(folder):
        known = Checkpoint(folder)
        if known.damage() or known.state["averaged"] != average.inputs_of(chosen):
            log.info(f"Averaging steps {', '.join(str(each.step) for each in chosen)} in {folder}")
            return average.write_average(chosen, folder)
    return known
