"""`asr`, and `python -m asr_core.cli`. Each command imports what it needs, so help is instant."""

import argparse
import io
import pkgutil
import signal
import sys
from argparse import ArgumentParser
from pathlib import Path

from asr_core import __version__
from asr_core.errors import Ended, require_linux
from asr_core.storage import disk

_MODEL_HELP = "an exp_dir, a checkpoint, an average, a transformers folder, or a name on the hub"


def _build_parser() -> ArgumentParser:
    parser = ArgumentParser(prog="asr", description="Speech-recognition recipes.")
    parser.add_argument("--version", action="version", version=f"asr-core {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)

    def command(name: str, function: str, summary: str) -> ArgumentParser:
        """Add a command, whose `function` gets the arguments by name and may return a status."""
        subparser = commands.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(function=f"asr_core.cli.{function}")
        return subparser

    _add_demo(command("demo", "demo:run_demo", "train and score a model on synthetic speech"))
    _add_new(command("new", "new:copy_recipe", "copy a recipe, to edit and run it"))
    _add_doctor(command("doctor", "doctor:run_doctor", "show versions, devices and free space"))
    _add_drill(command("drill", "drill:run_drill", "try your recipe under faults, briefly"))
    _add_inspect(command("inspect", "inspection:inspect_path", "show a run's state"))
    _add_report(command("report", "report:report_runs", "compare runs: a table, a picture"))
    _add_export(command("export", "export:export_model", "save a model to hand on"))
    _add_average(command("average", "average:average_checkpoints", "average checkpoints"))
    _add_score(command("score", "score:score_files", "score one system, or compare two"))
    _add_transcribe(command("transcribe", "transcribe:transcribe_files", "turn audio into text"))
    _add_align(command("align", "align:align_text", "find a text's lines in a long recording"))
    _add_audit(command("audit", "audit:audit_corpus", "find the wrong transcripts of a corpus"))
    return parser


def _add_demo(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--dir", dest="folder", type=Path, default=Path("demo"), help="where to write (./demo)")
    add("overrides", nargs="*", help="settings, such as train.max_steps=100")


def _add_new(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("name", metavar="recipe", help="the recipe to copy, such as librispeech")
    add("folder", type=Path, help="a new or empty folder")


def _add_doctor(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, nargs="?", default=Path(), help="whose disk to look at (.)")


def _add_drill(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("script", metavar="TRAIN_PY", type=Path, help="the recipe's training script")
    add("overrides", nargs=argparse.REMAINDER, help="the settings of the run that you plan")


def _add_inspect(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("path", type=Path, help="an exp_dir, one checkpoint's folder, or a fairseq file")


def _add_report(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", metavar="exp_dir", type=Path, nargs="+", help="runs, or folders of runs")
    add("-o", "--picture", type=Path, help="(./report.png)")


def _add_export(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, help=_MODEL_HELP)
    add("folder", type=Path, help="a new or empty folder")
    formats = ("plain", "transformers", "onnx")
    add("--format", choices=formats, help="(transformers for wav2vec 2.0, else plain)")
    add("--int8", action="store_true", help="with onnx: a quantised model too")
    add("--chunk-ms", type=int, help="with onnx: a streaming transducer, for chunks of this size")
    _add_loading_options(parser)


def _add_loading_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--trust-code", action="store_true", help="run the model's code, if it has been edited")
    add("--weights", choices=("ema", "raw"), help="(the moving average, if there is one)")


def _add_average(parser: ArgumentParser) -> None:
    parser.add_argument("paths", type=Path, nargs="+", help="an exp_dir, or its checkpoints")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--last", type=int, metavar="N", help="take the newest N")
    choice.add_argument("--best", type=int, metavar="N", help="take the N best by train.best_by")
    parser.add_argument("-o", "--output", type=Path, help="(a folder in EXP_DIR/averages)")


def _add_score(parser: ArgumentParser) -> None:
    add = parser.add_argument
    formats = "a manifest; lines of an id and its words; trn, stm or ctm; asr transcribe's output"
    add("reference", metavar="REF", type=Path, help=formats)
    add("systems", metavar="HYP", type=Path, nargs="+", help="the same; two are compared")
    add("--speakers", type=Path, help="lines of an id and its speaker (utt2spk beside REF)")
    add("--case", choices=("keep", "upper", "lower"), default="keep", help="to put all words in")
    add("--punctuation", choices=("keep", "remove"), default="keep", help="as text.punctuation")
    add("--language", help="a BCP 47 tag, such as tr, for the rules of case and punctuation")
    add("--markers", choices=("keep", "remove"), help="(remove if REF is a manifest, else keep)")
    normalizers = ("whisper", "whisper-basic")
    add("--normalizer", choices=normalizers, help="Whisper's for English, or for other languages")
    add("--optional-words", action="store_true", help="a (word) may be left out, as in sclite -D")
    for name in ("audio-column", "text-column"):
        add(f"--{name}", help=f"as data.{name.replace('-', '_')}, if REF is a manifest")
    add("--rate", choices=("wer", "cer", "mer"), help="(the one that suits the script of REF)")
    add("--json", dest="as_json", action="store_true", help="print the figures as JSON")


def _add_recognizer_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, help=_MODEL_HELP)
    _add_loading_options(parser)
    add("--device", help="auto, cpu or cuda")
    add("--window-seconds", type=float, help="longer audio is cut, in its pauses if it can be (20)")


def _add_align(parser: ArgumentParser) -> None:
    _add_recognizer_options(parser)
    add = parser.add_argument
    add("audio", type=Path, help="an audio or video file, of any length")
    add("text", type=Path, help="what is said: a sentence or so on each line, or SRT, VTT or ASS")
    formats = ("json", "csv", "textgrid")
    add("--format", type=str.lower, choices=formats, default="json", help="csv trains (json)")
    add("--min-confidence", type=float, help="of the lines that go into the csv (0.4)")
    problems = ("unspelt", "long")
    add("--keep", choices=problems, action="append", help="rows with numbers, or of more than 40 s")


def _add_audit(parser: ArgumentParser) -> None:
    _add_recognizer_options(parser)
    add = parser.add_argument
    add("manifest", type=Path, help="in any format that data.train reads")
    add("--format", choices=("table", "json"), default="table", help="(table)")
    add("--top", type=int, metavar="N", help="show the N worst alone")
    add("--cleaned", type=Path, metavar="CSV", help="write a table of the utterances that fit")
    add(
        "--max-misfit", type=float, help="with --cleaned: the most that an utterance may have (0.1)"
    )
    for name in ("audio-dir", "audio-column", "text-column"):
        add(f"--{name}", help=f"as data.{name.replace('-', '_')}")
    add("--allow-commands", action="store_true", help="as data.allow_commands")


def _add_transcribe(parser: ArgumentParser) -> None:
    _add_recognizer_options(parser)
    add = parser.add_argument
    add("audio", type=Path, nargs="+", help="audio or video files, or folders; - is standard input")
    formats = ("text", "json", "srt", "vtt", "ctm")
    add("--format", dest="formats", choices=formats, action="append", help="may be repeated (text)")
    add("-o", "--output", type=Path, metavar="DIR", help="write files there; a rerun skips them")
    add("--times", action="store_true", help="a line for each window, with its start and end")
    add("--hotwords", metavar="FILE", help="phrases to favour, on lines or between commas")
    add("--hotword-weight", type=float, help="the bonus for each of their letters (0.5)")
    add("--method", help="as decode.method (greedy)")
    add("--chunk-ms", type=int, help="of a streaming model (offline; for -, its smallest)")
    add("--raw-rate", type=int, metavar="HZ", help="for -: bare 16-bit samples of one channel")
    add("--lm", help="an ARPA model; makes a beam search the default method")
    add("--lexicon", help="a file of the allowed words, or `lm` for those of the model")
    add("--beam", type=int, help="as decode.beam, up to 1000")
    for name in ("lm-weight", "word-bonus", "attention-weight", "ctc-weight"):
        add(f"--{name}", type=float, help=f"as decode.{name.replace('-', '_')}")


def main() -> None:
    """Run the command in `sys.argv`, and exit with its status."""
    arguments = vars(_build_parser().parse_args())
    if isinstance(sys.stdout, io.TextIOWrapper):  # Transcripts are UTF-8 in any locale.
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    try:
        require_linux()
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # End quietly under `| head`.
        function = pkgutil.resolve_name(arguments.pop("function"))
        sys.exit(function(**arguments))
    except Exception as error:
        ending = error if isinstance(error, Ended) else disk.as_failure(error)
        if ending is None:
            raise
        print(f"{ending.status.capitalize()}: {ending}", file=sys.stderr)
        sys.exit(ending.exit_code)


if __name__ == "__main__":
    main()
