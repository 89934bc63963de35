"""Per-segment sufficient statistics, from which any subset of a test set is scored without recounting."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from divgen_fairseq.metrics.corpus import iter_batch_slices
from divgen_fairseq.metrics.ngrams import Tokens

# Maps the statistics' totals over segments to a score.
ScoreFunction = Callable[[list[float]], float]


class SegmentStatistics(Protocol):
    """The statistics of one metric on one corpus. `SummedStatistics` implements this for most metrics."""

    def compute_score(self) -> float:
        """Return the score of all segments."""

    def compute_details(self) -> dict[str, int]:
        """Return the totals that are reported with the score."""

    def select_segments(self, indices: np.ndarray) -> "SegmentStatistics":
        """Return the statistics of the segments at `indices`."""

    def compute_jackknife_scores(self, group_ids: np.ndarray) -> np.ndarray:
        """Compute the score with each group of segments left out in turn.

        Args:
            group_ids: Each segment's group, consecutive from 0, of shape [segment_count].

        Returns:
            Scores of shape [group_count].
        """


@dataclass(frozen=True)
class SummedStatistics:
    """The `SegmentStatistics` of a score that is a function of sums over segments.

    Args:
        rows: The statistics, of shape [segment_count, statistic_count].
        score_function: Maps the column sums of `rows` to the score. They are 0 if no segment is left.
        detail_names: The names of the leading columns, whose sums are reported with the score.
    """

    rows: np.ndarray
    score_function: ScoreFunction
    detail_names: Sequence[str] = ()

    def compute_score(self) -> float:
        return float(self.score_function(self.rows.sum(axis=0).tolist()))

    def compute_details(self) -> dict[str, int]:
        return {name: int(self.rows[:, index].sum()) for index, name in enumerate(self.detail_names)}

    def select_segments(self, indices: np.ndarray) -> "SummedStatistics":
        return replace(self, rows=self.rows[indices])

    def compute_jackknife_scores(self, group_ids: np.ndarray) -> np.ndarray:
        group_totals = np.column_stack([np.bincount(group_ids, column) for column in self.rows.T])
        jackknife_totals = group_totals.sum(axis=0) - group_totals
        return np.array([self.score_function(totals) for totals in jackknife_totals.tolist()])


def compute_ratio(totals: list[float]) -> float:
    """Return `totals[0] / totals[1]`, or 0 if the denominator is 0."""
    return totals[0] / totals[1] if totals[1] else 0.0


def compute_percentage(totals: list[float]) -> float:
    """Return `compute_ratio(totals)` as a percentage."""
    return 100 * compute_ratio(totals)


def build_mean_statistics(
    values: np.ndarray, detail_name: str | None = None, score_function: ScoreFunction = compute_ratio
) -> SummedStatistics:
    """Build the statistics of a mean over segments.

    Args:
        values: Each segment's value, of shape [segment_count].
        detail_name: The name under which the sum of `values` is reported, if any.
        score_function: Maps that sum and the number of segments to the score.
    """
    rows = np.column_stack([values, np.ones_like(values)])
    return SummedStatistics(rows, score_function, (detail_name, "lines") if detail_name else ())


def map_batches(
    function: Callable[[list[Tokens]], np.ndarray], texts: Sequence[Tokens], progress_label: str
) -> np.ndarray:
    """Apply a function to batches of aligned segments, and concatenate the results.

    Args:
        function: Maps one batch of each text to an array of shape [batch_size, ...].
        texts: Texts with equal numbers of segments.
        progress_label: The label of the progress bar.

    Returns:
        An array of shape [segment_count, ...].
    """
    batches = iter_batch_slices(len(texts[0]), progress_label)
    return np.concatenate([function([text[batch] for text in texts]) for batch in batches])
