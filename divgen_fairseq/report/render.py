"""Rendering of a comparison report as terminal text, Markdown, LaTeX, CSV or JSON."""

import re
import textwrap
from collections.abc import Callable, Sequence

from tabulate import tabulate

from divgen_fairseq.report.build import ComparisonReport
from divgen_fairseq.report.serialization import format_report_as_csv, format_report_as_json
from divgen_fairseq.report.tables import Table, build_tables, list_signatures

# Control characters would act as terminal commands, and bidirectional controls would reorder a row.
_CONTROL_CHARACTER = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
# An opening bracket alone is harmless, and intervals read better without backslashes.
_MARKDOWN_SYNTAX = re.compile(r"[\\`*_<>|&~$]|\](?=[(\[])")
_LATEX_ESCAPES = str.maketrans(
    {
        **{character: "\\" + character for character in "&%$#_{}"},
        # After the \\ that ends a row, [ and * would be read as its arguments.
        **{character: "{" + character + "}" for character in "[]*"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        "'": r"\textquotesingle{}",
        '"': r"\texttt{\char34}",
        "±": r"$\pm$",
    }
)
_MINUS_SIGN = re.compile(r"(?<![\w-])-(?=\d)")
_LIGATURE = re.compile(r"([-,])(?=\1)")


def render_report(report: ComparisonReport, output_format: str) -> str:
    """Return a report in one output format.

    Args:
        report: The results to render.
        output_format: text, markdown, latex, csv or json.
    """
    serializers = {"csv": format_report_as_csv, "json": format_report_as_json}
    if output_format in serializers:
        return serializers[output_format](report)
    formatters = {
        "text": format_tables_as_text,
        "markdown": format_tables_as_markdown,
        "latex": format_tables_as_latex,
    }
    return formatters[output_format](build_tables(report), list_signatures(report))


def format_tables_as_text(tables: Sequence[Table], signatures: Sequence[str]) -> str:
    """Return tables as aligned terminal text.

    Args:
        tables: The tables, with unescaped cells.
        signatures: The metric signatures.
    """
    blocks = []
    for table in tables:
        lines = [
            _escape_control_characters(table.title),
            "",
            _format_grid(table, _escape_control_characters, "simple"),
        ]
        if table.notes:
            notes = map(_escape_control_characters, table.notes)
            lines += ["", *(textwrap.fill(note, 100, break_on_hyphens=False) for note in notes)]
        blocks.append("\n".join(lines))
    return "\n\n\n".join([*blocks, "\n".join(["Signatures", "", *signatures])])


def format_tables_as_markdown(tables: Sequence[Table], signatures: Sequence[str]) -> str:
    """Return tables as Markdown.

    Args:
        tables: The tables, with unescaped cells.
        signatures: The metric signatures.
    """
    blocks = []
    for table in tables:
        blocks += [f"### {_escape_markdown(table.title)}", _format_grid(table, _escape_markdown, "pipe")]
        blocks += [" ".join(map(_escape_markdown, table.notes))] if table.notes else []
    return "\n\n".join([*blocks, "### Signatures", "\n".join(f"- `{signature}`" for signature in signatures)])


def format_tables_as_latex(tables: Sequence[Table], signatures: Sequence[str]) -> str:
    """Return tables as LaTeX floats, which need the booktabs package.

    Args:
        tables: The tables, with unescaped cells.
        signatures: The metric signatures.
    """
    blocks = ["\n".join(f"% {line}" for line in [r"Needs \usepackage{booktabs}. Signatures:", *signatures])]
    for table in tables:
        header, *rows = (" & ".join(map(_escape_latex, row)) + r" \\" for row in [table.header, *table.rows])
        caption = _escape_latex(" ".join([f"{table.title}.", *table.notes]))
        lines = [
            r"\begin{table*}",
            r"\centering\small",
            rf"\begin{{tabular}}{{{table.align}}}",
            r"\toprule",
            header,
            r"\midrule",
            *rows,
            r"\bottomrule",
            r"\end{tabular}",
            rf"\caption{{{caption}}}",
            r"\end{table*}",
        ]
        blocks.append("\n".join(lines))
    return "\n\n".join(blocks)


def _format_grid(table: Table, escape: Callable[[str], str], table_format: str) -> str:
    header, *rows = ([escape(cell) for cell in row] for row in [table.header, *table.rows])
    align = ["left" if code == "l" else "right" for code in table.align]
    return tabulate(rows, header, table_format, colalign=align, disable_numparse=True)


def _escape_control_characters(text: str) -> str:
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def _escape_markdown(text: str) -> str:
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", _escape_control_characters(text))


def _escape_latex(text: str) -> str:
    return _MINUS_SIGN.sub(
        "$-$", _LIGATURE.sub(r"\1{}", _escape_control_characters(text).translate(_LATEX_ESCAPES))
    )
