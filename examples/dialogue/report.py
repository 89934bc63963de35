"""The dialogue recipe's report: the ITF poster's table, its claims, the sweeps and sample responses."""

from pathlib import Path

from dialogue.claims import build_goal_table, build_poster_claim_table
from dialogue.outputs import HUMAN, MISMATCHED, SplitOutputs, TrainingBigrams
from divgen_fairseq.fileio.atomic import atomic_write
from divgen_fairseq.fileio.text import read_lines
from divgen_fairseq.metrics import Settings
from divgen_fairseq.metrics.registry import METRICS
from divgen_fairseq.report.html_report import load_templates
from divgen_fairseq.report.plot_layout import Plot, Point, Series, make_linear_axis
from divgen_fairseq.report.render import format_tables_as_text
from divgen_fairseq.report.tables import Table

TITLE = "Diversity of replies"
TEST_METRICS = ("bleu-1", "bleu-2", "dist-1", "dist-2", "ead", "repeat", "repeat-sentence-1", "length")
SWEEP_METRICS = ("bleu-2", "dist-1", "length")
TEXT_SAMPLE_COUNT, HTML_SAMPLE_COUNT = 3, 30


def build_score_table(
    test: SplitOutputs, descriptions: dict[str, str], training_bigrams: TrainingBigrams
) -> Table:
    """Build the table of test scores.

    Args:
        test: The outputs on the test split.
        descriptions: Each system's model and flags, by system name.
        training_bigrams: Provides the column "unseen".
    """

    def format_cell(system: str, metric: str) -> str:
        if system == HUMAN and METRICS[metric].needs_references:
            return ""
        return f"{test.compute_score(system, metric):.{3 if metric == 'ead' else 2}f}"

    rows = [
        [
            system,
            *(format_cell(system, metric) for metric in TEST_METRICS),
            training_bigrams.format_unseen_percentage(corpus),
        ]
        for system, corpus in test.corpora.items()
    ]
    return Table(
        f"Scores on {len(test.contexts):,} test responses",
        ["system", *TEST_METRICS, "unseen"],
        rows,
        "l" + "r" * (len(TEST_METRICS) + 1),
        [
            *(f"{system}: {description}." for system, description in descriptions.items()),
            "The mismatched human responses belong to other contexts, so their BLEU measures fluency alone.",
            "Unseen is the percentage of bigrams that occur in no training response. Far above the human "
            "value, the diversity is noise; near it, the responses may still be incoherent.",
        ],
    )


def build_sweep_table(
    valid: SplitOutputs, systems_by_method: dict[str, list[str]], training_bigrams: TrainingBigrams
) -> Table:
    """Build the table of validation scores.

    Args:
        valid: The outputs on the validation split.
        systems_by_method: The names of the systems in each method's sweep.
        training_bigrams: Provides the column "unseen".
    """
    rows = [
        [
            method,
            system,
            *(f"{valid.compute_score(system, metric):.2f}" for metric in SWEEP_METRICS),
            training_bigrams.format_unseen_percentage(valid.corpora[system]),
        ]
        for method, systems in {**systems_by_method, "": [MISMATCHED]}.items()
        for system in systems
    ]
    return Table(
        "Tried on the validation set", ["method", "setting", *SWEEP_METRICS, "unseen"], rows, "llrrrr"
    )


def build_sweep_plot(valid: SplitOutputs, systems_by_method: dict[str, list[str]]) -> Plot:
    """Build the plot of validation BLEU-2 against DIST-1.

    Args:
        valid: The outputs on the validation split.
        systems_by_method: The names of the systems in each method's sweep. The first method has only the
            baseline, where the ITF curve starts.
    """

    def make_points(systems: list[str]) -> list[Point]:
        return [
            Point(
                valid.compute_score(system, "dist-1"), valid.compute_score(system, "bleu-2"), tooltip=system
            )
            for system in systems
        ]

    baseline_systems = next(iter(systems_by_method.values()))
    series = [Series(None, make_points([MISMATCHED]))]
    for index, (method, systems) in enumerate(systems_by_method.items()):
        if method == "ITF":
            series.append(
                Series(index, make_points(baseline_systems + systems), show_line=True, show_markers=False)
            )
        series.append(Series(index, make_points(systems)))
    all_points = make_points([system for system in valid.responses if system != HUMAN])
    return Plot(
        "Quality against diversity",
        "On the validation set; up and right is better. The line follows ITF's lambda up from 0.",
        make_linear_axis("DIST-1", [point.x for point in all_points]),
        make_linear_axis("BLEU-2", [point.y for point in all_points]),
        series,
    )


def build_sample_tables(test: SplitOutputs, sample_count: int) -> list[Table]:
    """Build a table of responses for `sample_count` contexts of `test`, evenly spaced to avoid bias."""
    indices = sorted(
        {(2 * sample + 1) * len(test.contexts) // (2 * sample_count) for sample in range(sample_count)}
    )
    return [
        Table(
            f"Test line {index + 1}",
            ["context", test.contexts[index]],
            [
                [system, responses[index]]
                for system, responses in test.responses.items()
                if system != MISMATCHED
            ],
            "ll",
        )
        for index in indices
    ]


def write_report(
    data_directory: Path,
    test_runs: dict[str, tuple[str, Path]],
    sweep_logs: dict[str, dict[str, Path]],
    tokenize: str,
    html_path: Path,
) -> None:
    """Write the HTML report, and print its tables.

    Args:
        data_directory: The output of `divgen prepare dialogue`.
        test_runs: Each system's description and test log. The first is the baseline.
        sweep_logs: The validation logs by method, then by system. The first method is the baseline.
        tokenize: The sacrebleu tokenizer.
        html_path: The file to write.
    """
    settings = Settings(tokenize, lowercase=True)
    test = SplitOutputs(data_directory, "test", {name: log for name, (_, log) in test_runs.items()}, settings)
    valid_logs = {system: log for logs in sweep_logs.values() for system, log in logs.items()}
    valid = SplitOutputs(data_directory, "valid", valid_logs, settings)
    systems_by_method = {method: list(logs) for method, logs in sweep_logs.items()}
    training_responses = read_lines(str(data_directory / "text" / "train.response"))
    training_bigrams = TrainingBigrams(training_responses, test.corpora[HUMAN].hypothesis)
    descriptions = {system: description for system, (description, _) in test_runs.items()}
    tables = [
        build_score_table(test, descriptions, training_bigrams),
        build_poster_claim_table(test),
        build_goal_table(test, *descriptions),
        build_sweep_table(valid, systems_by_method, training_bigrams),
    ]
    tables = [table for table in tables if table.rows]
    signatures = [METRICS[metric].format_signature(test.corpora[HUMAN]) for metric in TEST_METRICS]

    template = load_templates(Path(__file__).parent).get_template("report.html")
    with atomic_write(html_path) as temporary_path:
        html = template.render(
            title=TITLE,
            tables=tables,
            sample_tables=build_sample_tables(test, HTML_SAMPLE_COUNT),
            plot=build_sweep_plot(valid, systems_by_method),
            methods=systems_by_method,
            signatures=signatures,
        )
        temporary_path.write_text(html, encoding="utf-8")
    print(format_tables_as_text(tables + build_sample_tables(test, TEXT_SAMPLE_COUNT), signatures))
