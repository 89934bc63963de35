"""Export of a comparison report as JSON and CSV, with unrounded values."""

import csv
import dataclasses
import io
import json
from typing import Any

from divgen_fairseq.evaluation.comparison import Comparison
from divgen_fairseq.evaluation.significance import MAX_GROUP_COUNT
from divgen_fairseq.report.build import ComparisonReport, Results

_CSV_COLUMNS = (
    *("table", "bucket", "lines", "system", "metric", "seeds", "mean", "sd"),
    *("difference", "low", "high", "p", "significant", "covers", "signature"),
    *("word", "baseline", "repeats", "train_frequency", "train_rank", "note"),
)
# Spreadsheets evaluate a cell that starts with one of these as a formula.
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def format_report_as_json(report: ComparisonReport) -> str:
    """Return a report as one JSON object.

    Args:
        report: The results to export.
    """
    comparison = report.comparison
    document = {
        "baseline": comparison.baseline,
        "files": report.files,
        "lines": len(comparison.corpus),
        "resamples": min(MAX_GROUP_COUNT, int(comparison.unit_ids.max()) + 1),
        "paired_seeds": comparison.paired_seeds,
        "metrics": _serialize_results(comparison, report.results),
        "buckets": {
            name: {"lines": bucket.line_count, "metrics": _serialize_results(comparison, bucket.results)}
            for name, bucket in report.buckets.items()
        },
        "words": {
            system: list(map(dataclasses.asdict, changes)) for system, changes in report.word_changes.items()
        },
        "word_bucket": report.word_bucket,
        "notes": report.notes,
        "warnings": report.warnings,
    }
    return json.dumps(document, indent=2, ensure_ascii=False)


def format_report_as_csv(report: ComparisonReport) -> str:
    """Return a report as one flat CSV table, whose first column names the section of each row.

    Args:
        report: The results to export.
    """
    comparison = report.comparison
    rows = _build_csv_rows(comparison, report.results, table="scores", lines=len(comparison.corpus))
    for name, bucket in report.buckets.items():
        rows += _build_csv_rows(
            comparison, bucket.results, table="buckets", bucket=name, lines=bucket.line_count
        )
    for system, changes in report.word_changes.items():
        shared_cells = {"table": "words", "bucket": report.word_bucket, "system": system}
        rows += [{**shared_cells, **dataclasses.asdict(change)} for change in changes]
    rows += [{"table": "notes", "note": note} for note in report.notes + report.warnings]
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, _CSV_COLUMNS, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    writer.writerows({column: _escape_formula(value) for column, value in row.items()} for row in rows)
    return buffer.getvalue().removesuffix("\n")


def _serialize_results(comparison: Comparison, results: Results) -> dict[str, Any]:
    metric_records: dict[str, Any] = {}
    for metric, system_results in results.items():
        system_records = {}
        for system, result in system_results.items():
            record: dict[str, Any] = {"scores": result.scores, "mean": result.mean.value, "sd": result.sd}
            if difference := result.difference:
                covers_seeds = comparison.has_seed_variance(system, comparison.baseline)
                record |= {
                    "difference": difference.value,
                    "low": difference.low,
                    "high": difference.high,
                    "p": difference.p,
                    "significant": difference.significant,
                    "covers": "seeds and items" if covers_seeds else "items",
                }
            system_records[system] = record
        signature = metric.format_signature(comparison.corpus)
        metric_records[metric.name] = {"signature": signature, "systems": system_records}
    return metric_records


def _build_csv_rows(comparison: Comparison, results: Results, **shared_cells: Any) -> list[dict[str, Any]]:
    return [
        {
            **shared_cells,
            **record,
            "metric": metric_name,
            "system": system,
            "seeds": len(record["scores"]),
            "signature": metric_record["signature"],
        }
        for metric_name, metric_record in _serialize_results(comparison, results).items()
        for system, record in metric_record["systems"].items()
    ]


def _escape_formula(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_PREFIXES) else value
