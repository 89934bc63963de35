"""The text and the HTML page of `divgen tune`."""

import shlex
from collections.abc import Sequence

from divgen_fairseq.evaluation.selection import Scores
from divgen_fairseq.evaluation.tuning import (
    BASELINE,
    METRIC_NAMES,
    RULES,
    Trial,
    TrialScores,
    select_baseline,
)
from divgen_fairseq.report.html_report import load_templates
from divgen_fairseq.report.plot_layout import Plot, Point, Series, make_linear_axis
from divgen_fairseq.report.tables import Table

PAGE_TITLE = "BLEU against Repeat"
_MIN_COLUMN_WIDTH = 6


def format_header() -> str:
    """Return the column names for `format_row`."""
    return _align_cells(METRIC_NAMES, "flags")


def format_row(trial: Trial, scores: Scores, is_cached: bool) -> str:
    """Return one line of the score table. Column widths are fixed, so that rows can be printed one by one.

    Args:
        trial: The settings of the decode.
        scores: Its scores.
        is_cached: Whether the scores come from an earlier run.
    """
    return _align_cells(_format_scores(scores), shlex.join(trial.flags) + ("  (cached)" if is_cached else ""))


def format_recommendation(
    results: TrialScores, winner: Trial, shared_flags: Sequence[str], scope: str
) -> str:
    """Return the scores and flags of the best baseline and the winner. The last line is the winner's flags.

    Args:
        results: The scores of each trial.
        winner: The recommended trial.
        shared_flags: The flags of fairseq-generate that all trials used.
        scope: A description of the decoded lines, such as "150 valid lines".
    """
    baseline = select_baseline(results)
    lines = []
    penalties = [trial.length_penalty for trial in results if trial.method == BASELINE]
    if len(penalties) > 2 and baseline.length_penalty in (min(penalties), max(penalties)):
        lines.append(
            "The baseline's best --lenpen is at an end of the searched range, so it may not be optimal."
        )
    if winner.method == BASELINE:
        lines.append(
            "No rule that was tried beats the baseline's Repeat within the limits on BLEU and length."
        )
    for label, trial in (("Best baseline", baseline), ("Winner", winner)):
        scores = ", ".join(f"{name} {results[trial][name]:.2f}" for name in ("bleu", "repeat", "length"))
        lines += [f"{label} on {scope}: {scores}", shlex.join([*shared_flags, *trial.flags])]
    return "\n".join(lines)


def render_tuning_page(results: TrialScores, recommendation: str) -> str:
    """Return a self-contained HTML page with a plot and a table of all trials.

    Args:
        results: The scores of each trial.
        recommendation: The result of `format_recommendation`.
    """
    methods = [BASELINE, *RULES]
    points = {
        trial: Point(scores["repeat"], scores["bleu"], tooltip=shlex.join(trial.flags))
        for trial, scores in results.items()
    }
    trials = sorted(
        results, key=lambda trial: (methods.index(trial.method), trial.value_index, trial.length_penalty)
    )
    plot = Plot(
        PAGE_TITLE,
        "Up and left is better. Each point is one decode; the line joins the baseline's length penalties.",
        make_linear_axis("Repeat", [point.x for point in points.values()]),
        make_linear_axis("BLEU", [point.y for point in points.values()]),
        [
            Series(index, [points[trial] for trial in trials if trial.method == method], method == BASELINE)
            for index, method in enumerate(methods)
        ],
    )
    rows = [[shlex.join(trial.flags), *_format_scores(results[trial])] for trial in trials]
    table = Table("Scores", ["flags", *METRIC_NAMES], rows, "l" + "r" * len(METRIC_NAMES))
    template = load_templates().get_template("tuning.html")
    return template.render(plot=plot, methods=methods, table=table, recommendation=recommendation)


def _format_scores(scores: Scores) -> list[str]:
    return [f"{scores[name]:.2f}" for name in METRIC_NAMES]


def _align_cells(cells: Sequence[str], last_cell: str) -> str:
    widths = (max(len(name), _MIN_COLUMN_WIDTH) for name in METRIC_NAMES)
    return "  ".join([*(cell.rjust(width) for cell, width in zip(cells, widths, strict=True)), last_cell])
