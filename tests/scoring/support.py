"""Running `asr score` on texts."""

import json

from tests.support import asr


def write(folder, **texts):
    """Write each text to the file that its keyword names, with a dot for the underscore."""
    paths = [folder / name.replace("_", ".") for name in texts]
    for path, text in zip(paths, texts.values(), strict=True):
        path.write_text(text, encoding="utf-8")
    return paths


def score_paths(*arguments):
    """Return the figures, with whatever has been printed before them as `warnings`."""
    warnings, brace, rest = asr("score", *arguments, "--json").partition("{\n")
    return json.loads(brace + rest) | {"warnings": warnings}


def score(folder, *options, **texts):
    return score_paths(*write(folder, **texts), *options)


def refusal(folder, *options, **texts):
    return asr("score", *write(folder, **texts), *options, expect=2)


def counts(figures):
    return [figures[key] for key in ("words", "substitutions", "deletions", "insertions")]
