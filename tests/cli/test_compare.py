import random
import statistics

import pytest

from tests.support.divgen import compute_scores, format_log_lines, run_divgen, run_divgen_json, write_lines

LINE_COUNT = 60
TWO_SYSTEMS = "base=base0,base1,base2 new='new?' --ref ref"


@pytest.fixture(autouse=True)
def write_outputs(tmp_path, monkeypatch):
    """`base` often adds "the the"; `new` seldom does, and adds "of of" to its first line."""
    monkeypatch.chdir(tmp_path)
    rng = random.Random(0)
    references = [f"the word{i} is here" for i in range(LINE_COUNT)]
    write_lines(tmp_path / "ref", references)
    for seed in range(3):
        write_lines(
            tmp_path / f"base{seed}", [line + " the the" * (rng.random() < 0.7) for line in references]
        )
        lines = [line + " the the" * (rng.random() < 0.1) for line in references]
        write_lines(tmp_path / f"new{seed}", [lines[0] + " of of", *lines[1:]])


def compare_repeat(arguments, system="new"):
    return run_divgen_json("compare", arguments, "-m repeat")["metrics"]["repeat"]["systems"][system]


def get_interval_width(result):
    return result["high"] - result["low"]


def test_compare_matches_mean_and_std_of_score_command():
    scores_by_seed = [compute_scores(f"new{seed} --ref ref") for seed in range(3)]
    results = run_divgen_json("compare", TWO_SYSTEMS, "-m all")["metrics"]
    assert list(results) == list(scores_by_seed[0])
    for name, result in results.items():
        base, new = result["systems"].values()
        assert new["scores"] == [scores[name] for scores in scores_by_seed]
        assert (new["mean"], new["sd"]) == pytest.approx(
            (statistics.mean(new["scores"]), statistics.stdev(new["scores"]))
        )
        assert new["difference"] == pytest.approx(new["mean"] - base["mean"])
        assert new["significant"] == (not new["low"] <= 0 <= new["high"])


def test_compare_groups_files_when_system_name_repeats():
    systems = "base=base? new=new0 new=new1 new=new2"
    assert run_divgen("compare", systems, "--ref ref").stdout == run_divgen("compare", TWO_SYSTEMS).stdout


def test_compare_covers_seed_variance_with_several_seeds():
    result = compare_repeat(TWO_SYSTEMS)
    assert result["high"] < 0 and result["covers"] == "seeds and items"
    assert "these files" not in run_divgen("compare", TWO_SYSTEMS).stdout


@pytest.mark.parametrize("output_format", ["text", "markdown", "latex", "csv", "json"])
@pytest.mark.parametrize(
    "systems", ["base=base0 new=new0", "base=base? new=new0", "base=base0,copy new=new?"]
)
def test_compare_notes_limitation_in_every_format_without_distinct_seeds(tmp_path, systems, output_format):
    (tmp_path / "copy").write_bytes((tmp_path / "base0").read_bytes())
    text = run_divgen("compare", systems, "--ref ref -m repeat --format", output_format).stdout
    assert "compares these files, not the methods" in " ".join(text.split())


def test_compare_widens_interval_with_more_systems():
    two_systems, three_systems = (
        compare_repeat("base=base0 new=new0 --ref ref"),
        compare_repeat("base=base0 new=new0 other=new1 --ref ref"),
    )
    assert get_interval_width(three_systems) > get_interval_width(two_systems)
    assert three_systems["p"] == pytest.approx(2 * two_systems["p"], abs=0)


@pytest.mark.parametrize(
    ("are_distinct", "flag", "ratio"), [(False, "", 1), (True, "--dialogues ids", 1), (True, "", 0.5)]
)
def test_compare_narrows_interval_only_for_independent_lines(tmp_path, are_distinct, flag, ratio):
    for name in ("ref", "base0", "new0"):
        lines = (tmp_path / name).read_text().splitlines()
        write_lines(
            tmp_path / f"long-{name}",
            [f"{line} {copy * are_distinct}" for copy in range(4) for line in lines],
        )
    write_lines(tmp_path / "ids", list(range(LINE_COUNT)) * 4)
    long_width = get_interval_width(compare_repeat(f"base=long-base0 new=long-new0 --ref long-ref {flag}"))
    assert long_width / get_interval_width(compare_repeat("base=base0 new=new0 --ref ref")) == pytest.approx(
        ratio, rel=0.03
    )


