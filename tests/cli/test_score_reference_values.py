"""Values from the RRM authors' scripts and sacrebleu 2.6, on real outputs. Meteor's is in test_meteor.py."""

import pytest

from tests.support.divgen import compute_scores, run_divgen, run_divgen_json, write_lines


def assert_rounds_to(actual, expected):
    decimals = len(expected.split()[0].partition(".")[2])
    assert [f"{value:.{decimals}f}" for value in actual] == expected.split()


@pytest.mark.parametrize(
    ("arguments", "expected", "repeat_count", "line_count"),
    [
        ("lstm.hyp.en --ref lstm.ref.en", "2.1557 24.7475 6.2785 35.9397", 14551, 6750),
        ("generate-strong.txt.gz", "1.4332 36.3476 4.9494 24.3400", 7040, 4912),
        ("generate-weak.txt.gz", "5.8493 9.4378 2.2139 12.4446", 28732, 4912),
    ],
)
def test_score_equals_reference_values_for_translations(
    real_data, monkeypatch, arguments, expected, repeat_count, line_count
):
    monkeypatch.chdir(real_data / "outputs")
    results = run_divgen_json("score", arguments, "--metrics repeat bleu dist-1 dist-2")
    assert_rounds_to([result["score"] for result in results.values()], expected)
    assert results["repeat"]["details"] == {"repeats": repeat_count, "lines": line_count}


@pytest.mark.parametrize(
    ("file", "f1", "repeats"),
    [
        ("outputs/dialogue/greedy.txt", "20.9742", "1.0654 0.4559 0.2402 0.1193 0.0637"),
        ("outputs/dialogue/beam.txt", "18.7094", "0.2614 0.0131 0.0049 0.0033 0.0016"),
        (
            "personachat/test_replies.txt",
            None,
            "0.4823 0.0302 0.0021 0.0003 0.0000",
        ),
    ],
)
def test_score_equals_reference_values_for_responses(real_data, file, f1, repeats):
    results = compute_scores(
        real_data / file, *(["--ref", real_data / "outputs/dialogue/reference.txt"] if f1 else [])
    )
    assert_rounds_to([results[f"repeat-sentence-{n}"] for n in range(1, 6)], repeats)
    if f1:
        assert_rounds_to([results["f1"]], f1)


def test_score_equals_reference_values_for_dialogues(real_data, tmp_path):
    responses, ids, dialogue = [], [], 0
    text = (real_data / "personachat/valid_self_original_no_cands.txt").read_text(encoding="utf-8")
    for line in text.splitlines():
        dialogue += line.startswith("1 ")
        if "\t" in line:
            responses.append(line.split("\t")[1])
            ids.append(dialogue)
    results = compute_scores(
        write_lines(tmp_path / "responses", responses), "--dialogues", write_lines(tmp_path / "ids", ids)
    )
    assert_rounds_to([results[f"repeat-dialog-{n}"] for n in range(1, 6)], "20.862 2.942 0.491 0.166 0.079")


@pytest.mark.parametrize(("log", "line_count"), [("generate-cut-short.txt", 512), ("interactive.txt", 93)])
def test_score_requires_partial_for_real_incomplete_logs(real_data, log, line_count):
    path = real_data / "outputs" / log
    run_divgen("score", path, check=False).assert_fails_with(log, "is missing", "--partial")
    assert run_divgen_json("score", path, "--partial -m length")["length"]["details"]["lines"] == line_count


def test_compare_reproduces_bucket_sizes_of_rrm_paper(real_data, monkeypatch):
    monkeypatch.chdir(real_data / "iwslt14")
    result = run_divgen_json("compare en=test.en de=test.de --buckets test.length-bucket -m length --words 0")
    sizes = {name: bucket["lines"] for name, bucket in result["buckets"].items()}
    assert sizes == {"Short": 4927, "Medium": 1524, "Long": 299}
