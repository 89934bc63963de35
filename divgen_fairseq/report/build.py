"""The format-independent data that `divgen compare` reports."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from divgen_fairseq.errors import InputError
from divgen_fairseq.evaluation.alignment import AlignedInputs
from divgen_fairseq.evaluation.breakdowns import (
    LENGTH_LIMITS,
    Buckets,
    WordChange,
    bucket_by_label,
    bucket_by_source_length,
    detect_token_unit,
    find_word_changes,
)
from divgen_fairseq.evaluation.comparison import Comparison, MetricResult
from divgen_fairseq.evaluation.significance import MIN_UNIT_COUNT
from divgen_fairseq.metrics.registry import METRICS, Metric, select_metrics
from divgen_fairseq.progress import track_progress

# Keyed by metric, then by system name.
Results = dict[Metric, dict[str, MetricResult]]

_DEFAULT_METRICS = (
    "bleu",
    "repeat",
    "repeat-missing",
    "repeat-content",
    "loops",
    "loop-rate",
    "dist-1",
    "dist-2",
    "self-bleu",
    "length",
)
_DEFAULT_DIALOGUE_METRICS = ("f1", "repeat-sentence-1", "repeat-dialog-1", *_DEFAULT_METRICS)
# The columns of the RRM paper's table of scores by source length.
_RRM_BUCKET_METRICS = ("repeat", "bleu", "meteor", "length")


@dataclass(frozen=True)
class BucketResults:
    """The results on one subset of the test lines."""

    line_count: int
    results: Results


@dataclass(frozen=True)
class ComparisonReport:
    """The contents of a report.

    Attributes:
        comparison: The systems and the test set.
        files: The output files of each system, one per seed.
        results: The results on the whole test set.
        buckets: The results on each bucket, by name.
        bucket_description: A sentence that defines the buckets.
        word_changes: For each system, the words whose repeat counts differ most from the baseline's.
        word_bucket: The bucket that `word_changes` covers, or None for the whole test set.
        notes: Sentences that state the scope of the confidence intervals.
        warnings: Warnings about the input files.
    """

    comparison: Comparison
    files: Mapping[str, Sequence[str]]
    results: Results
    buckets: dict[str, BucketResults]
    bucket_description: str
    word_changes: dict[str, list[WordChange]]
    word_bucket: str | None
    notes: list[str]
    warnings: list[str]


def build_report(
    comparison: Comparison,
    inputs: AlignedInputs,
    files: Mapping[str, Sequence[str]],
    metric_names: Sequence[str] | None,
    word_limit: int,
    word_bucket: str | None,
    train_targets: Sequence[str] | None,
) -> ComparisonReport:
    """Compute the results of a comparison.

    Args:
        comparison: The systems and the test set.
        inputs: The inputs of `comparison`, which supply sources, bucket labels and warnings.
        files: The output files of each system, one per seed.
        metric_names: The metrics to report, or None for the defaults.
        word_limit: The number of word changes to list in each direction.
        word_bucket: The bucket in which to count word changes, or None for the whole test set.
        train_targets: The training targets, for each word's frequency and rank.
    """
    metrics = select_metrics(metric_names or _list_default_metrics(comparison), comparison.corpus)
    buckets, bucket_description = _build_buckets(inputs)
    word_bucket = word_bucket and _resolve_bucket_name(word_bucket, buckets)
    word_lines = buckets[word_bucket] if word_bucket else np.arange(len(comparison.corpus))
    results = {metric: comparison.compute_results(metric) for metric in track_progress(metrics, "metrics")}
    bucket_metrics = _select_bucket_metrics(metrics)
    bucket_results = {
        name: BucketResults(
            len(line_indices),
            {metric: comparison.compute_results(metric, line_indices) for metric in bucket_metrics},
        )
        for name, line_indices in buckets.items()
        if bucket_metrics
    }
    word_changes = find_word_changes(comparison, word_lines, word_limit, train_targets) if word_limit else {}
    return ComparisonReport(
        comparison=comparison,
        files=files,
        results=results,
        buckets=bucket_results,
        bucket_description=bucket_description,
        word_changes=word_changes,
        word_bucket=word_bucket,
        notes=_describe_intervals(comparison),
        warnings=inputs.warnings,
    )


def _list_default_metrics(comparison: Comparison) -> list[str]:
    corpus = comparison.corpus
    is_dialogue = corpus.dialogues is not None or not corpus.references
    names = _DEFAULT_DIALOGUE_METRICS if is_dialogue else _DEFAULT_METRICS
    return [name for name in names if not METRICS[name].describe_missing_input(corpus)]


def _select_bucket_metrics(metrics: Sequence[Metric]) -> list[Metric]:
    """Return the RRM paper's columns among `metrics` if they include Repeat, or else all per-line metrics."""
    # A dialogue-level score cannot be split across buckets.
    line_metrics = [metric for metric in metrics if not metric.needs_dialogues]
    rrm_metrics = [metric for metric in line_metrics if metric.name in _RRM_BUCKET_METRICS]
    return rrm_metrics if METRICS["repeat"] in rrm_metrics else line_metrics


