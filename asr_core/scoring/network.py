"""A transcript as a word network, in which each path is one of its wordings."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from asr_core.scoring.wording import Wording

# The costs by which sclite chooses an alignment. A gap is a deletion or an insertion.
SUBSTITUTION_COST = 4
GAP_COST = 3
_OPTIONAL_GAP_COST = 2
_EMPTY_GAP_COST = 0.001


class Token(NamedTuple):
    """A unit of an error rate: a word or a character. Its text is empty for sclite's `@`."""

    text: str
    starts_a_word: bool = True
    is_optional: bool = False

    @property
    def gap_cost(self) -> float:
        """The cost of deleting or inserting this token."""
        if not self.text:
            return _EMPTY_GAP_COST
        return _OPTIONAL_GAP_COST if self.is_optional else GAP_COST


EMPTY = Token("")


class Network:
    """Tokens in the order in which they are written. Number 0 is the start, and no real token.

    Args:
        wording: The transcript, with its alternatives.
        tokenize: A function that gives the tokens of a stretch of text.

    Attributes:
        previous: For each token, those that can stand right before it.
        final: The tokens with which a wording can end.
        entry: For a token among alternatives, the last token that is written before the outermost
            of them. For any other token, its own number.
        max_choice_tokens: The largest number of tokens between one pair of braces.
        num_irregular: The number of tokens that are empty, optional or among alternatives.
    """

    def __init__(self, wording: Wording, tokenize: Callable[[str], Iterable[Token]]) -> None:
        self._tokenize = tokenize
        self.tokens = [EMPTY]
        self.previous: list[tuple[int, ...]] = [()]
        self.final: tuple[int, ...] = (0,)
        self.entry = [0]
        self.max_choice_tokens = 0
        self.num_irregular = 0
        for part in wording:
            first = len(self)
            self.final = self._add([part], self.final)
            added = range(first, len(self))
            if isinstance(part, str):
                self.entry += added
                self.num_irregular += sum(self.tokens[n].gap_cost != GAP_COST for n in added)
            else:
                self.entry += [first - 1] * len(added)
                self.num_irregular += len(added)
                self.max_choice_tokens = max(self.max_choice_tokens, len(added))

    def __len__(self) -> int:
        return len(self.tokens)

    def first_path(self) -> list[int]:
        """Return the tokens of the wording that always takes the first alternative."""
        path = []
        number = self.final[0]
        while number:
            path.append(number)
            number = self.previous[number][0]
        return path[::-1]

    def _add(self, wording: Wording, ends: tuple[int, ...]) -> tuple[int, ...]:
        """Add a wording that follows any of `ends`, and return the tokens that it can end with."""
        for part in wording:
            if isinstance(part, str):
                tokens = self._tokenize(part) if part else [EMPTY]
                for token in tokens:
                    self.tokens.append(token)
                    self.previous.append(ends)
                    ends = (len(self) - 1,)
            else:
                ends = tuple(end for each in part for end in self._add_alternative(each, ends))
        return ends

    def _add_alternative(self, wording: Wording, ends: tuple[int, ...]) -> tuple[int, ...]:
        new_ends = self._add(wording, ends)
        if new_ends == ends:  # It has no words, or the normaliser has left none.
            return self._add([""], ends)
        return new_ends
