"""Measure streams with a model of AN4 that has model.streaming: exactness, memory, sherpa-onnx."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import sherpa_onnx
import soundfile
import torch

from asr_core.audio import Samples
from asr_core.features.config import FeatureConfig
from asr_core.features.extractor import build_extractor
from asr_core.features.streaming import FeatureStream
from asr_core.inference import Recognizer, Word, export_model, load_model
from asr_core.inference.words import text_of
from asr_core.layers.streaming import choose_chunks, chunking_of
from asr_core.models.heads.streaming import EncoderStream

from an4_joined import RATE, auc, counterparts, wer
from an4_tables import read_set

_TAIL_SECONDS = 0.1  # beyond a chunk, so that sherpa-onnx gets to a recording's last frame
Said = list[tuple[Samples, str]]


def pieces(sound: Samples, random: np.random.Generator) -> list[Samples]:
    """From one sample to a second."""
    ends = np.cumsum(RATE ** random.random(len(sound) // 100)).astype(int)
    return np.split(sound, ends[ends < len(sound)])


def streamed(recognizer: Recognizer, parts: list[Samples]) -> list[Word]:
    stream = recognizer.stream(RATE)
    return [word for each in (*map(stream.feed, parts), stream.finish()) for word in each.settled]


@torch.no_grad()
def exactness(model: Path, chunk_ms: int, said: Said) -> None:
    loaded, extractor, random = (
        load_model(model),
        build_extractor(FeatureConfig()),
        np.random.default_rng(0),
    )
    choose_chunks(loaded, chunk_ms)
    gap, recognizer = 0.0, Recognizer(model, chunk_ms=chunk_ms)
    for sound, _ in said:
        whole = extractor(sound)
        masked = loaded(whole[None], torch.tensor([len(whole)])).hidden
        features = FeatureStream(extractor, RATE)
        encoder, parts = (
            EncoderStream(loaded, chunking_of(loaded).of(chunk_ms)),
            pieces(sound, random),
        )
        found = [x for part in parts for x in encoder(features(part, False), False)]
        found += encoder(features(sound[:0], True), True)
        gap = max(gap, float((torch.cat([x.hidden for x in found], 1) - masked).abs().max()))
    heard = [streamed(recognizer, pieces(sound, random)) for sound, _ in said]
    alike = sum(
        text_of(x) == recognizer.transcribe(y, RATE) for x, (y, _) in zip(heard, said, strict=True)
    )
    confidences: dict[bool, list[float]] = {True: [], False: []}
    for words, (_, text) in zip(heard, said, strict=True):
        places = counterparts(truth := text.split(), [word.text for word in words])
        for word, place in zip(words, places, strict=True):
            confidences[place is not None and truth[place] == word.text].append(word.confidence)
    print(
        f"{chunk_ms} ms, in random pieces: the encoder is within {gap:.1e} of the masked pass; "
        f"{alike} of {len(said)} utterances have its words; AUC {auc(*confidences.values()):.3f}"
    )


def hour(model: Path, chunk_ms: int, said: Said) -> None:
    """One stream with a beam, in pieces of 0.1 s."""
    stream = Recognizer(model, chunk_ms=chunk_ms, method="modified_beam", beam=4).stream(RATE)
    sound, sizes, started = np.concatenate([x for x, _ in said]), [], time.process_time()
    for tenth in range(36_000):
        start = tenth % (10 * len(sound) // RATE) * RATE // 10
        stream.feed(sound[start : start + RATE // 10])
        if (tenth + 1) % 6000 == 0:
            sizes.append(f"{psutil.Process().memory_info().rss / 1e6:.1f}")
    factor = (time.process_time() - started) / stream.seconds
    print(f"{chunk_ms} ms, MB by ten minutes: {', '.join(sizes)}; real-time factor {factor:.3f}")


def sherpa(model: Path, chunk_ms: int, said: Said) -> None:
    """It drops an unfinished chunk, so it needs audio after the end. Ours is given that too."""
    texts, tail = [text for _, text in said], round(RATE * (chunk_ms / 1000 + _TAIL_SECONDS))
    recognizer, sounds = (
        Recognizer(model, chunk_ms=chunk_ms),
        [np.pad(x, (0, tail)) for x, _ in said],
    )
    plain = [text_of(streamed(recognizer, [sound])) for sound, _ in said]
    ours = [text_of(streamed(recognizer, [sound])) for sound in sounds]
    print(f"{chunk_ms} ms, ours: WER {wer(texts, plain):.2f} %; padded, {wer(texts, ours):.2f} %")
    with tempfile.TemporaryDirectory() as folder:
        export_model(model, folder, format="onnx", int8=True, chunk_ms=chunk_ms)
        for suffix in (".onnx", ".int8.onnx"):
            graphs = (f"{folder}/{name}{suffix}" for name in ("encoder", "decoder", "joiner"))
            theirs = sherpa_onnx.OnlineRecognizer.from_transducer(
                f"{folder}/tokens.txt", *graphs, num_threads=1
            )
            heard, started = [], time.process_time()
            for sound in sounds:
                (stream := theirs.create_stream()).accept_waveform(RATE, sound)
                stream.input_finished()
                while theirs.is_ready(stream):
                    theirs.decode_stream(stream)
                heard.append(" ".join(theirs.get_result(stream).split()))
            factor = (time.process_time() - started) * RATE / sum(map(len, sounds))
            print(
                f"sherpa-onnx, {suffix}: WER {wer(texts, heard):.2f} %; "
                f"{sum(map(str.__eq__, heard, ours))} of {len(ours)} utterances as ours; "
                f"real-time factor {factor:.4f}"
            )


def main() -> None:
    parts = {x.__name__: x for x in (exactness, hour, sherpa)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("corpus", type=Path, help="the folder with etc/ and wav/")
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--set", choices=("dev", "test"), default="dev")
    parser.add_argument("--chunk-ms", type=int, default=320)
    given = parser.parse_args()
    torch.set_num_threads(1)
    utterances = read_set(given.corpus, given.set)
    said = [(soundfile.read(x.audio, dtype="float32")[0], x.text) for x in utterances]
    for part in given.parts:
        parts[part](given.model, given.chunk_ms, said)


if __name__ == "__main__":
    main()
