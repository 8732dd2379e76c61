"""What a transcript holds besides speech: markers such as [noise] and (laughs), and HTML."""

import html
from collections.abc import Container, Iterable, Iterator

import regex

from asr_core.text.scripts import UNSPACED, split_mixed

_FORMATTING = regex.compile(
    r"</?(?:[biu]|em|strong|su[bp]|font|span)(?:\s+[\w-]+=[^<>]*)?>", regex.IGNORECASE
)
_BREAK = regex.compile(r"</?(?:br|p|div)(?:\s+[\w-]+=[^<>]*)?\s*/?>", regex.IGNORECASE)
_ENTITY = regex.compile(r"&(?:[a-zA-Z][a-zA-Z0-9]+|#\d{1,7}|#[xX][0-9a-fA-F]{1,6});")
_SOUNDS = regex.compile(
    r"\b(?:applause|beeps?|(?:breath|chuckl|cough|laugh|sigh|sneez|sniff)(?:e?s?|ing|ter)"
    r"|crosstalk|inaudible|indistinct|music|noise|pause|silence|throat|unintelligible)\b"
)
_OPENING = regex.compile(r"[*\[<({\uff08\uff3b\u3010]")
_CANDIDATE = regex.compile(
    rf"""(?V1x)
    \[ (?: [^\[\]] | \[ [^\[\]]* \] )*+ \]
    | [\uff3b\u3010] [^\uff3b\uff3d\u3010\u3011]* [\uff3d\u3011]
    # Neither a comparison, as in "a < 5 or b > 6", nor a <<quotation>>.
    | (?<!<) < (?: [^\s<>=] [^<>]* (?<!\s) | \s+ \p{{L}}+ \s+ ) >
    | \{{ [^\s{{}}/]+ \}}
    | (?<![\w*]) \* (?i: {_SOUNDS.pattern} ) \* (?![\w*])
    # Neither an ending, as in "file(s)", nor ((uncertain speech)).
    | (?<! [\w(--{UNSPACED}] ) [(\uff08] \s* (?P<tag> [^()\uff08\uff09]{{1,60}}? ) \s* [)\uff09]
      (?! [\w--{UNSPACED}] )
    """
)
_STRAY_BRACKET = regex.compile(r"[\[\]<>](?<=[\[\]]|(?<!<)<(?=\p{L})|\p{L}>(?!>))")
_TAG = regex.compile(r"(?=.*\p{L})[\w\s'\u2019-]+")
_ENDS_A_SENTENCE = regex.compile(r"(?r)(?:\A|[\p{Sentence_Terminal}\u2026\]>)])[^\w,;]*\Z")
_CONTINUES_A_SENTENCE = regex.compile(r"\s*[\p{Ll}\p{Terminal_Punctuation}]")
_END_OF_TEXT = regex.compile(r"\s*\Z")
_CLOSING = regex.compile(r"\s*\p{Terminal_Punctuation}+(?!\S)")
_MAX_WORDS_ALONE = 4
_MAX_WORDS_IN_A_SENTENCE = 3
_CONTEXT_CHARACTERS = 200  # So much of the text before a tag is looked at.


def strip_html(text: str) -> str:
    """Drop the formatting tags from `text`, and write `&amp;` and the like as characters."""
    if "&" in text:
        text = _ENTITY.sub(lambda entity: html.unescape(entity[0]), text)
    if "<" in text:
        text = _BREAK.sub(" ", _FORMATTING.sub("", text))
    return text


def split(text: str, recurring: Container[str] = ()) -> list[str]:
    """Cut `text` into speech and markers, which alternate. The first and last part are speech.

    `recurring` holds the corpus's `find_recurring_tags`.
    """
    parts = []
    position = 0
    for match in _find_candidates(text):
        if match["tag"] is None or _is_marker(match, recurring):
            parts += [text[position : match.start()], match[0]]
            position = match.end()
    return [*parts, text[position:]]


def join_speech(speech: list[str]) -> str:
    """Join the `speech` that stood around markers, without a space before a comma or full stop."""
    text = speech[0]
    for part in speech[1:]:
        text = text.rstrip() + part.lstrip() if _CLOSING.match(part) else f"{text} {part}"
    return text


def remove(text: str, recurring: Container[str] = (), *, keep: Container[str] = ()) -> str:
    """Return a text without its markers. Runs of spaces are left as they are.

    Args:
        text: A transcript.
        recurring: The corpus's `find_recurring_tags`.
        keep: The markers that count as speech, with their brackets.
    """
    parts = split(text, recurring)
    return join_speech([part for n, part in enumerate(parts) if n % 2 == 0 or part in keep])


def find_asides(speech: str) -> list[str]:
    """Return what stands in parentheses in `speech`, a text whose markers have been removed."""
    return [match[0] for match in _find_candidates(speech)]


def find_stray_brackets(speech: str) -> list[str]:
    """Return the unmatched brackets in `speech`, a text whose markers have been removed."""
    return _STRAY_BRACKET.findall(speech)


def find_recurring_tags(texts: Iterable[str]) -> set[str]:
    """Find the short tags in parentheses that different `texts` share.

    A sentence that several speakers have read counts once.
    """
    first_seen_in: dict[str, int] = {}
    found = set()
    for text in texts:
        for match in _find_candidates(text):
            if match["tag"] and _is_short(match):
                tag = _fold(match["tag"])
                if first_seen_in.setdefault(tag, hash(text)) != hash(text):
                    found.add(tag)
    return found


def _find_candidates(text: str) -> Iterator[regex.Match[str]]:
    return _CANDIDATE.finditer(text) if _OPENING.search(text) else iter(())


def _is_marker(match: regex.Match[str], recurring: Container[str]) -> bool:
    """Return whether what stands in parentheses is a tag, and not speech."""
    tag = _fold(match["tag"])
    if not _TAG.fullmatch(tag):
        return False
    text = match.string
    words = len(split_mixed(tag))
    opens_a_sentence = _ENDS_A_SENTENCE.search(_text_before(match)) is not None
    if opens_a_sentence and not _CONTINUES_A_SENTENCE.match(text, match.end()):
        return words <= _MAX_WORDS_ALONE
    if not _is_short(match):
        return False
    if words == 1 and (opens_a_sentence or _END_OF_TEXT.match(text, match.end())):
        return True
    return (words <= 2 and bool(_SOUNDS.search(tag))) or tag in recurring


def _is_short(match: regex.Match[str]) -> bool:
    """Return whether it could be a tag within a sentence. Numbers and acronyms are read out."""
    tag = match["tag"]
    if len(split_mixed(tag)) > _MAX_WORDS_IN_A_SENTENCE or any(map(str.isdigit, tag)):
        return False
    before = _text_before(match).split()[-2 * len(tag) :]
    initials = iter(word[0].upper() for word in before)
    is_acronym = tag.isupper() and all(letter in initials for letter in tag)
    return not is_acronym


def _text_before(match: regex.Match[str]) -> str:
    return match.string[max(0, match.start() - _CONTEXT_CHARACTERS) : match.start()]


def _fold(tag: str) -> str:
    return " ".join(tag.casefold().split())
