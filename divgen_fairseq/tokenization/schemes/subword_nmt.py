"""subword-nmt's scheme, in which every token but the last of a word ends in "@@": `lo@@ op@@ ing on`."""

import itertools
import re
from collections.abc import Sequence

from divgen_fairseq.tokenization.schemes.base import SubwordScheme

CONTINUATION_MARKER = "@@"

_MARKER_AND_SPACE = CONTINUATION_MARKER + " "
_ATTACHED_MARKER = re.compile(rf"{CONTINUATION_MARKER}(?<=\S{CONTINUATION_MARKER})(?=\s|$)")
_STANDALONE_MARKER = re.compile(rf"(?<!\S){CONTINUATION_MARKER}(?!\S)")
_SAMPLE_LINE_COUNT = 1000


class SubwordNmtScheme(SubwordScheme):
    """Merges tokens as fairseq's `--post-process subword_nmt` does."""

    name = "subword_nmt"
    is_optional = False

    def matches_text(self, lines: Sequence[str]) -> bool:
        """A standalone marker, as in the hunk header of a diff, is ordinary text and counts against."""
        marked_lines = (line for line in lines if CONTINUATION_MARKER in line)
        net_marker_count = sum(
            len(_ATTACHED_MARKER.findall(line)) - len(_STANDALONE_MARKER.findall(line))
            for line in itertools.islice(marked_lines, _SAMPLE_LINE_COUNT)
        )
        return net_marker_count > 0

    def merge_line(self, line: str) -> str:
        if CONTINUATION_MARKER not in line:
            return line
        return (line.rstrip() + " ").replace(_MARKER_AND_SPACE, "").rstrip()

    def can_end_word(self, token: str) -> bool:
        return not token.endswith(CONTINUATION_MARKER)

    def decode_token(self, token: str) -> str:
        return token + " " if self.can_end_word(token) else token.removesuffix(CONTINUATION_MARKER)
