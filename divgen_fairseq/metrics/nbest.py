"""Diversity within each input's n-best list: DIST, and Self-BLEU (Zhu et al. 2018)."""

from collections.abc import Callable
from functools import partial

import numpy as np

from divgen_fairseq.metrics.corpus import Corpus, iter_batch_slices
from divgen_fairseq.metrics.ngrams import Tokens, build_ngram_table, compute_ngram_keys, count_ngrams
from divgen_fairseq.metrics.quality import BLEU_SIGNATURE_TEMPLATE, compute_bleu
from divgen_fairseq.metrics.registry import NGRAM_ORDERS, Metric, register_metric
from divgen_fairseq.metrics.statistics import SummedStatistics, compute_percentage

_BLEU_ORDER = 4


def _sum_over_lists(
    function: Callable[[Tokens, np.ndarray], list[np.ndarray]], corpus: Corpus, progress_label: str
) -> np.ndarray:
    """Sum per-hypothesis statistics over each n-best list.

    Args:
        function: Maps a batch of hypotheses, and the index of the first hypothesis of each one's list, to
            columns of shape [hypothesis_count].
        corpus: A corpus with n-best lists.
        progress_label: The label of the progress bar.

    Returns:
        An array of shape [segment_count, column_count].
    """
    assert corpus.nbest is not None
    batch_rows = []
    batch_start = 0
    for batch in iter_batch_slices(len(corpus), progress_label):
        list_sizes = corpus.nbest.list_sizes[batch]
        list_starts = np.cumsum(list_sizes) - list_sizes
        words = corpus.nbest.text.words[batch_start : batch_start + list_sizes.sum()]
        columns = function(words, np.repeat(list_starts, list_sizes))
        batch_rows.append(np.add.reduceat(np.column_stack(columns), list_starts))
        batch_start += len(words)
    return np.concatenate(batch_rows)


def _compute_nbest_dist_statistics(corpus: Corpus, order: int) -> SummedStatistics:
    denominator = corpus.settings.dist_denominator

    def count_distinct_ngrams(words: Tokens, list_starts: np.ndarray) -> list[np.ndarray]:
        table = build_ngram_table([words], order, list_starts)
        return [
            np.bincount(table.segment_indices, minlength=len(words)),
            count_ngrams(words, 1 if denominator == "words" else order),
            np.ones(len(words), np.int64),
        ]

    rows = _sum_over_lists(count_distinct_ngrams, corpus, f"nbest-dist-{order}")
    return SummedStatistics(rows, compute_percentage, ("distinct", denominator, "hypotheses"))


def _compute_self_bleu_statistics(corpus: Corpus) -> SummedStatistics:
    """Count BLEU's statistics for every hypothesis, with the rest of its list as the references."""

    def count_matches(words: Tokens, list_starts: np.ndarray) -> list[np.ndarray]:
        orders = range(1, _BLEU_ORDER + 1)
        columns = [
            words.lengths,
            _find_closest_lengths(words.lengths, list_starts),
            *(_count_shared_ngrams(words, list_starts, order) for order in orders),
            *(count_ngrams(words, order) for order in orders),
        ]
        has_references = np.bincount(list_starts)[list_starts] > 1
        return [column * has_references for column in columns]

    rows = _sum_over_lists(count_matches, corpus, "self-bleu")
    return SummedStatistics(rows, partial(compute_bleu, max_order=_BLEU_ORDER), ("words", "reference_words"))


def _find_closest_lengths(lengths: np.ndarray, list_starts: np.ndarray) -> np.ndarray:
    """Return the closest other length in each hypothesis's list, the shorter one in a tie."""
    sorted_indices = np.lexsort((lengths, list_starts))
    sorted_lengths = lengths[sorted_indices]
    max_gap = np.iinfo(np.int32).max
    gaps = np.where(np.diff(list_starts) == 0, np.diff(sorted_lengths), max_gap)
    lower_gaps, upper_gaps = np.append(max_gap, gaps), np.append(gaps, max_gap)
    closest_lengths = np.empty_like(lengths)
    closest_lengths[sorted_indices] = sorted_lengths + np.where(
        lower_gaps <= upper_gaps, -lower_gaps, upper_gaps
    )
    return closest_lengths


def _count_shared_ngrams(words: Tokens, list_starts: np.ndarray, order: int) -> np.ndarray:
    """Count each hypothesis's n-grams, clipped to their maximum count in another hypothesis of its list."""
    keys = compute_ngram_keys(words, order)
    hypothesis_indices = np.repeat(np.arange(len(words)), words.lengths)[keys >= 0]
    ngram_ids = np.unique(keys[keys >= 0], return_inverse=True)[1]
    pairs, counts = np.unique(ngram_ids * len(words) + hypothesis_indices, return_counts=True)
    ngram_ids, hypothesis_indices = np.divmod(pairs, len(words))
    group_ids = ngram_ids * len(words) + list_starts[hypothesis_indices]
    # Clipping lowers only the highest count of an n-gram in a list, to the second highest or to 0.
    sorted_indices = np.lexsort((counts, group_ids))
    group_ids, counts = group_ids[sorted_indices], counts[sorted_indices]
    previous_counts = np.roll(counts, 1) * (np.diff(group_ids, prepend=-1) == 0)
    clipped_counts = np.where(np.diff(group_ids, append=-1) != 0, previous_counts, counts)
    return np.bincount(hypothesis_indices[sorted_indices], clipped_counts, len(words)).astype(np.int64)


for order in NGRAM_ORDERS:
    register_metric(
        Metric(
            f"nbest-dist-{order}",
            partial(_compute_nbest_dist_statistics, order=order),
            signature_template="tok:{tok}|per:{settings.dist_denominator}",
            needs_nbest=True,
            is_default=order <= 2,
            decimals=2,
            sort_key=25,
        )
    )
register_metric(
    Metric(
        "self-bleu",
        _compute_self_bleu_statistics,
        signature_template=BLEU_SIGNATURE_TEMPLATE,
        needs_nbest=True,
        decimals=2,
        sort_key=25,
    )
)
