import random

import pytest

from divgen_fairseq.evaluation.tuning import (
    BASELINE,
    RULES,
    Trial,
    run_search,
    select_baseline,
    select_winner,
)

REPEAT_CONTROL = RULES[0]


def make_score_function(best_penalty=1.0, bleu_cost=0.0, length_cost=0.0):
    """Return synthetic scores, in which only repeat control helps, at costs proportional to its strength."""

    def score_trial(trial):
        strength = trial.method.values[trial.value_index] if trial.method == REPEAT_CONTROL else 0
        effective_penalty = trial.length_penalty - length_cost * strength
        return {
            "bleu": 30 - (effective_penalty - best_penalty) ** 2 - bleu_cost * strength,
            "repeat": 3 / (1 + strength),
            "length": 20 + 2 * effective_penalty,
        }

    return score_trial


@pytest.mark.parametrize("best_penalty", [0.2, 0.6, 1.0, 1.4, 2.0, 2.5, 3.5])
def test_search_finds_best_baseline_length_penalty(best_penalty):
    results = run_search(make_score_function(best_penalty), 0.2)
    assert select_baseline(results).length_penalty == pytest.approx(best_penalty, abs=0.4)


@pytest.mark.parametrize(
    ("costs", "expected_flags"),
    [
        ({}, "--repeat-control 2 --lenpen 1"),
        ({"bleu_cost": 0.3}, "--repeat-control 0.5 --lenpen 1"),
        ({"length_cost": 0.6}, "--repeat-control 1.5 --lenpen 1.5"),
    ],
)
def test_search_adapts_strength_and_length_penalty_to_scores(costs, expected_flags):
    results = run_search(make_score_function(**costs), 0.2)
    assert " ".join(select_winner(results, 0.2).flags) == expected_flags


def test_search_decodes_at_most_ten_distinct_trials_for_random_scores():
    rng, trials = random.Random(0), []

    def score_trial(trial):
        trials.append(trial)
        return {name: rng.choice([0, 1, rng.uniform(0, 30)]) for name in ("bleu", "repeat", "length")}

    for tolerance in [0, 0.2, 100] * 50:
        trials.clear()
        run_search(score_trial, tolerance)
        assert len({tuple(trial.flags) for trial in trials}) == len(trials) <= 10
        assert {trial.method for trial in trials} == {BASELINE, *RULES}


def test_search_stops_tuning_length_penalty_without_effect():
    results = run_search(lambda trial: {"bleu": 20, "repeat": 1, "length": 10}, 0.2)
    assert [trial.length_penalty for trial in results if trial.method == BASELINE] == [1, 1.7]
    assert select_winner(results, 0.2) == Trial(BASELINE, 0, 1)


def test_select_winner_keeps_bleu_and_length_of_best_baseline():
    results = {
        trial: {"bleu": bleu, "repeat": repeat, "length": length}
        for trial, bleu, repeat, length in [
            (Trial(BASELINE, 0, 1), 20.0, 2.5, 18),
            (Trial(BASELINE, 0, 2), 21.0, 3.0, 20),
            (Trial(REPEAT_CONTROL, 0, 2), 20.9, 1.5, 19.1),
            (Trial(REPEAT_CONTROL, 1, 2), 20.7, 1.0, 20),
            (Trial(REPEAT_CONTROL, 2, 2), 21.5, 1.0, 18.9),
        ]
    }
    assert select_winner(results, 0.2) == Trial(REPEAT_CONTROL, 0, 2)
    assert select_winner(results, 0) == Trial(BASELINE, 0, 2)
