import math

import pytest

from divgen_fairseq.evaluation.selection import Constraint, select_system

SYSTEMS = {
    name: dict(zip(("bleu", "repeat", "length"), scores, strict=True))
    for name, scores in {
        "mild": (30.9, 1.9, 20.25),
        "low_bleu": (29.4, 1.5, 20),
        "short": (30, 1.0, 19),
        "long": (31, 1.2, 21),
        "short_and_low_bleu": (29.45, 0.5, 19.45),
    }.items()
}
INFEASIBLE_SYSTEMS = {name: scores for name, scores in SYSTEMS.items() if name != "mild"}
CONSTRAINTS = [Constraint("bleu", 30, max_decrease=0.5), Constraint("length", 20, 0.5, 0.5)]


@pytest.mark.parametrize(
    ("objectives", "expected"), [({"repeat": "min"}, "short_and_low_bleu"), ({"bleu": "max"}, "long")]
)
def test_select_system_optimizes_objective_without_constraints(objectives, expected):
    assert select_system(SYSTEMS, objectives) == (expected, True)


@pytest.mark.parametrize("fallback", ["nearest", "fewest_violations"])
def test_select_system_excludes_systems_that_violate_constraints(fallback):
    assert select_system(SYSTEMS, {"repeat": "min"}, CONSTRAINTS, fallback) == ("mild", True)


@pytest.mark.parametrize(
    ("fallback", "expected"), [("nearest", "short_and_low_bleu"), ("fewest_violations", "short")]
)
def test_select_system_applies_fallback_if_no_system_is_feasible(fallback, expected):
    assert select_system(INFEASIBLE_SYSTEMS, {"repeat": "min"}, CONSTRAINTS, fallback) == (expected, False)


def test_select_system_breaks_ties_by_later_objective_and_then_order():
    systems = {index: {"repeat": 1, "bleu": bleu} for index, bleu in enumerate([29, 30, 30])}
    assert select_system(systems, {"repeat": "min"}).system == 0
    assert select_system(systems, {"repeat": "min", "bleu": "max"}).system == 1


@pytest.mark.parametrize(
    ("score", "is_satisfied", "deviation"),
    [(2, True, 0), (1.5, True, 1), (1, False, 2), (2.001, False, math.inf)],
)
def test_constraint_limits_are_inclusive_and_may_be_zero(score, is_satisfied, deviation):
    constraint = Constraint("repeat", 2, max_decrease=0.5, max_increase=0)
    assert constraint.is_satisfied({"repeat": score}) == is_satisfied
    assert constraint.compute_relative_deviation({"repeat": score}) == deviation
