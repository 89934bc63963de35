"""F1, BLEU, chrF and mean length.

BLEU and chrF apply sacrebleu's formulas to statistics from `NgramTable`. Those are equal to sacrebleu's own,
and several times faster to compute.
"""

from functools import partial

import numpy as np

from divgen_fairseq.metrics.corpus import Corpus, iter_batch_slices
from divgen_fairseq.metrics.ngrams import (
    Tokens,
    build_ngram_table,
    count_ngrams,
    encode_characters,
    iter_ngram_tables,
)
from divgen_fairseq.metrics.registry import Metric, register_metric
from divgen_fairseq.metrics.statistics import (
    SummedStatistics,
    build_mean_statistics,
    compute_percentage,
    compute_ratio,
    map_batches,
)

BLEU_SIGNATURE_TEMPLATE = "eff:no|tok:{tok}|smooth:exp|sacrebleu:{sacrebleu}"


def compute_bleu(totals: list[float], max_order: int) -> float:
    """Compute corpus BLEU with exponential smoothing.

    Args:
        totals: The hypothesis length, the reference length, the matches by order and the n-grams by order.
        max_order: The highest n-gram order.
    """
    from sacrebleu.metrics import BLEU

    hypothesis_length, reference_length, *counts = map(int, totals)
    match_counts, ngram_counts = counts[:max_order], counts[max_order:]
    return BLEU.compute_bleu(
        match_counts, ngram_counts, hypothesis_length, reference_length, "exp", max_ngram_order=max_order
    ).score


def _compute_f1_statistics(corpus: Corpus) -> SummedStatistics:
    """Compute each hypothesis's unigram F1, maximized over its references."""

    def compute_segment_f1(texts: list[Tokens]) -> np.ndarray:
        table = build_ngram_table(texts, 1)
        match_counts = [
            table.sum_by_segment(np.minimum(table.counts[0], counts)) for counts in table.counts[1:]
        ]
        word_counts = [texts[0].lengths + reference.lengths for reference in texts[1:]]
        return (2 * np.array(match_counts) / np.maximum(word_counts, 1)).max(axis=0)

    f1_scores = map_batches(compute_segment_f1, [text.normalized_words for text in corpus.texts], "f1")
    return build_mean_statistics(f1_scores, score_function=compute_percentage)


def _compute_bleu_statistics(corpus: Corpus, max_order: int) -> SummedStatistics:
    """Count the hypothesis length, the reference length, the matches by order and the n-grams by order."""

    def count_matches(texts: list[Tokens]) -> np.ndarray:
        hypothesis, *references = texts
        # Sorting makes the shorter reference win if two are equally close in length.
        lengths = np.sort([reference.lengths for reference in references], axis=0)
        closest_indices = np.abs(lengths - hypothesis.lengths).argmin(axis=0)
        reference_lengths = lengths[closest_indices, np.arange(len(hypothesis))]
        match_counts = [
            table.sum_by_segment(np.minimum(table.counts[0], table.counts[1:].max(axis=0)))
            for table in iter_ngram_tables(texts, max_order)
        ]
        ngram_counts = [count_ngrams(hypothesis, order) for order in range(1, max_order + 1)]
        columns = [hypothesis.lengths, reference_lengths, *match_counts, *ngram_counts]
        return np.column_stack(columns).astype(np.int32)

    rows = map_batches(count_matches, [text.words for text in corpus.texts], "bleu")
    return SummedStatistics(rows, partial(compute_bleu, max_order=max_order), ("words", "reference_words"))


def _compute_chrf_statistics(corpus: Corpus) -> SummedStatistics:
    """Count the hypothesis, reference and matching character n-grams, against the best reference."""
    from sacrebleu.metrics import CHRF

    chrf = CHRF()

    def compute_chrf(totals: list[float]) -> float:
        return chrf._compute_score_from_stats(list(map(int, totals))).score

    def count_matches(hypothesis: Tokens, reference: Tokens) -> np.ndarray:
        columns = []
        for order, table in enumerate(iter_ngram_tables([hypothesis, reference], chrf.char_order), 1):
            reference_counts = count_ngrams(reference, order)
            hypothesis_counts = count_ngrams(hypothesis, order) * (reference_counts > 0)
            columns += [hypothesis_counts, reference_counts, table.sum_by_segment(table.counts.min(axis=0))]
        return np.column_stack(columns)

    rows = np.empty((len(corpus), 3 * chrf.char_order), np.int32)
    for batch in iter_batch_slices(len(corpus), "chrf"):
        hypothesis, *references = (
            encode_characters(text.apply_lowercase(text.lines[batch])) for text in corpus.texts
        )
        rows_by_reference = [count_matches(hypothesis, reference) for reference in references]
        if len(rows_by_reference) == 1:
            rows[batch] = rows_by_reference[0]
        else:
            rows_by_segment = np.stack(rows_by_reference, axis=1).tolist()
            rows[batch] = [max(segment_rows, key=compute_chrf) for segment_rows in rows_by_segment]
    return SummedStatistics(rows, compute_chrf)


def _compute_length_statistics(corpus: Corpus) -> SummedStatistics:
    lengths = corpus.hypothesis.words.lengths
    rows = np.column_stack([lengths, np.ones_like(lengths), lengths == 0])
    return SummedStatistics(rows, compute_ratio, ("words", "lines", "empty"))


def _register_metrics() -> None:
    build_metric = partial(Metric, needs_references=True, decimals=2, sort_key=30)
    register_metric(
        build_metric(
            "f1",
            _compute_f1_statistics,
            signature_template="tok:{tok}|norm:parlai",
            tokenization="normalized_words",
        )
    )
    for name, max_order in (("bleu", 4), ("bleu-1", 1), ("bleu-2", 2)):
        register_metric(
            build_metric(
                name,
                partial(_compute_bleu_statistics, max_order=max_order),
                signature_template=BLEU_SIGNATURE_TEMPLATE,
                reports_nfc=True,
            )
        )
    register_metric(
        build_metric(
            "chrf",
            _compute_chrf_statistics,
            signature_template="eff:yes|nc:6|nw:0|space:no|sacrebleu:{sacrebleu}",
            reports_nfc=True,
        )
    )
    register_metric(Metric("length", _compute_length_statistics, decimals=2, sort_key=50))


_register_metrics()
