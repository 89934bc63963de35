"""DIST (Li et al. 2016) and expectation-adjusted DIST, EAD (Liu et al. 2022)."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from divgen_fairseq.metrics.corpus import Corpus
from divgen_fairseq.metrics.ngrams import Tokens, compute_ngram_keys, count_ngrams
from divgen_fairseq.metrics.registry import NGRAM_ORDERS, Metric, register_metric
from divgen_fairseq.metrics.statistics import ScoreFunction, compute_percentage


@dataclass(frozen=True)
class DistinctNgramStatistics:
    """The `SegmentStatistics` of a score over distinct n-grams, whose count is not additive over segments.

    Args:
        words: The hypotheses.
        order: The order of the distinct n-grams.
        score_function: Maps the number of distinct n-grams and the denominator to the score.
        denominator_order: The order of the n-grams whose total is the denominator.
    """

    words: Tokens
    order: int
    score_function: ScoreFunction
    denominator_order: int

    def compute_score(self) -> float:
        denominator = int(count_ngrams(self.words, self.denominator_order).sum())
        return self.score_function([self._distinct_count, denominator])

    def compute_details(self) -> dict[str, int]:
        details = {
            "distinct": self._distinct_count,
            "ngrams": int(count_ngrams(self.words, self.order).sum()),
        }
        if self.denominator_order != self.order:
            details["words"] = len(self.words.ids)
        return {**details, "lines": len(self.words)}

    def select_segments(self, indices: np.ndarray) -> "DistinctNgramStatistics":
        return replace(self, words=self.words[indices])

    def compute_jackknife_scores(self, group_ids: np.ndarray) -> np.ndarray:
        # Leaving out a group removes exactly the n-grams that occur in no other group.
        keys = compute_ngram_keys(self.words, self.order)
        sorted_indices = np.argsort(keys)[np.count_nonzero(keys < 0) :]
        key_starts = np.flatnonzero(np.diff(keys[sorted_indices], prepend=-1))
        ngram_groups = np.repeat(group_ids.astype(np.int32), self.words.lengths)[sorted_indices]
        min_groups = np.minimum.reduceat(ngram_groups, key_starts)
        max_groups = np.maximum.reduceat(ngram_groups, key_starts)
        denominators = np.bincount(group_ids, count_ngrams(self.words, self.denominator_order))
        exclusive_counts = np.bincount(min_groups[min_groups == max_groups], minlength=len(denominators))
        jackknife_totals = np.column_stack(
            [len(key_starts) - exclusive_counts, denominators.sum() - denominators]
        )
        return np.array([self.score_function(totals) for totals in jackknife_totals.tolist()])

    @cached_property
    def _distinct_count(self) -> int:
        keys = compute_ngram_keys(self.words, self.order)
        keys.sort()
        keys = keys[np.searchsorted(keys, 0) :]
        return int(np.count_nonzero(keys[1:] != keys[:-1])) + bool(len(keys))


def _compute_dist_statistics(corpus: Corpus, order: int) -> DistinctNgramStatistics:
    denominator_order = 1 if corpus.settings.dist_denominator == "words" else order
    return DistinctNgramStatistics(corpus.hypothesis.words, order, compute_percentage, denominator_order)


def _compute_ead_statistics(corpus: Corpus) -> DistinctNgramStatistics:
    vocab_size = corpus.settings.ead_vocab_size

    def compute_ead(totals: list[float]) -> float:
        distinct_count, word_count = totals
        # V * (1 - ((V - 1) / V) ** word_count) for V = vocab_size, without catastrophic cancellation.
        expected_count = -vocab_size * math.expm1(word_count * math.log1p(-1 / vocab_size))
        return distinct_count / expected_count if word_count else 0.0

    return DistinctNgramStatistics(corpus.hypothesis.words, 1, compute_ead, 1)


for order in NGRAM_ORDERS:
    register_metric(
        Metric(
            f"dist-{order}",
            partial(_compute_dist_statistics, order=order),
            signature_template="tok:{tok}|per:{settings.dist_denominator}",
            is_default=order <= 2,
            decimals=2,
            sort_key=20,
        )
    )
register_metric(
    Metric(
        "ead",
        _compute_ead_statistics,
        signature_template="tok:{tok}|vocab:{settings.ead_vocab_size}",
        decimals=4,
        sort_key=20,
    )
)
