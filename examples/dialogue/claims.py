"""Tests the ITF poster's claim and the diversity goal against confidence intervals."""

from itertools import product

from dialogue.outputs import HUMAN, SplitOutputs
from divgen_fairseq.evaluation.significance import Estimate
from divgen_fairseq.report.tables import Table

# The goal: lower bounds on DIST-1 relative to the baseline and to humans, and on the change in BLEU-2.
MIN_BASELINE_RATIO, MIN_HUMAN_RATIO, MIN_BLEU_CHANGE = 3, 0.8, -0.3


def format_estimate(estimate: Estimate, sign: str = "+") -> str:
    """Format `estimate` with its interval, if it has one. `sign` is the sign option of the format spec."""
    interval = "" if estimate.low is None else f" [{estimate.low:{sign}.2f}, {estimate.high:{sign}.2f}]"
    return f"{estimate.value:{sign}.2f}{interval}"


def evaluate_claim(*conditions: tuple[Estimate, float]) -> str:
    """Return "held", "failed", "not shown" or "not tested".

    Args:
        conditions: Pairs of an estimate and a lower bound. The claim holds if every interval is above its
            bound, and fails if any interval is entirely at or below it.
    """
    if any(estimate.low is None for estimate, _ in conditions):
        return "not tested"
    if all(estimate.low > bound for estimate, bound in conditions):
        return "held"
    return "failed" if any(estimate.high <= bound for estimate, bound in conditions) else "not shown"


def build_poster_claim_table(test: SplitOutputs) -> Table:
    """Build the table that compares each ITF system in `test` with each MMI system."""
    itf_systems = [system for system in test.responses if system.startswith("ITF")]
    mmi_systems = [system for system in test.responses if system.startswith("MMI")]
    rows = []
    for itf_system, mmi_system in product(itf_systems, mmi_systems):
        gains = [test.estimate_difference(itf_system, mmi_system, metric) for metric in ("bleu-2", "dist-1")]
        verdict = evaluate_claim(*((gain, 0) for gain in gains))
        rows.append([itf_system, mmi_system, *map(format_estimate, gains), verdict])
    return Table(
        "The poster's claim: ITF beats MMI on both BLEU-2 and DIST-1",
        ["system", "against", "bleu-2 gained", "dist-1 gained", "verdict"],
        rows,
        "llrrl",
    )


def build_goal_table(test: SplitOutputs, baseline: str, *systems: str) -> Table:
    """Build the table that tests each system against the diversity and BLEU-2 bounds.

    Args:
        test: The outputs on the test split.
        baseline: The name of the baseline system.
        systems: The names of the systems to test.
    """
    rows = []
    for system in systems:
        baseline_ratio = test.estimate_ratio(system, baseline, "dist-1")
        human_ratio = test.estimate_ratio(system, HUMAN, "dist-1")
        bleu_change = test.estimate_difference(system, baseline, "bleu-2")
        verdict = evaluate_claim(
            (baseline_ratio, MIN_BASELINE_RATIO),
            (human_ratio, MIN_HUMAN_RATIO),
            (bleu_change, MIN_BLEU_CHANGE),
        )
        ratio_cells = [format_estimate(ratio, sign="") for ratio in (baseline_ratio, human_ratio)]
        rows.append([system, *ratio_cells, format_estimate(bleu_change), verdict])
    return Table(
        f"The goal: {MIN_BASELINE_RATIO} times the DIST-1 of {baseline}, {MIN_HUMAN_RATIO} of the human one, "
        "and no lower BLEU-2",
        ["system", f"dist-1 / {baseline}", "dist-1 / human", f"bleu-2 over {baseline}", "verdict"],
        rows,
        "lrrrl",
        [
            "A claim held if every 95% interval is above its bound, and failed if one is below it. The bound "
            f"for BLEU-2 is {MIN_BLEU_CHANGE}. Intervals are not corrected for multiple comparisons, and "
            "cover test dialogues, not training seeds: another seed may reverse a small difference."
        ],
    )
