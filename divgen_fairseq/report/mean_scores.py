"""Parsing of the output of `divgen compare --json`, for recipes that select a system. Imports no scipy."""

import json

# Keyed by metric name.
Scores = dict[str, float]


def read_mean_scores(comparison_json: str | bytes) -> dict[str, Scores]:
    """Return the mean score over seeds, keyed by system name and then by metric name.

    Args:
        comparison_json: The output of `divgen compare --json`.
    """
    scores_by_system: dict[str, Scores] = {}
    for metric_name, record in json.loads(comparison_json)["metrics"].items():
        for system, result in record["systems"].items():
            scores_by_system.setdefault(system, {})[metric_name] = result["mean"]
    return scores_by_system
