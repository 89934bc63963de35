"""Scoring of one system's output, for the Python API, `divgen score` and fairseq's --scoring."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import cast

from divgen_fairseq.errors import InputError
from divgen_fairseq.metrics.corpus import Corpus, Settings, build_corpora
from divgen_fairseq.metrics.registry import Metric, select_metrics
from divgen_fairseq.progress import track_progress


@dataclass(frozen=True)
class Score:
    """The result of one metric.

    Attributes:
        score: The corpus-level score.
        signature: The metric's name and every setting that affects the score.
        details: The totals from which the score is computed, such as the number of n-grams.
    """

    score: float
    signature: str
    details: dict[str, int]


def score(
    hypotheses: Sequence[str],
    references: Sequence[str] | Sequence[Sequence[str]] | None = None,
    metrics: Sequence[str] | None = None,
    *,
    dialogues: Sequence[Hashable] | None = None,
    sources: Sequence[str] | None = None,
    nbest: Sequence[Sequence[str]] | None = None,
    settings: Settings = Settings(),  # noqa: B008 (it is frozen)
) -> dict[str, Score]:
    """Score a list of hypotheses.

    Args:
        hypotheses: One string per segment. Subword markers are merged.
        references: One reference per hypothesis, or a list of such lists.
        metrics: The metrics' names. By default, all default metrics that the inputs allow.
        dialogues: The dialogue id of each hypothesis.
        sources: The source of each hypothesis, whose repetition `loop-rate` discounts.
        nbest: All hypotheses of each segment, for `self-bleu` and `nbest-dist-N`.
        settings: The tokenization and metric options.

    Returns:
        Each metric's result by name, in the order of `metrics`.

    Raises:
        InputError: If the inputs differ in length, or a metric is unknown or its input is missing.
    """
    arguments = {"hypotheses": hypotheses, "references": references, "metrics": metrics, "sources": sources}
    for name, value in arguments.items():
        if isinstance(value, str):
            raise InputError(f"{name} must be a list of strings, not one string.")
    reference_list = [] if references is None else list(references)
    is_single_set = bool(reference_list) and isinstance(reference_list[0], str)
    reference_sets = cast(list[Sequence[str]], [reference_list] if is_single_set else reference_list)
    (corpus,) = build_corpora([list(hypotheses)], reference_sets, dialogues, settings, sources, [nbest])
    selected_metrics = select_metrics(metrics, corpus)
    scores: dict[str, Score] = {}
    # Caching only one tokenization at a time keeps a million segments under 1 GB.
    sorted_metrics = sorted(selected_metrics, key=lambda metric: metric.tokenization)
    last_metrics = {metric.tokenization: metric for metric in sorted_metrics}
    for metric in track_progress(sorted_metrics, "metrics"):
        scores[metric.name] = _score_corpus(metric, corpus)
        if metric is last_metrics[metric.tokenization]:
            for text in corpus.texts:
                text.free_tokenization(metric.tokenization)
    return {metric.name: scores[metric.name] for metric in selected_metrics}


def _score_corpus(metric: Metric, corpus: Corpus) -> Score:
    statistics = metric.compute_statistics(corpus)
    return Score(statistics.compute_score(), metric.format_signature(corpus), statistics.compute_details())
