"""The most repetitive span of a line, in any script, in time linear in the line's length.

A character n-gram that last occurred d characters earlier scores 1 / d, so each extra copy of a word or
phrase adds about 1 whatever its length. Any other n-gram has a small negative score. The span is the
subarray with the maximum sum. Case is ignored, and each run of punctuation and spaces counts as one space.
"""

import itertools
import re
import sys
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

NGRAM_ORDER = 6
# The order for Han, kana and Hangul, in which one character is a syllable.
WIDE_NGRAM_ORDER = 3
NOVEL_NGRAM_PENALTY = 0.02
# Shorter distances score as this one, since people write "sooooo" and "hahaha".
MIN_DISTANCE = 4
# An n-gram whose last occurrence is farther back counts as novel.
MAX_DISTANCE = 2000
# A repeat without letters must be longer than this, to exclude horizontal rules, ellipses and numbers.
MAX_RULE_LENGTH = 80

_SYMBOL_RUN = re.compile(rf"[\W\d_]{{{MAX_RULE_LENGTH + 1},}}")
_PERIODIC_RUN = re.compile(r"(\S.{0,9}?)\1{7,}+")
# A row with more cells is more likely to be a loop.
_TABLE_ROW = re.compile(r"\s*(?:\|[^|]*+){2,30}\|\s*")
_MOSES_ESCAPE = re.compile(r"&(?:apos|quot|amp|lt|gt|#\d+);")
_UNCLASSIFIED, _SEPARATOR, _DIGIT, _LETTER, _WIDE_LETTER = range(5)
_CLASS_BITS = 3
# Maps a code point to its lowercase code point and its class, in the low bits. Filled on demand.
_character_codes = np.zeros(sys.maxunicode + 1, np.uint32)
# The code that separates the lines of a batch. No character has it.
_LINE_BREAK = _UNCLASSIFIED
# Scores are summed as integers, so that a line's score does not depend on its batch.
_SCORE_SCALE = 10**6
_LINE_BREAK_SCORE = -(2**46)
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_INDEX_BITS = 16


class Span(NamedTuple):
    """The characters `line[start:end]`, and their approximate number of extra copies."""

    score: float
    start: int
    end: int


def find_spans(lines: Sequence[str], min_score: float) -> dict[int, Span]:
    """Find the most repetitive span of each line.

    Args:
        lines: A batch of fewer than 2 ** 16 lines.
        min_score: The lowest score to report, greater than 0.

    Returns:
        The spans that reach `min_score`, by line index.
    """
    spans = {}
    for index, span in _find_line_spans(lines, min_score).items():
        line = lines[index]
        if not _TABLE_ROW.fullmatch(line):
            spans[index] = _extend_to_words(span, line)
        elif cell_span := _find_cell_span(line, min_score):
            spans[index] = _extend_to_words(cell_span, line)
    return spans


def _find_cell_span(row: str, min_score: float) -> Span | None:
    """Score each cell of a Markdown table row separately, since equal cells are not a loop."""
    cells = row.split("|")
    offsets = [0, *itertools.accumulate(len(cell) + 1 for cell in cells)]
    spans = (
        Span(score, offsets[index] + start, offsets[index] + end)
        for index, (score, start, end) in _find_line_spans(cells, min_score).items()
    )
    return max(spans, default=None)


def _extend_to_words(span: Span, line: str) -> Span:
    """Move both ends of `span` outward to word boundaries, in the scripts that have letter case."""

    def is_inside_word(index: int) -> bool:
        return 0 < index < len(line) and all(
            character.islower() or character.isupper() for character in line[index - 1 : index + 1]
        )

    score, start, end = span
    while is_inside_word(start):
        start -= 1
    while is_inside_word(end):
        end += 1
    return Span(score, start, end)


def _find_line_spans(lines: Sequence[str], min_score: float) -> dict[int, Span]:
    spans = _find_ngram_spans(lines, min_score) if lines else {}
    for index, line in enumerate(lines):
        if len(line) > MAX_RULE_LENGTH and (span := _find_symbol_span(line)) and span.score >= min_score:
            spans[index] = max(span, spans.get(index, span))
    return spans


