"""`asr transcribe MODEL -`: the words of standard input, as they are spoken."""

import json
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterable, Iterator

import numpy as np

from asr_core.audio import Undecodable, live
from asr_core.errors import Refused, require
from asr_core.inference import Partial, Recognizer, Transcript
from asr_core.inference.transcript import as_json

_NAME = "stdin"
_PAUSE_SECONDS, _MOST_WORDS = 2.0, 50  # either ends a line of text
_DIM, _PLAIN, _ERASE, _SAVE, _RESTORE = "\033[2m", "\033[0m", "\033[J", "\0337", "\0338"
Heard = Iterable[tuple[Partial, float]]  # each with the seconds of audio so far


def transcribe_input(recognizer: Recognizer, kind: str, raw_rate: int | None) -> None:
    """A model that cannot stream waits for the end, and takes it all as one recording."""
    require(raw_rate is None or raw_rate > 0, "--raw-rate", raw_rate, "above 0")
    if sys.stdin.isatty():
        raise Refused("Standard input is a terminal. Pipe audio into it.")
    if recognizer.can_stream:
        outputs = _formatted(_heard(recognizer, raw_rate), kind)
    else:
        outputs = iter([_whole(recognizer, raw_rate).format(kind, _NAME)])
    for text in filter(None, outputs):
        print(text, end="", flush=True)


def _whole(recognizer: Recognizer, raw_rate: int | None) -> Transcript:
    if raw_rate:
        raw = sys.stdin.buffer.read()
        return recognizer.recognize(np.frombuffer(raw, "<i2", len(raw) // 2), raw_rate)
    with tempfile.NamedTemporaryFile(prefix=f"{_NAME}-") as copy:
        shutil.copyfileobj(sys.stdin.buffer, copy)
        copy.flush()
        return recognizer.recognize(copy.name)


def _heard(recognizer: Recognizer, raw_rate: int | None) -> Heard:
    """Ctrl-C ends the audio, so that the last words are not lost. A second one ends the program."""
    is_stopped, stream = False, None

    def stop(*_: object) -> None:
        nonlocal is_stopped
        is_stopped = True
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    before = signal.signal(signal.SIGINT, stop)
    try:
        with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as pipe:
            for samples, rate in live.pieces(pipe, raw_rate):
                stream = stream or recognizer.stream(rate)
                yield stream.feed(samples.T), stream.seconds
                if is_stopped:
                    break
    except Undecodable as error:
        raise Refused(
            f"Cannot read standard input: {error}. Samples without a header need --raw-rate."
        ) from error
    finally:
        signal.signal(signal.SIGINT, before)
    if stream is None:
        raise Refused("Standard input has no audio that can be read as it comes. Name the file.")
    yield stream.finish(), stream.seconds


def _formatted(heard: Heard, kind: str) -> Iterator[str]:
    if kind == "text":
        yield from _lines(heard, shows_pending=sys.stdout.isatty())
    elif kind == "json":
        yield from _changes(heard)
    elif kind == "ctm":
        yield from (Transcript(x.settled, seconds).format(kind, _NAME) for x, seconds in heard)
    else:  # a subtitle's end depends on the next one
        words, duration = [], 0.0
        for partial, seconds in heard:
            words += partial.settled
            duration = seconds
        yield Transcript(words, duration).format(kind)


def _lines(heard: Heard, *, shows_pending: bool) -> Iterator[str]:
    """Each word as it is settled. A terminal also gets the pending ones, dimmed, for a while."""
    count, last_end, has_written = 0, 0.0, False
    for partial, seconds in heard:
        text = ""
        for word in partial.settled:
            text += f"{' ' if word.spaced else ''}{word.text}" if count else f"{_NAME}\t{word.text}"
            count, last_end, has_written = count + 1, word.end, True
        is_pause = not partial.pending and seconds - last_end > _PAUSE_SECONDS
        if count and (is_pause or count >= _MOST_WORDS):
            text, count = text + "\n", 0
        if shows_pending:
            guess = partial._replace(settled=[]).text
            text = f"{_ERASE}{text}{_SAVE}{_DIM} {guess}{_PLAIN}{_RESTORE}"
        yield text
    yield "\n" if count else "" if has_written else f"{_NAME}\t\n"


def _changes(heard: Heard) -> Iterator[str]:
    """A line whenever words are settled, or the guess at the others changes."""
    shown = ""
    for partial, seconds in heard:
        guess = partial._replace(settled=[]).text
        if partial.settled or guess != shown:
            words = {key: as_json(each) for key, each in partial._asdict().items()}
            yield json.dumps({"seconds": round(seconds, 3), **words}, ensure_ascii=False) + "\n"
        shown = guess
