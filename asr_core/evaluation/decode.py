"""Decoding and scoring sets with a run's checkpoint."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from asr_core.batching.sets import Batchers, make_reader
from asr_core.batching.share import start_workers
from asr_core.checkpoint.format import DESCRIPTION, Checkpoint
from asr_core.checkpoint.store import Store
from asr_core.checkpoint.tensors import load_for_inference
from asr_core.config import RunConfig
from asr_core.data.load.batch import Examples
from asr_core.data.manifest import Manifest
from asr_core.decoding.candidates import NO_WORDS, Weights, best_candidate, best_text
from asr_core.decoding.language import LanguageResources
from asr_core.decoding.tuning import Scored, tune_weights
from asr_core.distributed.group import Group
from asr_core.errors import Refused
from asr_core.evaluation import results
from asr_core.evaluation.choice import choose_checkpoint
from asr_core.evaluation.inputs import DecodeInputs
from asr_core.evaluation.overlap import find_overlaps
from asr_core.evaluation.runner import (
    Prediction,
    choose_rate_for_sets,
    evaluating,
    run_set,
    undecoded_incidents,
)
from asr_core.features.augment import Augmentation
from asr_core.features.extractor import FeatureExtractor, build_extractor
from asr_core.losses.tally import Sums
from asr_core.models.base import SpeechModel
from asr_core.models.compatibility import require_as_trained
from asr_core.models.interfaces import Search, SearchContext
from asr_core.models.saved import building_for, load_tokenizer
from asr_core.models.source import source_files
from asr_core.models.vocabulary import follow_case
from asr_core.optim import precision
from asr_core.run.cpu_contention import adapt_affinity
from asr_core.run.crashes import CrashLog
from asr_core.run.fitting import build_under_cap
from asr_core.run.heartbeat import RANKS_FOLDER, Heartbeat
from asr_core.run.incidents import Incident, Incidents
from asr_core.run.joining import join
from asr_core.scoring.alignment import Transcript, count_errors
from asr_core.scoring.rates import Rate
from asr_core.system import processes
from asr_core.tokenizer import Tokenizer

log = logging.getLogger(__name__)


def decode_sets(
    cfg: RunConfig,
    *,
    prepare_sets: Callable[[], dict[str, Manifest]],
    build_model: Callable[[int], SpeechModel],
    prepare_train: Callable[[], Manifest] | None = None,
    dev_sets: Sequence[str] | None = None,
    build_features: Callable[[], FeatureExtractor] | None = None,
    build_tokenizer: Callable[[], Tokenizer | None] = lambda: None,
) -> dict[str, float]:
    """Decode and score sets with the run in `cfg.exp_dir`, as one of the job's ranks.

    Each result is written to `decode/<set>/<method>/`, unless the one that is there is current.

    Args:
        cfg: The run's settings. `cfg.decode` chooses the checkpoint and the search.
        prepare_sets: Returns the sets to decode, by name.
        build_model: Takes the size of the vocabulary, and returns the model on the CPU.
        prepare_train: Returns the training set. It gives the text for decode.lm=train, and is
            searched for overlaps if the run's own training set is no longer prepared.
        dev_sets: The names of the sets on which the search's weights are tuned. By default they are
            those of data.dev.
        build_features: Returns a model family's own feature extractor, as for `start_training`.
        build_tokenizer: Returns a model family's own tokenizer, as for `start_training`. Only a
            `TextCodec` needs it.

    Returns:
        The error rate of each set in per cent, by name. It is empty with decode.stop_after.
    """
    with ExitStack() as stack:
        group, memory = join(stack, cfg.distributed, cfg.device, cfg.memory)
        with group.with_join_timeout():
            checkpoint = Checkpoint(group.run_on_main(lambda: choose_checkpoint(cfg).folder))
        tokenizer = load_tokenizer(checkpoint, build_tokenizer)
        with building_for(checkpoint.folder):
            extractor = build_features() if build_features else build_extractor(cfg.features)
        timeout = cfg.distributed.timeout_seconds
        if checkpoint.has(DESCRIPTION):
            follow_case(cfg.text, tokenizer)
        heartbeat = Heartbeat(group)
        incidents = Incidents(group.rank)
        heartbeat_folder = Path(cfg.exp_dir, f"{RANKS_FOLDER}-decode{_folder_suffix(cfg)}")
        stack.enter_context(heartbeat.start_watchdog(heartbeat_folder, timeout))
        run_step = group.run_on_main(Store(Path(cfg.exp_dir)).last_step)
        cfg.precision = precision.for_decoding(cfg.precision, checkpoint.config["precision"], group)
        language = LanguageResources(
            cfg.decode, tokenizer, cfg.text, Path(cfg.data.prepared_dir), prepare_train
        )
        group.run_on_all_untimed(lambda: language.prepare(cfg.decode.stop_after))
        if cfg.decode.stop_after:
            return {}
        sets = group.run_on_all_untimed(prepare_sets)
        dev = {name: sets[name] for name in dev_sets or cfg.data.dev if name in sets}
        if cfg.decode.free_weights and not dev:
            keys = " and ".join(f"decode.{name}" for name in cfg.decode.free_weights)
            raise Refused(f"There is no dev set here on which to choose {keys}. Set them.")
        prepared_dir = Path(cfg.data.prepared_dir)
        with group.untimed():  # These read the sets' audio, and may prepare the training set.
            identities = group.run_on_main(lambda: {n: each.identity() for n, each in sets.items()})
            overlaps = group.run_on_main(
                partial(find_overlaps, sets, checkpoint, prepared_dir, prepare_train)
            )
        stack.enter_context(processes.catch_stop_signals(at_once=False))
        # It stays unopened: decoding keeps no crash history.
        crashes = CrashLog(heartbeat.beat_or_stop)
        readers = {
            name: make_reader(cfg, each, extractor, tokenizer, Augmentation())
            for name, each in sets.items()
        }
        workers = start_workers([*readers.values()], cfg.data.num_workers, timeout, group, memory)
        stack.enter_context(closing(workers))
        stack.enter_context(adapt_affinity(group.device, is_capped=not memory.host_is_uncapped))

        def load() -> tuple[SpeechModel, Search, Search]:
            build = partial(build_model, len(tokenizer))
            with building_for(checkpoint.folder), build_under_cap(memory, build):
                model = build()
                require_as_trained(
                    checkpoint,
                    model,
                    build_model,
                    asdict(cfg),
                    extractor,
                    accepted=cfg.checkpoint.accept_model_change,
                )
                model = model.to(group.device)
                load_for_inference(checkpoint, model, cfg.decode.weights)
                model.set_chunk_ms(cfg.decode.chunk_ms)
                search = model.search(SearchContext(language))
                return model, search, model.search(SearchContext.greedy(tokenizer, cfg.text))

        model, search, greedy_search = group.run_on_all_untimed(load)
        batchers = Batchers(
            cfg, workers, group, memory, crashes, heartbeat.beat_or_stop, incidents.report
        )

        def decode(name: str, weights: list[Weights]) -> list[Prediction]:
            """Decode a set. Each output is the greedy text and the search's candidates."""

            def compute(examples: Examples, step: int) -> tuple[list[Any], Sums]:
                with evaluating(model, step, cfg.precision, group.device):
                    batch = examples.batch(group.device, step)
                    output = model(batch.features, batch.feature_lengths)
                    output = model.with_languages(output, batch.languages)
                    found = search(output, weights)
                    is_greedy = cfg.decode.method == "greedy"
                    greedy = found if is_greedy else greedy_search(output, weights)
                texts = [best_text(each, weights[0]) for each in greedy]
                return list(zip(texts, found, strict=True)), Sums()

            batcher = batchers.for_evaluation(readers[name], model, compute)
            at_step = partial(compute, step=checkpoint.step)
            predictions, _ = run_set(at_step, batcher, "decoding", group=group, crashes=crashes)
            return predictions

        inputs = DecodeInputs(
            cfg,
            checkpoint,
            source=source_files(model, build_model),
            language=language.digest,
            device=group.device.type,
            identities=identities,
            overlaps=overlaps,
            dev_sets=list(dev),
        )
        scorer = _SetScorer(cfg, checkpoint, inputs, run_step, dev, decode, group, incidents.take)
        return {name: scorer.score(name, manifest) for name, manifest in sets.items()}