def test_compare_removes_shared_variance_with_paired_seeds(tmp_path):
    for seed in range(3):
        lines = ["the " * (2 + 5 * seed)] * LINE_COUNT
        write_lines(tmp_path / f"base{seed}", lines)
        write_lines(tmp_path / f"new{seed}", [line + "the" * (i > seed) for i, line in enumerate(lines)])
    assert not compare_repeat(TWO_SYSTEMS)["significant"]
    assert compare_repeat(f"{TWO_SYSTEMS} --paired-seeds")["significant"]


def test_compare_skips_significance_test_with_too_few_units(tmp_path):
    write_lines(tmp_path / "ids", [line % 3 for line in range(LINE_COUNT)])
    result = compare_repeat(f"{TWO_SYSTEMS} --dialogues ids")
    assert result["p"] is None and not result["significant"]


def test_compare_buckets_lines_by_source_subword_count(tmp_path):
    lengths = [25] * 30 + [26] * 15 + [50] * 5 + [51] * 10
    write_lines(tmp_path / "source", ["x@@ " * (length - 1) + "y" for length in lengths])
    write_lines(tmp_path / "labels", ["S"] * 30 + ["m"] * 20 + ["long"] * 10)
    buckets = run_divgen_json("compare", TWO_SYSTEMS, "--source source")["buckets"]
    assert {name: bucket["lines"] for name, bucket in buckets.items()} == {
        "Short": 30,
        "Medium": 20,
        "Long": 10,
    }
    assert buckets == run_divgen_json("compare", TWO_SYSTEMS, "--buckets labels")["buckets"]
    for name in ("ref", "base0"):
        write_lines(tmp_path / f"long-{name}", (tmp_path / name).read_text().splitlines()[50:])
    expected = compute_scores("long-base0 --ref long-ref")
    for name, result in buckets["Long"]["metrics"].items():
        assert result["systems"]["base"]["scores"][0] == expected[name]


def test_compare_lists_words_with_decreased_and_increased_repeats(tmp_path):
    write_lines(tmp_path / "train", ["is is is th@@ e", "the here"])
    result = run_divgen_json("compare", TWO_SYSTEMS, "--train-targets train")
    decrease, increase = result["words"]["new"]
    assert (decrease["word"], decrease["train_frequency"], decrease["train_rank"]) == ("the", 2, 2)
    assert list(increase.values()) == ["of", 0, 2, 2, 0, None]
    total = LINE_COUNT * result["metrics"]["repeat"]["systems"]["new"]["difference"]
    assert decrease["difference"] + increase["difference"] == pytest.approx(total)


def test_compare_counts_words_in_one_bucket_with_word_bucket(tmp_path):
    write_lines(tmp_path / "labels", ["s"] + ["l"] * (LINE_COUNT - 1))
    words = run_divgen_json("compare", TWO_SYSTEMS, "--buckets labels --word-bucket l")["words"]["new"]
    assert [word["word"] for word in words] == ["the"]


def test_compare_aligns_logs_by_sentence_id(tmp_path):
    for name, ids in (("a", [3, 0, 1]), ("b", [1, 2, 3])):
        write_lines(
            tmp_path / name, [line for i in ids for line in format_log_lines(i, "x " * (i + 1), f"ref{i}")]
        )
    run_divgen("compare a b", check=False).assert_fails_with("--partial")
    result = compare_repeat("a b --partial", "b")
    assert (result["mean"], result["difference"]) == ((2 + 4) / 2, 0)


