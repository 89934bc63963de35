import pytest

from divgen_fairseq.errors import InputError
from divgen_fairseq.evaluation.system_output import read_output
from tests.support.divgen import format_log_lines, write_lines

HYPOTHESES, REFERENCES = ["zero zero", "", "-0.5 two"], ["null", "eins", "zwei"]
MESSAGE_PREFIX = "2027-01-04 10:00:00 | INFO | fairseq_cli.generate | "
RECORDS = [line for i in (2, 0, 1) for line in format_log_lines(i, HYPOTHESES[i], REFERENCES[i])]
START_MESSAGES = [f"{MESSAGE_PREFIX}loading model(s) from vitamin-D-3 run/H-1"]
END_MESSAGES = [
    f"{MESSAGE_PREFIX}Translated 3 sentences (9 tokens) in 0.1s",
    "Generate test with beam=5: BLEU4 = 1.00",
]


def write_and_read(tmp_path, lines):
    return read_output(str(write_lines(tmp_path / "log", lines)))


def add_second_best(lines):
    for line in lines:
        yield line
        if line.startswith("P-"):
            yield from (f"{record_type}-{line[2]}\t-2.250000\tworse" for record_type in "HDP")


@pytest.mark.parametrize(
    "lines",
    [
        RECORDS,
        [
            *START_MESSAGES,
            *RECORDS[:2],
            "x.py:3: UserWarning: T-1 is old",
            "  warn(msg)",
            *RECORDS[2:],
            *END_MESSAGES,
        ],
        [*RECORDS[:3], f"{RECORDS[3]}INFO:fairseq_cli.generate:Translated 3 sentences", "", *RECORDS[4:]],
        [RECORDS[0], f"{RECORDS[1]}/lib/x.py:3: UserWarning: old", "  warn(msg)", "", *RECORDS[2:]],
        [f"[Jan 04 10:00:00] {line}" for line in START_MESSAGES + RECORDS + END_MESSAGES],
        [f" 50%|##   | 1/2 [00:00<00:00]\r{line}" for line in RECORDS],
        [line.rstrip() for line in RECORDS],
        [line.expandtabs() for line in RECORDS],
        list(add_second_best(RECORDS)),
        sorted(add_second_best(RECORDS), reverse=True),
        [line for line in RECORDS if line[0] in "TH"],
        [line + " not detokenized" * (line[0] == "H") for line in RECORDS],
    ],
)
def test_read_output_parses_every_log_variant(tmp_path, lines):
    output = write_and_read(tmp_path, lines)
    assert (output.hypotheses, output.references, output.incomplete_reason) == (HYPOTHESES, REFERENCES, None)


@pytest.mark.parametrize(
    ("lines", "ids", "reason"),
    [
        (RECORDS[:10], [0, 2], "is missing 1 of the ids 0 to 2, the first being 1"),
        (RECORDS[:-1], [0, 2], "sentence 1 is missing some lines"),
        (RECORDS[:-4], [0, 2], "sentence 1 is missing some lines"),
        (START_MESSAGES + RECORDS[5:], [0, 1], "before fairseq's closing lines"),
        (START_MESSAGES + RECORDS[5:] + END_MESSAGES, [0, 1], "2 of the 3 sentences"),
    ],
)
def test_read_output_reports_why_log_is_incomplete(tmp_path, lines, ids, reason):
    output = write_and_read(tmp_path, lines)
    assert list(output.ids) == ids
    assert output.hypotheses == [HYPOTHESES[i] for i in ids]
    assert reason in output.incomplete_reason


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (RECORDS + RECORDS, "line 16: sentence 2 .* two runs"),
        ([line for line in RECORDS + RECORDS if line[0] == "H"], "line 4: .* two runs"),
        (START_MESSAGES + END_MESSAGES, "without hypotheses"),
        (RECORDS[:2], "without hypotheses"),
        ([], "is empty"),
        (["H-1234567890123\t-1.0\ta"], "no id below"),
    ],
)
def test_read_output_rejects_invalid_log(tmp_path, lines, message):
    with pytest.raises(InputError, match=message):
        write_and_read(tmp_path, lines)


def test_read_output_ignores_message_similar_to_end_message(tmp_path):
    assert write_and_read(tmp_path, [*RECORDS, "it Translated , sentences"]).hypotheses == HYPOTHESES


def test_read_output_keeps_plain_text_similar_to_log(tmp_path):
    lines = ["D-3 is a vitamin", "H-1 2.5 mg", "the T-1000\tmelts"]
    assert write_and_read(tmp_path, lines).hypotheses == lines


@pytest.mark.parametrize(
    ("record", "hypothesis"),
    [
        ("H-0\t2.5 million people", "2.5 million people"),
        ("H-0\t1984", "1984"),
        ("H-0\t-1\ta b", "a b"),
        ("H-0\t0\t2.5 million", "2.5 million"),
    ],
)
def test_read_output_distinguishes_score_from_number_in_text(tmp_path, record, hypothesis):
    assert write_and_read(tmp_path, [record]).hypotheses == [hypothesis]
