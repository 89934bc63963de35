"""Detects pairs that occur in more than one split, ignoring case, whitespace and punctuation."""

import string
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from divgen_fairseq.datasets.layout import DatasetLayout
from divgen_fairseq.datasets.translation.parallel import Pair, iter_pairs


class _DeletionTable(dict[int, int | None]):
    """A lazily filled `str.translate` table that deletes whitespace and punctuation, but not emoji."""

    def __missing__(self, code_point: int) -> int | None:
        character = chr(code_point)
        is_punctuation = character in string.punctuation or unicodedata.category(character)[0] == "P"
        self[code_point] = None if is_punctuation or character.isspace() else code_point
        return self[code_point]


_DELETION_TABLE = _DeletionTable()


def make_comparison_key(text: str) -> str:
    """Return a key that is equal for texts that differ only in case, whitespace and punctuation.

    Args:
        text: A sentence or utterance.
    """
    return unicodedata.normalize("NFKC", text).casefold().translate(_DELETION_TABLE)


class OverlapIndex:
    """The set of held-out pairs that also occur in a reference split.

    Args:
        reference_pairs: The reference split. It is streamed, so memory use does not depend on its size.
        held_out_pairs: All pairs that will be looked up.
    """

    def __init__(self, reference_pairs: Iterable[Pair], held_out_pairs: Iterable[Pair]) -> None:
        targets_by_source: dict[str, set[str]] = {}
        for source, target in held_out_pairs:
            targets_by_source.setdefault(make_comparison_key(source), set()).add(make_comparison_key(target))
        self._overlapping_keys = {
            (source_key, target_key)
            for source, target in (reference_pairs if targets_by_source else ())
            if (source_key := make_comparison_key(source)) in targets_by_source
            and (target_key := make_comparison_key(target)) in targets_by_source[source_key]
        }

    def __contains__(self, pair: Pair) -> bool:
        return (make_comparison_key(pair[0]), make_comparison_key(pair[1])) in self._overlapping_keys


def count_overlaps(layout: DatasetLayout, reference_split: str, splits: Sequence[str]) -> dict[str, int]:
    """Count, for each of several splits, the non-empty pairs that also occur in a reference split.

    Args:
        layout: A dataset whose plain text files are written.
        reference_split: The split in which to search.
        splits: The splits whose pairs are counted.
    """

    def read_pairs(split: str) -> Iterator[Pair]:
        return filter(all, iter_pairs(*layout.get_text_paths(split)))

    overlap_index = OverlapIndex(read_pairs(reference_split), chain.from_iterable(map(read_pairs, splits)))
    return {split: sum(pair in overlap_index for pair in read_pairs(split)) for split in splits}
