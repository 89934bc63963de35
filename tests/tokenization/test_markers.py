import pytest

from divgen_fairseq.tokenization.markers import merge_optional_markers, merge_subwords


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["lo@@ op@@ ing on", "", "cut of@@"], ["looping on", "", "cut of"]),
        (["lo@@ op\n", "cut of@@\n"], ["loop", "cut of"]),
        (["▁lo op ing ▁on", "", "▁a", "ing s"], ["looping on", "", "a", "ings"]),
        (["a chart ▁ ▃ ▅", "of sales", "me@@you"], ["a chart ▁ ▃ ▅", "of sales", "me@@you"]),
    ],
)
def test_merge_subwords_restores_words_only_in_marked_text(lines, expected):
    assert merge_subwords(lines) == expected


def test_merge_subwords_merges_unmarked_tokens_when_references_use_sentencepiece():
    assert merge_subwords(["ing ing s"], references=["▁a ▁cat"]) == ["ingings"]


def test_merge_subwords_keeps_the_hunk_header_of_a_diff():
    assert merge_subwords(["@@ -1,3 +1,4 @@ def f():"]) == ["@@ -1,3 +1,4 @@ def f():"]


@pytest.mark.parametrize(
    ("lines", "expected", "scheme"),
    [
        (["play ##ers sang .", "", "yes"], ["players sang .", "", "yes"], "wordpiece"),
        (["The Ġcaf Ã© Ġopen s .", "Ye s"], ["The café opens.", "Yes"], "byte-level"),
        (["ä½ ł å¥½"], ["你好"], "byte-level"),
    ],
)
def test_merge_optional_markers_restores_words_in_a_marked_file(lines, expected, scheme):
    assert merge_optional_markers([lines]) == ([expected], [scheme])


@pytest.mark.parametrize(
    "lines",
    [
        ["## Title", "text ## more", "### Section"],
        ["Use the ##tag here, please."],
        ["## dead in ##th attack", "##-year-old wins ##km race"],
        ["one ##tag", *["plain text"] * 20],
        ["Ġanni mar Ġermanja.", "Il-Ġimgħa"],
        ["Ġorġ u Ġanni"],
        ["Ġanni mar id-dar u kiel"],
        ["Привет мир"],
        ["é à ç"],
        ["the cafÃ© is open"],
    ],
)
def test_merge_optional_markers_keeps_ordinary_text(lines):
    assert merge_optional_markers([lines]) == ([lines], [])


def test_merge_optional_markers_treats_systems_alike():
    sparse_marker_lines = ["cat ##s", *["a"] * 20]
    texts, _ = merge_optional_markers([["dog ##s"], sparse_marker_lines, ["## Title"]])
    assert [lines[0] for lines in texts] == ["dogs", "cats", "## Title"]


def test_merge_optional_markers_keeps_spaces_of_unmarked_references():
    assert merge_optional_markers([["a café"], ["a Ġc at"]])[0] == [["a café"], ["a cat"]]
