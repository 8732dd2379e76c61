"""`asr transcribe`: the words of audio files, as text, JSON, subtitles, CTM or pseudo-labels."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tqdm import tqdm

from asr_core.cli.label_table import HEADER, LabelTable
from asr_core.cli.outputs import OutputFolder, output_names
from asr_core.cli.recognition import load_recognizer, progress_bar, share_cpu
from asr_core.corpora.folder import list_recordings
from asr_core.errors import Refused
from asr_core.inference import Recognizer, Transcript
from asr_core.inference.transcript import ctm_name
from asr_core.models.loading import find_model
from asr_core.storage import disk, files


class _Failures:
    """The files that could not be transcribed, each of which is reported as it fails."""

    def __init__(self) -> None:
        self.count = 0

    def add(self, name: object, problem: object) -> None:
        tqdm.write(f"{name}: {problem}", file=sys.stderr)
        self.count += 1

    @contextmanager
    def catch(self, name: object) -> Iterator[None]:
        """Count an error in the block against `name`, unless its cause is a full disk."""
        try:
            yield
        except (Refused, OSError) as error:
            if disk.as_failure(error):
                raise
            self.add(name, error)


@share_cpu()
def transcribe_files(
    model: Path,
    audio: list[Path],
    *,
    times: bool,
    formats: list[str] | None,
    output: Path | None,
    raw_rate: int | None,
    min_confidence: float | None,
    **options: Any,
) -> None:
    """Print or write transcripts. A file that cannot be read does not stop the others.

    Args:
        model: The model, in any form that `Recognizer` takes.
        audio: Files and folders, or `-` alone for standard input.
        times: Whether to print a line for each window, with its start and end.
        formats: Any of "text", "json", "srt", "vtt", "ctm" and "csv", or None for text.
        output: A folder to write to, in which a rerun skips what is done, or None to print.
        raw_rate: The sampling rate in Hz, if standard input has bare 16-bit samples.
        min_confidence: The confidence that a row of "csv" needs, or None for any.
        **options: Arguments of `Recognizer`.
    """
    formats = list(dict.fromkeys(formats or ["text"]))
    failures = _Failures()
    if times and (output or formats != ["text"]):
        raise Refused("--times prints text. For the times of words, use --format json alone.")
    if min_confidence is not None and "csv" not in formats:
        raise Refused("--min-confidence chooses the rows of a table. Add --format csv.")
    table = LabelTable(min_confidence or 0.0)
    if Path("-") in audio:
        if "csv" in formats:
            raise Refused("A table cannot point to standard input. Save the audio as a file.")
        if len(audio) > 1 or len(formats) > 1 or output or times:
            raise Refused("Standard input (-) goes alone, in one format, without -o and --times.")
        # This import loads FFmpeg, which a WAV file does not need.
        from asr_core.cli.live import transcribe_input

        transcribe_input(load_recognizer(model, options), formats[0], raw_rate)
        return
    if raw_rate is not None:
        raise Refused("--raw-rate is for standard input. Give - in place of the files.")
    found = []
    for given in audio:
        found += _find_recordings(given, failures)
    paths = [path for path, _ in found]
    total = len(found) + failures.count
    if output:
        source = find_model(model)
        outputs = OutputFolder(output, source.digest, options | {"min_confidence": min_confidence})
        missing = _find_missing_outputs(found, formats, outputs, failures)
        if missing:
            recognizer = load_recognizer(Path(source.name), options)
            _write_transcripts(recognizer, missing, outputs, table, failures)
        print(outputs.summarize())
    elif len(formats) > 1 or (len(paths) > 1 and formats[0] in ("srt", "vtt")):
        raise Refused("That makes several files. Name a folder for them with --output.")
    elif times:
        _print_segments(load_recognizer(model, options), paths, failures)
    elif formats == ["csv"]:
        _print_table(load_recognizer(model, options), paths, table, failures)
    else:
        _print_transcripts(load_recognizer(model, options), paths, formats[0], failures)
    if "csv" in formats:
        print(table.summarize(), file=sys.stderr)
    if failures.count:
        raise Refused(f"{failures.count} of the {total} files could not be transcribed.")


def _find_recordings(given: Path, failures: _Failures) -> list[tuple[Path, Path]]:
    """Return the recordings at `given`, each with its path within that."""
    if not os.path.isdir(given):
        return [(given, Path(given.name))]
    paths = list(list_recordings(given, lambda error: failures.add(error.filename, error.strerror)))
    if not paths:
        failures.add(given, "it holds no file with the suffix of a recording. Name the files.")
    return [(path, path.relative_to(given)) for path in paths]


def _make_ids(paths: list[Path]) -> list[str]:
    """Return the bare names, which `asr score` can match, or the paths if those names collide."""
    stems = ["_".join(path.stem.split()) for path in paths]
    return stems if len(set(stems)) == len(stems) else list(map(str, paths))


def _to_valid_unicode(name: str) -> str:
    """Replace the bytes of a file's name that are not UTF-8."""
    return os.fsencode(name).decode(errors="replace")


