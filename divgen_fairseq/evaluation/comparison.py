"""Comparison of systems with a baseline, over training seeds and test segments."""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from divgen_fairseq.errors import InputError
from divgen_fairseq.evaluation.significance import Estimate, SeedScores, build_resampling_groups, estimate_sum
from divgen_fairseq.metrics.corpus import Corpus, Settings, assign_ids, build_corpora
from divgen_fairseq.metrics.registry import Metric
from divgen_fairseq.metrics.statistics import SegmentStatistics
from divgen_fairseq.progress import track_progress


@dataclass(frozen=True)
class MetricResult:
    """The result of one system on one metric.

    Args:
        scores: Each seed's score.
        sd: Their sample standard deviation, or None for a single seed.
        mean: Their mean.
        difference: The mean's difference from the baseline's, or None for the baseline.
    """

    scores: list[float]
    sd: float | None
    mean: Estimate
    difference: Estimate | None


class Comparison:
    """The outputs of several systems on one test set, with cached metric statistics.

    Args:
        systems: Each system's hypotheses for each seed, by name. The first system is the baseline.
        references: The lines of each set of references.
        dialogues: The dialogue id of each segment.
        settings: The scoring options.
        paired_seeds: Whether the i-th seeds of all systems are paired.
        sources: The source of each segment.
        nbest_outputs: The n-best lists of each output, in the order of `systems`.

    Attributes:
        systems: Each system's corpus for each seed, by name.
        baseline: The name of the first system.
        candidate_systems: The names of the other systems.
        corpus: The first corpus, for access to the references and settings that all corpora share.
        unit_ids: Each segment's resampling unit, consecutive from 0, of shape [segment_count].
        systems_with_duplicate_runs: The systems of which two seeds have identical outputs.
    """

    def __init__(
        self,
        systems: Mapping[str, Sequence[Sequence[str]]],
        references: Sequence[Sequence[str]],
        dialogues: Sequence[Hashable] | None,
        settings: Settings,
        paired_seeds: bool = False,
        sources: Sequence[str] | None = None,
        nbest_outputs: Sequence[Sequence[Sequence[str]] | None] = (),
    ) -> None:
        seed_counts = {name: len(outputs) for name, outputs in systems.items()}
        if paired_seeds and len(set(seed_counts.values())) > 1:
            description = ", ".join(f"{name} has {count}" for name, count in seed_counts.items())
            raise InputError(f"--paired-seeds needs the same number of files per system, but {description}.")
        all_outputs = list(itertools.chain(*systems.values()))
        corpora = build_corpora(all_outputs, references, dialogues, settings, sources, nbest_outputs)
        corpus_iterator = iter(corpora)
        self.systems = {
            name: list(itertools.islice(corpus_iterator, count)) for name, count in seed_counts.items()
        }
        self.baseline, *self.candidate_systems = systems
        self.corpus = corpora[0]
        self.unit_ids = _assign_resampling_units(corpora)
        self.paired_seeds = paired_seeds
        self.systems_with_duplicate_runs = [
            name
            for name, outputs in systems.items()
            if any(first == second for first, second in itertools.combinations(outputs, 2))
        ]
        self._statistics_cache: dict[tuple[str, str, int], SegmentStatistics] = {}

    def has_seed_variance(self, *systems: str) -> bool:
        """Return whether the variance over seeds can be estimated for all `systems`."""
        # Copies of one output would underestimate it.
        return all(
            len(self.systems[name]) > 1 and name not in self.systems_with_duplicate_runs for name in systems
        )

    def compute_results(
        self, metric: Metric, segment_indices: np.ndarray | None = None
    ) -> dict[str, MetricResult]:
        """Score every system, and test its difference from the baseline.

        Args:
            metric: The metric to compute.
            segment_indices: The segments to score. By default, the whole test set.

        Returns:
            Each system's result, by name.
        """
        unit_ids = self.unit_ids if segment_indices is None else self.unit_ids[segment_indices]
        group_ids = build_resampling_groups(unit_ids)
        scores_by_system = {
            name: self._compute_seed_scores(name, metric, segment_indices, group_ids)
            for name in track_progress(self.systems, metric.name)
        }
        return {
            name: MetricResult(
                scores=seed_scores.scores.tolist(),
                sd=float(seed_scores.scores.std(ddof=1)) if len(seed_scores.scores) > 1 else None,
                mean=estimate_sum([seed_scores], self.has_seed_variance(name)),
                difference=self._estimate_difference(name, scores_by_system),
            )
            for name, seed_scores in scores_by_system.items()
        }

    def _compute_seed_scores(
        self, system: str, metric: Metric, segment_indices: np.ndarray | None, group_ids: np.ndarray
    ) -> SeedScores:
        scores, jackknife_scores = [], []
        for seed_index, corpus in enumerate(self.systems[system]):
            key = (system, metric.name, seed_index)
            if key not in self._statistics_cache:
                self._statistics_cache[key] = metric.compute_statistics(corpus)
            statistics = self._statistics_cache[key]
            if segment_indices is not None:
                statistics = statistics.select_segments(segment_indices)
            scores.append(statistics.compute_score())
            jackknife_scores.append(statistics.compute_jackknife_scores(group_ids))
        return SeedScores(np.array(scores), np.array(jackknife_scores))

    def _estimate_difference(self, system: str, scores_by_system: dict[str, SeedScores]) -> Estimate | None:
        if system == self.baseline:
            return None
        scores, baseline_scores = scores_by_system[system], scores_by_system[self.baseline]
        terms = [scores - baseline_scores] if self.paired_seeds else [scores, -baseline_scores]
        return estimate_sum(terms, self.has_seed_variance(system, self.baseline), len(self.candidate_systems))


def _assign_resampling_units(corpora: Sequence[Corpus]) -> np.ndarray:
    first_corpus = corpora[0]
    if first_corpus.dialogues is not None:
        return first_corpus.dialogues
    if not first_corpus.references:
        return np.arange(len(first_corpus))
    # Test sets contain duplicate segments, which are not independent samples and so form one unit.
    texts = [*first_corpus.references, *(corpus.hypothesis for corpus in corpora)]
    return assign_ids(zip(*(text.lines for text in texts), strict=True))
