"""The `model.zipformer` settings, and the architecture that they describe."""

from dataclasses import asdict, dataclass, field
from typing import Any

from asr_core.errors import require, require_choice, require_positive

MODEL_TYPE = "zipformer"
_KEY = "model.zipformer"
_ALL_SIZES = {
    "downsampling_factor": [1, 2, 4, 8, 4, 2],
    "num_heads": [4, 4, 4, 8, 4, 4],
    "cnn_module_kernel": [31, 31, 15, 15, 15, 31],
}
SIZES = {
    "S": {
        **_ALL_SIZES,
        "num_encoder_layers": [2, 2, 2, 2, 2, 2],
        "encoder_dim": [192, 256, 256, 256, 256, 256],
        "feedforward_dim": [512, 768, 768, 768, 768, 768],
        "encoder_unmasked_dim": [192, 192, 192, 192, 192, 192],
    },
    "M": {
        **_ALL_SIZES,
        "num_encoder_layers": [2, 2, 3, 4, 3, 2],
        "encoder_dim": [192, 256, 384, 512, 384, 256],
        "feedforward_dim": [512, 768, 1024, 1536, 1024, 768],
        "encoder_unmasked_dim": [192, 192, 256, 256, 256, 192],
    },
    "L": {
        **_ALL_SIZES,
        "num_encoder_layers": [2, 2, 4, 5, 4, 2],
        "encoder_dim": [192, 256, 512, 768, 512, 256],
        "feedforward_dim": [512, 768, 1536, 2048, 1536, 768],
        "encoder_unmasked_dim": [192, 192, 256, 320, 256, 192],
    },
}


@dataclass(frozen=True)
class StackSize:
    """The sizes of one stack of layers, which runs at 50 / `factor` frames a second."""

    factor: int
    layers: int
    dim: int
    unmasked_dim: int
    hidden_dim: int
    heads: int
    kernel_size: int
    query_dim: int  # This and the next two are for each head.
    value_dim: int
    position_dim: int
    code_dim: int  # of the code for the offset between two frames


@dataclass(frozen=True)
class Architecture:
    """All that the shapes of a Zipformer's tensors follow from, apart from its input and tokens."""

    stacks: list[StackSize]
    front_end_channels: list[int]
    is_causal: bool
    has_ctc: bool
    decoder_dim: int
    joiner_dim: int  # 0 without a transducer
    context_size: int

    def to_description(self) -> dict[str, Any]:
        """Return what a checkpoint keeps as its description of a pretrained model."""
        return {"config": {"model_type": MODEL_TYPE, **asdict(self)}}

    @classmethod
    def from_description(cls, description: dict[str, Any]) -> "Architecture | None":
        """Return the architecture in a `description`, or None if that is of no Zipformer."""
        config = dict(description.get("config", {}))
        if config.pop("model_type", None) != MODEL_TYPE:
            return None
        return cls([StackSize(**each) for each in config.pop("stacks")], **config)


@dataclass
class ZipformerConfig:
    """The sizes of the Zipformer, which `+exp=zipformer` chooses, under the names of icefall.

    A list has a number for each stack, or one for all. With `null` it is that of `size`. A
    `model.pretrained` brings its own sizes.

    Attributes:
        size: icefall's `S`, `M` or `L`, which have 23, 66 and 148 M parameters as transducers.
        downsampling_factor (factors): By how much each stack lowers the 50 frames a second. Its
            length is the number of stacks.
        num_encoder_layers (layers): The depth of each stack.
        encoder_dim (channels): The width of each stack.
        encoder_unmasked_dim (channels): How many of those are never zeroed in training.
        feedforward_dim (channels): The width of the middle one of a layer's three feed-forwards.
        num_heads (heads): The attention heads.
        cnn_module_kernel (frames of the stack): The odd width of the depthwise convolutions.
        query_head_dim (channels): A head's queries and keys.
        value_head_dim (channels): A head's values.
        pos_head_dim (channels): A head's queries for the position.
        pos_dim (channels): The even width of the code for the offset between two frames.
        front_end_channels (channels): The widths of the three convolutions at the input.
        warmup_steps (updates): The unit of the schedules within the model, which is icefall's batch
            count of 4,000. Most skipping of modules ends after it, and dropout and the gradient
            shaping reach their last values after five times as many. The default is that of
            icefall's published runs. A pretrained model has them behind it.
    """

    size: str = "M"
    downsampling_factor: list[int] | None = None
    num_encoder_layers: list[int] | None = None
    encoder_dim: list[int] | None = None
    encoder_unmasked_dim: list[int] | None = None
    feedforward_dim: list[int] | None = None
    num_heads: list[int] | None = None
    cnn_module_kernel: list[int] | None = None
    query_head_dim: int = 32
    value_head_dim: int = 12
    pos_head_dim: int = 4
    pos_dim: int = 48
    front_end_channels: list[int] = field(default_factory=lambda: [8, 32, 128])
    warmup_steps: int = 700

    def __post_init__(self) -> None:
        require_choice(f"{_KEY}.size", self.size, SIZES)
        require_positive(_KEY, self, "query_head_dim", "value_head_dim", "pos_head_dim", "pos_dim")
        require_positive(_KEY, self, "warmup_steps")
        require(self.pos_dim % 2 == 0, f"{_KEY}.pos_dim", self.pos_dim, "even")
        channels = self.front_end_channels
        is_valid = len(channels) == 3 and min(channels) > 0
        require(is_valid, f"{_KEY}.front_end_channels", channels, "three numbers above 0")
        for stack in self.stacks():
            kernel = stack.kernel_size
            require(kernel % 2 == 1, f"{_KEY}.cnn_module_kernel", kernel, "odd")
            for key, width in ("encoder_dim", stack.dim), ("feedforward_dim", stack.hidden_dim):
                require(width > 1, f"{_KEY}.{key}", width, "2 or more")

    def stacks(self) -> list[StackSize]:
        """Return the sizes of each stack."""
        count = len(self._list("downsampling_factor"))

        def of_stack(name: str, index: int) -> int:
            values = self._list(name)
            expected = f"one number, or {count}: one for each downsampling_factor"
            require(len(values) in (1, count), f"{_KEY}.{name}", values, expected)
            return values[index % len(values)]

        return [
            StackSize(
                factor=of_stack("downsampling_factor", index),
                layers=of_stack("num_encoder_layers", index),
                dim=of_stack("encoder_dim", index),
                unmasked_dim=of_stack("encoder_unmasked_dim", index),
                hidden_dim=of_stack("feedforward_dim", index),
                heads=of_stack("num_heads", index),
                kernel_size=of_stack("cnn_module_kernel", index),
                query_dim=self.query_head_dim,
                value_dim=self.value_head_dim,
                position_dim=self.pos_head_dim,
                code_dim=self.pos_dim,
            )
            for index in range(count)
        ]

    def _list(self, name: str) -> list[int]:
        values = getattr(self, name)
        if values is None:
            return SIZES[self.size][name]
        require(len(values) > 0 and min(values) > 0, f"{_KEY}.{name}", values, "numbers above 0")
        return list(values)
