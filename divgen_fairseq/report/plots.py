"""The plots of the HTML report."""

from collections.abc import Sequence

import numpy as np

from divgen_fairseq.evaluation.breakdowns import bucket_by_quantile, count_tokens
from divgen_fairseq.evaluation.comparison import Comparison
from divgen_fairseq.evaluation.significance import Estimate
from divgen_fairseq.metrics.corpus import Text
from divgen_fairseq.metrics.registry import METRICS, Metric
from divgen_fairseq.report.build import ComparisonReport
from divgen_fairseq.report.plot_layout import (
    Interval,
    Plot,
    Point,
    Series,
    make_category_axis,
    make_linear_axis,
    make_log_axis,
)
from divgen_fairseq.report.tables import format_mean_and_std

_QUALITY_METRICS = ("bleu", "f1", "chrf", "meteor")
_LENGTH_BIN_COUNT = 5
_CURVE_POINT_COUNT = 120


def build_plots(report: ComparisonReport, sources: Sequence[str] | None) -> list[Plot]:
    """Return the plots of quality against repetition, repetition by length, and word frequency.

    A plot for which there is no data is omitted.

    Args:
        report: The results to plot.
        sources: The source sentences, if available.
    """
    comparison = report.comparison
    repetition_metric = METRICS["repeat" if comparison.corpus.references else "repeat-sentence-1"]
    plots = [
        _plot_trade_off(report, repetition_metric),
        _plot_repetition_by_length(comparison, repetition_metric, sources),
        _plot_word_frequencies(comparison),
    ]
    return [plot for plot in plots if plot]


def _clip_interval(estimate: Estimate) -> Interval | None:
    """Return the confidence interval clipped at 0, since no score is negative."""
    return None if estimate.low is None or estimate.high is None else (max(estimate.low, 0.0), estimate.high)


def _plot_trade_off(report: ComparisonReport, x_metric: Metric) -> Plot:
    comparison = report.comparison
    quality_metrics = (metric for metric in report.results if metric.name in _QUALITY_METRICS)
    y_metric = next(quality_metrics, METRICS["bleu" if comparison.corpus.references else "dist-2"])
    x_results, y_results = (
        report.results.get(metric) or comparison.compute_results(metric) for metric in (x_metric, y_metric)
    )
    points = [
        Point(
            x_results[system].mean.value,
            y_results[system].mean.value,
            _clip_interval(x_results[system].mean),
            _clip_interval(y_results[system].mean),
            f"{system}: {y_metric.name} {format_mean_and_std(y_results[system], y_metric)}, "
            f"{x_metric.name} {format_mean_and_std(x_results[system], x_metric)}",
        )
        for system in comparison.systems
    ]
    return Plot(
        f"{'Quality' if y_metric.name in _QUALITY_METRICS else 'Diversity'} against repetition",
        "Up and left is better. Bars are each system's own 95% intervals, and can overlap where the paired "
        "difference is clear.",
        make_linear_axis(x_metric.name, [x for point in points for x in point.x_interval or [point.x]]),
        make_linear_axis(y_metric.name, [y for point in points for y in point.y_interval or [point.y]]),
        [Series(system_index, [point]) for system_index, point in enumerate(points)],
    )


def _plot_repetition_by_length(
    comparison: Comparison, metric: Metric, sources: Sequence[str] | None
) -> Plot | None:
    """Bin lines by source or reference length, never by output length, which repetition itself increases."""
    references = comparison.corpus.references
    # In a script without spaces, a source may count as a single token.
    if sources and np.median(lengths := count_tokens(sources)) > 1:
        x_label = "source tokens"
    elif references:
        x_label, lengths = "reference words", references[0].words.lengths
    else:
        return None
    bins = bucket_by_quantile(lengths, _LENGTH_BIN_COUNT)
    bin_results = [comparison.compute_results(metric, line_indices) for line_indices in bins.values()]
    all_series = []
    for system_index, system in enumerate(comparison.systems):
        # Offset the systems within a bin, so that their error bars do not overlap.
        x_offset = 0.3 * ((system_index + 0.5) / len(comparison.systems) - 0.5)
        points = [
            Point(
                bin_index + x_offset,
                result.mean.value,
                y_interval=_clip_interval(result.mean),
                tooltip=f"{system}: {format_mean_and_std(result, metric)}",
            )
            for bin_index, result in enumerate(results[system] for results in bin_results)
        ]
        all_series.append(Series(system_index, points, show_line=True))
    y_values = [y for series in all_series for point in series.points for y in point.y_interval or [point.y]]
    return Plot(
        "Repeat by length",
        "Lines are grouped by their length. Bars are 95% intervals.",
        make_category_axis(x_label, list(bins)),
        make_linear_axis(metric.name, [0, *y_values]),
        all_series,
    )


def _plot_word_frequencies(comparison: Comparison) -> Plot | None:
    curves: dict[int | None, list[Point]] = {
        system_index: _compute_rank_frequency_curve([corpus.hypothesis for corpus in corpora])
        for system_index, corpora in enumerate(comparison.systems.values())
    }
    curves[None] = _compute_rank_frequency_curve(comparison.corpus.references)
    points = [point for curve in curves.values() for point in curve]
    if not points:
        return None
    return Plot(
        "Word frequency",
        "Each text's words, most frequent first. A curve that drops sooner uses fewer different words.",
        make_log_axis("rank of word", [point.x for point in points]),
        make_log_axis("occurrences", [point.y for point in points]),
        [
            Series(system_index, curve, show_line=True, show_markers=False)
            for system_index, curve in curves.items()
            if curve
        ],
    )


def _compute_rank_frequency_curve(texts: Sequence[Text]) -> list[Point]:
    """Return the log-log count by word rank, averaged over `texts`. Pooling them would lengthen the tail."""
    word_counts = [np.bincount(text.words.ids) for text in texts]
    sorted_counts = [np.sort(counts[counts > 0])[::-1] for counts in word_counts]
    max_rank = min(map(len, sorted_counts), default=0)
    if not max_rank:
        return []
    ranks = np.unique(np.geomspace(1, max_rank, _CURVE_POINT_COUNT).round().astype(int))
    mean_counts = np.mean([counts[ranks - 1] for counts in sorted_counts], axis=0)
    return [
        Point(x, y) for x, y in zip(np.log10(ranks).tolist(), np.log10(mean_counts).tolist(), strict=True)
    ]
