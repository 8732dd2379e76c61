"""Decoding and scoring sets with a run's checkpoint."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from asr_core.batching.sets import Batchers, make_reader
from asr_core.batching.share import start_workers
from asr_core.checkpoint.format import DESCRIPTION, Checkpoint
from asr_core.checkpoint.store import Store
from asr_core.checkpoint.tensors import load_for_use
from asr_core.config import RunConfig
from asr_core.data.load.batch import Examples
from asr_core.data.manifest import Manifest
from asr_core.decoding.candidates import Weights, best_text, choose_weights, weight_grid
from asr_core.decoding.language import LanguageResources
from asr_core.distributed.group import Group
from asr_core.errors import Refused
from asr_core.evaluation import results
from asr_core.evaluation.choice import choose_checkpoint
from asr_core.evaluation.inputs import Inputs
from asr_core.evaluation.overlap import find_overlaps
from asr_core.evaluation.rating import rate_of
from asr_core.evaluation.runner import Prediction, evaluating, not_decoded, run_set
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
from asr_core.run.crashes import CrashLog
from asr_core.run.crowding import giving_way
from asr_core.run.fitting import under_the_cap
from asr_core.run.heartbeat import RANKS_FOLDER, Heartbeat
from asr_core.run.incidents import Incident, Incidents
from asr_core.run.joining import join
from asr_core.scoring.alignment import count_errors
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
    """Write `decode/<set>/<method>/` for each set, unless it is current; return the error rates.

    `prepare_train` gives the text for decode.lm=train, and the set to look for overlaps in if the
    run's own is no longer prepared. Weights are chosen on the sets that `dev_sets` names, which
    are those of data.dev by default. `build_features` and `build_tokenizer` are as for
    `start_training`. Only a `TextCodec` needs the latter.
    """
    with ExitStack() as stack:
        group, memory = join(stack, cfg.distributed, cfg.device, cfg.memory)
        with group.promptly():
            checkpoint = Checkpoint(group.from_main(lambda: choose_checkpoint(cfg).folder))
        tokenizer = load_tokenizer(checkpoint, build_tokenizer)
        with building_for(checkpoint.folder):
            extractor = build_features() if build_features else build_extractor(cfg.features)
        timeout = cfg.distributed.timeout_seconds
        if checkpoint.has(DESCRIPTION):
            follow_case(cfg.text, tokenizer)
        pulse, incidents = Heartbeat(group), Incidents(group.rank)
        beats = Path(cfg.exp_dir, f"{RANKS_FOLDER}-decode{_suffix(cfg)}")
        stack.enter_context(pulse.watched(beats, timeout))
        run_step = group.from_main(lambda: max(Store(Path(cfg.exp_dir)).steps(), default=0))
        cfg.precision = precision.for_decoding(cfg.precision, checkpoint.config["precision"], group)
        language = LanguageResources(
            cfg.decode, tokenizer, cfg.text, Path(cfg.data.prepared_dir), prepare_train
        )
        group.together_untimed(lambda: language.prepare(cfg.decode.stop_after))
        if cfg.decode.stop_after:
            return {}
        sets = group.together_untimed(prepare_sets)
        dev = {name: sets[name] for name in dev_sets or cfg.data.dev if name in sets}
        if cfg.decode.free_weights and not dev:
            keys = " and ".join(f"decode.{name}" for name in cfg.decode.free_weights)
            raise Refused(f"There is no dev set here on which to choose {keys}. Set them.")
        prepared_dir = Path(cfg.data.prepared_dir)
        with group.untimed():  # these read the sets' audio, and may prepare the training set
            identities = group.from_main(lambda: {n: each.identity() for n, each in sets.items()})
            overlaps = group.from_main(
                partial(find_overlaps, sets, checkpoint, prepared_dir, prepare_train)
            )
        stack.enter_context(processes.handling_signals(at_once=False))
        crashes = CrashLog(pulse.tick)  # never opened: a decode keeps no history of its deaths
        readers = {
            n: make_reader(cfg, each, extractor, tokenizer, Augmentation())
            for n, each in sets.items()
        }
        workers = start_workers([*readers.values()], cfg.data.num_workers, timeout, group, memory)
        stack.enter_context(closing(workers))
        stack.enter_context(giving_way(group.device, is_capped=not memory.host_is_free))

        def load() -> tuple[SpeechModel, Search, Search]:
            build = partial(build_model, len(tokenizer))
            with building_for(checkpoint.folder), under_the_cap(memory, build):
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
                load_for_use(checkpoint, model, cfg.decode.weights)
                model.set_chunk_ms(cfg.decode.chunk_ms)
                search = model.search(SearchContext(cfg.decode, tokenizer, language))
                return model, search, model.search(SearchContext.greedy(tokenizer))

        model, search, greedy_search = group.together_untimed(load)
        batchers = Batchers(cfg, workers, group, memory, crashes, pulse.tick, incidents.report)

        def decode(name: str, weights: list[Weights]) -> list[Prediction]:
            """Each output is the greedy text, and the search's candidates."""

            def compute(examples: Examples, step: int) -> tuple[list[Any], Sums]:
                with evaluating(model, step, cfg.precision, group.device):
                    batch = examples.batch(group.device, step)
                    output = model(batch.features, batch.feature_lengths)
                    found = search(output, weights)
                    is_greedy = cfg.decode.method == "greedy"
                    greedy = found if is_greedy else greedy_search(output, weights)
                texts = [best_text(each, weights[0]) for each in greedy]
                return list(zip(texts, found, strict=True)), Sums()

            batcher = batchers.for_evaluation(readers[name], model, compute)
            at_step = partial(compute, step=checkpoint.step)
            return run_set(at_step, batcher, "decoding", group=group, crashes=crashes)[0]

        inputs = Inputs(
            cfg,
            checkpoint,
            source=source_files(model, build_model),
            language=language.digest,
            device=group.device.type,
            identities=identities,
            overlaps=overlaps,
            dev_sets=list(dev),
        )
        job = _Job(cfg, checkpoint, inputs, run_step, dev, decode, group, incidents.take)
        return {name: job.score(name, manifest) for name, manifest in sets.items()}


