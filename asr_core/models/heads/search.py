"""The searches of CTC and of a transducer, and attention rescoring."""

from collections.abc import Sequence

from torch import nn

from asr_core.decoding import greedy, transducer
from asr_core.decoding.beam import Beam
from asr_core.decoding.candidates import Candidate, Weights
from asr_core.decoding.prefix_beam import PrefixBeamSearch
from asr_core.decoding.prefixes import Prefixes
from asr_core.decoding.rescoring import add_attention_scores, add_ctc_scores
from asr_core.errors import Refused
from asr_core.layers import Encoding, Transducer
from asr_core.layers.transducer import get_transducer
from asr_core.models.interfaces import Search, SearchContext
from asr_core.tokenizer import Tokenizer


def beam_method(model: nn.Module) -> str:
    """Return the beam search that suits `model`, for a language model or hotwords."""
    return "modified_beam" if get_transducer(model) else "prefix_beam"


def select_head(model: nn.Module, method: str) -> Transducer | None:
    """Return the transducer of `model` if `method` reads it, or None if that reads CTC."""
    head = get_transducer(model)
    if head and method in ("greedy", "modified_beam"):
        return head
    if method == "beam":
        raise Refused(f"decode.method=beam is Whisper's. For this model use {beam_method(model)}.")
    if method == "modified_beam":
        raise Refused(
            "decode.method=modified_beam needs a transducer, and this model has none. Use "
            "prefix_beam, or train with model.joiner_dim above 0."
        )
    if not model.has_ctc:
        raise Refused(f"This model has no CTC output, and the method {method} needs one.")
    return None


def _greedy_candidates(
    head: Transducer | None, encoding: Encoding, tokenizer: Tokenizer
) -> list[Candidate]:
    paths = transducer.greedy_search(head, encoding) if head else greedy.greedy_search(encoding)
    return [Candidate(tokenizer.decode(path), 0.0, tokens=tuple(path)) for path in paths]


def build_search(model: nn.Module, context: SearchContext) -> Search:
    """Return the search that `context.config.method` names, over the heads of `model`."""
    config = context.config
    tokenizer = context.tokenizer
    language = context.language
    hotwords = context.hotwords
    head = select_head(model, config.method)
    if config.is_greedy and head and context.needs_times and not model.has_ctc:
        # A beam of one finds the same tokens, and records their frames.
        prefixes = Prefixes(tokenizer, language.words(), None)
        return _modified_beam(head, prefixes, 1, rescores_with_ctc=False)
    if config.is_greedy:
        return lambda encoding, _: [[x] for x in _greedy_candidates(head, encoding, tokenizer)]
    if language.graph is not None:
        from asr_core.decoding.hlg import GraphSearch

        device = next(model.parameters()).device
        return GraphSearch(language.graph, list(language.lexicon or ()), config, device)

    rescores = config.method == "attention_rescoring"
    decoder = getattr(model, "decoder", None)
    if rescores and decoder is None:
        raise Refused(
            "decode.method=attention_rescoring needs an attention decoder, and this model has "
            "none. Use prefix_beam, or train with model.decoder_layers above 0."
        )
    words = language.words(hotwords.words if hotwords else ())
    if head:
        rescores_with_ctc = bool(model.has_ctc) and config.ctc_weight != 0
        return _modified_beam(
            head, Prefixes(tokenizer, words, hotwords), config.beam, rescores_with_ctc
        )
    beam_search = PrefixBeamSearch(tokenizer, words, config.beam, hotwords)

    def search(encoding: Encoding, weights: Sequence[Weights]) -> list[list[Candidate]]:
        found = beam_search(encoding.log_probs, encoding.lengths.tolist(), weights[0])
        if rescores and decoder is not None:
            return add_attention_scores(decoder, encoding, found)
        return list(found)

    return search


def _modified_beam(
    head: Transducer, prefixes: Prefixes, size: int, rescores_with_ctc: bool
) -> Search:
    def search(encoding: Encoding, weights: Sequence[Weights]) -> list[list[Candidate]]:
        # The weights are meant for both acoustic scores, and the search has only one of them.
        final = weights[0]
        acoustic_weight = 1 + (final.ctc_weight if rescores_with_ctc else 0)
        guide = Weights(final.lm_weight / acoustic_weight, final.word_bonus / acoustic_weight)
        beams = [Beam(prefixes, size, guide, head.decoder.start) for _ in encoding.lengths]
        transducer.advance(head, encoding, beams)
        found = [beam.candidates() for beam in beams]
        return add_ctc_scores(encoding, found) if rescores_with_ctc else found

    return search
