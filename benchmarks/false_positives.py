"""Measure the false positive rate of `divgen compare` by simulation.

Each trial samples a new test set, new seeds and their outputs, as text, and runs the real comparison on them.

    python benchmarks/false_positives.py [--trials 1000] [SCENARIO ...]
"""

import argparse
from dataclasses import dataclass

import numpy as np

from divgen_fairseq.evaluation.comparison import Comparison
from divgen_fairseq.metrics import Settings
from divgen_fairseq.metrics.registry import METRICS
from divgen_fairseq.progress import track_progress

METRIC_NAMES = ("bleu", "repeat", "dist-1", "dist-2")
LINE_COUNT, MAX_LENGTH, VOCAB_SIZE = 200, 20, 5000
WORDS = np.array([f"w{rank}" for rank in range(VOCAB_SIZE)], dtype=object)


@dataclass(frozen=True)
class Scenario:
    """The design of a simulated experiment."""

    description: str
    seed_count: int = 3
    # The standard deviation of quality over seeds, in logits, for the baseline and for the other systems.
    seed_std: tuple[float, float] = (0.3, 0.3)
    system_count: int = 2
    lines_per_dialogue: int = 1
    paired_seeds: bool = False
    # The other systems' mean quality minus the baseline's, in logits.
    true_difference: float = 0.0


SCENARIOS = {
    "three": Scenario("3 seeds that vary"),
    "five": Scenario("5 seeds that vary", seed_count=5),
    "two": Scenario("2 seeds that vary", seed_count=2),
    "slight": Scenario("3 seeds that vary slightly", seed_std=(0.08, 0.08)),
    "steady": Scenario("3 seeds that do not vary", seed_std=(0, 0)),
    "unequal": Scenario("3 seeds, one method 4 times as variable", seed_std=(0.1, 0.4)),
    "dialogues": Scenario("3 seeds, dialogues of 5 lines", lines_per_dialogue=5),
    "systems": Scenario("3 seeds, 4 systems: any of 3 comparisons", system_count=4),
    "paired": Scenario("3 paired seeds", paired_seeds=True),
    "different": Scenario("3 seeds, methods that differ: interval misses the truth", true_difference=1.0),
    "files": Scenario("1 seed, seeds do not vary", seed_count=1, seed_std=(0, 0)),
    "files-dialogues": Scenario(
        "the same, with dialogues", seed_count=1, seed_std=(0, 0), lines_per_dialogue=5
    ),
    "misread": Scenario("1 seed, seeds vary: a verdict on files misread as one on methods", seed_count=1),
}


def sample_words(rng: np.random.Generator, quality: np.ndarray | float) -> np.ndarray:
    """Sample [LINE_COUNT, MAX_LENGTH] word ids by Zipf's law. A lower `quality` favors frequent words."""
    return (VOCAB_SIZE ** (rng.random((LINE_COUNT, MAX_LENGTH)) ** np.exp(-0.3 * quality))).astype(int) - 1


def sample_output(rng: np.random.Generator, reference: np.ndarray, quality: np.ndarray) -> np.ndarray:
    """Sample hypotheses in which each word is correct, a repeat of an earlier word, or random.

    Args:
        rng: The random number generator.
        reference: Word ids of shape [LINE_COUNT, MAX_LENGTH].
        quality: The logit of the probability that a word is correct, of shape [LINE_COUNT, 1].
    """
    is_correct = rng.random(reference.shape) < 1 / (1 + np.exp(-quality))
    word_ids = np.where(is_correct, reference, sample_words(rng, quality))
    is_repeat = ~is_correct & (rng.random(reference.shape) < 0.3)
    return np.where(is_repeat, np.roll(word_ids, 2, axis=1), word_ids)


def sample_comparison(rng: np.random.Generator, scenario: Scenario) -> Comparison:
    """Sample a test set and the outputs of all systems and seeds of `scenario`, using `rng`."""
    dialogues = np.arange(LINE_COUNT) // scenario.lines_per_dialogue
    lengths = rng.integers(4, MAX_LENGTH + 1, LINE_COUNT)
    reference = sample_words(rng, 0.0)

    def sample_unit_effects(std: float) -> np.ndarray:
        return rng.normal(0, std, LINE_COUNT)[dialogues, None]

    def decode_lines(word_ids: np.ndarray) -> list[str]:
        rows = WORDS[word_ids].tolist()
        return [" ".join(words[:length]) for words, length in zip(rows, lengths, strict=True)]

    unit_effects = sample_unit_effects(0.8)
    pair_effects = rng.normal(0, 0.6 * scenario.paired_seeds, scenario.seed_count)
    systems = {}
    for system_index in range(scenario.system_count):
        is_candidate = system_index > 0
        # Methods that are equal on average still differ on individual units, for every seed.
        quality = unit_effects + sample_unit_effects(0.4) + scenario.true_difference * is_candidate
        seed_effects = pair_effects + rng.normal(0, scenario.seed_std[is_candidate], scenario.seed_count)
        systems[str(system_index)] = [
            decode_lines(sample_output(rng, reference, quality + seed_effect + sample_unit_effects(0.4)))
            for seed_effect in seed_effects
        ]
    return Comparison(systems, [decode_lines(reference)], dialogues, Settings(), scenario.paired_seeds)


def measure_error_rates(
    scenario: Scenario, trial_count: int, metric_names: tuple[str, ...] = METRIC_NAMES
) -> dict[str, float]:
    """Measure the percentage of trials in which any confidence interval excludes the true difference.

    Args:
        scenario: The simulated experiment.
        trial_count: The number of independent trials.
        metric_names: The metrics to test.

    Returns:
        The percentage for each metric.
    """
    rng = np.random.default_rng(0)
    estimates: dict[str, list] = {name: [] for name in metric_names}
    for _ in track_progress(range(trial_count), scenario.description):
        comparison = sample_comparison(rng, scenario)
        for name in metric_names:
            results = comparison.compute_results(METRICS[name])
            differences = [results[system].difference for system in comparison.candidate_systems]
            estimates[name].append(
                [(estimate.value, estimate.low, estimate.high) for estimate in differences]
            )
    rates = {}
    for name in metric_names:
        value, low, high = np.moveaxis(estimates[name], -1, 0)
        # The true difference is by definition its mean over test sets and seeds.
        true_value = value.mean() if scenario.true_difference else 0
        rates[name] = 100 * float(((true_value < low) | (high < true_value)).any(axis=1).mean())
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help=f"any of {', '.join(SCENARIOS)}")
    parser.add_argument("--trials", type=int, default=1000)
    args = parser.parse_args()
    if unknown_names := set(args.scenarios) - set(SCENARIOS):
        parser.error(f"no scenario {unknown_names.pop()!r}: choose from {', '.join(SCENARIOS)}")
    print(f"| Scenario | {' | '.join(METRIC_NAMES)} |\n|---|{'---:|' * len(METRIC_NAMES)}")
    for name in args.scenarios or SCENARIOS:
        rates = measure_error_rates(SCENARIOS[name], args.trials).values()
        print(
            f"| {SCENARIOS[name].description} | {' | '.join(f'{rate:.1f}%' for rate in rates)} |", flush=True
        )


if __name__ == "__main__":
    main()
