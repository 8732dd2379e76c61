"""The accelerated path for one static shape."""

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
    """The layout, the front end and the graphs of one shape, whose memory is freed with it."""

    def __init__(
        self,
        model: SpeechModel,
        shape: StaticShape,
        reader: Reader,
        compiler: Compiler,
        device: torch.device,
    ) -> None:
        self.shape = shape
        self._compiler = compiler
        self._layout = Layout(shape, reader.seed, device)
        self._front_end = FrontEnd(reader.extractor, reader.augmentation, device, compiler)
        self._has_made_features = False
        self.stages = Stages(model, self._layout, compiler)

    @contextmanager
    def running(
        self, examples: Examples, step: int, *, as_trial: bool = False
    ) -> Iterator[Examples]:
        """Make the model replay its graphs in this context, and yield `examples` with features.

        Args:
            examples: The micro-batch, with features or with the samples for the front end.
            step: The update's number, which seeds dropout.
            as_trial: Whether this is a check against the plain path, as in `Layout.load`.
        """
        self._layout.load(examples, step, as_trial=as_trial)
        if examples.deferred is not None:
            with nullcontext() if self._has_made_features else self._compiler.compiling():
                examples = self._front_end(examples, self._layout.slots)
            self._has_made_features = True
        with self.stages.patch_forward():
            yield examples
