"""Selects a system by its validation scores."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from divgen_fairseq.evaluation.selection import Constraint, select_system
from divgen_fairseq.report.mean_scores import Scores, read_mean_scores
from workflow.steps import Workflow


class Choice[Key](NamedTuple):
    """The selected system, the best one without constraints, and a description of both."""

    system: Key
    unconstrained_system: Key
    remarks: str


def parse_constraint(text: str, baseline_scores: Scores) -> Constraint:
    """Parse "METRIC=LIMIT", a limit on the decrease from `baseline_scores`, or "METRIC=LIMIT%", on change."""
    metric, limit = text.split("=")
    reference = baseline_scores[metric]
    if not limit.endswith("%"):
        return Constraint(metric, reference, max_decrease=float(limit))
    margin = float(limit[:-1]) / 100 * max(reference, 1e-9)
    return Constraint(metric, reference, max_decrease=margin, max_increase=margin)


def score_systems[Key](workflow: Workflow, outputs: Mapping[Key, Path], flags: str) -> dict[Key, Scores]:
    """Print and return the scores of `outputs` under `divgen compare FLAGS`. A dry run may have none."""
    from tabulate import tabulate

    systems = {str(index): [path] for index, path in enumerate(outputs.values())}
    if not (comparison := workflow.compare(None, systems, flags, "--words 0 --json")):
        return {}
    scores = dict(zip(outputs, read_mean_scores(comparison).values(), strict=True))
    rows = [{"": system, **system_scores} for system, system_scores in scores.items()]
    workflow.log(tabulate(rows, "keys", disable_numparse=[0], floatfmt=".3f"))
    return scores


def select_candidate[Key](
    workflow: Workflow,
    candidates: Mapping[Key, Path],
    objective: Mapping[str, Literal["min", "max"]],
    flags: str,
    baseline: Path | None = None,
    constraints: str = "",
) -> Choice[Key]:
    """Select the best of `candidates`. A dry run that lacks their scores selects the first.

    Args:
        workflow: Runs the comparison.
        candidates: The validation output of each system.
        objective: The metric to optimize, and its direction.
        flags: The arguments of `divgen compare`.
        baseline: The output that `constraints` are relative to.
        constraints: Space-separated texts for `parse_constraint`.
    """
    outputs = {"baseline": baseline, **candidates} if baseline else candidates
    if len(outputs) == 1 or not (scores := score_systems(workflow, outputs, flags)):
        return Choice(next(iter(candidates)), next(iter(candidates)), "")
    limits = [parse_constraint(text, scores["baseline"]) for text in constraints.split()]
    candidate_scores = {system: scores[system] for system in candidates}
    system, is_feasible = select_system(candidate_scores, objective, limits)
    unconstrained_system = select_system(candidate_scores, objective).system
    remarks = f" (without constraints: {unconstrained_system})" if limits else ""
    if not is_feasible:
        remarks += f" (no system is within {constraints}, so the nearest is selected)"
    workflow.log(f"selected: {system}{remarks}")
    return Choice(system, unconstrained_system, remarks)
