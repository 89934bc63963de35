"""Formatting of the scores of one system, for `divgen score` and `divgen perplexity`."""

import dataclasses
import json
from collections.abc import Mapping, Sequence

from divgen_fairseq.metrics import Score


def format_scores_as_text(scores: Mapping[str, Score]) -> str:
    """Return a table with one line per metric.

    Args:
        scores: The scores, by metric name.
    """
    rows = [("metric", "score", "counted", "signature")]
    for name, result in scores.items():
        details = ", ".join(f"{count:,} {key.replace('_', ' ')}" for key, count in result.details.items())
        rows.append((name, f"{result.score:.4f}", details, result.signature))
    # Aligned by hand, since importing tabulate would add a tenth to the startup time.
    column_widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("{0:<{4}}  {1:>{5}}  {2:<{6}}  {3}".format(*row, *column_widths) for row in rows)


def format_scores_as_json(scores: Mapping[str, Score], warnings: Sequence[str]) -> str:
    """Return a JSON object with one entry per metric.

    Args:
        scores: The scores, by metric name.
        warnings: Warnings about the inputs. Every entry repeats them, so that all top-level keys are metrics.
    """
    results = {name: {**dataclasses.asdict(result), "warnings": warnings} for name, result in scores.items()}
    return json.dumps(results, indent=2)