def _build_buckets(inputs: AlignedInputs) -> tuple[Buckets, str]:
    """Return the line indices of each bucket, and a sentence that defines the buckets."""
    if inputs.buckets:
        return bucket_by_label(inputs.buckets), "Buckets are the labels given."
    if not inputs.sources:
        return {}, ""
    short_limit, medium_limit = LENGTH_LIMITS
    description = f"Short is at most {short_limit} source tokens, Medium at most {medium_limit}, Long more."
    if (unit := detect_token_unit(inputs.sources)) != "subwords":
        description += (
            f" These sources show no subword marks, so tokens are {unit}; the RRM paper counts subwords."
        )
    return bucket_by_source_length(inputs.sources), description


def _resolve_bucket_name(label: str, buckets: Buckets) -> str:
    """Return the bucket that the value of `--word-bucket` names, possibly by an abbreviation such as "l"."""
    (name,) = [label] if label in buckets else bucket_by_label([label])
    if name not in buckets:
        hint = f"Choose from {', '.join(buckets)}." if buckets else "Pass --source or --buckets."
        raise InputError(f"--word-bucket: no line is in bucket {label!r}. {hint}")
    return name


def _describe_intervals(comparison: Comparison) -> list[str]:
    """Return notes on the sources of variance that the confidence intervals and tests cover."""
    unit_count = int(comparison.unit_ids.max()) + 1
    if comparison.corpus.dialogues is not None:
        units = "test dialogues"
    else:
        units = "test lines" if unit_count == len(comparison.corpus) else "distinct test lines"
    if unit_count < MIN_UNIT_COUNT:
        return [
            f"No intervals or tests: they need at least {MIN_UNIT_COUNT} {units}, and there are {unit_count}."
        ]
    candidates = comparison.candidate_systems
    with_seed_variance = [
        name for name in candidates if comparison.has_seed_variance(name, comparison.baseline)
    ]
    without_seed_variance = [name for name in candidates if name not in with_seed_variance]
    notes = []
    if with_seed_variance:
        scope = f" for {', '.join(with_seed_variance)}" if without_seed_variance else ""
        seeds = "paired training seeds" if comparison.paired_seeds else "training seeds"
        notes.append(f"Intervals and tests{scope} cover both {seeds} and the {unit_count:,} {units}.")
    if without_seed_variance:
        single_seed_systems = [name for name, corpora in comparison.systems.items() if len(corpora) == 1]
        reasons = [f"One seed for {', '.join(single_seed_systems)}"] if single_seed_systems else []
        if duplicate_systems := comparison.systems_with_duplicate_runs:
            reasons.append(f"Identical outputs among the seeds of {', '.join(duplicate_systems)}")
        scope = f" for {', '.join(without_seed_variance)}" if with_seed_variance else ""
        notes.append(
            f"{'. '.join(reasons)}: the result{scope} compares these files, not the methods. Its intervals "
            f"cover the {unit_count:,} {units} only, and training again with another seed may reverse it."
        )
    if len(candidates) > 1:
        notes.append(
            f"Intervals and p allow for {len(candidates)} comparisons with the baseline (Bonferroni)."
        )
    notes.append("Each metric is tested on its own.")
    return notes
