import pytest

from tests.support.divgen import compute_scores, format_log_lines, run_divgen, run_divgen_json, write_lines

HYPOTHESES = ["cat cat sat", "", "dog dog dog cat"]
REFERENCES = ["cat sat", "a bird", "dog dog ran"]


@pytest.fixture(autouse=True)
def write_input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "corpus").mkdir()
    contents = {
        "hyp": HYPOTHESES,
        "ref": REFERENCES,
        "short": HYPOTHESES[:2],
        "padded": [*HYPOTHESES, "", " "],
        "padded-ref": [*REFERENCES, ""],
        "colored": [f"\x1b[32m{line}\x1b[0m" for line in HYPOTHESES],
        "blank": ["7", "", "7"],
        "corpus/valid.dialogue-ids": ["7", "8", "7"],
        "log": [line for i in (2, 0, 1) for line in format_log_lines(i, HYPOTHESES[i], "<<unk>>")],
        "gap": [line for i in (2, 0) for line in format_log_lines(i, HYPOTHESES[i])],
        "truncated-log": [line for i in (1, 0) for line in format_log_lines(i, HYPOTHESES[i])],
    }
    for name, lines in contents.items():
        write_lines(tmp_path / name, lines)


def test_score_selects_default_metrics_from_inputs():
    without_references, with_references = set(compute_scores("hyp")), set(compute_scores("hyp --ref ref"))
    assert without_references == {
        "dist-1",
        "dist-2",
        "ead",
        "length",
        "loop-rate",
        *(f"repeat-sentence-{n}" for n in range(1, 6)),
    }
    reference_metrics = "repeat repeat-missing repeat-content loops f1 bleu bleu-1 bleu-2 chrf"
    assert with_references == without_references | set(reference_metrics.split())


def test_score_prints_details_and_signature_in_table():
    row = run_divgen("score hyp --metrics DIST-2,length").stdout.splitlines()[1]
    expected = "dist-2 80.0000 4 distinct, 5 ngrams, 3 lines dist-2|case:mixed|tok:none|per:ngrams|divgen:1"
    assert row.split() == expected.split()


@pytest.mark.parametrize(
    "arguments", ["log --ref ref", "padded --ref ref", "padded --ref padded-ref", "colored --ref ref"]
)
def test_score_equals_plain_text_for_logs_padding_and_color_codes(arguments):
    output = run_divgen("score", arguments).output.replace("source:yes", "source:no")  # A log has sources.
    assert output == run_divgen("score hyp --ref ref").output


def test_score_counts_trailing_blank_lines_with_warning_without_references():
    length = run_divgen_json("score padded")["length"]
    assert length["details"] == {"words": 7, "lines": 5, "empty": 3}
    assert "blank lines at the end of padded (2)" in length["warnings"][0]


def test_score_uses_all_reference_files():
    assert compute_scores("hyp --ref ref")["repeat"] == 2 / 3
    assert compute_scores("hyp --ref ref hyp")["repeat"] == compute_scores("hyp -r ref -r hyp")["repeat"] == 0


def test_score_warns_of_escaped_unknown_token_in_references():
    assert "<<unk>>" in run_divgen("score log").stderr
    assert "--ref" in run_divgen_json("score log")["bleu"]["warnings"][0]


def test_score_reads_dialogue_ids_from_prepared_directory():
    assert compute_scores("hyp --dialogues corpus --split valid")["repeat-dialog-1"] == 4 / 2


@pytest.mark.parametrize(("output", "repeats"), [("gap", 2), ("truncated-log", 1), ("short", 1)])
def test_score_aligns_references_by_id_with_partial(output, repeats):
    result = run_divgen_json("score", output, "--ref ref --partial")["repeat"]
    assert result["details"] == {"repeats": repeats, "lines": 2}
    assert "only 2 lines" in result["warnings"][0]


@pytest.mark.parametrize(
    ("arguments", "expected_parts"),
    [
        ("short --ref ref", ["short has 2 lines", "ref has 3", "--partial", "header"]),
        ("hyp --ref short --partial", ["short has 2 lines", "hyp"]),
        ("log --ref short", ["short has 2 lines", "log"]),
        ("truncated-log --ref ref", ["truncated-log has 2 sentences", "is truncated", "--partial"]),
        ("gap", ["gap", "first being 1", "--partial"]),
        ("hyp ref", ["--ref", "divgen compare"]),
        ("hyp --ref log --partial", ["log is a fairseq log"]),
        ("absent", ["absent", "No such file"]),
        ("corpus", ["corpus", "directory"]),
        ("--ref ref hyp", ["HYP --ref REF"]),
        ("- --ref -", ["standard input"]),
        ("hyp --dialogues corpus", ["test.dialogue-ids", "--split"]),
        ("hyp --dialogues blank", ["blank, line 2"]),
        ("hyp -m bleu", ["bleu", "--ref"]),
        ("hyp -m dist-0", ["dist-0", "dist-5"]),
        ("hyp --tokenize moses", ["--tokenize", "13a"]),
        ("hyp --ead-vocab-size 0", ["--ead-vocab-size"]),
    ],
)
def test_score_rejects_invalid_arguments(arguments, expected_parts):
    result = run_divgen("score", arguments, check=False)
    result.assert_fails_with(*expected_parts)
    assert result.stdout == ""


def test_score_warns_of_unescaped_unknown_token_in_references(tmp_path):
    write_lines(tmp_path / "log", format_log_lines(0, "a", "a <unk>"))
    assert "<unk>" in run_divgen("score log").stderr


@pytest.mark.parametrize(
    ("order", "line_number"),
    [(range(-1, 20), 2), (range(19, -1, -1), 20), (range(20), None), (range(50, 70), None)],
)
def test_score_rejects_logged_references_in_another_order(tmp_path, order, line_number):
    write_lines(
        tmp_path / "log", [text for i in range(20) for text in format_log_lines(i, "a", f"it &apos;s {i} .")]
    )
    write_lines(tmp_path / "ref", [f"It's {i}." if i >= 0 else "reference" for i in order])
    result = run_divgen("score log --ref ref --partial -m bleu", check=line_number is None)
    if line_number:
        result.assert_fails_with(f"ref, line {line_number}:", "T-0", "order")
    else:
        assert "bleu" in result.stdout
