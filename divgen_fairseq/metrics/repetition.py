"""Repeat (Zhang et al. 2021) and its variants, with and without references."""

from collections.abc import Callable
from functools import partial

import numpy as np

from divgen_fairseq.metrics.corpus import BATCH_SIZE, Corpus, iter_batch_slices
from divgen_fairseq.metrics.ngrams import NgramTable, build_ngram_table
from divgen_fairseq.metrics.registry import NGRAM_ORDERS, Metric, register_metric
from divgen_fairseq.metrics.statistics import (
    SummedStatistics,
    build_mean_statistics,
    compute_percentage,
    compute_ratio,
    map_batches,
)

# repeat-content treats this many of the references' most frequent words as function words.
_FUNCTION_WORD_COUNT = 100
_LOOP_NGRAM_ORDER = 3


def count_repeats_by_line(corpus: Corpus) -> np.ndarray:
    """Return the Repeat count of each segment of `corpus`, of shape [segment_count]."""
    return _map_ngram_tables(_count_segment_excess, corpus, 1, "repeat")


def count_repeats_by_word(corpus: Corpus, segment_indices: np.ndarray) -> np.ndarray:
    """Count each word's contribution to Repeat.

    Args:
        corpus: The hypotheses and references.
        segment_indices: The segments to sum over.

    Returns:
        Counts by word id, of shape [vocab_size].
    """
    texts = [text.repeat_words for text in corpus.texts]
    word_ids, repeat_counts = [], []
    for batch in iter_batch_slices(len(segment_indices), "repeated words"):
        table = build_ngram_table([text[segment_indices[batch]] for text in texts], 1)
        excess_counts = _count_hypothesis_excess(table)
        word_ids.append(table.last_token_ids[excess_counts > 0])
        repeat_counts.append(excess_counts[excess_counts > 0])
    vocab_size = len(corpus.hypothesis.vocabulary)
    return np.bincount(np.concatenate(word_ids), np.concatenate(repeat_counts), vocab_size)


def mark_repeated_words(corpus: Corpus, segment_index: int) -> list[tuple[int, bool]]:
    """Find the words of one hypothesis that Repeat counts, which are the last occurrences of a word.

    Args:
        corpus: The hypotheses and references.
        segment_index: The index of the hypothesis.

    Returns:
        For each position, the word id and whether it is counted.
    """
    texts = [text.repeat_words[segment_index : segment_index + 1] for text in corpus.texts]
    table = build_ngram_table(texts, 1)
    excess_counts = dict(
        zip(table.last_token_ids.tolist(), _count_hypothesis_excess(table).tolist(), strict=True)
    )
    marked_words = []
    for word_id in reversed(texts[0].ids.tolist()):
        marked_words.append((word_id, excess_counts[word_id] > 0))
        excess_counts[word_id] -= 1
    return marked_words[::-1]


def _compute_repeat_statistics(corpus: Corpus) -> SummedStatistics:
    """Count the repeated words of each hypothesis in excess of its references."""
    return build_mean_statistics(count_repeats_by_line(corpus), "repeats")


def _compute_repeat_missing_statistics(corpus: Corpus) -> SummedStatistics:
    """Count the repeated words of a reference in excess of the hypothesis, minimized over references."""

    def count_missing_repeats(table: NgramTable) -> np.ndarray:
        hypothesis_counts = table.counts[0]
        return np.min(
            [table.sum_by_segment(_count_excess(counts, hypothesis_counts)) for counts in table.counts[1:]],
            axis=0,
        )

    repeat_counts = _map_ngram_tables(count_missing_repeats, corpus, 1, "repeat-missing")
    return build_mean_statistics(repeat_counts, "repeats")


def _compute_repeat_content_statistics(corpus: Corpus) -> SummedStatistics:
    """Count as Repeat does, excluding function words."""
    function_word_ids = _find_function_words(corpus)

    def count_content_repeats(table: NgramTable) -> np.ndarray:
        is_content_word = ~np.isin(table.last_token_ids, function_word_ids)
        return table.sum_by_segment(_count_hypothesis_excess(table) * is_content_word)

    repeat_counts = _map_ngram_tables(count_content_repeats, corpus, 1, "repeat-content")
    return build_mean_statistics(repeat_counts, "repeats")


def _compute_loop_statistics(corpus: Corpus) -> SummedStatistics:
    """Flag each hypothesis that repeats an n-gram in excess of its references."""
    repeat_counts = _map_ngram_tables(_count_segment_excess, corpus, _LOOP_NGRAM_ORDER, "loops")
    return build_mean_statistics(np.minimum(repeat_counts, 1), "looping", compute_percentage)


def _compute_repeat_sentence_statistics(corpus: Corpus, order: int) -> SummedStatistics:
    """Count the duplicate n-grams within each hypothesis."""
    repeat_counts = map_batches(
        lambda texts: _count_duplicates(build_ngram_table(texts, order)),
        [corpus.hypothesis.normalized_words],
        f"repeat-sentence-{order}",
    )
    return build_mean_statistics(repeat_counts, "repeats")


