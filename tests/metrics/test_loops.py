"""`detect_loops` and `loop-rate`."""

import random
import re
import string
import weakref

import pytest
from hypothesis import given
from hypothesis import strategies as st

from divgen_fairseq.errors import InputError
from divgen_fairseq.metrics import detect_loops, score
from divgen_fairseq.metrics.loop_spans import find_spans
from divgen_fairseq.metrics.loops import Segment, find_loops


def compute_reference_score(line):
    text = re.sub(r"[\W_]+", " ", f" {line.lower()} ")
    last_indices, best_sum, current_sum = {}, 0, 0
    for index in range(len(text) - 5):
        ngram = text[index : index + 6]
        distance = index - last_indices.get(ngram, -(10**9))
        is_repeat = distance <= 2000 and any(map(str.isalpha, ngram))
        current_sum = max(current_sum + (10**6 // max(distance, 4) if is_repeat else -20_000), 0)
        best_sum, last_indices[ngram] = max(best_sum, current_sum), index
    return best_sum / 10**6


def sample_text(word_count):
    rng = random.Random(0)
    return " ".join("".join(rng.choices(string.ascii_lowercase, k=5)) for _ in range(word_count))


@given(st.lists(st.lists(st.sampled_from(["to ", "To-", "never ", "é", "12", "\n", ", "]), max_size=25)))
def test_find_spans_equals_reference_implementation(word_lists):
    lines = list(map("".join, word_lists))
    spans = find_spans(lines, 1e-9)
    expected = {index: value for index, value in enumerate(map(compute_reference_score, lines)) if value}
    assert {index: span.score for index, span in spans.items()} == expected
    assert all(0 <= span.start < span.end <= len(lines[index]) for index, span in spans.items())


def test_find_spans_equals_reference_implementation_across_blocks():
    loop = "we sail at dawn " * 100
    line = f"{sample_text(10_500)} {loop}"
    (span,) = find_spans([line], 1).values()
    assert span.score == compute_reference_score(line)
    assert line[span.start : span.end] == loop.strip()


@pytest.mark.parametrize(
    ("line", "span"),
    [
        ("cyber-to-to-to-to", "to-to-to-to"),
        ("cyber@@ -to@@ -to@@ -to@@ -to", "to-to-to-to"),
        ("so: Thank you. thank you, THANK YOU!", "Thank you. thank you, THANK YOU"),
        ("да, мы пошли мы пошли мы пошли", "мы пошли мы пошли мы пошли"),
        ("यह बहुत अच्छा बहुत अच्छा बहुत अच्छा", "बहुत अच्छा बहुत अच्छा बहुत अच्छा"),
        ("شكرا لكم شكرا لكم شكرا لكم", "شكرا لكم شكرا لكم شكرا لكم"),
        ("好谢谢观看谢谢观看谢谢观看", "谢谢观看谢谢观看谢谢观看"),
        ("감사합니다 감사합니다 감사합니다", "감사합니다 감사합니다 감사합니다"),
        ("it costs 1" + "0" * 90, "0" * 90),
        ("| size | very very very very |", "very very very very"),
        ("| yes " * 40 + "|", " | ".join(["yes"] * 40)),
    ],
)
def test_detect_loops_marks_span_in_any_script(line, span):
    assert [(loop.line, loop.span) for loop in detect_loops(["a clean line", line])] == [(2, span)]


@pytest.mark.parametrize(
    "line",
    [
        "",
        "more and more, again and again, very very slowly",
        "hahahaha that is sooooo good",
        "Well... I mean... maybe...",
        "1. Heat the oven. 2. Mix the flour. 3. Add the eggs.",
        "| Linux | supported | supported | supported |",
        "|---" * 25 + "|",
        "-" * 80,
        "left" + " " * 200 + "right",
        "1,000,000,000,000 or 0.00 0.00 0.00 0.00",
        " ".join(map(str, range(100))),
        "&quot; a &quot; , &quot; b &quot; , &quot; c &quot;",
        "高高兴兴地研究研究",
    ],
)
def test_detect_loops_ignores_ordinary_text(line):
    assert detect_loops([line]) == []


def test_detect_loops_finds_loop_with_long_period():
    (loop,) = detect_loops([f"{sample_text(100)}. " * 4])
    assert loop.score == pytest.approx(3, abs=0.05)


def test_detect_loops_discounts_source_repeats():
    loops = detect_loops(["no, no, no, no", "x", "no, no, no, no"], ["nein, nein, nein, nein", "", "nein"])
    assert [(loop.line, loop.score) for loop in loops] == [(3, 1.25)]


def test_detect_loops_selects_threshold_by_source():
    lines = ["the street the street"]
    assert detect_loops(lines) == detect_loops(lines, [" "]) == []
    assert len(detect_loops(lines, ["die Straße"])) == len(detect_loops(lines, threshold=0.5)) == 1


@pytest.mark.parametrize(
    ("lines", "sources", "expected"),
    [
        ("xaaay", None, [2, 3, 4]),
        (["a", "a ", "a"], None, [1, 2, 3]),
        ("aaxaa", None, []),
        ("    ", None, []),
        ("aaa", "sss", []),
        ("aaa", ["s", "s ", "s"], []),
        ("aaa", "stu", [1, 2, 3]),
        ("aaabbbb", None, [4, 5, 6, 7, 1, 2, 3]),
    ],
)
def test_detect_loops_flags_runs_of_identical_lines(lines, sources, expected):
    assert [loop.line for loop in detect_loops(list(lines), sources and list(sources))] == expected


def test_detect_loops_flags_run_across_batches():
    loops = detect_loops([sample_text(5000)] * 5)
    assert [(loop.line, loop.score, loop.kind) for loop in loops] == [
        (line, 4, "run") for line in range(1, 6)
    ]


def test_find_loops_keeps_only_flagged_lines_in_memory():
    class TrackedLine(str):
        """A string that supports weak references."""

    text, live_lines = sample_text(100), weakref.WeakSet()

    def iter_segments():
        for index in range(1000):
            live_lines.add(line := TrackedLine(f"{index} {text}"))
            assert len(live_lines) < 200
            yield Segment(index + 1, line, "")

    assert find_loops(iter_segments()) == []


@pytest.mark.parametrize(
    ("arguments", "threshold", "message"),
    [
        (("a line",), None, "list of strings"),
        ((["a", "b"], ["a"]), None, "source 2 is missing"),
        ((["a"], ["a", "b"]), None, "hypothesis 2 is missing"),
        ((["a"],), 0, "greater than 0"),
    ],
)
def test_detect_loops_rejects_invalid_arguments(arguments, threshold, message):
    with pytest.raises(InputError, match=message):
        detect_loops(*arguments, threshold=threshold)


def test_loop_rate_counts_spans_and_runs_and_records_sources():
    lines = ["cyber-to-to-to-to", "a", "a", "a", "b"]
    result = score(lines)["loop-rate"]
    assert (result.score, result.details) == (80, {"looping": 4, "lines": 5, "in_runs": 3})
    with_sources = score(lines, sources=["zu-zu-zu-zu", "s", "t", "u", "v"])["loop-rate"]
    assert with_sources.score == 60
    assert "source:no" in result.signature and "source:yes" in with_sources.signature
