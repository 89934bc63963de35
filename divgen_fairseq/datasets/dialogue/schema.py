"""The representation of a dialogue that all readers produce, and the normalization of its text."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import NamedTuple

# NUL and lone surrogates. JSON can escape them, as in a tweet truncated inside an emoji, but they are
# invalid in a text file.
_INVALID_CHARACTERS = re.compile("[\0\ud800-\udfff]")


class Dialogue(NamedTuple):
    """One dialogue between alternating speakers.

    Attributes:
        turns: The utterances, in order.
        response_indices: The indices of the turns that are targets. The preceding turn is the context of a
            response, and all earlier turns are its history.
        persona: Sentences that describe the responding speaker.
        distractors: The negative candidates of each response, or empty if no response has any.
        split: The split that the input file assigns to this dialogue, if any.
    """

    turns: Sequence[str]
    response_indices: Sequence[int]
    persona: Sequence[str] = ()
    distractors: Sequence[Sequence[str]] = ()
    split: str | None = None

    @classmethod
    def from_turns(cls, turns: Sequence[str]) -> "Dialogue":
        """Build a dialogue in which every turn but the first is a response.

        Args:
            turns: The utterances, in order.
        """
        return cls(turns, range(1, len(turns)))

    def iter_pairs(self) -> Iterator[tuple[str, str]]:
        """Iterate over the (context, response) pairs."""
        return ((self.turns[index - 1], self.turns[index]) for index in self.response_indices)

    def filter_responses(self, keep_mask: Sequence[bool]) -> "Dialogue":
        """Return the dialogue with a subset of its responses. All turns remain available as history.

        Args:
            keep_mask: For each response, whether to keep it.
        """
        if all(keep_mask):
            return self
        return self._replace(
            response_indices=list(compress(self.response_indices, keep_mask)),
            distractors=list(compress(self.distractors, keep_mask)),
        )


def normalize_text(text: str, lowercase: bool = False) -> str:
    """Return an utterance as models read it: in NFC, on one line, with single spaces.

    Args:
        text: The raw utterance.
        lowercase: Whether to convert it to lowercase.
    """
    if not text.isprintable():
        text = _INVALID_CHARACTERS.sub("\ufffd", text)
    return unicodedata.normalize("NFC", " ".join((text.lower() if lowercase else text).split()))
