"""Line-by-line differences between each system's first output and the baseline's, for the HTML report."""

from dataclasses import dataclass

import numpy as np

from divgen_fairseq.evaluation.comparison import Comparison
from divgen_fairseq.metrics.corpus import Corpus
from divgen_fairseq.metrics.registry import METRICS
from divgen_fairseq.report.tables import Table


@dataclass(frozen=True)
class LineChanges:
    """Per-line values of shape [system_count, line_count]. Row 0 is the baseline.

    Attributes:
        is_changed: Whether the text differs from the baseline's, after subword merging and NFC.
        chrf: The sentence chrF, or None without references.
    """

    is_changed: np.ndarray
    chrf: np.ndarray | None


def compute_line_changes(comparison: Comparison) -> LineChanges:
    """Compare each system's first seed with the baseline's first seed.

    Args:
        comparison: The systems and the test set.
    """
    corpora = [seed_corpora[0] for seed_corpora in comparison.systems.values()]
    lines = np.array([corpus.hypothesis.lines for corpus in corpora], dtype=object)
    chrf = np.array(list(map(_compute_sentence_chrf, corpora))) if comparison.corpus.references else None
    return LineChanges(lines != lines[0], chrf)


def build_change_table(comparison: Comparison, changes: LineChanges) -> Table:
    """Return the number and fraction of lines that each system changed, and that lost or gained chrF.

    Args:
        comparison: The systems and the test set.
        changes: The result of `compute_line_changes`.
    """
    masks = {"changed": changes.is_changed}
    if changes.chrf is not None:
        masks |= {"lower chrF": changes.chrf < changes.chrf[0], "higher chrF": changes.chrf > changes.chrf[0]}
    rows = [
        [system, *(f"{mask[index].sum():,} ({mask[index].mean():.1%})" for mask in masks.values())]
        for index, system in enumerate(comparison.candidate_systems, 1)
    ]
    return Table(
        f"Lines changed from {comparison.baseline}",
        ["system", *masks],
        rows,
        "l" + "r" * len(masks),
        [f"Of {len(comparison.corpus):,} lines in each system's first file, after subwords are merged."],
    )


def _compute_sentence_chrf(corpus: Corpus) -> list[float]:
    statistics = METRICS["chrf"].compute_statistics(corpus)
    return [statistics.select_segments(index).compute_score() for index in np.arange(len(corpus))[:, None]]
