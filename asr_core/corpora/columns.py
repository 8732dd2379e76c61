"""What the columns of a table, and the keys of a JSON object, are called."""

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
TIMES = ("start", "end", "duration")
_RANKS = {
    name: (role, rank) for role, names in NAMES.items() for rank, name in enumerate(names.split())
}
_MILLISECONDS = "ms|msecs?|millis|milliseconds?"
_SECONDS = "s|secs?|seconds?|ssmsec|hhmmss(?:ms)?"
_TIME = re.compile(
    r"(?:seg|segment|utt|utterance)?"
    rf"(?P<name>{'|'.join(name for role in TIMES for name in NAMES[role].split())})"
    rf"(?:(?:in)?(?:{_SECONDS}|(?P<milliseconds>{_MILLISECONDS})))?"
)
_PLURAL = re.compile(r"(?i:offset|onset|start|begin|end|stop|duration|.*time)s")  # no unit
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_WORDS_OF_A_TIME = {"start", "begin", "beg", "onset", "offset", "end", "stop"}
_NAMES_OF_A_TIME = re.compile(
    rf"(?:from|to|t[01]|time|times|timestamps?)(?:{_SECONDS}|{_MILLISECONDS})?"
    r"|(?:start|begin|end|stop)(?:samples?|frames?)"
)
_WORDS_OF_A_NOTE = {"original", "orig", "source", "note", "date", "year", "day"}


@lru_cache(1024)
def plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def by_role(names: Iterable[str]) -> dict[str, list[str]]:
    """Return the names that could hold each role, in the order given."""
    found: dict[str, list[str]] = {}
    for name in names:
        if role := _meaning(name)[0]:
            found.setdefault(role, []).append(name)
    starts = {_meaning(name)[1]: name for name in found.get("start", ())}
    onset, offset = (_RANKS[name][1] for name in ("onset", "offset"))
    if onset in starts and offset in starts:  # beside an onset, the offset is where a sound ends
        found["start"].remove(starts[offset])
        found.setdefault("end", []).append(starts[offset])
    return found


def is_reserved(name: str) -> bool:
    """Whether a reader would give a column of this name a meaning, or refuse it."""
    return bool(_meaning(name)[0]) or looks_like_a_time(name)


def rank(name: str) -> int:
    """Return the name's place in its role's list."""
    return _meaning(name)[1]


def units_a_second(name: str) -> int | None:
    """Return 1000 for `start_ms` and the like, and None if the name gives no other unit."""
    match = _TIME.fullmatch(plain(name))
    return 1000 if match and match["milliseconds"] else None


@lru_cache(1024)
def looks_like_a_time(name: str) -> bool:
    """Whether a name without a role suggests a place in the recording, as `start_frame` does."""
    words = {word.lower() for word in _WORD.findall(name)}
    if _meaning(name)[0] or words & _WORDS_OF_A_NOTE:
        return False
    return bool(words & _WORDS_OF_A_TIME or _NAMES_OF_A_TIME.fullmatch(plain(name)))


@lru_cache(1024)
def _meaning(name: str) -> tuple[str | None, int]:
    time = None if _PLURAL.fullmatch(name) else _TIME.fullmatch(plain(name))
    return _RANKS.get(time["name"] if time else plain(name), (None, 0))
