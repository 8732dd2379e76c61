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
# A line of text ends at such a pause, or with so many words.
_PAUSE_SECONDS = 2.0
_MAX_LINE_WORDS = 50
# These are ANSI escape sequences.
_DIM = "\033[2m"
_PLAIN = "\033[0m"
_ERASE = "\033[J"
_SAVE_CURSOR = "\0337"
_RESTORE_CURSOR = "\0338"
_Partials = Iterable[tuple[Partial, float]]  # each with the seconds of audio so far


def transcribe_input(recognizer: Recognizer, format: str, raw_rate: int | None) -> None:
    """Print the words of standard input as they are settled.

    Args:
        recognizer: The model. One that cannot stream waits for the end of the input.
        format: One of the formats of `asr transcribe`.
        raw_rate: The sampling rate in Hz of bare 16-bit samples, or None if the audio has a header.
    """
    require(raw_rate is None or raw_rate > 0, "--raw-rate", raw_rate, "above 0")
    if sys.stdin.isatty():
        raise Refused("Standard input is a terminal. Pipe audio into it.")
    if recognizer.can_stream:
        for text in _format_partials(_recognize_stream(recognizer, raw_rate), format):
            print(text, end="", flush=True)
    else:
        print(_recognize_offline(recognizer, raw_rate).format(format, _NAME), end="", flush=True)


def _recognize_offline(recognizer: Recognizer, raw_rate: int | None) -> Transcript:
    if raw_rate:
        raw = sys.stdin.buffer.read()
        return recognizer.recognize(np.frombuffer(raw, "<i2", len(raw) // 2), raw_rate)
    with tempfile.NamedTemporaryFile(prefix=f"{_NAME}-") as copy:
        shutil.copyfileobj(sys.stdin.buffer, copy)
        copy.flush()
        return recognizer.recognize(copy.name)


def _recognize_stream(recognizer: Recognizer, raw_rate: int | None) -> _Partials:
    """Yield the result so far after each piece of standard input.

    Ctrl-C ends the audio, so that the last words are not lost. A second one ends the program.
    """
    is_stopped = False
    stream = None

    def stop(*_: object) -> None:
        nonlocal is_stopped
        is_stopped = True
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    previous = signal.signal(signal.SIGINT, stop)
    try:
        with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as pipe:
            for samples, rate in live.decode_pipe(pipe, raw_rate):
                stream = stream or recognizer.stream(rate)
                yield stream.feed(samples.T), stream.seconds
                if is_stopped:
                    break
    except Undecodable as error:
        raise Refused(
            f"Cannot read standard input: {error}. Samples without a header need --raw-rate."
        ) from error
    finally:
        signal.signal(signal.SIGINT, previous)
    if stream is None:
        raise Refused("Standard input has no audio that can be read as it comes. Name the file.")
    yield stream.finish(), stream.seconds


def _format_partials(partials: _Partials, format: str) -> Iterator[str]:
    if format == "text":
        yield from _format_text(partials, shows_pending=sys.stdout.isatty())
    elif format == "json":
        yield from _format_json(partials)
    elif format == "ctm":
        for partial, seconds in partials:
            yield Transcript(partial.settled, seconds).format(format, _NAME)
    else:  # Subtitles come at the end, since each one's end depends on the next.
        words = []
        duration = 0.0
        for partial, seconds in partials:
            words += partial.settled
            duration = seconds
        yield Transcript(words, duration).format(format)


def _format_text(partials: _Partials, *, shows_pending: bool) -> Iterator[str]:
    """Yield each word as it is settled. With `shows_pending` the guess follows, dimmed."""
    num_line_words = 0
    last_end = 0.0
    has_written = False
    for partial, seconds in partials:
        text = ""
        for word in partial.settled:
            if num_line_words == 0:
                text += f"{_NAME}\t"
            elif word.spaced:
                text += " "
            text += word.text
            num_line_words += 1
            last_end = word.end
            has_written = True
        is_pause = not partial.pending and seconds - last_end > _PAUSE_SECONDS
        if num_line_words and (is_pause or num_line_words >= _MAX_LINE_WORDS):
            text += "\n"
            num_line_words = 0
        if shows_pending:
            pending_text = partial._replace(settled=[]).text
            text = f"{_ERASE}{text}{_SAVE_CURSOR}{_DIM} {pending_text}{_PLAIN}{_RESTORE_CURSOR}"
        yield text
    if num_line_words:
        yield "\n"
    elif not has_written:
        yield f"{_NAME}\t\n"


def _format_json(partials: _Partials) -> Iterator[str]:
    """Yield a line whenever words are settled, or the guess at the others changes."""
    last_pending_text = ""
    for partial, seconds in partials:
        pending_text = partial._replace(settled=[]).text
        if partial.settled or pending_text != last_pending_text:
            words = {key: as_json(each) for key, each in partial._asdict().items()}
            yield json.dumps({"seconds": round(seconds, 3), **words}, ensure_ascii=False) + "\n"
        last_pending_text = pending_text