@dataclass
class _Job:
    cfg: RunConfig
    checkpoint: Checkpoint
    inputs: Inputs
    run_step: int  # of the run's newest checkpoint, which need not be the one that is decoded
    dev: dict[str, Manifest]
    decode: Callable[[str, list[Weights]], list[Prediction]]
    group: Group
    take_incidents: Callable[[], list[Incident]]

    def score(self, name: str, manifest: Manifest) -> float:
        """The greedy result costs nothing more, so it is written beside that of any method."""
        group, method, rate = self.group, self.cfg.decode.method, rate_of(manifest)
        folder, suffix = Path(self.cfg.exp_dir, "decode", name), _suffix(self.cfg)
        folders = {each: folder / f"{each}{suffix}" for each in ("greedy", method)}
        inputs = {m: self.inputs.of(name, m) for m in folders}
        if not group.from_main(
            lambda: all(results.is_current(folders[m], inputs[m]) for m in folders)
        ):
            weights = self._weights
            predictions = self._decode(name, [weights])
            self._record(name, not_decoded(predictions))
            searched = [
                x.transcript(x.output and best_text(x.output[1], weights)) for x in predictions
            ]
            greedy = [x.transcript(x.output and x.output[0]) for x in predictions]
            outputs = {method: searched, "greedy": greedy}
            if method != "greedy":
                inputs[method]["weights"] = weights._asdict()
            for each, folder in folders.items():
                details = inputs[each] | {"run_step": self.run_step}
                group.from_main(partial(results.write, folder, outputs[each], rate, details))
        for folder in folders.values():
            group.from_main(partial(results.note_run_step, folder, self.run_step))
        return group.from_main(lambda: [results.announce(each) for each in folders.values()][-1])

    @cached_property
    def _weights(self) -> Weights:
        """Chosen by ranking one search's candidates anew under each choice."""
        config = self.cfg.decode
        if not config.free_weights:
            return config.search_weights
        grid, utterances = weight_grid(config.search_weights, config.free_weights), []
        rate = rate_of(*self.dev.values())
        for name in self.dev:
            for each in self._decode(name, grid):
                found = each.output[1] if each.output else []
                utterances.append((found, [count_errors(each.text, c.text, rate) for c in found]))
        weights = choose_weights(utterances, grid)
        chosen = " ".join(f"decode.{key}={getattr(weights, key):g}" for key in config.free_weights)
        log.info(f"Chosen on {'+'.join(self.dev)}: {chosen}, by {rate.label}")
        return weights

    def _decode(self, name: str, weights: list[Weights]) -> list[Prediction]:
        predictions = self.decode(name, weights)
        self._record(name, [x for some in self.group.gather(self.take_incidents()) for x in some])
        return predictions

    def _record(self, name: str, incidents: list[Incident]) -> None:
        if incidents and self.group.is_main:
            results.record_incidents(Path(self.cfg.exp_dir), name, self.checkpoint.step, incidents)


def _suffix(cfg: RunConfig) -> str:
    parts = cfg.decode.chunk_ms and f"{cfg.decode.chunk_ms}ms", cfg.decode.name
    return "".join(f"__{part}" for part in parts if part)
