import json
from types import SimpleNamespace

import pytest

from workflow.selection import select_candidate

# BLEU, Repeat, length
SYSTEMS = {
    "control": (30, 2.0, 20),
    "mild": (30.9, 1.9, 20.3),
    "worse": (29.4, 1.5, 20),
    "short": (30, 1.0, 19.5),
    "long": (30, 1.2, 20.5),
}
CONSTRAINTS = "bleu=0.5 length=2%"


def format_comparison(report_name, systems, *flags):
    metrics = {
        metric: {"systems": {name: {"mean": SYSTEMS[path][index]} for name, (path,) in systems.items()}}
        for index, metric in enumerate(("bleu", "repeat", "length"))
    }
    return json.dumps({"metrics": metrics})


def select(names, objective, baseline=None, constraints=""):
    workflow = SimpleNamespace(compare=format_comparison, log=print)
    return select_candidate(workflow, {name: name for name in names}, objective, "", baseline, constraints)


def test_select_candidate_excludes_systems_that_violate_bleu_or_length_constraint():
    choice = select(list(SYSTEMS)[1:], {"repeat": "min"}, "control", CONSTRAINTS)
    assert choice == ("mild", "short", " (without constraints: short)")


def test_select_candidate_selects_nearest_system_if_none_is_feasible():
    choice = select(["worse", "short"], {"repeat": "min"}, "control", CONSTRAINTS)
    assert choice[:2] == ("worse", "short") and f"no system is within {CONSTRAINTS}" in choice.remarks


@pytest.mark.parametrize(("baseline", "expected"), [(None, "control"), ("control", "worse")])
def test_select_candidate_never_selects_baseline(baseline, expected):
    names = [name for name in ("control", "worse") if name != baseline]
    assert select(names, {"bleu": "max"}, baseline) == (expected, expected, "")
