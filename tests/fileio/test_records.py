import csv
import io
import json

import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from divgen_fairseq.errors import InputError
from divgen_fairseq.fileio.records import DELIMITERS, parse_rows, parse_table

CELLS = st.text('ab ,\t\n"{é', max_size=6)


@seed(0)
@given(
    st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=5),
    st.sampled_from(["csv", "tsv", "json", "jsonl"]),
)
def test_parse_table_restores_cells_in_every_format(rows, file_format):
    records = [{"x": x, "y": y} for x, y in rows]
    text = io.StringIO()
    if file_format in DELIMITERS:
        csv.writer(text, delimiter=DELIMITERS[file_format], lineterminator="\n").writerows(
            [("x", "y"), *rows]
        )
    elif file_format == "json":
        json.dump(records, text, indent=1)
    else:
        text.writelines(json.dumps(record) + "\n" for record in records)
    table = parse_table(text.getvalue().splitlines(), "name", file_format)
    assert [record.value for record in table.records] == records
    assert table.select_column("2", "--flag") == table.select_column("y", "--flag")


@pytest.mark.parametrize(
    ("lines", "file_format", "expected"),
    [
        (["x,y", '1,"a', 'b"', "", "2,c"], "csv", [2, 5]),
        (["[", '"a", "b",', "", '"c"]'], "json", [2, 2, 4]),
        (["", "1", "2"], "jsonl", [2, 3]),
    ],
)
def test_parse_table_numbers_the_first_line_of_each_record(lines, file_format, expected):
    assert [record.line_number for record in parse_table(lines, "name", file_format).records] == expected


@pytest.mark.parametrize("lines", [['a\t"Go," he said.'], ['a\t"Go.', 'b\tNow."'], ['"a"\tsay "b"']])
def test_parse_rows_keeps_quotation_marks_in_unquoted_tsv(lines):
    assert [row.value for row in parse_rows(lines, "name", "\t")] == [line.split("\t") for line in lines]


@pytest.mark.parametrize(
    ("lines", "message"),
    [(["x,y", "a,b,c"], "line 2: has 3 columns"), (["x,y", 'a,"b'], "line 2: invalid CSV")],
)
def test_parse_table_names_the_line_of_invalid_csv(lines, message):
    with pytest.raises(InputError, match=message):
        parse_table(lines, "name", "csv")


def test_select_column_ignores_case_unless_names_differ_only_in_case():
    table = parse_table(["Hyp,ref,REF", "a,b,c"], "outputs.csv", "csv")
    values = [table.select_column(name, "--hyp-column")[0].value for name in ("hyp", "ref", "REF")]
    assert values == ["a", "b", "c"]
