"""Vectorized n-gram counting over segments that are stored as flat arrays of token ids."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

# A lone surrogate: it is not whitespace, and cannot occur in text that was decoded from bytes.
_LINE_SEPARATOR = "\ud800"


@dataclass(frozen=True)
class Tokens:
    """A ragged array of token ids. Its length is the number of segments.

    Args:
        ids: The concatenated ids of all segments, of shape [token_count].
        lengths: The number of tokens in each segment, of shape [segment_count].
    """

    ids: np.ndarray
    lengths: np.ndarray

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def offsets(self) -> np.ndarray:
        """The boundaries, of shape [segment_count + 1]: segment i is `ids[offsets[i] : offsets[i + 1]]`."""
        return np.concatenate(([0], np.cumsum(self.lengths)))

    def __getitem__(self, indices: slice | np.ndarray) -> "Tokens":
        """Select segments by a contiguous slice or an array of indices."""
        lengths = self.lengths[indices]
        if isinstance(indices, slice):
            start, stop, _ = indices.indices(len(self))
            return Tokens(self.ids[self.offsets[start] : self.offsets[stop]], lengths)
        shifts = self.offsets[indices] - (np.cumsum(lengths) - lengths)
        return Tokens(self.ids[np.repeat(shifts, lengths) + np.arange(lengths.sum())], lengths)


def concatenate_tokens(batches: Iterable[Tokens]) -> Tokens:
    """Concatenate the segments of all `batches`."""
    ids, lengths = zip(*((batch.ids, batch.lengths) for batch in batches), strict=True)
    return Tokens(np.concatenate(ids), np.concatenate(lengths))


def encode_characters(lines: Sequence[str]) -> Tokens:
    """Encode `lines` as code points, omitting whitespace."""
    unspaced_lines = ["".join(line.split()) for line in lines]
    data = "".join(unspaced_lines).encode("utf-32-le", "surrogatepass")
    return Tokens(np.frombuffer(data, "<i4"), np.fromiter(map(len, unspaced_lines), np.int64, len(lines)))


class Vocabulary:
    """A mapping from words to ids, which grows as new words are encoded."""

    def __init__(self) -> None:
        self._ids: dict[str, int] = defaultdict(itertools.count().__next__, {_LINE_SEPARATOR: -1})

    def __len__(self) -> int:
        return len(self._ids) - 1

    def list_words(self) -> list[str]:
        """Return the words, indexed by id."""
        return list(self._ids)[1:]

    def encode(self, lines: Iterable[str]) -> Tokens:
        """Split `lines` at whitespace and return their word ids."""
        # One split of the joined lines is faster than one per line.
        words = f" {_LINE_SEPARATOR} ".join([*lines, ""]).split()
        ids = np.fromiter(map(self._ids.__getitem__, words), np.int32, len(words))
        is_separator = ids < 0
        return Tokens(ids[~is_separator], np.diff(np.flatnonzero(is_separator), prepend=-1) - 1)


@dataclass(frozen=True)
class NgramTable:
    """The n-gram counts of aligned texts, with one column per distinct (segment, n-gram) pair.

    Args:
        counts: The occurrences in each text, of shape [text_count, column_count].
        segment_indices: Each column's segment, of shape [column_count].
        last_token_ids: The last token of each column's n-gram, of shape [column_count].
        segment_count: The number of segments in each text.
    """

    counts: np.ndarray
    segment_indices: np.ndarray
    last_token_ids: np.ndarray
    segment_count: int

    def sum_by_segment(self, values: np.ndarray) -> np.ndarray:
        """Sum integer `values` of shape [column_count] to shape [segment_count]."""
        return np.bincount(self.segment_indices, values, self.segment_count).astype(np.int32)


def iter_ngram_tables(
    texts: Sequence[Tokens], max_order: int, pooling_indices: np.ndarray | None = None
) -> Iterator[NgramTable]:
    """Yield the n-gram tables of orders 1 to `max_order`. No n-gram crosses a segment boundary.

    Args:
        texts: Texts with equal numbers of segments.
        max_order: The highest n-gram order.
        pooling_indices: The segment to which each segment's n-grams are assigned, of shape [segment_count].
            By default, the segment itself.
    """
    segment_count = len(texts[0])
    segment_indices = np.arange(segment_count)
    tokens = concatenate_tokens(texts)
    radix = int(tokens.ids.max(initial=0)) + 1
    # For each n-gram: its start, its text, its segment's end, and the column of its (n - 1)-gram prefix.
    starts = np.arange(len(tokens.ids))
    text_indices = np.repeat(np.arange(len(texts)), [len(text.ids) for text in texts])
    ends = np.repeat(tokens.offsets[1:], tokens.lengths)
    columns = np.repeat(
        np.tile(segment_indices if pooling_indices is None else pooling_indices, len(texts)), tokens.lengths
    )
    for order in range(1, max_order + 1):
        if order > 1:
            is_in_segment = starts + order <= ends
            starts, text_indices = starts[is_in_segment], text_indices[is_in_segment]
            ends, columns = ends[is_in_segment], columns[is_in_segment]
        keys, columns = np.unique(columns * radix + tokens.ids[starts + order - 1], return_inverse=True)
        prefix_columns, last_token_ids = np.divmod(keys, radix)
        segment_indices = segment_indices[prefix_columns]
        counts = np.bincount(text_indices * len(keys) + columns, minlength=len(texts) * len(keys))
        yield NgramTable(
            counts.reshape(len(texts), len(keys)), segment_indices, last_token_ids, segment_count
        )


def build_ngram_table(
    texts: Sequence[Tokens], order: int, pooling_indices: np.ndarray | None = None
) -> NgramTable:
    """Return the n-gram table of one `order`. The other parameters are those of `iter_ngram_tables`."""
    *_, table = iter_ngram_tables(texts, order, pooling_indices)
    return table


def count_ngrams(tokens: Tokens, order: int) -> np.ndarray:
    """Return the number of n-grams of `order` in each segment of `tokens`, of shape [segment_count]."""
    return np.maximum(tokens.lengths - order + 1, 0)


def compute_ngram_keys(tokens: Tokens, order: int) -> np.ndarray:
    """Map each n-gram to an integer that is equal only for equal n-grams.

    Args:
        tokens: The text.
        order: The n-gram order.

    Returns:
        The key of the n-gram that starts at each token, of shape [token_count]. It is -1 if the n-gram
        would cross a segment boundary.
    """
    radix = int(tokens.ids.max(initial=0)) + 1
    keys = tokens.ids.astype(np.int64)
    for offset in range(1, order):
        if (int(keys.max(initial=0)) + 1) * radix > np.iinfo(np.int64).max:
            keys = np.unique(keys, return_inverse=True)[1]
        keys *= radix
        keys[:-offset] += tokens.ids[offset:]
    for offset in range(1, order):
        keys[tokens.offsets[1:][tokens.lengths >= offset] - offset] = -1
    return keys
