"""The vectorized metrics, compared with reference implementations and with sacrebleu."""

from collections import Counter
from statistics import mean
from string import punctuation

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sacrebleu.metrics import BLEU, CHRF

from divgen_fairseq.errors import InputError
from divgen_fairseq.metrics import Settings, score
from divgen_fairseq.metrics.corpus import BATCH_SIZE, build_corpora
from divgen_fairseq.metrics.registry import METRICS, select_metrics

WORDS = ["the", "The", "a", "cat", "cat,", "sat", ".", "it's", "<unk>", "<<unk>>", "naïve", "🙂"]
LINE = st.lists(st.sampled_from(WORDS), max_size=12).map(" ".join)
# Each row is a dialogue id, a hypothesis, and one to three references.
ROWS = st.integers(2, 4).flatmap(
    lambda text_count: st.lists(st.tuples(st.integers(0, 3), *[LINE] * text_count), min_size=1, max_size=8)
)
# The other metrics have their own test modules.
METRIC_NAMES = [
    name for name, metric in METRICS.items() if name not in ("meteor", "loop-rate") and not metric.needs_nbest
]
NO_TOKENIZER = Settings(tokenize="none")


def list_ngrams(words, order):
    return list(zip(*(words[offset:] for offset in range(order)), strict=False))


def normalize_words(line):
    spaced_line = "".join(" " if character in punctuation else character for character in line.lower())
    return [word for word in spaced_line.split() if word not in ("a", "an", "the")]


def split_with_one_unknown_token(line):
    return line.replace("<<unk>>", "<unk>").split()


def count_excess(hypothesis, references, order=1, skipped_words=()):
    hypothesis_counts, *reference_counts = (
        Counter(list_ngrams(split_with_one_unknown_token(line), order)) for line in (hypothesis, *references)
    )
    return sum(
        max(0, count - max(counts[ngram] for counts in reference_counts))
        for ngram, count in hypothesis_counts.items()
        if count > 1 and ngram[0] not in skipped_words
    )


def count_duplicates(responses, order):
    ngrams = [ngram for response in responses for ngram in list_ngrams(normalize_words(response), order)]
    return len(ngrams) - len(set(ngrams))


def compute_f1(hypothesis, reference):
    counts = Counter(normalize_words(hypothesis)), Counter(normalize_words(reference))
    match_count = (counts[0] & counts[1]).total()
    return match_count and 100 / mean([counts[0].total() / match_count, counts[1].total() / match_count])


def compute_reference_scores(hypotheses, references, dialogues):
    rows = list(zip(hypotheses, zip(*references, strict=True), strict=True))
    counts = Counter(
        word for text in references for line in text for word in split_with_one_unknown_token(line)
    )
    function_words = sorted(counts, key=lambda word: (-counts[word], word))[:100]
    words = " ".join(hypotheses).split()
    expected = {
        "repeat": mean(count_excess(hyp, refs) for hyp, refs in rows),
        "repeat-missing": mean(min(count_excess(ref, [hyp]) for ref in refs) for hyp, refs in rows),
        "repeat-content": mean(count_excess(hyp, refs, skipped_words=function_words) for hyp, refs in rows),
        "loops": mean(100 * (count_excess(hyp, refs, 3) > 0) for hyp, refs in rows),
        "f1": mean(max(compute_f1(hyp, ref) for ref in refs) for hyp, refs in rows),
        "ead": len(words) and len(set(words)) / (30522 * (1 - (30521 / 30522) ** len(words))),
        "length": len(words) / len(hypotheses),
        "chrf": CHRF().corpus_score(hypotheses, references).score,
    }
    for name, order in (("bleu", 4), ("bleu-1", 1), ("bleu-2", 2)):
        bleu = BLEU(tokenize="none", max_ngram_order=order, force=True)
        expected[name] = bleu.corpus_score(hypotheses, references).score
    responses_by_dialogue = {}
    for dialogue, hypothesis in zip(dialogues, hypotheses, strict=True):
        responses_by_dialogue.setdefault(dialogue, []).append(hypothesis)
    for order in range(1, 6):
        ngrams = [ngram for line in hypotheses for ngram in list_ngrams(line.split(), order)]
        expected[f"dist-{order}"] = len(ngrams) and 100 * len(set(ngrams)) / len(ngrams)
        expected[f"repeat-sentence-{order}"] = mean(count_duplicates([line], order) for line in hypotheses)
        expected[f"repeat-dialog-{order}"] = mean(
            count_duplicates(responses, order) for responses in responses_by_dialogue.values()
        )
    return expected


def compute_values(*arguments, **options):
    return {name: result.score for name, result in score(*arguments, **options).items()}


@given(ROWS)
def test_score_equals_reference_implementation_for_every_metric(rows):
    dialogues, hypotheses, *references = zip(*rows, strict=True)
    actual = compute_values(hypotheses, references, METRIC_NAMES, dialogues=dialogues, settings=NO_TOKENIZER)
    assert actual == pytest.approx(compute_reference_scores(hypotheses, references, dialogues), rel=1e-9)


