"""`asr transcribe`: the words of audio files, as text, JSON, subtitles or CTM."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tqdm import tqdm

from asr_core.cli.listening import progress_bar, recognizer_for, sharing_the_cpu
from asr_core.cli.outputs import Outputs, output_names
from asr_core.corpora.folder import recordings_in
from asr_core.errors import Refused
from asr_core.inference import Recognizer, Transcript
from asr_core.inference.transcript import ctm_name
from asr_core.models.loading import find_model
from asr_core.storage import disk, files


class _Failures:
    count = 0

    def add(self, name: object, problem: object) -> None:
        tqdm.write(f"{name}: {problem}", file=sys.stderr)
        self.count += 1

    @contextmanager
    def of(self, name: object) -> Iterator[None]:
        """A full disk is not one file's fault."""
        try:
            yield
        except (Refused, OSError) as error:
            if disk.as_failure(error):
                raise
            self.add(name, error)


@sharing_the_cpu()
def transcribe_files(
    model: Path,
    audio: list[Path],
    *,
    times: bool,
    formats: list[str] | None,
    output: Path | None,
    raw_rate: int | None,
    **options: Any,
) -> None:
    """A file or a folder that cannot be read does not stop the others."""
    formats, failures = list(dict.fromkeys(formats or ["text"])), _Failures()
    if times and (output or formats != ["text"]):
        raise Refused("--times prints text. For the times of words, use --format json alone.")
    if Path("-") in audio:
        if audio[1:] or formats[1:] or output or times:
            raise Refused("Standard input (-) goes alone, in one format, without -o and --times.")
        from asr_core.cli.live import transcribe_input  # it loads FFmpeg, which a WAV file spares

        transcribe_input(recognizer_for(model, options), formats[0], raw_rate)
        return
    if raw_rate is not None:
        raise Refused("--raw-rate is for standard input. Give - in place of the files.")
    found = [each for given in audio for each in _recordings(given, failures)]
    paths, total = [path for path, _ in found], len(found) + failures.count
    if output:
        source = find_model(model)
        outputs = Outputs(output, source.digest, options)
        if wanted := _wanted(found, formats, outputs, failures):
            _write(recognizer_for(Path(source.name), options), wanted, outputs, failures)
        print(outputs.summary())
    elif formats[1:] or (paths[1:] and formats[0] in ("srt", "vtt")):
        raise Refused("That makes several files. Name a folder for them with --output.")
    elif times:
        _print_segments(recognizer_for(model, options), paths, failures)
    else:
        _print(recognizer_for(model, options), paths, formats[0], failures)
    if failures.count:
        raise Refused(f"{failures.count} of the {total} files could not be transcribed.")


def _recordings(given: Path, failures: _Failures) -> list[tuple[Path, Path]]:
    """Each with its path within what has been given."""
    if not os.path.isdir(given):
        return [(given, Path(given.name))]
    paths = list(recordings_in(given, lambda error: failures.add(error.filename, error.strerror)))
    if not paths:
        failures.add(given, "it holds no file with the suffix of a recording. Name the files.")
    return [(path, path.relative_to(given)) for path in paths]


def _ids(paths: list[Path]) -> list[str]:
    """Bare names are ids that `asr score` can match, but they must tell the files apart."""
    stems = ["_".join(path.stem.split()) for path in paths]
    return stems if len(set(stems)) == len(stems) else list(map(str, paths))


def _unicode(name: str) -> str:
    """A file's name may hold any bytes."""
    return os.fsencode(name).decode(errors="replace")


def _print_segments(recognizer: Recognizer, paths: list[Path], failures: _Failures) -> None:
    for name, path in zip(_ids(paths), paths, strict=True):
        with failures.of(name):
            for start, end, text in recognizer.segments(path):
                print(f"{name}\t{start:.2f}\t{end:.2f}\t{text}", flush=True)


def _print(recognizer: Recognizer, paths: list[Path], kind: str, failures: _Failures) -> None:
    names = dict(zip(paths, _ids(paths), strict=True))
    if kind == "ctm":  # sclite wants it sorted
        paths = sorted(paths, key=lambda path: ctm_name(names[path]))
    for path, result in _recognized(recognizer, paths):
        if isinstance(result, Refused):
            failures.add(names[path], result)
            continue
        name = names[path] if kind == "text" else _unicode(names[path])
        tqdm.write(result.format(kind, name), sys.stdout, end="")
        sys.stdout.flush()


def _wanted(
    found: list[tuple[Path, Path]], formats: list[str], outputs: Outputs, failures: _Failures
) -> dict[Path, dict[str, str]]:
    """The files that each recording still needs, with their formats."""
    once, wanted = {os.path.realpath(path): (path, inner) for path, inner in found}, {}
    for path, name in output_names(dict(once.values())).items():
        own = {f"{name}.{'txt' if kind == 'text' else kind}": kind for kind in formats}
        with failures.of(path):
            if needed := {file: kind for file, kind in own.items() if outputs.needs(file, path)}:
                wanted[path] = needed
    return wanted


def _write(
    recognizer: Recognizer,
    wanted: dict[Path, dict[str, str]],
    outputs: Outputs,
    failures: _Failures,
) -> None:
    for path, result in _recognized(recognizer, list(wanted)):
        with failures.of(path):
            if isinstance(result, Refused):
                raise result
            for file, kind in wanted[path].items():
                outputs.write(file, result.format(kind, _unicode(*_ids([path]))), path)


def _recognized(
    recognizer: Recognizer, paths: list[Path]
) -> Iterator[tuple[Path, Transcript | Refused]]:
    """The bar takes the files' sizes for their lengths, since those are not known beforehand."""
    sizes, begun = [1 + (files.stamp(path) or [0])[0] for path in paths], 0

    def in_turn() -> Iterator[Path]:
        nonlocal begun
        for begun, path in enumerate(paths):
            bar.set_postfix_str(f"file {begun + 1} of {len(paths)}", refresh=False)
            yield path

    def advance(share: float) -> None:
        bar.update(int(share * sizes[begun]))

    with progress_bar(sum(sizes)) as bar:
        yield from zip(paths, recognizer.recognize_all(in_turn(), progress=advance), strict=True)
