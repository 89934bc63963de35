import csv
import io
import re
import shutil
import subprocess

import pytest

from divgen_fairseq.report.render import format_tables_as_text
from divgen_fairseq.report.tables import Table
from tests.support.divgen import run_divgen, run_divgen_json


@pytest.mark.parametrize("output_format", ["text", "markdown", "latex"])
def test_report_matches_json_values_in_every_table_format(compare_arguments, output_format):
    result = run_divgen_json(*compare_arguments)["metrics"]["repeat"]["systems"]["@new<i>"]
    text = re.sub("[${}]", "", run_divgen(*compare_arguments, "--format", output_format).stdout).replace(
        r"\pm", "±"
    )
    assert f"{result['mean']:.3f} ± {result['sd']:.3f}" in text
    assert f"[{result['low']:+.3f}, {result['high']:+.3f}]" in text
    assert "repeat|nrefs:1|case:mixed|tok:none" in text


def test_csv_report_is_rectangular_and_escapes_formulas(compare_arguments):
    rows = list(csv.DictReader(io.StringIO(run_divgen(*compare_arguments, "--format csv").stdout)))
    assert all(None not in row and None not in row.values() for row in rows)
    assert "'=1+1" in [row["word"] for row in rows]
    key = ("scores", "'@new<i>", "repeat")
    (row,) = (row for row in rows if (row["table"], row["system"], row["metric"]) == key)
    expected = run_divgen_json(*compare_arguments)["metrics"]["repeat"]["systems"]["@new<i>"]["difference"]
    assert float(row["difference"]) == expected < 0


def test_markdown_report_escapes_markup_in_cells(compare_arguments):
    text = run_divgen(*compare_arguments, "--format markdown").stdout
    for cell in (r"\<b\>bold\</b\>", r"\&amp;", r"a\|b", r"[x\](y)", r"@new\<i\>"):
        assert f"| {cell} " in text


def test_latex_report_escapes_markup_in_cells(compare_arguments):
    text = run_divgen(*compare_arguments, "--format latex").stdout
    for cell in (r"\textbackslash{}bf\{\%\_\$\#\}", r"\&amp;", r"a\textbar{}b", "{[}x{]}(y)"):
        assert f"\n{cell} & " in text


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_report_compiles_with_pdflatex(compare_arguments, tmp_path):
    tables = run_divgen(*compare_arguments, "--format latex").stdout
    document = rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{tables}\end{{document}}"
    (tmp_path / "paper.tex").write_text(document, encoding="utf-8")
    result = subprocess.run(
        ["pdflatex", "-halt-on-error", "paper"], cwd=tmp_path, capture_output=True, input=b""
    )
    assert result.returncode == 0, result.stdout


def test_format_tables_as_text_escapes_control_characters():
    assert "\\x1b[31mred" in format_tables_as_text([Table("Words", ["word"], [["\x1b[31mred"]], "l")], [])
