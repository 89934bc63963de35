"""`divgen score` and `compare` on tables, JSON, raw text, subword markers and logs with missing ids."""

import json
import shutil
from pathlib import Path

import pytest

from divgen_fairseq.metrics import score
from tests.support.divgen import compute_scores, format_log_lines, run_divgen, run_divgen_json, write_lines

METRICS = "-m bleu repeat dist-1 length"
EXPECTED = pytest.approx({"bleu": 33.437, "repeat": 1, "dist-1": 60, "length": 5}, abs=5e-4)


@pytest.fixture(autouse=True)
def copy_fixtures(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/scoring", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("has_suffix", [True, False])
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("predictions.jsonl", "--hyp-column predict --ref-column label --source-column prompt"),
        ("predictions.jsonl", "--hyp-column 2 --ref predictions.csv --ref-column reference"),
        ("predictions.csv", "--hyp-column prediction --ref-column reference"),
        ("predictions.csv", "--hyp-column 3 --ref-column 4"),
        ("predictions.json", "--ref references.txt"),
        ("predictions.tsv", "--hyp-column 2 --ref references.txt"),
    ],
)
def test_score_equals_plain_text_for_records(name, flags, has_suffix):
    assert compute_scores(name if has_suffix else shutil.copy(name, "output"), flags, METRICS) == EXPECTED


@pytest.mark.parametrize("has_suffix", [True, False])
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("predictions.jsonl", "1 'prompt', 2 'predict', 3 'label'"),
        ("predictions.csv", "2 'source', 3 'prediction', 4 'reference'"),
        ("predictions.tsv", "2 text columns"),
        ("transcript.srt", "SubRip"),
    ],
)
def test_score_names_columns_or_format_without_flags(name, expected, has_suffix):
    path = name if has_suffix else shutil.copy(name, "output")
    run_divgen("score", path, check=False).assert_fails_with(path, expected)
    run_divgen("score hypotheses.txt --ref", path, check=False).assert_fails_with(path, expected)


@pytest.mark.parametrize(
    ("name", "text", "flags", "word_count"),
    [
        ("a.txt", '{"id": 1, "x": "a b"}\n\n{"id": 2, "x": "c\\nd e"}', "", 5),
        ("a.json", '{"x": ["a b"]}\n{"x": [42]}', "", 3),
        ("a.txt", '["a b", "c"]', "", 3),
        ("a.txt", "0\ta b\n1\tc", "", 3),
        ("a.jsonl", '[\n"a b",\n"c"\n]', "", 3),
        ("a.csv", "id,x\n1,a b\n  \n2,c", "", 3),
        ("a.csv", ",0\n0,a b\n1,c", "", 3),
        ("a.csv", "prediction\na b\nc", "", 3),
        ("a.csv", 'id;x\n1;"a\nb"\n2;c', "", 3),
        ("a.tsv", "x\ty\na b\tc d", "--hyp-column 2 --header", 2),
        ("a.tsv", "x\ty\na b\tc d", "--hyp-column 2 --no-header", 3),
        ("a.txt", "a\tb c\nd\te", "--plain-text", 5),
        ("a.txt", "a, b\nc, d\ne, f\ng, h", "", 8),
        ("a.txt", "yes,no\nred,blue", "", 2),
        ("a.txt", "a\tb\nc d\ne", "", 5),
        ("a.txt", "\ta b\n\tc", "", 3),
        ("a.txt", '{a} b\n[c] {"d": 1}', "", 5),
        ("a.txt", '{"a": 1}\nb c\nd', "", 5),
        ("a.txt", '"a b"\n"c"', "", 3),
    ],
)
def test_score_counts_only_text_in_each_layout(name, text, flags, word_count):
    write_lines(Path(name), [text])
    assert (
        run_divgen_json("score", name, flags, "--tokenize none")["length"]["details"]["words"] == word_count
    )


@pytest.mark.parametrize(
    ("name", "text", "flags", "expected"),
    [
        ("a.txt", '{"x": "a"}\n{"x": "b', "", "line 2: invalid JSON"),
        ("a.txt", '[\n "a",\n "b', "", "line 3: invalid JSON"),
        ("a.txt", '{\n "x": ["a"]\n}', "", "not an array"),
        ("a.jsonl", '{"x": "a"}\n{"x": null}', "", "line 2: the value null"),
        ("a.jsonl", '{"x": ["a", "b"]}', "", "list of 2"),
        ("a.jsonl", '{"x": "a"}', "--hyp-column y", "1 'x'"),
        ("a.csv", "question,answer\nhow many,4", "", "2 text columns"),
        ("a.csv", "prediction", "--header", "no records"),
        ("a.tsv", "x\ty\na b\tc d", "--hyp-column 2", "--no-header"),
        ("a.txt", "a b", "--hyp-column 2", "not a table"),
        ("a.txt", "a b", "--ref-column 2", "not a table"),
        ("a.txt", "WEBVTT\n\n00:00.000 --> 00:01.000\na", "", "WebVTT"),
        ("a.txt", "[00:00.000 --> 00:01.000] a", "", "timestamps"),
        ("a.txt", '<?xml version="1.0"?>\n<seg>a</seg>', "", "XML"),
    ],
)
def test_score_reports_cause_for_invalid_records(name, text, flags, expected):
    run_divgen("score", write_lines(Path(name), [text]), flags, check=False).assert_fails_with(name, expected)


