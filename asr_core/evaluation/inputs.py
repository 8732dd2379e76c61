"""The inputs of a decoding result. `wer.json` records them, and is reused while they are equal."""

from dataclasses import asdict, dataclass
from typing import Any

import torch

from asr_core import __version__
from asr_core.checkpoint.format import Checkpoint
from asr_core.checkpoint.tensors import uses_average
from asr_core.config import RunConfig, differences
from asr_core.evaluation.code import library_digest, model_code_digest

# These choose the weights and the folder, and do nothing else.
_NOT_SEARCH_SETTINGS = ("checkpoint", "average", "weights", "name", "stop_after")


@dataclass(frozen=True)
class DecodeInputs:
    """The model, code, settings and data of one decoding command."""

    cfg: RunConfig
    checkpoint: Checkpoint
    source: dict[str, bytes]  # of the model that runs, as a checkpoint would store it
    language: str  # the digest of the n-gram model, the lexicon and the tokenizer
    device: str
    identities: dict[str, str]  # of each set's audio and texts
    overlaps: dict[str, list[str] | None]  # the ids of each set that were trained on, if known
    dev_sets: list[str]

    def describe(self, set_name: str, method: str) -> dict[str, Any]:
        """Return, for JSON, all that the result of `method` on the set `set_name` depends on."""
        checkpoint = self.checkpoint
        inputs = {
            "step": checkpoint.step,
            "averaged_steps": [each["step"] for each in checkpoint.state.get("averaged", [])],
            "run": checkpoint.state["run"],
            "checkpoint_digest": checkpoint.digest,
            "data_identity": self.identities[set_name],
            "text_rules": self.cfg.text.description,
            "model_changed": self._has_model_changed(),
            "code": {
                "model": model_code_digest(self.source),
                "asr_core": f"{__version__} {library_digest()}",
                "torch": str(torch.__version__),
            },
            "settings": self._settings(method),
        }
        # An overlap that is on record stays valid when the training set is no longer at hand.
        ids = self.overlaps[set_name]
        if ids is not None:
            inputs["overlap"] = {"utterances": len(ids), "ids": ids}
        return inputs

    def _settings(self, method: str) -> dict[str, Any]:
        cfg = self.cfg
        settings = {
            "device": self.device,
            "precision": cfg.precision,
            "model": asdict(cfg).get("model"),
            "features": asdict(cfg.features),
            "weights": "ema" if uses_average(self.checkpoint, cfg.decode.weights) else "raw",
            "chunk_ms": cfg.decode.chunk_ms,
        }
        if method != "greedy":
            search = asdict(cfg.decode).items()
            settings["decode"] = {key: x for key, x in search if key not in _NOT_SEARCH_SETTINGS}
            settings["language"] = self.language
            if cfg.decode.free_weights:
                settings["dev"] = [self.identities[name] for name in self.dev_sets]
        return settings

    def _has_model_changed(self) -> bool:
        """Return whether checkpoint.accept_model_change has let other code or settings in."""
        if not self.cfg.checkpoint.accept_model_change:
            return False
        now = {key: x for key, x in asdict(self.cfg).items() if key in ("model", "features")}
        trained = model_code_digest(self.checkpoint.attachments)
        is_other_code = trained != model_code_digest(self.source)
        return is_other_code or bool(differences(self.checkpoint.config, now))
