"""GPT-2's byte-level BPE scheme, with one character per byte and U+0120 for a space: `The Ġcaf Ã©`."""

import re
from collections.abc import Sequence

from divgen_fairseq.tokenization.schemes.base import (
    ATTACHED_PUNCTUATION,
    UNSPACED_WORD_START,
    SubwordScheme,
    sample_lines,
)

# GPT-2 writes printable Latin-1 bytes as themselves, and the others, in order, as U+0100 and following.
_PRINTABLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_ESCAPED_BYTES = [byte for byte in range(0x100) if byte not in _PRINTABLE_BYTES]
_BYTE_TABLE = {ord(" "): None, **dict(enumerate(_ESCAPED_BYTES, 0x100))}
_SPACE_MARKER = "\u0120"
# Control bytes, which Maltese letters would decode to, and a space marker inside a word.
_NOT_BYTE_LEVEL = re.compile("[^ -\u0143]|[\u0100-\u0108\u010b\u010c\u010e-\u011f\u0121]|[!-~]\u0120")


class ByteLevelScheme(SubwordScheme):
    """Detected in text only. Merging removes spaces, so a text without markers is never compatible."""

    name = "byte-level"

    def matches_text(self, lines: Sequence[str]) -> bool:
        sample = sample_lines(lines)
        text = " ".join(sample)
        if text.isascii():
            return False
        # Scripts without spaces have no space marker, but consist of multi-byte sequences.
        non_ascii_count = len(text) - len(text.encode("ascii", "ignore"))
        is_multi_byte = 2 * non_ascii_count > len(text) - text.count(" ")
        if not is_multi_byte and 4 * text.count(" " + _SPACE_MARKER) <= text.count(" ") - len(sample) + 1:
            return False
        conflict_count = sum(
            bool(_NOT_BYTE_LEVEL.search(line) or ATTACHED_PUNCTUATION.search(line)) for line in sample
        )
        if conflict_count > 0.05 * len(sample):
            return False
        # A model can emit part of a character, but other text in these letters is rarely valid UTF-8 at all.
        return self.merge_line(text).count("\ufffd") <= 0.05 * non_ascii_count

    def merge_line(self, line: str) -> str:
        return " ".join(self.decode_token(line).split())

    def can_start_word(self, token: str) -> bool:
        return token.startswith(_SPACE_MARKER) or bool(UNSPACED_WORD_START.match(self.decode_token(token)))

    def decode_token(self, token: str) -> str:
        return convert_to_bytes(token).decode(errors="replace")


def convert_to_bytes(tokens: str) -> bytes:
    """Return the bytes that byte-level tokens represent.

    Args:
        tokens: One token, or several separated by spaces.
    """
    return tokens.translate(_BYTE_TABLE).encode("latin-1", "replace")
