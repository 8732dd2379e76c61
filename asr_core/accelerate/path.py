"""All that is made for one room: its layout, its front end and its recordings."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from asr_core.accelerate.compiler import Compiler
from asr_core.accelerate.front_end import FrontEnd
from asr_core.accelerate.layout import Layout
from asr_core.accelerate.stages import Stages
from asr_core.accelerate.static_shape import StaticShape
from asr_core.data.load.batch import Examples
from asr_core.data.load.reader import Reader
from asr_core.models.base import SpeechModel


class PackedPath:
    """Its memory is freed with it."""

    def __init__(
        self,
        model: SpeechModel,
        room: StaticShape,
        reader: Reader,
        compiler: Compiler,
        device: torch.device,
    ) -> None:
        self.room, self._compiler = room, compiler
        self._layout = Layout(room, reader.seed, device)
        self._front_end = FrontEnd(reader.extractor, reader.augmentation, device, compiler)
        self._has_made_features = False
        self.stages = Stages(model, self._layout, compiler)

    @contextmanager
    def running(
        self, examples: Examples, step: int, *, as_trial: bool = False
    ) -> Iterator[Examples]:
        """Within this the model is replayed, on these examples. It gives them with features."""
        self._layout.show(examples, step, as_trial=as_trial)
        if examples.left_to_do is not None:
            with nullcontext() if self._has_made_features else self._compiler.at_work():
                examples = self._front_end(examples, self._layout.slots)
            self._has_made_features = True
        with self.stages.standing_in():
            yield examples