def _find_ngram_spans(lines: Sequence[str], min_score: float) -> dict[int, Span]:
    # Each line is preceded by a line break and padded with a space on both sides.
    text = _MOSES_ESCAPE.sub(lambda match: " " * len(match[0]), "\n " + " \n ".join(lines) + " ")
    padded_lengths = np.fromiter(map(len, lines), np.int64, len(lines)) + 3
    text_starts = np.cumsum(padded_lengths) - padded_lengths
    codes = _encode_text(text)
    codes[text_starts] = _LINE_BREAK
    is_separator = codes == _SEPARATOR
    text_indices = np.flatnonzero(np.concatenate(([True], ~(is_separator[1:] & is_separator[:-1]))))
    codes = codes[text_indices]
    line_starts = np.flatnonzero(codes == _LINE_BREAK)
    line_ends = np.append(line_starts[1:], len(codes))

    distances = _compute_distances(codes)
    scores = np.where(
        distances > 0,
        _SCORE_SCALE // np.maximum(distances, MIN_DISTANCE),
        np.int64(-NOVEL_NGRAM_PENALTY * _SCORE_SCALE),
    )
    scores[line_starts] = _LINE_BREAK_SCORE
    # Kadane's algorithm: the maximum sum of a subarray that ends at each index.
    sums = np.cumsum(scores, out=scores)
    sums -= np.minimum.accumulate(sums)
    line_scores = np.maximum.reduceat(sums, line_starts) / _SCORE_SCALE

    spans = {}
    for index in np.flatnonzero(line_scores >= min_score).tolist():
        line_start = line_starts[index]
        last = line_start + sums[line_start : line_ends[index]].argmax()
        first = last + 1 - sums[last : line_start - 1 if index else None : -1].argmin()
        # Extend the span back over the first n-gram, and over the original of which it is a copy.
        span_distances = distances[first : last + 1]
        period = np.sort(span_distances)[-1 - np.count_nonzero(span_distances) // 2]
        order = WIDE_NGRAM_ORDER if _get_classes(codes[first]) == _WIDE_LETTER else NGRAM_ORDER
        first = max(first - order + 1 - period, line_start + 1)
        first, last = first + (codes[first] == _SEPARATOR), last - (codes[last] == _SEPARATOR)
        start, end = (text_indices[[first, last]] - text_starts[index] - 2).tolist()
        spans[index] = Span(float(line_scores[index]), start, end + 1)
    return spans


def _encode_text(text: str) -> np.ndarray:
    code_points = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")
    codes = _character_codes.take(code_points)
    if codes.all():
        return codes
    for code_point in np.unique(code_points[codes == _UNCLASSIFIED]).tolist():
        _character_codes[code_point] = _encode_character(chr(code_point))
    return _character_codes.take(code_points)


def _encode_character(character: str) -> int:
    category = unicodedata.category(character)[0]
    # Marks are the vowels of Indic and Thai scripts, but variation selectors belong to emoji.
    if category not in "LMN" or "\ufe00" <= character <= "\ufe0f":
        return _SEPARATOR
    letter_class = _WIDE_LETTER if unicodedata.east_asian_width(character) == "W" else _LETTER
    return ord(character.lower()[0]) << _CLASS_BITS | (_DIGIT if category == "N" else letter_class)


def _get_classes(codes: np.ndarray) -> np.ndarray:
    return codes & (2**_CLASS_BITS - 1)


def _compute_distances(codes: np.ndarray) -> np.ndarray:
    """Return the distance from the n-gram that ends at each index to its last occurrence, or 0 if novel."""
    context_length = MAX_DISTANCE + NGRAM_ORDER
    block_length = 2**_INDEX_BITS - context_length
    distances = np.empty(len(codes), np.int32)
    for start in range(0, len(codes), block_length):
        context_start, end = max(start - context_length, 0), start + block_length
        distances[start:end] = _compute_block_distances(codes[context_start:end])[start - context_start :]
    return distances


def _compute_block_distances(codes: np.ndarray) -> np.ndarray:
    classes = _get_classes(codes)
    is_letter = classes >= _LETTER
    has_letter = is_letter.copy()
    # The line's index seeds the hash, so n-grams match only within a line.
    hashes = (np.cumsum(codes == _LINE_BREAK, dtype=np.uint64) * _HASH_MULTIPLIER + codes) * _HASH_MULTIPLIER
    for offset in range(1, NGRAM_ORDER):
        if offset == WIDE_NGRAM_ORDER:
            wide_hashes = hashes.copy()
        hashes[offset:] += codes[:-offset]
        hashes *= _HASH_MULTIPLIER
        has_letter[offset:] |= is_letter[:-offset]
    np.copyto(hashes, wide_hashes, where=classes == _WIDE_LETTER)
    # With the index in the low bits, sorting puts each n-gram right after its previous occurrence.
    keys = hashes >> _INDEX_BITS << _INDEX_BITS | np.arange(len(codes), dtype=np.uint64)
    keys.sort()
    differences = np.diff(keys)
    match_indices = np.flatnonzero(differences <= MAX_DISTANCE)
    distances = np.zeros(len(codes), np.int32)
    distances[keys[match_indices + 1] & (2**_INDEX_BITS - 1)] = differences[match_indices]
    return distances * has_letter


def _find_symbol_span(line: str) -> Span | None:
    """Find the exact repeat of punctuation, symbols or digits that has the highest score."""
    spans = (
        Span(len(match[0]) / max(len(match[1]), MIN_DISTANCE) - 1, *match.span())
        for run in _SYMBOL_RUN.finditer(line)
        for match in _PERIODIC_RUN.finditer(line, *run.span())
        if len(match[0]) > MAX_RULE_LENGTH
    )
    return max(spans, default=None)
