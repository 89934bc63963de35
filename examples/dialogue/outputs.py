"""The responses of several systems to one split, with their scores and intervals."""

from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np

from divgen_fairseq.evaluation.alignment import InputPaths, read_aligned_inputs
from divgen_fairseq.evaluation.significance import Estimate, SeedScores, build_resampling_groups, estimate_sum
from divgen_fairseq.fileio.text import read_lines
from divgen_fairseq.metrics import Settings
from divgen_fairseq.metrics.corpus import Corpus, Text, build_corpora
from divgen_fairseq.metrics.registry import METRICS

HUMAN, MISMATCHED = "human", "human, mismatched"


class SplitOutputs:
    """Each system's responses to one split, with `HUMAN` and `MISMATCHED` as additional systems.

    Args:
        data_directory: The output of `divgen prepare dialogue`.
        split: The name of the split.
        log_paths: The `fairseq-generate` logs, by system name.
        settings: The scoring options.
    """

    def __init__(
        self, data_directory: Path, split: str, log_paths: dict[str, Path], settings: Settings
    ) -> None:
        self.contexts = read_lines(str(data_directory / "text" / f"{split}.context"))
        reference_paths = [str(data_directory / "text" / f"{split}.response")]
        inputs = read_aligned_inputs(
            InputPaths(list(map(str, log_paths.values())), reference_paths, str(data_directory), split)
        )
        references, midpoint = list(inputs.references[0]), len(inputs.ids) // 2
        self.responses = dict(zip(log_paths, inputs.outputs, strict=True))
        self.responses |= {HUMAN: references, MISMATCHED: references[midpoint:] + references[:midpoint]}
        corpora = build_corpora(list(self.responses.values()), [references], inputs.dialogues, settings)
        self.corpora: dict[str, Corpus] = dict(zip(self.responses, corpora, strict=True))
        self._resampling_groups = build_resampling_groups(corpora[0].dialogues)
        self._get_statistics = cache(
            lambda system, metric: METRICS[metric].compute_statistics(self.corpora[system])
        )

    def compute_score(self, system: str, metric: str) -> float:
        """Return the corpus-level `metric` of `system`."""
        return self._get_statistics(system, metric).compute_score()

    def estimate_difference(self, system: str, baseline: str, metric: str) -> Estimate:
        """Return the `metric` of `system` minus that of `baseline`, with a jackknife interval."""
        differences = self._compute_seed_scores(system, metric) - self._compute_seed_scores(baseline, metric)
        return estimate_sum([differences], over_seeds=False)

    def estimate_ratio(self, system: str, baseline: str, metric: str) -> Estimate:
        """Return the `metric` of `system` divided by that of `baseline`, with a jackknife interval."""
        numerator = self._compute_seed_scores(system, metric)
        denominator = self._compute_seed_scores(baseline, metric)
        with np.errstate(all="ignore"):  # A baseline with only empty responses scores 0.
            ratios = SeedScores(
                numerator.scores / denominator.scores,
                numerator.jackknife_scores / denominator.jackknife_scores,
            )
            return estimate_sum([ratios], over_seeds=False)

    def _compute_seed_scores(self, system: str, metric: str) -> SeedScores:
        statistics = self._get_statistics(system, metric)
        jackknife_scores = statistics.compute_jackknife_scores(self._resampling_groups)
        return SeedScores(np.array([statistics.compute_score()]), jackknife_scores[None])


class TrainingBigrams:
    """The word bigrams of the training responses.

    Args:
        training_responses: The raw training responses.
        scored_text: A text whose tokenizer is applied to them.
    """

    def __init__(self, training_responses: Sequence[str], scored_text: Text) -> None:
        lines = scored_text.tokenize_lines(training_responses)
        self._bigrams = {bigram for line in lines for bigram in pairwise(line.split())}

    def format_unseen_percentage(self, corpus: Corpus) -> str:
        """Format the percentage of the hypothesis bigrams of `corpus` that do not occur in training."""
        lines = corpus.hypothesis.tokenize_lines(corpus.hypothesis.lines)
        is_unseen = [bigram not in self._bigrams for line in lines for bigram in pairwise(line.split())]
        return f"{100 * sum(is_unseen) / max(len(is_unseen), 1):.1f}"
