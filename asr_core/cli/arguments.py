"""The commands of `asr` and their arguments. The reference of commands is made from this."""

import argparse
from argparse import ArgumentParser
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from asr_core import __version__


class Command(NamedTuple):
    """A command of `asr`.

    Attributes:
        function: What runs it, as `module:name` within `asr_core.cli`. It is given the arguments by
            name, and may return an exit status.
        summary: One line for the help.
        add_arguments: Adds the command's arguments to its parser.
    """

    function: str
    summary: str
    add_arguments: Callable[[ArgumentParser], None]


def build_parser() -> ArgumentParser:
    """Return the parser of `asr`, which puts the chosen command's function under `function`."""
    parser = ArgumentParser(prog="asr", description="Speech-recognition recipes.")
    parser.add_argument("--version", action="version", version=f"asr-core {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, command in COMMANDS.items():
        subparser = commands.add_parser(name, help=command.summary, description=command.summary)
        subparser.set_defaults(function=f"asr_core.cli.{command.function}")
        command.add_arguments(subparser)
    return parser


def _add_demo(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--dir",
        dest="folder",
        type=Path,
        default=Path("demo"),
        help="where to write the corpus and the run (default: ./demo)",
    )
    add("overrides", nargs="*", help="settings for the run, such as train.max_steps=100")


def _add_new(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("name", metavar="recipe", help="the recipe to copy: an4, custom or librispeech")
    add("folder", type=Path, help="a new or empty folder")


def _add_doctor(parser: ArgumentParser) -> None:
    parser.add_argument(
        "folder",
        type=Path,
        nargs="?",
        default=Path(),
        help="a folder on the disk whose free space to show (default: the working directory)",
    )


def _add_drill(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("script", metavar="TRAIN_PY", type=Path, help="the recipe's training script")
    add("overrides", nargs=argparse.REMAINDER, help="the settings of the run that you plan")


def _add_inspect(parser: ArgumentParser) -> None:
    parser.add_argument(
        "path",
        type=Path,
        help="an exp_dir, one checkpoint's folder, or a fairseq file. Damage gives exit status 2",
    )


def _add_report(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", metavar="exp_dir", type=Path, nargs="+", help="runs, or folders of runs")
    add(
        "-o",
        "--picture",
        type=Path,
        help="the PNG, SVG, PDF or PostScript file for the curves. Only a picture that asr report "
        "has made is replaced (default: report.png, or report-2.png if that name is taken)",
    )


def _add_model(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model",
        type=Path,
        help="an exp_dir, a checkpoint, an average, a plain export, a transformers folder, "
        "a fairseq file, icefall's Zipformer, or a name on the Hugging Face hub, which may be "
        "NAME@REVISION",
    )
    add(
        "--checkpoint",
        choices=("last", "best"),
        help="for an exp_dir: its newest checkpoint, or its best by train.best_by (default: last)",
    )
    add(
        "--weights",
        choices=("ema", "raw"),
        help="the moving average of train.ema_decay, or the trained weights themselves "
        "(default: ema, if the run has one)",
    )
    add(
        "--trust-code",
        action="store_true",
        help="run the model.py that the checkpoint holds, although it is not asr-core's own",
    )


def _add_export(parser: ArgumentParser) -> None:
    _add_model(parser)
    add = parser.add_argument
    add("folder", type=Path, help="a new or empty folder, which is written whole or not at all")
    add(
        "--format",
        choices=("plain", "transformers", "onnx", "faster-whisper"),
        help="for asr-core, for transformers, for sherpa-onnx and ONNX Runtime, or for "
        "faster-whisper (default: transformers for a pretrained model, else plain)",
    )
    add("--int8", action="store_true", help="with onnx: write a quantised model too")
    add("--language", help="the language to export, for a model of MMS's that has several")
    add(
        "--chunk-ms",
        type=int,
        help="with onnx: export a streaming transducer, for chunks of so many milliseconds",
    )


def _add_average(parser: ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        type=Path,
        nargs="+",
        help="an exp_dir, or several checkpoints of one run; or icefall's folder of epochs, or the "
        "two epochs at the ends of the stretch to average",
    )
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--last", type=int, metavar="N", help="take the newest N checkpoints")
    choice.add_argument("--best", type=int, metavar="N", help="take the N best by train.best_by")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        help="a new or empty folder, or one with an unedited average of the same run, of which "
        "only that average's files are replaced (default: a folder in EXP_DIR/averages)",
    )


def _add_column_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--audio-column", help="the manifest's column of audio paths, if its name is unusual")
    add("--text-column", help="the manifest's column of transcripts, if its name is unusual")


def _add_score(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "reference",
        metavar="REF",
        type=Path,
        help="the true transcripts: a manifest; lines of an id and its words; trn, stm or ctm; "
        "or any output of asr transcribe",
    )
    add(
        "systems",
        metavar="HYP",
        type=Path,
        nargs="+",
        help="the hypotheses, in any of those formats. Two are compared with each other",
    )
    add(
        "--speakers",
        type=Path,
        help="a file with an id and its speaker on each line (default: the reference's own "
        "speakers, or an utt2spk beside it, or the start of each id, up to a - or _)",
    )
    add(
        "--case",
        choices=("keep", "upper", "lower"),
        default="keep",
        help="the case to put both sides in (default: keep)",
    )
    add(
        "--punctuation",
        choices=("keep", "remove"),
        default="keep",
        help="remove punctuation by the rules of text.punctuation, which keep it's and 3.5 whole "
        "(default: keep)",
    )
    add(
        "--language",
        help="a BCP 47 tag, such as tr, for the rules of case and punctuation. A manifest's own "
        "language wins",
    )
    add(
        "--markers",
        choices=("keep", "remove"),
        help="whether a marker such as [noise] is a word. An <unk> in a hypothesis is always an "
        "error (default: remove if REF is a manifest, as in training, else keep)",
    )
    add(
        "--normalizer",
        choices=("whisper", "whisper-basic"),
        help="Whisper's text normaliser for English, or that for other languages, in place of "
        "--case and --punctuation. It needs the extra normalizer",
    )
    add(
        "--optional-words",
        action="store_true",
        help="count a (word) as correct if the other side lacks it, as sclite -D does",
    )
    _add_column_options(parser)
    add(
        "--rate",
        choices=("wer", "cer", "mer"),
        help="score by words, by characters without spaces, or by the mixed error rate "
        "(default: the one that suits the script of REF)",
    )
    add(
        "--json",
        dest="as_json",
        action="store_true",
        help="print the figures as JSON. Its key rate names the error rate that the interval, the "
        "speakers, the confusions and a comparison are by",
    )


def _add_recognizer_options(parser: ArgumentParser) -> None:
    _add_model(parser)
    add = parser.add_argument
    add("--device", help="auto, cpu or cuda (default: auto)")
    add(
        "--window-seconds",
        type=float,
        help="the longest stretch that the model is given at once. Longer audio is cut, in its "
        "pauses where possible (default: 20, and 30 for Whisper)",
    )
    add(
        "--language",
        help="the language that is spoken, such as ru or Russian, for Whisper, MMS and the rules "
        "of case. With auto Whisper detects it (default: the model's text.language, or else auto)",
    )


def _add_align(parser: ArgumentParser) -> None:
    _add_recognizer_options(parser)
    add = parser.add_argument
    add("audio", type=Path, help="an audio or video file, of any length")
    add("text", type=Path, help="what is said: a sentence or so on each line, or SRT, VTT or ASS")
    add(
        "--format",
        type=str.lower,
        choices=("json", "csv", "textgrid"),
        default="json",
        help="every line as JSON; a table of the lines that are fit to train on; or a TextGrid "
        "for Praat (default: json)",
    )
    add(
        "--min-confidence",
        type=float,
        help="the lowest confidence of a line that goes into the table (default: 0.4)",
    )
    add(
        "--keep",
        choices=("unspelt", "long"),
        action="append",
        help="also put lines with numbers or unknown letters, or those of over 40 s, into the "
        "table. It may be repeated",
    )


def _add_audit(parser: ArgumentParser) -> None:
    _add_recognizer_options(parser)
    add = parser.add_argument
    add("manifest", type=Path, help="in any format that data.train reads, if it has audio")
    add(
        "--format",
        choices=("table", "json"),
        default="table",
        help="JSON has a list utterances, each with id, misfit, text, heard, worst and problem "
        "(default: table)",
    )
    add("--top", type=int, metavar="N", help="show only the N worst utterances")
    add(
        "--cleaned",
        type=Path,
        metavar="CSV",
        help="write a new table of the utterances that fit, with their ids, texts as written and "
        "other columns. Audio from an archive or a command is saved beside it as FLAC",
    )
    add(
        "--max-misfit",
        type=float,
        help="with --cleaned: the largest misfit that an utterance may have (default: 0.1)",
    )
    add("--audio-dir", help="the first folder in which relative audio paths are looked for")
    _add_column_options(parser)
    add("--allow-commands", action="store_true", help="run the commands in a wav.scp or a cut")


def _add_transcribe(parser: ArgumentParser) -> None:
    _add_recognizer_options(parser)
    add = parser.add_argument
    add("audio", type=Path, nargs="+", help="audio or video files, or folders; - is standard input")
    add(
        "--format",
        dest="formats",
        choices=("text", "json", "srt", "vtt", "ctm", "csv"),
        action="append",
        help="plain text, JSON with word times, subtitles, sclite's ctm, or a table of "
        "pseudo-labels that data.train reads. With -o it may be repeated (default: text)",
    )
    add(
        "--min-confidence",
        type=float,
        help="with csv: leave out the segments of a lower confidence, from 0 to 1 (default: 0)",
    )
    add(
        "-o",
        "--output",
        type=Path,
        metavar="DIR",
        help="write a file for each recording there. The same command again skips those done",
    )
    add("--times", action="store_true", help="print a line for each window, with its start and end")
    add(
        "--hotwords",
        metavar="FILE",
        help="phrases to favour: on lines, or between commas, semicolons, tabs or bars; or a table "
        "with the columns phrase and score. Double quotes keep a phrase together",
    )
    add(
        "--hotword-weight",
        type=float,
        help="the bonus in log probability for each letter of a hotword (default: 0.5)",
    )
    add(
        "--method",
        help="the search, as decode.method (default: greedy; with --lm, --lexicon or --hotwords, "
        "prefix_beam, a transducer's modified_beam, or Whisper's beam)",
    )
    add(
        "--chunk-ms",
        type=int,
        help="decode a streaming model in chunks of so many milliseconds (default: offline; for "
        "standard input, the model's smallest chunk)",
    )
    add(
        "--raw-rate",
        type=int,
        metavar="HZ",
        help="standard input is bare 16-bit little-endian samples of one channel, at this rate",
    )
    add("--lm", help="an n-gram language model in ARPA format, for shallow fusion")
    add("--lexicon", help="a file of the allowed words, or lm for those of the language model")
    add(
        "--beam",
        type=int,
        help="the hypotheses kept at each frame, up to 1000 (default: 20, and 5 for Whisper)",
    )
    add("--lm-weight", type=float, help="the weight of the language model (default: 0.5)")
    add("--word-bonus", type=float, help="the bonus for each word (default: 0)")
    add("--attention-weight", type=float, help="the weight of attention rescoring (default: 1)")
    add("--ctc-weight", type=float, help="the weight of CTC in modified_beam (default: 0.5)")


COMMANDS = {
    "demo": Command("demo:run_demo", "train and score a model on synthetic speech", _add_demo),
    "new": Command("new:copy_recipe", "copy a recipe, to edit and run it", _add_new),
    "doctor": Command("doctor:run_doctor", "show versions, devices and free space", _add_doctor),
    "drill": Command("drill:run_drill", "try your recipe under faults, briefly", _add_drill),
    "inspect": Command(
        "inspection:inspect_path", "show a run's status, time left and checkpoints", _add_inspect
    ),
    "report": Command("report:report_runs", "compare runs in a table and a picture", _add_report),
    "export": Command("export:export_model", "save a model to deploy or hand on", _add_export),
    "average": Command("average:average_checkpoints", "average checkpoints", _add_average),
    "score": Command("score:score_files", "score one system, or compare two", _add_score),
    "transcribe": Command(
        "transcribe:transcribe_files", "turn audio into text or subtitles", _add_transcribe
    ),
    "align": Command("align:align_text", "find a text's lines in a long recording", _add_align),
    "audit": Command("audit:audit_corpus", "find the wrong transcripts of a corpus", _add_audit),
}
