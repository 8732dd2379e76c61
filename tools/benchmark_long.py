"""Measure how long recordings are transcribed, beside their utterances heard one by one."""

import argparse
from pathlib import Path
from typing import NamedTuple

from asr_core.inference import Recognizer, Word

from an4_joined import RATE, wer
from long_recordings import CONDITIONS, Mix, mix, read_halves

_POINTS = 1.5  # by which the whole recording may be worse,
_SHARE = 0.1  # or else by this share
_STRAYS_A_MINUTE = 1.0


class Result(NamedTuple):
    whole: float  # WER in per cent, with the stray words
    singly: float
    strays: int  # words that lie wholly between the utterances
    minutes_without_speech: float

    @property
    def meets_goals(self) -> bool:
        is_close = self.whole <= self.singly + max(_POINTS, _SHARE * self.singly)
        return is_close and self.strays <= _STRAYS_A_MINUTE * self.minutes_without_speech


def measure(recognizer: Recognizer, recording: Mix) -> Result:
    def is_stray(word: Word) -> bool:
        return not any(x.start < word.end and word.start < x.end for x in recording.spoken)

    texts = [each.text for each in recording.spoken]
    singly = [recognizer.transcribe(recording.clip(each), RATE) for each in recording.spoken]
    transcript = recognizer.recognize(recording.samples, RATE)
    speech_seconds = sum(each.end - each.start for each in recording.spoken)
    return Result(
        whole=wer([" ".join(texts)], [transcript.text]),
        singly=wer(texts, singly),
        strays=sum(map(is_stray, transcript.words)),
        minutes_without_speech=(transcript.duration - speech_seconds) / 60,
    )


def main() -> None:
    names = [condition.name for condition in CONDITIONS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a folder with a few minutes of LibriSpeech")
    parser.add_argument("--model", default="facebook/wav2vec2-base-960h")
    parser.add_argument("--set", choices=("dev", "test"), default="dev")
    parser.add_argument("--utterances", type=int, default=32, help="the most to use (32)")
    parser.add_argument("--conditions", nargs="+", choices=names, default=names)
    parser.add_argument("--seed", type=int, help="of the mix (0 for dev, and 1 for test)")
    arguments = parser.parse_args()
    halves = read_halves(arguments.corpus)
    seed = list(halves).index(arguments.set) if arguments.seed is None else arguments.seed
    utterances = halves.pop(arguments.set)[: arguments.utterances]
    (babblers,) = halves.values()
    recognizer = Recognizer(arguments.model)
    print(f"{len(utterances)} utterances, {sum(len(x.text.split()) for x in utterances)} words")
    print("condition     WER whole  one by one  stray words  goals")
    for condition in CONDITIONS:
        if condition.name in arguments.conditions:
            result = measure(recognizer, mix(utterances, condition, babblers, seed))
            print(
                f"{condition.name:12} {result.whole:8.2f} % {result.singly:9.2f} % "
                f"{result.strays:2} in {result.minutes_without_speech:.1f} min  "
                f"{'met' if result.meets_goals else 'MISSED'}",
                flush=True,
            )


if __name__ == "__main__":
    main()
