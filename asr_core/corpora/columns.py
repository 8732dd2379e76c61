"""What the columns of a table, and the keys of a JSON object, are called.

A column's role is what it holds: the audio, the text, the start and so on.
"""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache

# Case, spaces and punctuation do not count. Where an object has several, the earlier name wins.
NAMES = {
    "audio": "audiofilepath path audio audiopath audiofile audiofilename file filename filepath "
    "wav wavfile wavpath wavfilename",
    "text": "text sentence transcript transcription words wrd",
    "id": "id uttid utteranceid",
    "speaker": "speaker speakerid spk spkid clientid",
    "language": "language lang locale",
    "start": "offset start starttime begin begintime onset tmin",
    "end": "end endtime stop stoptime tmax",
    "duration": "duration",
}
TIME_ROLES = ("start", "end", "duration")
_ROLES_AND_RANKS = {
    name: (role, rank) for role, names in NAMES.items() for rank, name in enumerate(names.split())
}
_MILLISECONDS = "ms|msecs?|millis|milliseconds?"
_SECONDS = "s|secs?|seconds?|ssmsec|hhmmss(?:ms)?"
_TIME_COLUMN = re.compile(
    r"(?:seg|segment|utt|utterance)?"
    rf"(?P<name>{'|'.join(name for role in TIME_ROLES for name in NAMES[role].split())})"
    rf"(?:(?:in)?(?:{_SECONDS}|(?P<milliseconds>{_MILLISECONDS})))?"
)
# The final s of these names makes a plural, and does not stand for seconds.
_PLURAL = re.compile(r"(?i:offset|onset|start|begin|end|stop|duration|.*time)s")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_TIME_WORDS = {"start", "begin", "beg", "onset", "offset", "end", "stop"}
_UNSUPPORTED_TIME_COLUMN = re.compile(
    rf"(?:from|to|t[01]|time|times|timestamps?)(?:{_SECONDS}|{_MILLISECONDS})?"
    r"|(?:start|begin|end|stop)(?:samples?|frames?)"
)
_NOTE_WORDS = {"original", "orig", "source", "note", "date", "year", "day"}


@lru_cache(1024)
def normalize_name(name: str) -> str:
    """Return a column's `name` in lower case, without spaces and punctuation."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def group_by_role(names: Iterable[str]) -> dict[str, list[str]]:
    """Group the `names` by the role that each could have, in the order given."""
    groups: dict[str, list[str]] = {}
    for name in names:
        role, _ = _look_up(name)
        if role:
            groups.setdefault(role, []).append(name)
    starts = {rank(name): name for name in groups.get("start", ())}
    offset = starts.get(rank("offset"))
    if offset and rank("onset") in starts:  # Beside an onset, the offset is where a sound ends.
        groups["start"].remove(offset)
        groups.setdefault("end", []).append(offset)
    return groups


def is_reserved(name: str) -> bool:
    """Return True if a reader would give a column of this `name` a role, or refuse it."""
    role, _ = _look_up(name)
    return role is not None or looks_like_a_time(name)


def rank(name: str) -> int:
    """Return the position of `name` in its role's list. The lowest wins."""
    return _look_up(name)[1]


def is_in_milliseconds(name: str) -> bool:
    """Return True if a time column's `name` gives that unit, as `start_ms` does."""
    match = _TIME_COLUMN.fullmatch(normalize_name(name))
    return bool(match and match["milliseconds"])


@lru_cache(1024)
def looks_like_a_time(name: str) -> bool:
    """Return True if `name` has no role but suggests a time in a recording, like `start_frame`."""
    role, _ = _look_up(name)
    words = {word.lower() for word in _WORD.findall(name)}
    if role or words & _NOTE_WORDS:
        return False
    return bool(words & _TIME_WORDS or _UNSUPPORTED_TIME_COLUMN.fullmatch(normalize_name(name)))


@lru_cache(1024)
def _look_up(name: str) -> tuple[str | None, int]:
    """Return the name's role and its rank."""
    time = None if _PLURAL.fullmatch(name) else _TIME_COLUMN.fullmatch(normalize_name(name))
    return _ROLES_AND_RANKS.get(time["name"] if time else normalize_name(name), (None, 0))
