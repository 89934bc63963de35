"""Selection of the best system under constraints on its scores."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

# One system's scores, by metric name.
Scores = Mapping[str, float]


@dataclass(frozen=True)
class Constraint:
    """Inclusive limits on the difference between a score and a reference value.

    Args:
        metric: The name of the constrained metric.
        reference: The value to compare with, usually the baseline's score.
        max_decrease: How far the score may be below `reference`, in the metric's units.
        max_increase: How far the score may be above `reference`, in the metric's units.
    """

    metric: str
    reference: float
    max_decrease: float = math.inf
    max_increase: float = math.inf

    def is_satisfied(self, scores: Scores) -> bool:
        """Return whether the metric's value in `scores` is within both limits."""
        return -self.max_decrease <= scores[self.metric] - self.reference <= self.max_increase

    def compute_relative_deviation(self, scores: Scores) -> float:
        """Return the difference of `scores` from `reference` divided by its limit. Over 1 is a violation."""
        difference = scores[self.metric] - self.reference
        if not difference:
            return 0.0
        limit = self.max_increase if difference > 0 else self.max_decrease
        return abs(difference) / limit if limit else math.inf


class Selection[Key](NamedTuple):
    """The selected system's key, and whether it satisfies every constraint."""

    system: Key
    is_feasible: bool


def select_system[Key](
    systems: Mapping[Key, Scores],
    objectives: Mapping[str, Literal["min", "max"]],
    constraints: Sequence[Constraint] = (),
    fallback: Literal["nearest", "fewest_violations"] = "nearest",
) -> Selection[Key]:
    """Select the best of the systems that satisfy all constraints. The first system wins a tie.

    Args:
        systems: Each candidate's scores. Must not be empty.
        objectives: The direction in which to optimize each metric. Later metrics only break ties.
        constraints: The limits that the selected system should satisfy.
        fallback: The rule if no system satisfies all constraints. "nearest" minimizes the largest relative
            deviation. "fewest_violations" minimizes the number of violated constraints, then applies
            `objectives`.

    Returns:
        The selected key of `systems`, and whether that system satisfies all constraints.
    """
    violation_counts = {
        system: sum(not constraint.is_satisfied(scores) for constraint in constraints)
        for system, scores in systems.items()
    }
    signs = {metric: {"min": 1, "max": -1}[direction] for metric, direction in objectives.items()}

    def compute_cost(system: Key) -> tuple[float, ...]:
        return violation_counts[system], *(sign * systems[system][metric] for metric, sign in signs.items())

    def compute_max_deviation(system: Key) -> float:
        return max(constraint.compute_relative_deviation(systems[system]) for constraint in constraints)

    is_feasible = 0 in violation_counts.values()
    use_nearest = not is_feasible and fallback == "nearest"
    return Selection(min(systems, key=compute_max_deviation if use_nearest else compute_cost), is_feasible)
