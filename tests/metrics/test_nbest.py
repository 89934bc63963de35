"""Self-BLEU and DIST over n-best lists."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sacrebleu.metrics import BLEU

from divgen_fairseq.errors import InputError
from divgen_fairseq.evaluation.comparison import Comparison
from divgen_fairseq.metrics import Settings, score
from divgen_fairseq.metrics.corpus import BATCH_SIZE
from divgen_fairseq.metrics.registry import METRICS

LINES = st.lists(st.sampled_from("abc"), max_size=8).map(" ".join)
NBEST_LISTS = st.lists(st.lists(LINES, min_size=1, max_size=4), min_size=1, max_size=5)


def assert_scores_equal_reference_scores(nbest):
    pairs = [
        (line, lines[:index] + lines[index + 1 :])
        for lines in nbest
        for index, line in enumerate(lines)
        if len(lines) > 1
    ]
    references = [[others[index % len(others)] for _, others in pairs] for index in range(3)]
    bigram_lists = [
        [bigram for line in lines for bigram in zip(line.split(), line.split()[1:], strict=False)]
        for lines in nbest
    ]
    distinct_count = sum(len(set(bigrams)) for bigrams in bigram_lists)
    results = score([lines[0] for lines in nbest], nbest=nbest, settings=Settings("none"))
    expected_bleu = BLEU(tokenize="none").corpus_score([line for line, _ in pairs], references)
    assert results["self-bleu"].score == pytest.approx(expected_bleu.score)
    assert results["self-bleu"].details["reference_words"] == expected_bleu.ref_len
    assert results["nbest-dist-2"].score == pytest.approx(
        100 * distinct_count / max(sum(map(len, bigram_lists)), 1)
    )


@given(NBEST_LISTS.filter(lambda nbest: max(map(len, nbest)) > 1))
def test_nbest_metrics_equal_reference_implementation(nbest):
    assert_scores_equal_reference_scores(nbest)


def test_nbest_metrics_equal_reference_implementation_across_batches():
    rng = random.Random(0)
    assert_scores_equal_reference_scores(
        [
            [" ".join(rng.choices("abc", k=rng.randrange(9))) for _ in range(rng.randint(1, 4))]
            for _ in range(BATCH_SIZE + 20)
        ]
    )


@pytest.mark.parametrize(
    ("nbest", "message"),
    [(None, "--nbest"), ([["a"]], "--nbest"), ([[]], "non-empty"), (["ab"], "non-empty"), ([], "0 n-best")],
)
def test_score_rejects_invalid_nbest_lists(nbest, message):
    with pytest.raises(InputError, match=message):
        score(["a"], metrics=["self-bleu"], nbest=nbest)


def test_comparison_uses_each_systems_nbest_lists():
    lines = [f"line {index}" for index in range(12)]
    nbest_outputs = [[[line, line] for line in lines], [[line, "other words"] for line in lines]]
    comparison = Comparison({"a": [lines], "b": [lines]}, [], None, Settings(), nbest_outputs=nbest_outputs)
    difference = comparison.compute_results(METRICS["nbest-dist-1"])["b"].difference
    assert (difference.value, difference.significant) == (50, True)
