"""`divgen detect`, and the loop and n-best metrics of `divgen score` and `divgen compare`."""

import gzip
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.commands import PLUGIN
from tests.support.divgen import compute_scores, format_log_lines, run_divgen, run_divgen_json, write_lines

HYPOTHESES = ["the end", "no no no no", "cyber-to-to-to-to-to now"]
SOURCES = ["das Ende", "nein nein nein nein", "Cyber jetzt"]


@pytest.fixture(autouse=True)
def write_inputs(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/scoring", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    pairs = list(zip(HYPOTHESES, SOURCES, strict=True))
    contents = {
        "hyp": HYPOTHESES,
        "src": SOURCES,
        "short": SOURCES[:2],
        "rows.csv": ["mt,src", *map(",".join, pairs)],
        "rows.jsonl": [json.dumps({"mt": text, "src": source}) for text, source in pairs],
        "src.json": [json.dumps(SOURCES)],
        "log": [line for i in (2, 0, 1) for line in format_log_lines(i, HYPOTHESES[i], None, SOURCES[i])],
        "gap": [line for i in (2, 0) for line in format_log_lines(i, HYPOTHESES[i])],
        "late-log": ["text"] * 2000 + format_log_lines(0, "a"),
        "empty": [],
    }
    for name, lines in contents.items():
        write_lines(tmp_path / name, lines)


def detect_records(*arguments):
    return list(map(json.loads, run_divgen("detect", *arguments, "--json").stdout.splitlines()))


def test_detect_prints_marked_spans_worst_first():
    result = run_divgen("detect hyp")
    assert result.stdout.splitlines()[1:] == [
        "      3    2.00  cyber-[[to-to-to-to-to]] now",
        "      2    1.25  [[no no no no]]",
    ]
    assert result.stderr == "2 of 3 lines flagged\n"


@pytest.mark.parametrize(
    "arguments",
    [
        "hyp --source src",
        "hyp --source src.json",
        "hyp --threshold 1.5",
        "rows.csv --hyp-column mt --source-column src",
        "rows.csv --hyp-column mt --source rows.csv --source-column src",
        "rows.jsonl --hyp-column mt --source src",
        "log",
        "gap --partial",
    ],
)
def test_detect_prints_same_record_for_every_format(arguments):
    expected = {"line": 3, "score": 2, "span": "to-to-to-to-to", "kind": "span", "start": 6, "end": 20}
    assert detect_records(arguments) == [{**expected, "text": HYPOTHESES[2]}]


@pytest.mark.parametrize("name", ["hyp", "log"])
def test_detect_reads_gzipped_utf16_stdin_without_torch(name):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "divgen_fairseq", "detect", "--json"],
        input=gzip.compress(Path(name).read_text(encoding="utf-8").encode("utf-16")),
        capture_output=True,
        cwd=PLUGIN.parent,
        check=True,
    )
    assert json.loads(result.stdout.splitlines()[0])["line"] == 3
    assert b" torch\n" not in result.stderr


def test_detect_reports_run_of_identical_lines():
    rows = run_divgen("detect transcript.txt").stdout.splitlines()[1:]
    assert rows == ["   1-20   19.00  [[the ferry leaves at noon]] (identical lines)"]
    assert [record["line"] for record in detect_records("transcript.txt")] == list(range(1, 21))


def test_detect_flags_loops_inside_words():
    spans = {record["line"]: record["span"] for record in detect_records("subword_loops.hyp")}
    assert {line: span[:5] for line, span in spans.items()} == {1: "ho-ho", 2: "uhhhh", 3: "....."}
    assert run_divgen("detect subword_loops.ref").stdout == ""


@pytest.mark.parametrize(
    ("arguments", "messages"),
    [
        ("hyp --source short", ["hyp, line 3", "short"]),
        ("short --source src", ["short has 2 lines", "--partial"]),
        ("hyp --source log", ["fairseq log"]),
        ("- --source -", ["only one file"]),
        ("rows.csv", ["--hyp-column"]),
        ("hyp --hyp-column mt", ["not a table"]),
        ("transcript.srt", ["SubRip"]),
        ("gap", ["--partial"]),
        ("late-log", ["line 2002", "fairseq log"]),
        ("empty", ["is empty"]),
    ],
)
def test_detect_rejects_invalid_input(arguments, messages):
    run_divgen("detect", arguments, check=False).assert_fails_with(*messages)


@pytest.mark.parametrize("value", ["0", "nan", "high"])
def test_detect_rejects_invalid_threshold(value):
    result = run_divgen("detect hyp --threshold", value, check=False)
    assert "--threshold: must be a finite number" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("hyp", 2 / 3),
        ("hyp --source src", 1 / 3),
        ("log", 1 / 3),
        ("subword_loops.hyp", 1),
        ("transcript.txt", 1),
    ],
)
def test_score_reports_loop_rate_by_default(arguments, expected):
    assert compute_scores(arguments)["loop-rate"] == pytest.approx(100 * expected)


def test_compare_reports_loop_rate():
    report = run_divgen_json("compare subword_loops.hyp subword_loops.ref -m loop-rate")
    assert report["metrics"]["loop-rate"]["systems"]["subword_loops.ref"]["difference"] == -100


@pytest.mark.parametrize(
    ("name", "dist", "self_bleu"), [("nbest_identical.log", 100 / 3, 100), ("nbest_varied.log", 100, 0)]
)
def test_score_reports_diversity_of_nbest_log(name, dist, self_bleu):
    scores = compute_scores(name)
    actual = [scores[metric] for metric in ("nbest-dist-1", "self-bleu", "dist-1", "bleu")]
    assert actual == pytest.approx([dist, self_bleu, 100, 100])


def test_score_merges_subwords_of_nbest_log_with_uneven_lists(tmp_path):
    write_lines(tmp_path / "log", ["H-1\t-0.1\tone", "H-0\t-0.2\tlo@@ op", "H-0\t-0.1\tloop"])
    assert run_divgen_json("score log")["nbest-dist-1"]["details"] == {
        "distinct": 2,
        "ngrams": 3,
        "hypotheses": 3,
    }


def test_compare_uses_sources_and_nbest_lists_of_logs_by_default():
    metrics = run_divgen_json("compare a=nbest_identical.log b=nbest_varied.log")["metrics"]
    assert metrics["self-bleu"]["systems"]["b"]["difference"] == pytest.approx(-100)
    assert "source:yes" in metrics["loop-rate"]["signature"]
