"""The decoding methods behind one interface."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from asr_core.decoding.candidates import Candidate, Weights
from asr_core.decoding.greedy import greedy_search
from asr_core.decoding.hotwords import Hotwords
from asr_core.decoding.language import Language
from asr_core.decoding.prefix_beam import PrefixBeamSearch
from asr_core.decoding.rescoring import add_attention_scores
from asr_core.errors import Refused
from asr_core.layers import Encoding, SpeechModel

# Gives each utterance's candidates. The first weights guide it; the others may be tried on them.
Search: TypeAlias = Callable[[Encoding, Sequence[Weights]], list[list[Candidate]]]


def build_search(
    model: SpeechModel, language: Language, hotwords: Hotwords | None = None
) -> Search:
    if not model.has_ctc:
        raise Refused("This model has no CTC output, and all the searches need one.")
    config, tokenizer = language.config, language.tokenizer
    if hotwords and config.method in ("greedy", "hlg"):
        raise Refused(
            f"The method {config.method} takes no hotwords. Use prefix_beam or attention_rescoring."
        )
    if config.method == "greedy":
        return lambda encoding, weights: [
            [Candidate(tokenizer.decode(path), 0.0, tokens=tuple(path))]
            for path in greedy_search(encoding)
        ]
    if language.graph is not None:
        from asr_core.decoding.hlg import GraphSearch

        device = next(model.parameters()).device
        return GraphSearch(language.graph, list(language.lexicon or ()), config, device)

    rescores, decoder = config.method == "attention_rescoring", getattr(model, "decoder", None)
    if rescores and decoder is None:
        raise Refused(
            "decode.method=attention_rescoring needs an attention decoder, and this model has "
            "none. Use prefix_beam, or train with model.decoder_layers above 0."
        )
    words = language.words(hotwords.words if hotwords else ())
    beam_search = PrefixBeamSearch(tokenizer, words, config.beam, hotwords)

    def search(encoding: Encoding, weights: Sequence[Weights]) -> list[list[Candidate]]:
        found = beam_search(encoding.log_probs, encoding.lengths.tolist(), weights[0])
        if rescores and decoder is not None:
            return add_attention_scores(decoder, encoding, found)
        return list(found)

    return search
