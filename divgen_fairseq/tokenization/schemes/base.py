"""The interface of a subword scheme, and patterns that several schemes share."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

# A byte-fallback token, such as "<0x0A>".
BYTE_TOKEN = re.compile("(?:<0x[0-9A-F]{2}>)+")
UNSPACED_CHARACTER = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3000-\u9fff\uff00-\uffef]")
# Tokens that start a word without a preceding space: closing punctuation in raw text, GPT-2's contractions,
# and the scripts that are written without spaces (Thai, Lao, Myanmar, Khmer, kana and Han).
UNSPACED_WORD_START = re.compile(f"[.,!?]+$|'(?:[smtd]|re|ve|ll)$|{UNSPACED_CHARACTER.pattern}")
# Neither WordPiece nor byte-level BPE leaves punctuation attached to the end of a word.
ATTACHED_PUNCTUATION = re.compile(r"(?:^| )\S*[A-Za-z][.,;:!?]+(?= |$)")

_SAMPLE_LINE_COUNT = 2000


class SubwordScheme(ABC):
    """A convention for marking word boundaries in subword tokens, shared by scoring and decoding.

    A word starts at a token that can start a word and follows a token that can end one.

    Attributes:
        name: The scheme's name in score signatures.
        is_optional: Whether `--keep-markers` turns merging off. If so, a signature records the merge.
    """

    name: ClassVar[str]
    is_optional: ClassVar[bool] = True

    @abstractmethod
    def matches_text(self, lines: Sequence[str]) -> bool:
        """Return whether a text has enough markers to show that it uses this scheme.

        Args:
            lines: Lines of space-separated tokens.
        """

    def is_compatible(self, lines: Sequence[str]) -> bool:
        """Return whether to merge a text that does not match, when a related text does.

        Args:
            lines: Lines of space-separated tokens.
        """
        return False

    @abstractmethod
    def merge_line(self, line: str) -> str:
        """Return a line with its tokens merged into words.

        Args:
            line: Space-separated tokens.
        """

    def matches_vocabulary(self, symbols: Sequence[str], special_count: int) -> bool:
        """Return whether decoding selects this scheme for a vocabulary when the caller specifies none.

        Args:
            symbols: The vocabulary, indexed by token id.
            special_count: The number of special symbols at the start of `symbols`.
        """
        return False

    def can_start_word(self, token: str) -> bool:
        """Return whether a token can be the first of a word.

        Args:
            token: A symbol of the vocabulary.
        """
        return True

    def can_end_word(self, token: str) -> bool:
        """Return whether a token can be the last of a word.

        Args:
            token: A symbol of the vocabulary.
        """
        return True

    def decode_token(self, token: str) -> str:
        """Return a token's text without markers. A space at either end marks a word boundary.

        Args:
            token: A symbol of the vocabulary.
        """
        return self.merge_line(token)


def sample_lines(lines: Sequence[str]) -> list[str]:
    """Return up to 2,000 evenly spaced lines that are not blank, to bound the cost of detection.

    Args:
        lines: The lines of a text.
    """
    return [line for line in lines[:: len(lines) // _SAMPLE_LINE_COUNT + 1] if line.strip()]