def _compute_repeat_dialog_statistics(corpus: Corpus, order: int) -> SummedStatistics:
    """Count the duplicate n-grams within each dialogue. They are stored in the row of its first segment."""
    assert corpus.dialogues is not None
    sorted_indices = np.argsort(corpus.dialogues, kind="stable")
    dialogue_lengths = np.bincount(corpus.dialogues)
    dialogue_starts = np.cumsum(dialogue_lengths) - dialogue_lengths
    pooling_indices = np.repeat(dialogue_starts, dialogue_lengths)
    rows = np.zeros((len(corpus), 2), np.int32)
    rows[sorted_indices[dialogue_starts], 1] = 1
    for batch in iter_batch_slices(len(corpus), f"repeat-dialog-{order}"):
        # Select all segments of the dialogues that start in this batch.
        start, stop = np.searchsorted(pooling_indices, [batch.start, batch.start + BATCH_SIZE])
        segment_indices = sorted_indices[start:stop]
        words = corpus.hypothesis.normalized_words[segment_indices]
        table = build_ngram_table([words], order, pooling_indices[start:stop] - start)
        rows[segment_indices, 0] = _count_duplicates(table)
    return SummedStatistics(rows, compute_ratio, ("repeats", "dialogues"))


def _map_ngram_tables(
    function: Callable[[NgramTable], np.ndarray], corpus: Corpus, order: int, progress_label: str
) -> np.ndarray:
    texts = [text.repeat_words for text in corpus.texts]
    return map_batches(lambda batch: function(build_ngram_table(batch, order)), texts, progress_label)


def _count_excess(counts: np.ndarray, allowed_counts: np.ndarray | int) -> np.ndarray:
    """Return `counts` in excess of `allowed_counts`, for the n-grams that occur at least twice."""
    return np.maximum(counts - allowed_counts, 0) * (counts > 1)


def _count_hypothesis_excess(table: NgramTable) -> np.ndarray:
    """Return each n-gram's excess over its maximum count in a reference, or over 1 without references."""
    hypothesis_counts, reference_counts = table.counts[0], table.counts[1:]
    return _count_excess(hypothesis_counts, reference_counts.max(axis=0) if len(reference_counts) else 1)


def _count_segment_excess(table: NgramTable) -> np.ndarray:
    return table.sum_by_segment(_count_hypothesis_excess(table))


def _count_duplicates(table: NgramTable) -> np.ndarray:
    return table.sum_by_segment(table.counts[0] - 1)


def _find_function_words(corpus: Corpus) -> np.ndarray:
    """Return the ids of the references' most frequent words.

    Ties are broken alphabetically, so that the result is independent of the order of the segments.
    """
    reference_ids = [text.repeat_words.ids for text in corpus.references]
    words = corpus.hypothesis.vocabulary.list_words()
    counts = np.zeros(len(words), np.int64)
    for ids in reference_ids:
        np.add.at(counts, ids, 1)  # np.bincount would copy the ids to int64.
    min_count = max(1, int(np.sort(counts)[-_FUNCTION_WORD_COUNT:].min(initial=counts.max(initial=0))))
    ranked_ids = sorted(
        np.flatnonzero(counts >= min_count), key=lambda word_id: (-counts[word_id], words[word_id])
    )
    return np.array(ranked_ids[:_FUNCTION_WORD_COUNT], np.int64)


def _register_metrics() -> None:
    build_metric = partial(Metric, tokenization="repeat_words", needs_references=True, sort_key=10)
    register_metric(build_metric("repeat", _compute_repeat_statistics))
    register_metric(build_metric("repeat-missing", _compute_repeat_missing_statistics))
    register_metric(
        build_metric(
            "repeat-content",
            _compute_repeat_content_statistics,
            signature_template=f"tok:{{tok}}|skip:{_FUNCTION_WORD_COUNT}",
        )
    )
    register_metric(
        build_metric(
            "loops",
            _compute_loop_statistics,
            signature_template=f"tok:{{tok}}|ngram:{_LOOP_NGRAM_ORDER}",
            decimals=2,
        )
    )
    for prefix, compute_statistics, needs_dialogues in (
        ("repeat-sentence", _compute_repeat_sentence_statistics, False),
        ("repeat-dialog", _compute_repeat_dialog_statistics, True),
    ):
        for order in NGRAM_ORDERS:
            register_metric(
                Metric(
                    f"{prefix}-{order}",
                    partial(compute_statistics, order=order),
                    signature_template="tok:{tok}|norm:parlai",
                    tokenization="normalized_words",
                    needs_dialogues=needs_dialogues,
                    sort_key=10,
                )
            )


_register_metrics()
