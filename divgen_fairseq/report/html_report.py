"""The self-contained HTML report of a comparison."""

from pathlib import Path

import jinja2

from divgen_fairseq.evaluation.alignment import AlignedInputs
from divgen_fairseq.report import plot_layout
from divgen_fairseq.report.build import ComparisonReport
from divgen_fairseq.report.examples import select_examples
from divgen_fairseq.report.line_changes import build_change_table, compute_line_changes
from divgen_fairseq.report.plots import build_plots
from divgen_fairseq.report.tables import build_tables, list_signatures


def load_templates(*template_directories: Path) -> jinja2.Environment:
    """Return an autoescaping Jinja environment with the report's plot and table macros and its style sheet.

    Args:
        template_directories: Directories of further templates, which are searched first.
    """
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([*template_directories, Path(__file__).with_name("templates")]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["layout"] = plot_layout
    return environment


def render_html_report(report: ComparisonReport, inputs: AlignedInputs) -> str:
    """Return an HTML document with a comparison's tables, plots and example sentences.

    Args:
        report: The results to show.
        inputs: The inputs of the comparison, which supply sources and line numbers.
    """
    template = load_templates().get_template("page.html")
    changes = compute_line_changes(report.comparison)
    return template.render(
        files=report.files,
        has_references=bool(inputs.references),
        tables=build_tables(report),
        change_table=build_change_table(report.comparison, changes),
        plots=build_plots(report, inputs.sources),
        examples_by_heading=select_examples(report.comparison, inputs, changes),
        signatures=list_signatures(report),
    )
