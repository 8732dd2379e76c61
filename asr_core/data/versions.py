"""Which of the sets that its manifests can give a run takes: today's, or those it began with."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from asr_core import kept
from asr_core.data.manifest import Manifest
from asr_core.data.outdated import warn_of_differences
from asr_core.data.pins import Begun, Pin
from asr_core.data.sets import AudioAway, Sets, pin_by_fingerprint
from asr_core.errors import Refused

log = logging.getLogger(__name__)


@dataclass
class Versions:
    today: Sets
    former: Sets  # of version 1, as releases up to 0.5 make them

    def for_training(self, run: Begun | None, retry_seconds: float) -> Iterator[Manifest]:
        """Those that may be the run's, the likeliest first. The last is what a new run takes."""
        if run and run.keeps_train:
            version = run.version("train")
            pin = run.pins.get("train") or pin_by_fingerprint(
                self.today.root, run.fingerprint, version
            )
            if pin and (found := self._of(pin.version).pinned(pin, retry_seconds)):
                yield found
                return
            if version == 1 and (found := self._former_anew()):
                yield found
        yield self._current()

    def for_validation(
        self, run: Begun | None, train: Manifest, retry_seconds: float
    ) -> tuple[Manifest, Pin]:
        """The set to validate on now, and the one that the run is to remember."""
        found = None
        if run and run.keeps_dev:
            pin = run.pins.get("dev")
            sets = self._of(train.version if run.keeps_train and not pin else run.version("dev"))
            try:
                found = sets.pinned(pin, retry_seconds) if pin else sets.oldest()
            except AudioAway as away:
                log.warning(f"{away.cause} It counts as errors, until a start finds it back.")
                assert pin is not None
                return sets.current(), pin
            if not (found or pin) and sets is self.former:
                found = self._former_anew()
        found = found or self._current()
        return found, self.pin(found)

    def for_scoring(self, run: Begun | None) -> Manifest:
        """An old run that goes on only checks its test sets, and need not wait for new ones."""
        is_old = run and run.keeps_train and run.version("train") == 1
        return (self.former.oldest() if is_old else None) or self._current()

    def pin(self, prepared: Manifest) -> Pin:
        return self._of(prepared.version).pin(prepared)

    def warn_if_outdated(self, prepared: Manifest) -> None:
        if prepared.version == 1:
            warn_of_differences(prepared, self.today)

    def _of(self, version: int) -> Sets:
        return self.former if version == 1 else self.today

    def _former_anew(self) -> Manifest | None:
        with suppress(Refused):
            return self.former.current()
        return None

    def _current(self) -> Manifest:
        try:
            return self.today.current()
        except kept.Unwritable as refusal:
            if (found := self.former.oldest()) is None:
                raise
            log.warning(f"{self.today.name}: taking a set from before 0.6. {refusal}")
            return found
