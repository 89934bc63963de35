"""Breakdowns of a comparison: by bucket of test segments, and by repeated word as in the RRM paper."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from divgen_fairseq.errors import InputError
from divgen_fairseq.evaluation.comparison import Comparison
from divgen_fairseq.fileio.formats import detect_format
from divgen_fairseq.fileio.text import get_display_name, read_lines
from divgen_fairseq.metrics.corpus import prepare_texts
from divgen_fairseq.metrics.repetition import count_repeats_by_word
from divgen_fairseq.metrics.tokenizers import detect_unspaced_tokenizer
from divgen_fairseq.tokenization.markers import contains_subword_markers

# The segment indices of each non-empty bucket, by name.
Buckets = dict[str, np.ndarray]

# The maximum source lengths of the Short and Medium buckets, as in the RRM paper.
LENGTH_LIMITS = (25, 50)
_LENGTH_BUCKETS = ("Short", "Medium", "Long")
_LENGTH_BUCKET_ALIASES = {
    alias: name for name in _LENGTH_BUCKETS for alias in (name[0].lower(), name.lower())
}
_MAX_LABEL_COUNT = 100
_DICTIONARY_ENTRY = re.compile(r"\S+ \d+(?: #fairseq:overwrite)?")


def detect_token_unit(lines: Sequence[str]) -> str:
    """Return what `count_tokens` counts in `lines`: "subwords", "characters" or "words"."""
    if contains_subword_markers(lines):
        return "subwords"
    return "characters" if detect_unspaced_tokenizer(lines) else "words"


def count_tokens(lines: Sequence[str]) -> np.ndarray:
    """Return the length of each of `lines`. Subwords are not merged, because `LENGTH_LIMITS` counts them."""
    if detect_token_unit(lines) == "characters":
        return np.array([sum(map(len, line.split())) for line in lines])
    return np.array([len(line.split()) for line in lines])


def bucket_by_source_length(sources: Sequence[str]) -> Buckets:
    """Group the segments into Short, Medium and Long by the lengths of their `sources`."""
    return _build_buckets(_LENGTH_BUCKETS, np.searchsorted(LENGTH_LIMITS, count_tokens(sources)))


def bucket_by_label(labels: Sequence[str]) -> Buckets:
    """Group the segments by label.

    Args:
        labels: Each segment's label. If there are no others, s, m and l stand for Short, Medium and Long.
    """
    if all(label.lower() in _LENGTH_BUCKET_ALIASES for label in set(labels)):
        labels = [_LENGTH_BUCKET_ALIASES[label.lower()] for label in labels]
    if (label_count := len(set(labels))) > _MAX_LABEL_COUNT:
        raise InputError(
            f"--buckets has {label_count:,} different labels, and the limit is {_MAX_LABEL_COUNT}. It takes "
            "one label per line, such as s, m or l. Pass source text with --source."
        )
    bucket_ids = {name: index for index, name in enumerate(dict.fromkeys([*_LENGTH_BUCKETS, *labels]))}
    return _build_buckets(list(bucket_ids), np.array([bucket_ids[label] for label in labels]))


def bucket_by_quantile(lengths: np.ndarray, bucket_count: int) -> Buckets:
    """Group the segments into buckets of similar size, each named by its range of lengths.

    Args:
        lengths: Each segment's length, of shape [segment_count].
        bucket_count: The number of buckets. Equal lengths can reduce it.
    """
    limits = np.quantile(lengths, np.arange(1, bucket_count) / bucket_count, method="lower")
    bucket_ids = np.searchsorted(limits, lengths)
    buckets = {}
    for bucket_id in np.unique(bucket_ids):
        indices = np.flatnonzero(bucket_ids == bucket_id)
        min_length, max_length = lengths[indices].min(), lengths[indices].max()
        buckets[f"{min_length}" if min_length == max_length else f"{min_length}–{max_length}"] = indices
    return buckets


def _build_buckets(names: Sequence[str], bucket_ids: np.ndarray) -> Buckets:
    return {names[bucket_id]: np.flatnonzero(bucket_ids == bucket_id) for bucket_id in np.unique(bucket_ids)}


@dataclass(frozen=True)
class WordChange:
    """The change in one word's Repeat count, as in Table 3 of the RRM paper. The fields are JSON keys.

    Args:
        word: The word.
        baseline: The baseline's count, averaged over seeds.
        repeats: The system's count, averaged over seeds.
        difference: `repeats - baseline`.
        train_frequency: The word's count in the training targets, if those are available.
        train_rank: Its frequency rank there, which equally frequent words share. None if it does not occur.
    """

    word: str
    baseline: float
    repeats: float
    difference: float
    train_frequency: int | None
    train_rank: int | None


def read_training_targets(path: str) -> list[str]:
    """Read the plain text file at `path`, for the `train_targets` of `find_word_changes`."""
    lines, name = read_lines(path), get_display_name(path)
    if detect_format(lines, name, None):
        raise InputError(
            f"--train-targets: {name} is a table or JSON. Pass plain text, one sentence per line."
        )
    # A fairseq dictionary would otherwise be read as text in which every word occurs once.
    if all(_DICTIONARY_ENTRY.fullmatch(line.strip()) for line in lines if line.strip()):
        description = "a fairseq dictionary" if any(map(str.strip, lines)) else "empty"
        raise InputError(
            f"--train-targets: {name} is {description}. Pass the text of the training targets, one sentence "
            "per line."
        )
    return lines


def find_word_changes(
    comparison: Comparison,
    segment_indices: np.ndarray,
    max_word_count: int,
    train_targets: Sequence[str] | None,
) -> dict[str, list[WordChange]]:
    """Find the words whose Repeat counts differ most from the baseline's.

    Args:
        comparison: The systems.
        segment_indices: The segments to count in.
        max_word_count: The maximum number of decreases, and of increases, per system.
        train_targets: The training targets, for each word's frequency and rank.

    Returns:
        For each system but the baseline, the words from the largest decrease to the largest increase.
    """
    corpus = comparison.corpus
    texts = [text for corpora in comparison.systems.values() for run in corpora for text in run.texts]
    if train_targets is not None:
        (train_lines,) = prepare_texts([train_targets], corpus.settings).texts
        texts.append(replace(corpus.hypothesis, lines=train_lines))
    # Encoding extends the vocabulary, so encode every text before reading it.
    ids_by_text = [text.repeat_words.ids for text in texts]
    words = corpus.hypothesis.vocabulary.list_words()
    frequencies = None if train_targets is None else np.bincount(ids_by_text[-1], minlength=len(words))
    repeat_counts = {
        name: np.mean([count_repeats_by_word(run, segment_indices) for run in corpora], axis=0)
        for name, corpora in comparison.systems.items()
    }
    baseline_counts = repeat_counts[comparison.baseline]

    def build_word_change(word_id: int, count: float) -> WordChange:
        frequency = rank = None
        if frequencies is not None:
            frequency = int(frequencies[word_id])
            rank = int(np.count_nonzero(frequencies > frequency)) + 1 if frequency else None
        baseline_count = float(baseline_counts[word_id])
        return WordChange(words[word_id], baseline_count, count, count - baseline_count, frequency, rank)

    changes = {}
    for name in comparison.candidate_systems:
        differences = np.round(repeat_counts[name] - baseline_counts, 9)
        ranked_ids = sorted(
            np.flatnonzero(differences).tolist(),
            key=lambda word_id: (-abs(differences[word_id]), words[word_id]),
        )
        decreased_ids = [word_id for word_id in ranked_ids if differences[word_id] < 0][:max_word_count]
        increased_ids = [word_id for word_id in ranked_ids if differences[word_id] > 0][:max_word_count]
        changes[name] = [
            build_word_change(word_id, float(repeat_counts[name][word_id]))
            for word_id in decreased_ids + increased_ids[::-1]
        ]
    return changes