def test_score_equals_reference_implementation_across_batches():
    """Dialogues span batches, the 100th most frequent word is a tie, and 5-gram keys exceed 64 bits."""
    rng = np.random.default_rng(0)
    line_count = 2 * BATCH_SIZE + 50

    def sample_line():
        return " ".join(f"w{int(word)}" for word in 10 ** (9 * rng.random(rng.integers(26)) ** 1.5))

    hypotheses = [f"{text} {text[:30]} {text[:30]}" for text in (sample_line() for _ in range(line_count))]
    references = [[sample_line() for _ in range(line_count)]]
    dialogues = [*rng.integers(40, size=line_count - 600).tolist(), *[40] * 600]
    assert len(set(" ".join(hypotheses).split())) ** 5 > 2**63
    actual = compute_values(hypotheses, references, METRIC_NAMES, dialogues=dialogues)
    assert actual == pytest.approx(compute_reference_scores(hypotheses, references, dialogues), rel=1e-9)


@given(ROWS, st.sampled_from(["13a", "intl", "char", "zh"]), st.booleans())
def test_score_equals_sacrebleu_for_each_tokenizer_and_case(rows, tokenize, lowercase):
    _, hypotheses, *references = zip(*rows, strict=True)
    actual = compute_values(hypotheses, references, ["bleu", "chrf"], settings=Settings(tokenize, lowercase))
    bleu = BLEU(lowercase, force=True, tokenize=tokenize).corpus_score(hypotheses, references)
    chrf = CHRF(lowercase=lowercase).corpus_score(hypotheses, references)
    assert actual == {"bleu": bleu.score, "chrf": chrf.score}


@given(ROWS)
def test_jackknife_scores_equal_scores_of_remaining_dialogues(rows):
    dialogues, hypotheses, *references = zip(*rows, strict=True)
    (corpus,) = build_corpora([hypotheses], references, dialogues, NO_TOKENIZER)
    # The list of frequent words is fixed by the whole test set, so repeat-content differs by design.
    names = ["repeat", "loops", "repeat-dialog-2", "dist-1", "dist-3", "ead", "f1", "bleu", "chrf"]
    statistics_by_name = {
        metric.name: metric.compute_statistics(corpus) for metric in select_metrics(names, corpus)
    }
    jackknife_scores = {
        name: statistics.compute_jackknife_scores(corpus.dialogues)
        for name, statistics in statistics_by_name.items()
    }
    for group in range(corpus.dialogues.max() + 1):
        indices = np.flatnonzero(corpus.dialogues != group)
        if len(indices):
            ids, other_hypotheses, *other_references = zip(*(rows[index] for index in indices), strict=True)
            expected = pytest.approx(
                compute_values(
                    other_hypotheses, other_references, names, dialogues=ids, settings=NO_TOKENIZER
                )
            )
            assert {name: scores[group] for name, scores in jackknife_scores.items()} == expected
            assert {
                name: statistics.select_segments(indices).compute_score()
                for name, statistics in statistics_by_name.items()
            } == expected


@pytest.mark.parametrize(
    ("hypothesis", "reference", "repeat"),
    [
        ("a a", "b", 2),
        ("a", "b", 0),
        ("a a a", "a", 2),
        ("a a", "a a a", 0),
        ("<unk> <unk>", "<<unk>> <<unk>>", 0),
        ("lo@@ op lo@@ op", "loop", 1),
        ("▁lo op ▁lo op", "loop", 1),
    ],
)
def test_repeat_equals_hand_computed_value(hypothesis, reference, repeat):
    assert compute_values([hypothesis], [reference], ["repeat"]) == {"repeat": repeat}


def test_score_applies_nfc_and_records_it_in_signature():
    result = score(["cafe\u0301 cafe\u0301"], ["café café"], ["repeat", "chrf"])
    assert (result["repeat"].score, result["chrf"].score) == (0, 100)
    assert "unicode:nfc" in result["chrf"].signature


def test_repeat_matches_unknown_tokens_with_explicit_tokenizer():
    settings = Settings(tokenize="13a")
    result = compute_values(["<unk> <unk>"], ["<<unk>> <<unk>>"], ["repeat-missing"], settings=settings)
    assert result == {"repeat-missing": 0}


@pytest.mark.parametrize(
    ("settings", "metric", "expected"),
    [
        (Settings(tokenize="13a"), "dist-1", 100 * 4 / 5),
        (Settings("none", lowercase=True), "dist-1", 100 * 3 / 4),
        (Settings("none", dist_denominator="words"), "dist-2", 100 * 3 / 4),
        (Settings("none", ead_vocab_size=2), "ead", 4 / (2 * (1 - 0.5**4))),
    ],
)
def test_settings_change_both_score_and_signature(settings, metric, expected):
    hypotheses = ["No no, no nev@@ er"]
    default_result, result = (
        score(hypotheses, None, [metric], settings=config)[metric] for config in (NO_TOKENIZER, settings)
    )
    assert result.score == pytest.approx(expected) != default_result.score
    assert result.signature != default_result.signature


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([],), "no hypotheses"),
        (("a cat",), "list of strings"),
        ((["a", "b"], ["a"]), "2 hypotheses but 1 references"),
        ((["a"], None, ["repeat"]), "needs references"),
        ((["a"], None, ["repeat-dialog-1"]), "needs dialogue"),
        ((["a"], None, ["rouge"]), "no metric 'rouge'"),
    ],
)
def test_score_rejects_invalid_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        score(*arguments)
