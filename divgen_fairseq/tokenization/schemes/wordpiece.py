"""BERT's WordPiece scheme, in which every token but the first of a word starts with "##": `play ##ers`."""

import re
from collections.abc import Sequence

from divgen_fairseq.tokenization.schemes.base import ATTACHED_PUNCTUATION, SubwordScheme, sample_lines

_CONTINUATION = re.compile(r" ##(?=[^\s#])")
# Markdown headings, and digits masked as in Gigaword. WordPiece splits off all ASCII punctuation.
_NOT_WORDPIECE = re.compile(r"(?:^| )##(?: |$|\S*[!-/:-@\[-`{-~])|[^\s#]##")


class WordPieceScheme(SubwordScheme):
    """Detected in text only: in a word-level vocabulary, "##" may be masked digits."""

    name = "wordpiece"

    def matches_text(self, lines: Sequence[str]) -> bool:
        sample = sample_lines(lines)
        marked_count = _count_marked_lines(sample)
        # Require half of a short file's lines, or 1% of a long file's and at least 5.
        min_marked_count = min(len(sample) / 2, max(5, len(sample) / 100))
        return marked_count > 0 and marked_count >= min_marked_count and self.is_compatible(lines)

    def is_compatible(self, lines: Sequence[str]) -> bool:
        sample = sample_lines(lines)
        marked_count = _count_marked_lines(sample)
        if not marked_count:
            return not any("##" in line for line in sample)
        conflict_count = sum(
            bool(_NOT_WORDPIECE.search(line) or ATTACHED_PUNCTUATION.search(line)) for line in sample
        )
        return conflict_count <= 0.05 * marked_count

    def merge_line(self, line: str) -> str:
        return _CONTINUATION.sub("", " " + line).strip()

    def can_start_word(self, token: str) -> bool:
        return not _CONTINUATION.match(" " + token)


def _count_marked_lines(lines: Sequence[str]) -> int:
    return sum(" ##" in line and bool(_CONTINUATION.search(line)) for line in lines)
