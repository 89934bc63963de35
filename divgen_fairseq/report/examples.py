"""Selection of the example sentences of the HTML report."""

from dataclasses import dataclass

import numpy as np

from divgen_fairseq.evaluation.alignment import AlignedInputs
from divgen_fairseq.evaluation.comparison import Comparison
from divgen_fairseq.metrics.repetition import count_repeats_by_line, mark_repeated_words
from divgen_fairseq.report.line_changes import LineChanges

_MAX_EXAMPLE_COUNT = 8


@dataclass(frozen=True)
class Example:
    """One test line.

    Attributes:
        line_number: The position in the test set, counted from 1.
        source: The source sentence, if available.
        reference: The first reference, if available.
        outputs: For each system, its words and whether each one counts as a repeat.
        chrf: For each system, its sentence chrF, or None without references.
    """

    line_number: int
    source: str | None
    reference: str | None
    outputs: list[list[tuple[str, bool]]]
    chrf: list[float] | None


def select_examples(
    comparison: Comparison, inputs: AlignedInputs, changes: LineChanges
) -> dict[str, list[Example]]:
    """Return the lines with the most repeats, chrF loss and change in repeats, keyed by section heading.

    Outputs always come from each system's first seed, so that the seed is not cherry-picked.

    Args:
        comparison: The systems and the test set.
        inputs: The inputs of `comparison`, which supply sources and line numbers.
        changes: The per-line differences from the baseline.
    """
    corpora = [seed_corpora[0] for seed_corpora in comparison.systems.values()]
    repeat_counts = np.array([count_repeats_by_line(corpus) for corpus in corpora])
    words = comparison.corpus.hypothesis.vocabulary.list_words()
    references = comparison.corpus.references
    sources = comparison.corpus.sources or inputs.sources  # the corpus has none if all are empty

    # Unit ids are assigned in order of first occurrence, so a line without a new maximum is a duplicate.
    unit_ids = comparison.unit_ids
    is_duplicate = np.zeros(len(unit_ids), bool)
    if comparison.corpus.dialogues is None:
        is_duplicate[1:] = unit_ids[1:] <= np.maximum.accumulate(unit_ids)[:-1]

    def select_top_lines(line_scores: np.ndarray) -> list[Example]:
        line_scores = np.where(is_duplicate, 0, line_scores)
        return [
            Example(
                inputs.ids[index] + 1,
                sources[index] if sources else None,
                references[0].lines[index] if references else None,
                [
                    [(words[word_id], is_repeat) for word_id, is_repeat in mark_repeated_words(corpus, index)]
                    for corpus in corpora
                ],
                None if changes.chrf is None else changes.chrf[:, index].tolist(),
            )
            for index in np.argsort(-line_scores, kind="stable")[:_MAX_EXAMPLE_COUNT].tolist()
            if line_scores[index] > 0
        ]

    differences = repeat_counts[1:] - repeat_counts[0]
    sections = {"Most repeats, over all systems": select_top_lines(repeat_counts.sum(axis=0))}
    if changes.chrf is not None:
        # One section per system, so that a weak system does not hide the losses of the others.
        for system, chrf in zip(comparison.candidate_systems, changes.chrf[1:], strict=True):
            heading = f"Most quality lost: sentence chrF of {system} against {comparison.baseline}"
            sections[heading] = select_top_lines(changes.chrf[0] - chrf)
    return sections | {
        f"Most changed: fewer repeats than {comparison.baseline}": select_top_lines(-differences.min(axis=0)),
        f"Most changed: more repeats than {comparison.baseline}": select_top_lines(differences.max(axis=0)),
    }
