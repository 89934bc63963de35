"""Confidence intervals and significance tests over training seeds and test data. The manual derives them.

The resampling unit is a segment or a dialogue. The variance over units comes from the jackknife. A bootstrap
would bias DIST, because sampling a unit twice duplicates its n-grams.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtr, stdtrit

SIGNIFICANCE_LEVEL = 0.05
# With more units than this, the jackknife leaves out groups of them.
MAX_GROUP_COUNT = 1000
# With fewer units, the t distribution is too poor an approximation to report an interval.
MIN_UNIT_COUNT = 10


@dataclass(frozen=True)
class SeedScores:
    """The scores of one system on one metric.

    Args:
        scores: Each seed's score, of shape [seed_count].
        jackknife_scores: Each seed's score with each group left out, of shape [seed_count, group_count].
    """

    scores: np.ndarray
    jackknife_scores: np.ndarray

    def __neg__(self) -> "SeedScores":
        return SeedScores(-self.scores, -self.jackknife_scores)

    def __sub__(self, other: "SeedScores") -> "SeedScores":
        return SeedScores(self.scores - other.scores, self.jackknife_scores - other.jackknife_scores)


@dataclass(frozen=True)
class Estimate:
    """A point estimate. The other fields are None if there are fewer than `MIN_UNIT_COUNT` units.

    Args:
        value: The estimate.
        low: The lower bound of its confidence interval.
        high: The upper bound of its confidence interval.
        p: The two-sided p-value under the null hypothesis that the true value is 0.
    """

    value: float
    low: float | None = None
    high: float | None = None
    p: float | None = None

    @property
    def significant(self) -> bool:
        """Whether `p` is below `SIGNIFICANCE_LEVEL`."""
        return self.p is not None and self.p < SIGNIFICANCE_LEVEL


def build_resampling_groups(unit_ids: np.ndarray, max_group_count: int = MAX_GROUP_COUNT) -> np.ndarray:
    """Assign the resampling units to groups of equal size, with a fixed random seed.

    Args:
        unit_ids: Each segment's unit, of shape [segment_count].
        max_group_count: The number of groups, unless there are fewer units.

    Returns:
        Each segment's group, consecutive from 0, of shape [segment_count].
    """
    distinct_ids, unit_indices = np.unique(unit_ids, return_inverse=True)
    # numpy guarantees that the stream of RandomState, unlike that of Generator, never changes.
    permutation = np.random.RandomState(0).permutation(len(distinct_ids))
    return (permutation % min(max_group_count, len(distinct_ids)))[unit_indices]


def estimate_sum(terms: Sequence[SeedScores], over_seeds: bool, comparison_count: int = 1) -> Estimate:
    """Estimate the sum of several mean scores, such as a system's and the negated baseline's.

    Args:
        terms: Scores with the same resampling groups and independent seeds. Each is averaged over its seeds.
        over_seeds: Whether the interval covers the variance over seeds as well as that over units.
        comparison_count: The number of simultaneous estimates, for the Bonferroni correction.
    """
    value = float(sum(term.scores.mean() for term in terms))
    group_count = terms[0].jackknife_scores.shape[1]
    if group_count < MIN_UNIT_COUNT:
        return Estimate(value)
    jackknife_sums = np.sum([term.jackknife_scores.mean(axis=0) for term in terms], axis=0)
    unit_variance = float(_compute_jackknife_variance(jackknife_sums))
    # Each t-test is a variance and its degrees of freedom.
    t_tests = [(unit_variance, group_count - 1.0)]
    if over_seeds:
        t_tests.append(_compute_total_variance(terms, unit_variance))
    # Report the more conservative test. Few seeds often underestimate the variance, and an interval for the
    # methods must not be narrower than the one for these particular outputs.
    quantile = 1 - SIGNIFICANCE_LEVEL / 2 / comparison_count
    margin = max(float(stdtrit(df, quantile)) * variance**0.5 for variance, df in t_tests)
    p_value = max(_compute_p_value(value, variance, df) for variance, df in t_tests)
    return Estimate(value, value - margin, value + margin, min(1.0, p_value * comparison_count))


def _compute_jackknife_variance(jackknife_scores: np.ndarray) -> np.ndarray:
    return (jackknife_scores.shape[-1] - 1) * jackknife_scores.var(axis=-1)


def _compute_total_variance(terms: Sequence[SeedScores], unit_variance: float) -> tuple[float, float]:
    """Return the variance of the sum over seeds and units, and its Satterthwaite degrees of freedom."""
    components = []
    main_effect_variance = unit_variance
    for term in terms:
        seed_count = len(term.scores)
        components.append((term.scores.var(ddof=1) / seed_count, seed_count - 1))
        # The seed-by-unit interaction is in both the seed variance and the jackknife's. Count it once.
        residuals = term.jackknife_scores - term.jackknife_scores.mean(axis=0)
        interaction_variance = _compute_jackknife_variance(residuals).sum() / (seed_count - 1)
        main_effect_variance -= interaction_variance / seed_count
    components.append((max(main_effect_variance, 0.0), terms[0].jackknife_scores.shape[1] - 1))
    total_variance = float(sum(variance for variance, _ in components))
    if not total_variance:
        return total_variance, 1.0
    return total_variance, float(
        1 / sum((variance / total_variance) ** 2 / df for variance, df in components)
    )


def _compute_p_value(value: float, variance: float, df: float) -> float:
    if abs(value) < 1e-12:  # Rounding error, as when the same scores are summed in another order.
        return 1.0
    return float(2 * stdtr(df, -abs(value) / variance**0.5)) if variance else 0.0