def test_score_uses_all_references_in_a_list_column():
    records = [{"x": "a a b b", "y": ["a a", "b b"]}, {"x": "c c", "y": ["c"]}]
    write_lines(Path("a.jsonl"), map(json.dumps, records))
    assert compute_scores("a.jsonl --hyp-column x --ref-column y")["repeat"] == 1 / 2


def test_compare_reads_columns_beside_plain_text():
    flags = "--hyp-column predict --ref-column label --source-column prompt"
    result = run_divgen_json("compare a=predictions.jsonl b=hypotheses.txt", flags, METRICS)
    for system in "ab":
        assert {
            name: value["systems"][system]["mean"] for name, value in result["metrics"].items()
        } == EXPECTED
    assert result["buckets"]["Short"]["lines"] == 4


def test_compare_fails_for_records_in_another_order():
    write_lines(Path("b.jsonl"), reversed(Path("predictions.jsonl").read_text("utf-8").splitlines()))
    result = run_divgen("compare a=predictions.jsonl b=b.jsonl --hyp-column 2 --ref-column 3", check=False)
    result.assert_fails_with("b.jsonl", "same order")


@pytest.mark.parametrize(("name", "repeat", "tokenizer"), [("raw_text", 2, "13a"), ("thai", 105, "char")])
def test_score_tokenizes_by_default_as_the_api_does(name, repeat, tokenizer):
    result = run_divgen_json(f"score {name}.hyp --ref {name}.ref")["repeat"]
    assert result["score"] == repeat
    assert f"|tok:{tokenizer}|" in result["signature"]
    texts = [Path(f"{name}.{suffix}").read_text("utf-8").splitlines() for suffix in ("hyp", "ref")]
    assert score(*texts)["repeat"].signature == result["signature"]
    assert compute_scores(f"{name}.hyp --ref {name}.ref --tokenize none")["repeat"] == 0


def test_compare_uses_one_tokenizer_if_only_one_system_is_raw():
    write_lines(Path("tokenized"), ["I like cats cats , cats ."])
    length = run_divgen_json("compare a=tokenized b=raw_text.hyp")["metrics"]["length"]
    assert [system["mean"] for system in length["systems"].values()] == [7, 7]


@pytest.mark.parametrize(
    ("name", "scheme"), [("wordpiece.log", "wordpiece"), ("byte_level.log", "byte-level")]
)
def test_score_merges_pretrained_markers_by_default(name, scheme):
    expected = {"bleu": 12.2231, "repeat": 1, "length": 8}
    assert compute_scores(name, "-m", *expected) == pytest.approx(expected, abs=5e-5)
    assert f"|merge:{scheme}|" in run_divgen_json("score", name)["bleu"]["signature"]
    assert compute_scores(name, "--keep-markers")["length"] == 12


def test_score_fails_if_the_last_sentence_was_skipped():
    run_divgen("score skipped_last.log", check=False).assert_fails_with("id 2", "--partial")
    assert "only 2 lines" in run_divgen_json("score skipped_last.log --partial")["length"]["warnings"][0]


def test_score_ignores_sentences_skipped_by_earlier_training():
    warning, *lines = Path("skipped_last.log").read_text().splitlines()
    write_lines(Path("log"), [warning, "INFO:fairseq_cli.generate:loading model", *lines])
    assert compute_scores("log")["length"] == 4


@pytest.mark.parametrize("separator", [[], [""]])
def test_score_aligns_a_chat_log_with_references(separator):
    write_lines(Path("ref"), ["s.s.", ".", ".", *separator, "s.ss.s.", "."])
    result = run_divgen_json("score chat.log --ref ref")["chrf"]
    assert (result["score"], result["warnings"]) == (100, [])


def test_score_accepts_a_chat_log_without_references():
    assert run_divgen_json("score chat.log")["length"]["details"]["lines"] == 5


def test_score_fails_if_a_missing_id_is_not_a_chat_separator():
    write_lines(Path("ref"), "abcdef")
    run_divgen("score chat.log --ref ref", check=False).assert_fails_with("first being 3")
    config_message = "INFO:fairseq_cli.interactive:{'task': {'_name': 'translation', 'data': 'x'}}"
    write_lines(Path("log"), [config_message, Path("chat.log").read_text("utf-8"), "INFO:x:Total time: 1"])
    run_divgen("score log", check=False).assert_fails_with("first being 3")
    write_lines(Path("log"), format_log_lines(0, "a") + format_log_lines(2, "b"))
    run_divgen("score log", check=False).assert_fails_with("first being 1")


def test_score_prints_a_short_error_when_out_of_memory(monkeypatch):
    def raise_memory_error(*arguments):
        raise MemoryError

    monkeypatch.setattr("divgen_fairseq.metrics.api.build_corpora", raise_memory_error)
    run_divgen("score hypotheses.txt", check=False).assert_fails_with("out of memory")
