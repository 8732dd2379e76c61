"""Small Zipformers, and files of them as icefall writes them."""

import io
import os
import re
from pathlib import Path, PosixPath

import pytest
import sentencepiece
import torch

from asr_core.models.zipformer.config import Architecture, ZipformerConfig
from asr_core.models.zipformer.model import Options, Zipformer
from tests.inference.beeping import sentences
from tests.speech import SPEECH

ICEFALL = Path(os.environ.get("ASR_TEST_ICEFALL", SPEECH.parent / "icefall"))
needs_icefall = pytest.mark.skipif(
    not (ICEFALL / "bpe.model").is_file(), reason="needs icefall's files: set ASR_TEST_ICEFALL"
)
TOKENS = 16
_ICEFALL_NAMES = [
    (r"^front_end\.", "encoder_embed."),
    (r"embed\.first", "embed.conv.0"),
    (r"embed\.second", "embed.conv.4"),
    (r"embed\.third", "embed.conv.7"),
    (r"embed\.depthwise", "embed.convnext.depthwise_conv"),
    (r"embed\.expand", "embed.convnext.pointwise_conv1"),
    (r"embed\.project", "embed.convnext.pointwise_conv2"),
    (r"embed\.output", "embed.out"),
    (r"embed\.norm", "embed.out_norm"),
    (r"^encoder\.downsample", "encoder.downsample_output"),
    (r"(stacks\.\d+)\.bypass", r"\1.out_combiner"),
    (r"stacks\.([1-9])\.layers", r"stacks.\1.encoder.layers"),
    ("stacks", "encoders"),
    (r"norm\.scale", "norm.log_scale"),
    (r"\.scale", ".bypass_scale"),
    ("middle_bypass", "bypass_mid"),
    (r"\.weights\.", ".self_attn_weights."),
    (r"\.attention", ".self_attn"),
    ("nonlinear", "nonlin"),
    (r"convolution(\d)", r"conv_module\1"),
    ("expand", "in_proj"),
    ("project", "out_proj"),
    ("positions", "linear_pos"),
    (r"depthwise\.whole", "depthwise_conv"),
    (r"depthwise\.edges", "depthwise_conv.chunkwise_conv_scale"),
    (r"depthwise\.(\w+)", r"depthwise_conv.\1_conv"),
    (r"^transducer\.", ""),
    (r"decoder\.convolution", "decoder.conv"),
    (r"from_(\w+)", r"\1_proj"),
    (r"joiner\.output", "joiner.output_linear"),
    ("simple_encoder", "simple_am_proj"),
    ("simple_decoder", "simple_lm_proj"),
    ("ctc_output", "ctc_output.1"),
]


def small_zipformer(
    causal=False, *, ctc=True, joiner_dim=8, context=2, factors=(1, 4), seed=0, **options
):
    """In eval mode. The weights that start at zero or small are random, so that each matters."""
    dims = [12, 16, 8][: len(factors)]
    sizes = ZipformerConfig("S", list(factors), [1], dims, [8], [12], [2], [5], 6, 3, 4, 8)
    architecture = Architecture(sizes.stacks(), [2, 4, 4], causal, ctc, 12, joiner_dim, context)
    torch.manual_seed(seed)
    model = Zipformer(architecture, Options([160, 320], [320], **options), 80, TOKENS)
    with torch.no_grad():
        for param in model.parameters():
            param.add_(
                torch.randn_like(param) * 0.4 / param[0].numel() ** 0.5 if param.dim() else 0
            )
    return model.eval()


def icefall_tensors(model):
    """The weights of a `small_zipformer` under icefall's names, with its dead tensors."""
    tensors = {}
    for name, tensor in model.state_dict().items():
        for pattern, replacement in _ICEFALL_NAMES:
            name = re.sub(pattern, replacement, name)
        tensors[name] = tensor[..., None, None] if re.search(r"pointwise.*weight", name) else tensor
        if name.endswith(".bypass.bypass_scale"):
            tensors[name.replace(".bypass.", ".")] = torch.full_like(tensor, 0.5)
    if model.architecture.context_size == 1:
        tensors.pop("decoder.conv.weight", None)
    return tensors


def icefall_pieces(size=TOKENS, texts=None):
    """A bpe.model as icefall trains it, in which the blank is a piece of text."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts or sentences(30)),
        model_writer=model,
        model_type="bpe",
        vocab_size=size,
        user_defined_symbols=["<blk>", "<sos/eos>"],
        unk_id=2,
        bos_id=-1,
        eos_id=-1,
        num_threads=1,
        minloglevel=2,
    )
    return model.getvalue()


def write_icefall(folder, model, name="pretrained.pt", **settings):
    """With `settings`, the file is one from training. Return its path."""
    folder.mkdir(parents=True, exist_ok=True)
    if settings:
        settings |= {"exp_dir": PosixPath("exp"), "env_info": {"torch": torch.__version__}}
    torch.save({"model": icefall_tensors(model), **settings}, folder / name)
    (folder / "bpe.model").write_bytes(icefall_pieces())
    return folder / name


def noise(*lengths, seed=0):
    """A batch of features with those lengths, whose padding is as loud as the rest."""
    generator = torch.Generator().manual_seed(seed)
    return 2 * torch.randn(len(lengths), max(lengths), 80, generator=generator), torch.tensor(
        lengths
    )
