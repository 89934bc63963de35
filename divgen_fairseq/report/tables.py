"""The human-readable tables of a comparison report."""

from dataclasses import dataclass, field

from divgen_fairseq.evaluation.comparison import MetricResult
from divgen_fairseq.evaluation.significance import Estimate
from divgen_fairseq.metrics.registry import Metric
from divgen_fairseq.report.build import ComparisonReport


@dataclass(frozen=True)
class Table:
    """A table of unescaped strings. Each output format applies its own escaping.

    Attributes:
        title: The heading.
        header: The column names.
        rows: The cells of each row.
        align: One character per column: "l" for left or "r" for right.
        notes: Sentences to print below the table.
    """

    title: str
    header: list[str]
    rows: list[list[str]]
    align: str
    notes: list[str] = field(default_factory=list)


def build_tables(report: ComparisonReport) -> list[Table]:
    """Return the tables of scores and differences, followed by those of any buckets and word changes.

    Args:
        report: The results to tabulate.
    """
    tables = [_build_score_table(report), _build_difference_table(report)]
    if report.buckets:
        tables.append(_build_bucket_table(report))
    tables += [
        _build_word_table(report, system) for system, changes in report.word_changes.items() if changes
    ]
    return tables


def list_signatures(report: ComparisonReport) -> list[str]:
    """Return the signature of each reported metric.

    Args:
        report: The results of a comparison.
    """
    return [metric.format_signature(report.comparison.corpus) for metric in report.results]


def format_mean_and_std(result: MetricResult, metric: Metric) -> str:
    """Return "mean ± standard deviation" over seeds, or only the score for one seed.

    Args:
        result: One system's result.
        metric: The metric, which sets the number of decimals.
    """
    std_suffix = "" if result.sd is None else f" ± {result.sd:.{metric.decimals}f}"
    return f"{result.mean.value:.{metric.decimals}f}{std_suffix}"


def _format_difference(estimate: Estimate, metric: Metric) -> str:
    return f"{estimate.value:+.{metric.decimals}f}"


def _format_interval(estimate: Estimate, metric: Metric) -> str:
    if estimate.low is None:
        return ""
    return f"[{estimate.low:+.{metric.decimals}f}, {estimate.high:+.{metric.decimals}f}]"


def _format_p_value(estimate: Estimate) -> str:
    return "" if estimate.p is None else "<0.001" if estimate.p < 0.001 else f"{estimate.p:.3f}"


def _describe_significance(estimate: Estimate, covers_seeds: bool) -> str:
    if estimate.p is None:
        return "not tested"
    if not estimate.significant:
        return "no clear difference"
    return ("higher" if estimate.value > 0 else "lower") + ("" if covers_seeds else " in these files")


def _build_score_table(report: ComparisonReport) -> Table:
    systems, results = report.comparison.systems, report.results
    rows = [
        [
            system,
            str(len(corpora)),
            *(format_mean_and_std(results[metric][system], metric) for metric in results),
        ]
        for system, corpora in systems.items()
    ]
    has_multiple_seeds = any(len(corpora) > 1 for corpora in systems.values())
    notes = ["Mean ± standard deviation over seeds."] if has_multiple_seeds else []
    return Table(
        f"Scores on {len(report.comparison.corpus):,} lines",
        ["system", "seeds", *(metric.name for metric in results)],
        rows,
        "lr" + "r" * len(results),
        notes + [f"Warning: {warning}" for warning in report.warnings],
    )


def _build_difference_table(report: ComparisonReport) -> Table:
    comparison, rows = report.comparison, []
    for metric, system_results in report.results.items():
        baseline_mean = system_results[comparison.baseline].mean.value
        for system, result in system_results.items():
            if difference := result.difference:
                covers_seeds = comparison.has_seed_variance(system, comparison.baseline)
                rows.append(
                    [
                        metric.name,
                        system,
                        _format_difference(difference, metric),
                        f"{difference.value / baseline_mean:+.1%}" if baseline_mean else "",
                        _format_interval(difference, metric),
                        _format_p_value(difference),
                        _describe_significance(difference, covers_seeds),
                    ]
                )
    header = ["metric", "system", "difference", "relative", "95% interval", "p", "verdict"]
    return Table(f"Differences from {comparison.baseline}", header, rows, "llrrrrl", report.notes)


def _build_bucket_table(report: ComparisonReport) -> Table:
    metrics = list(next(iter(report.buckets.values())).results)
    primary_metric = next((metric for metric in metrics if metric.name == "repeat"), metrics[0])
    rows = []
    for bucket_name, bucket in report.buckets.items():
        for system in report.comparison.systems:
            row = [bucket_name, f"{bucket.line_count:,}", system]
            row += [format_mean_and_std(bucket.results[metric][system], metric) for metric in metrics]
            if difference := bucket.results[primary_metric][system].difference:
                row += [
                    _format_difference(difference, primary_metric),
                    _format_interval(difference, primary_metric),
                ]
            else:
                row += ["", ""]
            rows.append(row)
    metric_names = [metric.name for metric in metrics]
    return Table(
        "Scores by bucket",
        ["bucket", "lines", "system", *metric_names, f"{primary_metric.name} difference", "95% interval"],
        rows,
        "lrl" + "r" * (len(metrics) + 2),
        [report.bucket_description, "Intervals are as above, and do not allow for the number of buckets."],
    )


def _build_word_table(report: ComparisonReport, system: str) -> Table:
    header = ["word", report.comparison.baseline, system, "difference"]
    rows = []
    for change in report.word_changes[system]:
        row = [change.word, f"{change.baseline:.1f}", f"{change.repeats:.1f}", f"{change.difference:+.1f}"]
        if change.train_frequency is not None:
            row += [f"{change.train_frequency:,}", f"{change.train_rank:,}" if change.train_rank else ""]
        rows.append(row)
    if len(rows[0]) > len(header):
        header += ["training frequency", "rank"]
    scope = f"the {report.word_bucket} bucket" if report.word_bucket else "the test set"
    return Table(
        f"Words whose repeats fell and rose most with {system}",
        header,
        rows,
        "l" + "r" * (len(header) - 1),
        [
            f"Repeats in {scope}, as means over seeds. These are the extremes of many words, and are not "
            "tested."
        ],
    )
