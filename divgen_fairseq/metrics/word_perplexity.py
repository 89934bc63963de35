"""The dictionary of ConvAI2's word perplexity, which is comparable across subword vocabularies.

A word's probability is that of its first subword, renormalized over the first subwords of the dictionary,
times the word's relative frequency among the dictionary's words with that first subword.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable

_SMOOTHING_COUNT = 5
_PUNCTUATION = re.compile("[.,;:!?]")


def split_words(line: str) -> list[str]:
    """Split `line` as ParlAI's `split` tokenizer does: at whitespace and around six punctuation marks."""
    return _PUNCTUATION.sub(r" \g<0> ", line).split()


class WordDictionary:
    """The words of a corpus, with their smoothed frequencies.

    Args:
        lines: The corpus.
        encode_words: Maps a list of words to each word's subword ids.

    Attributes:
        first_subword_ids: The sorted ids of the subwords that start a word.
        conditional_log_probs: Each word's log-probability given its first subword.
    """

    def __init__(self, lines: Iterable[str], encode_words: Callable[[list[str]], list[list[int]]]) -> None:
        counts = Counter(word for line in lines for word in split_words(line))
        first_ids = {
            word: ids[0] for word, ids in zip(counts, encode_words(list(counts)), strict=True) if ids
        }
        totals: Counter[int] = Counter()
        for word, first_id in first_ids.items():
            totals[first_id] += counts[word] + _SMOOTHING_COUNT
        self.first_subword_ids = sorted(totals)
        self.conditional_log_probs = {
            word: math.log((counts[word] + _SMOOTHING_COUNT) / totals[first_id])
            for word, first_id in first_ids.items()
        }
