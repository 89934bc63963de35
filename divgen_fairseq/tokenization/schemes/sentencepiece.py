"""sentencepiece's scheme, in which U+2581 replaces the space before a word: `▁lo op ing ▁on`."""

from collections.abc import Sequence

from divgen_fairseq.tokenization.dictionary import FILLER_PREFIX
from divgen_fairseq.tokenization.schemes.base import BYTE_TOKEN, UNSPACED_WORD_START, SubwordScheme
from divgen_fairseq.tokenization.schemes.subword_nmt import CONTINUATION_MARKER

WORD_START_MARKER = "\u2581"


class SentencePieceScheme(SubwordScheme):
    """Merges tokens as fairseq's `--post-process sentencepiece` does."""

    name = "sentencepiece"
    is_optional = False

    def matches_text(self, lines: Sequence[str]) -> bool:
        """Most lines must start a word with the marker, since ordinary text may contain a few."""
        marked_line_count = sum(
            line[0] == WORD_START_MARKER or " " + WORD_START_MARKER in line
            for line in lines
            if WORD_START_MARKER in line
        )
        return marked_line_count > 0 and 2 * marked_line_count > sum(map(bool, lines))

    def is_compatible(self, lines: Sequence[str]) -> bool:
        """Always true, since an undertrained model may never emit the marker."""
        return True

    def merge_line(self, line: str) -> str:
        return line.replace(" ", "").replace(WORD_START_MARKER, " ").strip()

    def matches_vocabulary(self, symbols: Sequence[str], special_count: int) -> bool:
        marked_count = sum(symbol.startswith(WORD_START_MARKER) for symbol in symbols)
        if not marked_count or marked_count < sum(symbol.endswith(CONTINUATION_MARKER) for symbol in symbols):
            return False
        # A word-level vocabulary may contain a few markers, so require them on 5% of the eligible symbols.
        eligible_count = sum(
            not (UNSPACED_WORD_START.match(symbol) or BYTE_TOKEN.fullmatch(symbol)) for symbol in symbols
        )
        # A character-level vocabulary has the marker only as a symbol of its own.
        return 20 * marked_count > eligible_count or all(
            len(symbol) == 1 for symbol in symbols[special_count:] if FILLER_PREFIX not in symbol
        )

    def can_start_word(self, token: str) -> bool:
        return token.startswith(WORD_START_MARKER) or bool(UNSPACED_WORD_START.match(token))

    def decode_token(self, token: str) -> str:
        return token.replace(WORD_START_MARKER, " ")