def test_compare_rejects_logs_of_different_test_sets(tmp_path):
    for name in "ab":
        write_lines(tmp_path / name, format_log_lines(0, "x", f"reference {name}"))
    run_divgen("compare a b", check=False).assert_fails_with("different references", "--ref")


@pytest.mark.parametrize(
    ("arguments", "expected_fragments"),
    [
        ("base=base0", ["at least one other"]),
        ("base=base0 base1 new=new0", ["base1 has no name"]),
        ("base=base0,./base0 new=new0", ["same file twice"]),
        ("base= new=new0", ["'base'", "one file"]),
        ("base=none* new=new0", ["none*", "No such file"]),
        ("base=base? new=new0 --paired-seeds", ["--paired-seeds", "new has 1"]),
        (f"{TWO_SYSTEMS} --words -1", ["--words"]),
        (f"{TWO_SYSTEMS} --word-bucket long", ["--word-bucket", "--source"]),
        (f"{TWO_SYSTEMS} --html ref", ["--html ref", "inputs"]),
        (f"{TWO_SYSTEMS} --html ref/page.html", ["cannot write ref/page.html"]),
    ],
)
def test_compare_rejects_invalid_arguments(arguments, expected_fragments):
    run_divgen("compare", arguments, check=False).assert_fails_with(*expected_fragments)


def test_compare_replaces_only_own_report_without_overwrite(tmp_path):
    original_contents = (tmp_path / "base0").read_bytes()
    run_divgen("compare --html base0 new0 new1", check=False).assert_fails_with("--html base0", "--overwrite")
    assert (tmp_path / "base0").read_bytes() == original_contents
    write_lines(tmp_path / "page.html", ["old"])
    run_divgen("compare base0 new0 --html page.html", check=False).assert_fails_with(
        "page.html", "--overwrite"
    )
    assert (tmp_path / "page.html").read_text(encoding="utf-8") == "old\n"
    run_divgen("compare base0 new0 --html page.html --overwrite")
    run_divgen("compare base0 new1 --html page.html")
    assert "<title>base0, new1: divgen compare" in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_compare_accepts_equals_sign_in_names_and_paths(tmp_path):
    (tmp_path / "lr=1").mkdir()
    (tmp_path / "new0").rename(tmp_path / "lr=1/new0")
    files = run_divgen_json("compare alpha=0=base0,base1 alpha=0.3=lr=1/new0 rrm=lr=1/new?")["files"]
    assert files == {"alpha=0": ["base0", "base1"], "alpha=0.3": ["lr=1/new0"], "rrm": ["lr=1/new0"]}
    run_divgen("compare a=base0 b=typo/lr=new1", check=False).assert_fails_with(
        "typo/lr=new1", "No such file"
    )


def test_compare_keeps_label_m_when_labels_are_not_lengths(tmp_path):
    write_lines(tmp_path / "labels", ["m", "f"] * (LINE_COUNT // 2))
    result = run_divgen_json("compare", TWO_SYSTEMS, "--buckets labels --word-bucket m")
    assert (list(result["buckets"]), result["word_bucket"]) == (["m", "f"], "m")


def test_compare_buckets_by_characters_when_sources_have_no_spaces(tmp_path):
    write_lines(tmp_path / "source", ["ね" * 25] * 30 + ["ね" * 50] * 20 + ["ね" * 51] * 10)
    buckets = run_divgen_json("compare", TWO_SYSTEMS, "--source source")["buckets"]
    assert [bucket["lines"] for bucket in buckets.values()] == [30, 20, 10]
    assert "characters" in run_divgen("compare", TWO_SYSTEMS, "--source source").stdout


@pytest.mark.parametrize(("lines", "cause"), [(["the 900", "of 40"], "dictionary"), ([], "empty")])
def test_compare_rejects_train_targets_that_are_not_sentences(tmp_path, lines, cause):
    write_lines(tmp_path / "train", lines)
    run_divgen("compare", TWO_SYSTEMS, "--train-targets train", check=False).assert_fails_with(
        "--train-targets", cause
    )
