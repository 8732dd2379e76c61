"""`asr transcribe`: the text of audio files."""

import sys
from pathlib import Path
from typing import Any

from asr_core.errors import Refused
from asr_core.inference import Recognizer


def transcribe_files(model: Path, audio: list[Path], *, times: bool, **options: Any) -> None:
    """Print `name<tab>words` for each file. One that cannot be read does not stop the others."""
    recognizer = Recognizer(model, **{k: v for k, v in options.items() if v is not None})
    # Bare names are ids that `asr score` can match, but they must tell the files apart.
    stems = ["_".join(path.stem.split()) for path in audio]
    names = stems if len(set(stems)) == len(stems) else list(map(str, audio))
    failures = 0
    for name, path in zip(names, audio, strict=True):
        try:
            if times:
                for start, end, text in recognizer.segments(path):
                    print(f"{name}\t{start:.2f}\t{end:.2f}\t{text}", flush=True)
            else:
                print(f"{name}\t{recognizer.transcribe(path)}", flush=True)
        except Refused as refusal:
            print(f"{name}: {refusal}", file=sys.stderr)
            failures += 1
    if failures:
        raise Refused(f"{failures} of the {len(audio)} files could not be transcribed.")
