"""The table of pseudo-labels that `asr transcribe --format csv` writes."""

from pathlib import Path

from asr_core.errors import Refused, require
from asr_core.inference import Transcript
from asr_core.inference.pseudo_labels import PseudoLabel, make_pseudo_labels
from asr_core.inference.table import as_csv

_COLUMNS = ("path", *PseudoLabel._fields)
HEADER = as_csv(_COLUMNS, [])


class LabelTable:
    """The rows of segments with at least `min_confidence`, and a count of those left out."""

    def __init__(self, min_confidence: float) -> None:
        require(0 <= min_confidence <= 1, "--min-confidence", min_confidence, "from 0 to 1")
        self._min_confidence = min_confidence
        self._num_rows = 0
        self._seconds = 0.0
        self._num_doubtful = 0
        self._num_without_words = 0

    def format_rows(self, transcript: Transcript, audio: Path) -> str:
        """Return the rows, without the header, for the `transcript` of the file `audio`."""
        path = str(audio.expanduser().absolute())
        if not Path(path).is_file():
            raise Refused("it is a pipe, which a table cannot point to. Save it as a file.")
        if path != path.encode(errors="replace").decode().strip():
            raise Refused("its path is not UTF-8, or ends in a space. Rename it for the table.")
        labels = make_pseudo_labels(transcript)
        sure = [label for label in labels if label.confidence >= self._min_confidence]
        self._num_rows += len(sure)
        self._seconds += sum(label.end - label.start for label in sure)
        self._num_doubtful += len(labels) - len(sure)
        if not labels:
            self._num_without_words += 1
        rows = [label._asdict() | {"path": path} for label in sure]
        return as_csv(_COLUMNS, rows).removeprefix(HEADER)

    def summarize(self) -> str:
        """Return sentences that count the rows so far, and what has got none."""
        text = f"Wrote {self._num_rows} model-labelled segments, {self._seconds / 3600:.2f} h."
        if self._num_doubtful:
            limit = self._min_confidence
            text += f" Left out: {self._num_doubtful} with a confidence below {limit:g}."
        if self._num_without_words:
            text += f" Recordings without words: {self._num_without_words}."
        return text