@dataclass
class _SetScorer:
    """The scoring of one command's sets, which share the weights that are tuned on dev."""

    cfg: RunConfig
    checkpoint: Checkpoint
    inputs: DecodeInputs
    run_step: int  # of the run's newest checkpoint, which need not be the one that is decoded
    dev: dict[str, Manifest]
    decode: Callable[[str, list[Weights]], list[Prediction]]
    group: Group
    take_incidents: Callable[[], list[Incident]]
    # What tuning has found, by set and weights, so that no dev set is searched once more.
    _tried: dict[tuple[str, Weights], list[Prediction]] = field(default_factory=dict, init=False)

    def score(self, name: str, manifest: Manifest) -> float:
        """Write a set's results unless they are current, and return its error rate.

        The greedy result costs nothing more, so it is written beside that of any method.
        """
        group = self.group
        rate = choose_rate_for_sets(manifest)
        root = Path(self.cfg.exp_dir, "decode", name)
        methods = ("greedy", self.cfg.decode.method)
        folders = {method: root / f"{method}{_folder_suffix(self.cfg)}" for method in methods}
        inputs = {method: self.inputs.describe(name, method) for method in folders}

        def are_current() -> bool:
            return all(results.is_current(folders[each], inputs[each]) for each in folders)

        if not group.run_on_main(are_current):
            weights = self._weights
            predictions = self._tried.get((name, weights)) or self._decode(name, [weights])
            self._record(name, undecoded_incidents(predictions))
            for method, folder in folders.items():
                transcripts = [_to_transcript(each, method, weights) for each in predictions]
                details = dict(inputs[method])
                if method != "greedy":
                    details["weights"] = weights._asdict()
                details["run_step"] = self.run_step
                group.run_on_main(partial(results.write, folder, transcripts, rate, details))
        for folder in folders.values():
            group.run_on_main(partial(results.record_run_step, folder, self.run_step))
        rates = group.run_on_main(lambda: [results.log_result(each) for each in folders.values()])
        return rates[-1]

    @cached_property
    def _weights(self) -> Weights:
        """The search's weights, of which the free ones are tuned on the dev sets."""
        config = self.cfg.decode
        if not config.free_weights:
            return config.search_weights
        rate = choose_rate_for_sets(*self.dev.values())
        search = partial(self._search_dev, rate)
        weights = tune_weights(search, config.search_weights, config.free_weights)
        chosen = " ".join(f"decode.{key}={getattr(weights, key):g}" for key in config.free_weights)
        log.info(f"Chosen on {'+'.join(self.dev)}: {chosen}, by {rate.label}")
        return weights

    def _search_dev(self, rate: Rate, grid: list[Weights]) -> list[Scored]:
        utterances: list[Scored] = []
        for name in self.dev:
            predictions = self._decode(name, grid)
            self._tried[name, grid[0]] = [_with_best_only(each, grid[0]) for each in predictions]
            for each in predictions:
                searched = each.output[1] if each.output else []
                candidates = searched or [NO_WORDS]
                errors = [count_errors(each.text, found.text, rate) for found in candidates]
                utterances.append((candidates, errors))
        return utterances

    def _decode(self, name: str, weights: list[Weights]) -> list[Prediction]:
        predictions = self.decode(name, weights)
        by_rank = self.group.gather(self.take_incidents())
        self._record(name, [each for incidents in by_rank for each in incidents])
        return predictions

    def _record(self, name: str, incidents: list[Incident]) -> None:
        if incidents and self.group.is_main:
            results.record_incidents(Path(self.cfg.exp_dir), name, self.checkpoint.step, incidents)


def _with_best_only(prediction: Prediction, weights: Weights) -> Prediction:
    if prediction.output is None:
        return prediction
    greedy_text, candidates = prediction.output
    return prediction._replace(output=(greedy_text, [best_candidate(candidates, weights)]))


def _to_transcript(prediction: Prediction, method: str, weights: Weights) -> Transcript:
    if prediction.output is None:
        return prediction.transcript(None)
    greedy_text, candidates = prediction.output
    if method == "greedy":
        return prediction.transcript(greedy_text)
    return prediction.transcript(best_text(candidates, weights))


def _folder_suffix(cfg: RunConfig) -> str:
    suffix = ""
    if cfg.decode.chunk_ms:
        suffix += f"__{cfg.decode.chunk_ms}ms"
    if cfg.decode.name:
        suffix += f"__{cfg.decode.name}"
    return suffix