def _print_segments(recognizer: Recognizer, paths: list[Path], failures: _Failures) -> None:
    for name, path in zip(_make_ids(paths), paths, strict=True):
        with failures.catch(name):
            for start, end, text in recognizer.segments(path):
                print(f"{name}\t{start:.2f}\t{end:.2f}\t{text}", flush=True)


def _print_transcripts(
    recognizer: Recognizer, paths: list[Path], format: str, failures: _Failures
) -> None:
    names = dict(zip(paths, _make_ids(paths), strict=True))
    if format == "ctm":  # sclite needs its input sorted.
        paths = sorted(paths, key=lambda path: ctm_name(names[path]))
    for path, result in _recognize_with_progress(recognizer, paths):
        if isinstance(result, Refused):
            failures.add(names[path], result)
            continue
        name = names[path] if format == "text" else _to_valid_unicode(names[path])
        tqdm.write(result.format(format, name), sys.stdout, end="")
        sys.stdout.flush()


def _print_table(
    recognizer: Recognizer, paths: list[Path], table: LabelTable, failures: _Failures
) -> None:
    print(HEADER, end="")
    for path, result in _recognize_with_progress(recognizer, paths):
        rows = ""
        with failures.catch(path):
            if isinstance(result, Refused):
                raise result
            rows = table.format_rows(result, path)
        tqdm.write(rows, sys.stdout, end="")
        sys.stdout.flush()


def _find_missing_outputs(
    found: list[tuple[Path, Path]], formats: list[str], outputs: OutputFolder, failures: _Failures
) -> dict[Path, dict[str, str]]:
    """Return the names of the files that each recording still needs, with their formats."""
    unique = {os.path.realpath(path): (path, inner) for path, inner in found}
    missing = {}
    for path, stem in output_names(dict(unique.values())).items():
        with failures.catch(path):
            needed = {}
            for format in formats:
                name = f"{stem}.{'txt' if format == 'text' else format}"
                if outputs.needs(name, path):
                    needed[name] = format
            if needed:
                missing[path] = needed
    return missing


def _write_transcripts(
    recognizer: Recognizer,
    missing: dict[Path, dict[str, str]],
    outputs: OutputFolder,
    table: LabelTable,
    failures: _Failures,
) -> None:
    for path, result in _recognize_with_progress(recognizer, list(missing)):
        with failures.catch(path):
            if isinstance(result, Refused):
                raise result
            recording_id = _to_valid_unicode(_make_ids([path])[0])
            for name, format in missing[path].items():
                if format == "csv":
                    text = HEADER + table.format_rows(result, path)
                else:
                    text = result.format(format, recording_id)
                outputs.write(name, text, path)


def _recognize_with_progress(
    recognizer: Recognizer, paths: list[Path]
) -> Iterator[tuple[Path, Transcript | Refused]]:
    """Yield each path with its result. The bar takes sizes for durations, which are unknown."""
    stamps = [files.size_and_mtime(path) for path in paths]
    sizes = [1 + stamp[0] if stamp else 1 for stamp in stamps]
    current = 0

    def feed_paths() -> Iterator[Path]:
        nonlocal current
        for current, path in enumerate(paths):
            bar.set_postfix_str(f"file {current + 1} of {len(paths)}", refresh=False)
            yield path

    def advance(share: float) -> None:
        bar.update(int(share * sizes[current]))

    with progress_bar(sum(sizes)) as bar:
        results = recognizer.recognize_all(feed_paths(), progress=advance)
        yield from zip(paths, results, strict=True)
