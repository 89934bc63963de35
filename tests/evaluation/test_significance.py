"""The significance tests, compared with the textbook tests that they reduce to, and in simulation."""

import numpy as np
import pytest
from scipy import stats

from benchmarks.false_positives import SCENARIOS, measure_error_rates
from divgen_fairseq.evaluation.significance import SeedScores, build_resampling_groups, estimate_sum


def build_seed_scores(values):
    """Return the scores of a metric that is the mean of `values`, of shape [seed_count, unit_count]."""
    return SeedScores(
        values.mean(axis=1), (values.sum(axis=1, keepdims=True) - values) / (values.shape[1] - 1)
    )


def assert_matches_t_test(estimate, test_result, level=0.95):
    assert (estimate.low, estimate.high) == pytest.approx(tuple(test_result.confidence_interval(level)))
    assert estimate.p == pytest.approx(min(1, test_result.pvalue * 0.05 / (1 - level)))


@pytest.mark.parametrize("comparison_count", [1, 4])
def test_estimate_sum_equals_paired_t_test_with_one_seed(comparison_count):
    baseline, candidate = np.random.default_rng(0).normal([[[0]], [[0.5]]], size=(2, 1, 40))
    estimate = estimate_sum(
        [build_seed_scores(candidate), -build_seed_scores(baseline)],
        over_seeds=False,
        comparison_count=comparison_count,
    )
    assert_matches_t_test(estimate, stats.ttest_rel(candidate[0], baseline[0]), 1 - 0.05 / comparison_count)


def test_estimate_sum_equals_welch_test_without_unit_variance():
    baseline, candidate = np.array([1.0, 1.4, 0.9]), np.array([2.0, 1.1, 3.2, 2.6])
    estimate = estimate_sum(
        [build_seed_scores(np.tile(candidate, (20, 1)).T), -build_seed_scores(np.tile(baseline, (20, 1)).T)],
        over_seeds=True,
    )
    assert_matches_t_test(estimate, stats.ttest_ind(candidate, baseline, equal_var=False))


def test_estimate_sum_equals_two_way_anova():
    rng = np.random.default_rng(1)
    seed_count, unit_count = 4, 30
    values = (
        rng.normal(size=(seed_count, 1))
        + rng.normal(size=unit_count)
        + rng.normal(size=(seed_count, unit_count))
    )
    residuals = values - values.mean(axis=0) - values.mean(axis=1, keepdims=True) + values.mean()
    residual_variance = (residuals**2).sum() / (seed_count - 1) / (unit_count - 1)
    seed_variance = values.mean(axis=1).var(ddof=1) / seed_count
    unit_variance = values.mean(axis=0).var(ddof=1) / unit_count - residual_variance / seed_count / unit_count
    df = (seed_variance + unit_variance) ** 2 / (
        seed_variance**2 / (seed_count - 1) + unit_variance**2 / (unit_count - 1)
    )
    expected = stats.t.interval(0.95, df, values.mean(), (seed_variance + unit_variance) ** 0.5)
    estimate = estimate_sum([build_seed_scores(values)], over_seeds=True)
    assert (estimate.low, estimate.high) == pytest.approx(expected)


def test_estimate_sum_keeps_interval_width_if_seed_means_are_equal():
    values = np.random.default_rng(2).normal(size=(3, 50))
    equal_mean_scores = build_seed_scores(values - values.mean(axis=1, keepdims=True) + 0.01)
    assert estimate_sum([equal_mean_scores], True).low <= estimate_sum([equal_mean_scores], False).low < 0


def test_estimate_sum_finds_no_difference_for_equal_scores():
    scores = build_seed_scores(np.random.default_rng(3).normal(size=(3, 50)))
    estimate = estimate_sum([scores - scores], over_seeds=True)
    assert (estimate.low, estimate.high, estimate.p) == (0, 0, 1)


def test_resampling_groups_have_equal_sizes_and_complete_dialogues():
    dialogues = np.repeat(np.arange(0, 100, 2), 3)
    groups = build_resampling_groups(dialogues, 10)
    assert len(set(zip(dialogues, groups, strict=True))) == 50
    assert np.bincount(groups).tolist() == [15] * 10


@pytest.mark.parametrize("scenario", ["three", "files-dialogues"])
def test_comparison_has_nominal_false_positive_rate(scenario):
    """A short run of the simulation in the docs. 10% is three standard errors above 5%."""
    for rate in measure_error_rates(SCENARIOS[scenario], 200, ("repeat", "dist-2")).values():
        assert 1 <= rate <= 10


def test_simulation_shows_false_positives_if_seed_variance_is_ignored():
    assert measure_error_rates(SCENARIOS["misread"], 40, ("dist-2",))["dist-2"] > 25
