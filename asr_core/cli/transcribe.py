"""`asr transcribe`: the words of audio files, as text, JSON, subtitles or CTM."""

import hashlib
import os
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

from asr_core import disk
from asr_core.cli.listening import progress_bar, recognizer_for
from asr_core.cli.outputs import Outputs, output_names, stamp
from asr_core.corpora.folder import recordings_in
from asr_core.errors import Refused
from asr_core.inference import Recognizer, Transcript
from asr_core.inference.transcript import ctm_name
from asr_core.stored.store import open_model


def transcribe_files(
    model: Path,
    audio: list[Path],
    *,
    times: bool,
    formats: list[str] | None,
    output: Path | None,
    **options: Any,
) -> None:
    """A file that cannot be read does not stop the others."""
    formats = list(dict.fromkeys(formats or ["text"]))
    found = [
        (x, x.relative_to(given.parent if x == given else given))
        for given in audio
        for x in _files(given)
    ]
    paths, failures = [path for path, _ in found], _Failures()
    if times and (output or formats != ["text"]):
        raise Refused("--times prints text. For the times of words, use --format json alone.")
    if output:
        once = {path.resolve(): (path, inner) for path, inner in found}
        _write(model, options, output_names(dict(once.values())), formats, output, failures)
    elif formats[1:] or (paths[1:] and formats[0] in ("srt", "vtt")):
        raise Refused("That makes several files. Name a folder for them with --output.")
    elif times:
        _print_segments(recognizer_for(model, options), paths, failures)
    else:
        _print(recognizer_for(model, options), paths, formats[0], failures)
    if failures.count:
        raise Refused(f"{failures.count} of the {len(paths)} files could not be transcribed.")


class _Failures:
    count = 0

    def add(self, name: str, problem: object) -> None:
        tqdm.write(f"{name}: {problem}", file=sys.stderr)
        self.count += 1


def _files(given: Path) -> list[Path]:
    paths = list(recordings_in(given)) if given.is_dir() else [given]
    if not paths:
        raise Refused(f"{given} holds no file with the suffix of a recording. Name the files.")
    return paths


def _names(paths: list[Path]) -> list[str]:
    """Bare names are ids that `asr score` can match, but they must tell the files apart."""
    stems = ["_".join(path.stem.split()) for path in paths]
    return stems if len(set(stems)) == len(stems) else list(map(str, paths))


def _unicode(name: str) -> str:
    """A file's name may hold any bytes."""
    return os.fsencode(name).decode(errors="replace")


def _print_segments(recognizer: Recognizer, paths: list[Path], failures: _Failures) -> None:
    for name, path in zip(_names(paths), paths, strict=True):
        try:
            for start, end, text in recognizer.segments(path):
                print(f"{name}\t{start:.2f}\t{end:.2f}\t{text}", flush=True)
        except Refused as refusal:
            failures.add(name, refusal)


def _print(recognizer: Recognizer, paths: list[Path], kind: str, failures: _Failures) -> None:
    named = list(zip(_names(paths), paths, strict=True))
    if kind == "ctm":  # sclite wants it sorted
        named.sort(key=lambda each: ctm_name(each[0]))
    for name, _, transcript in _recognized(recognizer, named, failures):
        tqdm.write(
            transcript.format(kind, name if kind == "text" else _unicode(name)), sys.stdout, end=""
        )
        sys.stdout.flush()


def _write(
    model: Path,
    options: dict[str, Any],
    names: dict[Path, str],
    formats: list[str],
    folder: Path,
    failures: _Failures,
) -> None:
    checkpoint = open_model(model)
    outputs = Outputs(folder, _settings(checkpoint.digest, options))
    ids, stamps = dict(zip(names, _names([*names]), strict=True)), {x: stamp(x) for x in names}
    counts, wanted = Counter[str](), dict[Path, dict[str, str]]()
    for path, name in names.items():
        own = {f"{name}.{'txt' if kind == 'text' else kind}": kind for kind in formats}
        try:
            states = {file: outputs.state(file, path) for file in own}
        except (Refused, OSError) as error:
            failures.add(ids[path], error)
            continue
        counts.update(states.values())
        if needed := {x: own[x] for x, state in states.items() if state in ("missing", "outdated")}:
            wanted[path] = needed
    if wanted:
        recognizer = recognizer_for(checkpoint.folder, options)
        for name, path, transcript in _recognized(
            recognizer, [(ids[x], x) for x in wanted], failures
        ):
            try:
                for file, kind in wanted[path].items():
                    outputs.write(file, transcript.format(kind, _unicode(name)), path, stamps[path])
                    counts["written"] += 1
            except (Refused, OSError) as error:
                if disk.as_failure(error):
                    raise
                failures.add(name, error)
    print(f"Wrote {counts['written']} files to {folder}; {counts['done']} were done before.")
    if counts["edited"]:
        print(f"Kept {counts['edited']} that were edited or are not ours. Delete one to redo it.")


def _settings(model: str, options: dict[str, Any]) -> str:
    """All that the words depend on, apart from the audio."""
    chosen = {
        k: x for k, x in options.items() if x is not None and k not in ("device", "trust_code")
    }
    for key in chosen.keys() & {"lm", "lexicon", "hotwords"}:
        chosen[key] = stamp(Path(chosen[key]).expanduser()) or chosen[key]
    return hashlib.sha256(ascii((model, sorted(chosen.items()))).encode()).hexdigest()[:16]


def _recognized(
    recognizer: Recognizer, named: list[tuple[str, Path]], failures: _Failures
) -> Iterator[tuple[str, Path, Transcript]]:
    """The bar takes the files' sizes for their lengths, since those are not known beforehand."""
    sizes = [1 + (stamp(path) or [0])[0] for _, path in named]
    begun = 0

    def paths() -> Iterator[Path]:
        nonlocal begun
        for begun, (_, path) in enumerate(named):
            bar.set_postfix_str(f"file {begun + 1} of {len(named)}", refresh=False)
            yield path

    with progress_bar(sum(sizes)) as bar:
        results = recognizer.recognize_all(
            paths(), progress=lambda x: bar.update(int(x * sizes[begun]))
        )
        for (name, path), result in zip(named, results, strict=True):
            if isinstance(result, Refused):
                failures.add(name, result)
            else:
                yield name, path, result
