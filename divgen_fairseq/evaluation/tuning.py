"""The search of `divgen tune` for decoding flags. It is deterministic given the scores, so it can resume."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from divgen_fairseq.evaluation.selection import Constraint, Scores, select_system

METRIC_NAMES = ("bleu", "chrf", "repeat", "repeat-content", "loops", "repeat-missing", "length")
MAX_DECODE_COUNT = 10
MAX_BASELINE_DECODE_COUNT = 5
# The largest relative difference between the mean lengths of the recommendation and the best baseline.
LENGTH_TOLERANCE = 0.05

_INITIAL_LENGTH_PENALTIES = (1.0, 1.7)
# A rule that changes the mean length by more than this fraction is retried at another length penalty.
_LENGTH_RETRY_THRESHOLD = 0.02
_LENGTH_RETRY_STEP = 0.5
_STRENGTHS = (0.25, 0.5, 1, 1.5, 2, 3)


@dataclass(frozen=True)
class Method:
    """A decoding rule and its settings.

    Attributes:
        name: The label in the plot.
        flag_template: The rule's flags, with `{}` for the value.
        values: The values to search, weakest first.
        initial_index: The index of the value that is decoded first.
    """

    name: str
    flag_template: str
    values: tuple[float, ...]
    initial_index: int


BASELINE = Method("baseline", "", (0,), 0)
RULES = (
    Method("repeat control", "--repeat-control {}", _STRENGTHS, 2),
    Method("flat penalty", "--repeat-control {} --repeat-expectation none", _STRENGTHS, 2),
    Method("n-gram blocking", "--no-repeat-ngram-size {}", (6, 4, 3, 2), 2),
)


@dataclass(frozen=True)
class Trial:
    """The settings of one decode: `method.values[value_index]` and a length penalty."""

    method: Method
    value_index: int
    length_penalty: float

    @property
    def flags(self) -> list[str]:
        """The settings as flags of fairseq-generate."""
        rule_flags = self.method.flag_template.format(self.method.values[self.value_index])
        return [*rule_flags.split(), "--lenpen", f"{self.length_penalty:g}"]


# In the order of decoding.
TrialScores = Mapping[Trial, Scores]


def run_search(score_trial: Callable[[Trial], Scores], tolerance: float) -> TrialScores:
    """Tune the baseline's length penalty and then the rules, in at most `MAX_DECODE_COUNT` trials.

    Args:
        score_trial: Decodes with a trial's flags, and returns the scores of `METRIC_NAMES`.
        tolerance: The BLEU that the recommendation may lose against the best baseline.
    """
    results: dict[Trial, Scores] = {}
    for propose_trials, limit in (
        (lambda: _propose_baselines(results), MAX_BASELINE_DECODE_COUNT),
        (lambda: _propose_rules(results, tolerance), MAX_DECODE_COUNT),
    ):
        while len(results) < limit:
            trial = next((trial for trial in propose_trials() if trial not in results), None)
            if trial is None:
                break
            results[trial] = score_trial(trial)
    return results


def select_baseline(results: TrialScores) -> Trial:
    """Return the trial without a rule that has the highest BLEU.

    Args:
        results: The scores of each trial.
    """
    baselines = {trial: scores for trial, scores in results.items() if trial.method == BASELINE}
    return select_system(baselines, {"bleu": "max"}).system


def select_winner(results: TrialScores, tolerance: float) -> Trial:
    """Return the trial with the lowest Repeat within the limits on BLEU and length. It may be a baseline.

    Args:
        results: The scores of each trial.
        tolerance: The BLEU that the winner may lose against the best baseline.
    """
    constraints = _build_constraints(results[select_baseline(results)], tolerance)
    return select_system(results, {"repeat": "min", "bleu": "max"}, constraints).system


def _build_constraints(baseline_scores: Scores, tolerance: float) -> list[Constraint]:
    length_limit = LENGTH_TOLERANCE * baseline_scores["length"]
    return [
        Constraint("bleu", baseline_scores["bleu"], max_decrease=tolerance),
        Constraint("length", baseline_scores["length"], max_decrease=length_limit, max_increase=length_limit),
    ]


def _is_length_penalty_effective(results: TrialScores) -> bool:
    """Return whether the scores depend on the length penalty. In greedy search they do not."""
    first, second = (results[Trial(BASELINE, 0, penalty)] for penalty in _INITIAL_LENGTH_PENALTIES)
    return first != second


def _propose_baselines(results: TrialScores) -> Iterator[Trial]:
    """Yield length penalties that first bracket the maximum of BLEU, and then bisect the bracket."""
    yield from (Trial(BASELINE, 0, penalty) for penalty in _INITIAL_LENGTH_PENALTIES)
    if not _is_length_penalty_effective(results):
        return
    penalties = sorted(trial.length_penalty for trial in results)
    best_penalty = select_baseline(results).length_penalty
    index = penalties.index(best_penalty)
    if index == 0:
        candidates = [best_penalty - 0.5]
    elif index == len(penalties) - 1:
        candidates = [best_penalty * 1.5]
    else:
        neighbors = [Trial(BASELINE, 0, penalties[index + offset]) for offset in (-1, 1)]
        # The wider interval is the less explored one.
        neighbors.sort(key=lambda trial: -abs(trial.length_penalty - best_penalty))
        candidates = [(best_penalty + trial.length_penalty) / 2 for trial in neighbors]
    yield from (Trial(BASELINE, 0, round(penalty, 1)) for penalty in candidates)


def _propose_rules(results: TrialScores, tolerance: float) -> Iterator[Trial]:
    """Yield each rule's initial setting, and then the neighbors of the trials, best trial first."""
    baseline = select_baseline(results)
    yield from (Trial(method, method.initial_index, baseline.length_penalty) for method in RULES)
    baseline_scores = results[baseline]
    constraints = _build_constraints(baseline_scores, tolerance)

    def compute_deviation(trial: Trial) -> float:
        return max(constraint.compute_relative_deviation(results[trial]) for constraint in constraints)

    def estimate_feasible_reduction(trial: Trial) -> float:
        """Scale the reduction in Repeat down linearly, to the point where the constraints would hold."""
        return (baseline_scores["repeat"] - results[trial]["repeat"]) / max(1, compute_deviation(trial))

    rule_trials = [trial for trial in results if trial.method != BASELINE]
    for trial in sorted(rule_trials, key=estimate_feasible_reduction, reverse=True):
        is_feasible = compute_deviation(trial) <= 1
        length_difference = results[trial]["length"] - baseline_scores["length"]
        if (
            not is_feasible
            and trial.length_penalty == baseline.length_penalty
            and abs(length_difference) > _LENGTH_RETRY_THRESHOLD * baseline_scores["length"]
            and _is_length_penalty_effective(results)
        ):
            step = _LENGTH_RETRY_STEP if length_difference < 0 else -_LENGTH_RETRY_STEP
            yield replace(trial, length_penalty=round(trial.length_penalty + step, 1))
        value_index = trial.value_index + (1 if is_feasible else -1)
        if 0 <= value_index < len(trial.method.values):
            yield replace(trial, value_index=value_index)
