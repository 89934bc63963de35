import math
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from divgen_fairseq.decoding.candidates import Candidates, Sampler
from divgen_fairseq.decoding.incremental.base import BeamReorder
from divgen_fairseq.decoding.lexicon import Lexicon
from divgen_fairseq.decoding.processors.context import BatchContext, VocabularyCache
from divgen_fairseq.decoding.processors.repeat_control import RepeatControl
from divgen_fairseq.decoding.repeat_penalties import translation
from divgen_fairseq.decoding.repeat_penalties.source_statistics import compute_source_statistics
from divgen_fairseq.decoding.search import SearchConfig, run_search
from divgen_fairseq.decoding.word_segmentation import WordBoundaries
from tests.support.bigram_decoder import BigramDecoder

PAD, EOS, UNK = 1, 2, 3
SPECIAL_SYMBOLS = ["<s>", "<pad>", "</s>", "<unk>"]
SYMBOLS_BY_SCHEME = {
    "sentencepiece": [*SPECIAL_SYMBOLS, "▁a", "▁b", "▁c", "x", "y"],
    "subword-nmt": [*SPECIAL_SYMBOLS, "a", "b", "c", "a@@", "x@@"],
    "mixed": [*SPECIAL_SYMBOLS, "▁a", ",", "猫", "▁x", "▁y"],
}
A, B, C, X, Y, VOCAB_SIZE = 4, 5, 6, 7, 8, 9
FREQUENCY = 0.01


def compute_copy_log_probs(words):
    """Translate each word to its own first token."""
    return (80 * torch.eye(VOCAB_SIZE)[[word[0] for word in words]]).log_softmax(-1)


def build_boundaries(scheme="sentencepiece"):
    return WordBoundaries.from_symbols(SYMBOLS_BY_SCHEME[scheme], 4)


def build_repeat_control(sources, strength=1, expectation="source", scheme="sentencepiece", count=1):
    """Build the processor for lists of source tokens. Tokens A, B and C have `count` of 100 occurrences."""
    counts = (100 - 3 * count, 0, 0, 0, count, count, count, 0, 0)
    symbols = tuple(SYMBOLS_BY_SCHEME[scheme])
    vocabulary = VocabularyCache(PAD, EOS, build_boundaries(scheme), symbols, counts, 4, is_joined=False)
    width = max(map(len, sources)) + 1
    tokens = torch.tensor([[*source, EOS] + [PAD] * (width - len(source) - 1) for source in sources])
    context = BatchContext(tokens, vocabulary, Lexicon(compute_copy_log_probs), [()] * len(sources))
    return RepeatControl.from_options(
        {"repeat_control": strength, "repeat_expectation": expectation}, context
    )


def compute_frequency_penalty(words):
    """Compute the penalty of a hypothesis under `--repeat-expectation frequency`."""
    penalty, counts = 0.0, Counter()
    for word in words:
        mean = 20 / 0.29 * {0: 0.97, A: FREQUENCY, B: FREQUENCY, C: FREQUENCY}.get(word[0], 0)
        location, scale = 0.29 * mean - 0.1, math.sqrt(0.82 * mean + 0.08)
        if count := counts[word]:
            prob_any, prob_more = (1 / (1 + math.exp((n - location) / scale)) for n in (0, count))
            penalty += 0.75 * (1 - prob_more + (count == 1) * (1 - prob_any)) - 0.35 * math.log(prob_more)
        counts[word] += 1
    return penalty


def find_longest_match(items, end, is_immediate=False):
    """Return the length of the longest span that ends before index `end`, and also ends earlier."""
    return max(
        (
            length
            for distance in range(1, end)
            for length in range(distance if is_immediate else 1, end - distance + 1)
            if items[end - length : end] == items[end - length - distance : end - distance]
        ),
        default=0,
    )


def compute_translation_penalty(tokens, log_probs, source):
    """Compute the penalty of an active hypothesis of one-token words, without the omission correction."""
    ends = range(len(source) + 1)
    max_phrase_length = max(2, *(find_longest_match(source, end) for end in ends))
    max_loop_length = 1.5 * max(find_longest_match(source, end, is_immediate=True) for end in ends) + 2
    penalty = 0.0
    for index, token in enumerate(tokens):
        if count := tokens[:index].count(token):
            support = source.count(token) > count
            prior = 0.6 * math.log(count) - 0.28 * math.log(FREQUENCY * len(source) + 0.001)
            log_odds = (
                1.6 + 0.5 * math.log(0.05 - log_probs[index]) - 2 * support + (1 - 0.7 * support) * prior
            )
            penalty += 0.85 * (1 - support) * math.log1p(math.exp(2 * log_odds))
        penalty += 4 * (find_longest_match(tokens, index + 1) > max_phrase_length)
        penalty += max(find_longest_match(tokens, index + 1, is_immediate=True) - max_loop_length, 0)
    return penalty


def iter_hypotheses(logits, processor, batch_size, beam_size, sampler=None, min_length=1):
    """Yield the batch index, tokens, token log-probabilities and score of each hypothesis."""
    config = SearchConfig(PAD, EOS, UNK, beam_size, min_length, length_penalty=0, sampler=sampler)
    start_tokens = torch.full((batch_size,), EOS)
    results = run_search([BigramDecoder(logits)], start_tokens, [14] * batch_size, config, [processor])
    for batch_index, hypotheses in enumerate(results):
        assert len(hypotheses) == beam_size
        for tokens, _, score in hypotheses:
            yield batch_index, tokens, logits.log_softmax(-1)[tokens.roll(1), tokens].tolist(), float(score)


SEARCH_STRATEGIES = {
    "strength": st.sampled_from([0.5, 1, 3]),
    "beam_size": st.integers(1, 3),
    "sampler": st.sampled_from([None, Sampler()]),
    "seed": st.integers(0, 99),
}


@given(scheme=st.sampled_from(["sentencepiece", "subword-nmt"]), **SEARCH_STRATEGIES)
def test_frequency_penalty_equals_reference_equation(scheme, strength, beam_size, sampler, seed):
    torch.manual_seed(seed)
    logits = torch.randn(VOCAB_SIZE, VOCAB_SIZE)
    logits[:, EOS] -= 1
    processor = build_repeat_control([[A], [B]], strength, "frequency", scheme)
    for _, tokens, log_probs, score in iter_hypotheses(logits, processor, 2, beam_size, sampler):
        (words,) = build_boundaries(scheme).split_words(tokens[None], (EOS,))
        assert score == pytest.approx(sum(log_probs) - strength * compute_frequency_penalty(words), abs=1e-3)


@given(sources=st.lists(st.lists(st.integers(A, C), max_size=6), min_size=1, max_size=3), **SEARCH_STRATEGIES)
def test_translation_penalty_equals_reference_equation_when_active(
    sources, strength, beam_size, sampler, seed
):
    torch.manual_seed(seed)
    logits = torch.randn(VOCAB_SIZE, VOCAB_SIZE)
    logits[:, [0, UNK, X, Y]] = -math.inf
    processor = build_repeat_control(sources, strength)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(translation, "_MAX_INACTIVE_PENALTY", -1)
        monkeypatch.setattr(translation, "_FULL_CORRECTION_PENALTY", math.inf)
        hypotheses = list(iter_hypotheses(logits, processor, len(sources), beam_size, sampler, min_length=6))
    for batch_index, tokens, log_probs, score in hypotheses:
        penalty = compute_translation_penalty(tokens.tolist(), log_probs, sources[batch_index])
        assert score == pytest.approx(sum(log_probs) - strength * penalty, abs=1e-2)


def build_looping_decoder(margin, token=A):
    """Build a decoder whose logit for `token` always exceeds that of EOS by `margin`."""
    logits = torch.full((VOCAB_SIZE, VOCAB_SIZE), -30.0)
    logits[:, token], logits[:, EOS] = 0, -margin
    return BigramDecoder(logits)


def decode_sentence(decoder, processors, max_length=100, beam_size=1, sampler=None):
    config = SearchConfig(PAD, EOS, UNK, beam_size, sampler=sampler)
    return run_search([decoder], torch.tensor([EOS]), [max_length], config, processors)[0]


def measure_loop_length(margin, *processors, token=A):
    return len(decode_sentence(build_looping_decoder(margin, token), processors)[0].tokens) - 1


@pytest.mark.parametrize(("count", "max_length"), [(1, 1), (2, 2), (3, 4), (4, 5), (20, 20), (40, 79)])
def test_repeat_control_repeats_word_about_as_often_as_source(count, max_length):
    assert measure_loop_length(0.5) == 100
    assert count <= measure_loop_length(0.5, build_repeat_control([[A] * count])) <= max_length


@pytest.mark.parametrize("token", [A, X], ids=["words", "inside a word"])
def test_repeat_control_ends_loop_when_model_is_confident(token):
    assert measure_loop_length(12.0, build_repeat_control([[A]]), token=token) < 18


def test_repeat_control_keeps_loop_inside_word_that_source_has():
    assert 20 <= measure_loop_length(3.0, build_repeat_control([[A] + [X] * 20]), token=X) < 40


def test_repeat_control_ends_loop_in_every_sample():
    torch.manual_seed(0)
    logits = build_looping_decoder(9.0).logits
    logits[EOS, B], logits[B, A], logits[B, EOS] = 2, -30, 0  # most samples are B alone
    processors = [build_repeat_control([[B]])]
    hypotheses = decode_sentence(BigramDecoder(logits), processors, beam_size=30, sampler=Sampler())
    assert 3 < max(len(hypothesis.tokens) for hypothesis in hypotheses) < 15


def build_chain_decoder():
    """Build a decoder that prefers A B C, and can end at any step."""
    logits = torch.full((VOCAB_SIZE, VOCAB_SIZE), -30.0)
    logits[:, EOS] = -5
    logits[EOS, A] = logits[A, B] = logits[B, C] = logits[C, EOS] = 0
    return BigramDecoder(logits)


def test_repeat_control_changes_no_hypothesis_or_score_without_repeat():
    expected, actual = (
        [(tokens.tolist(), score) for tokens, _, score in decode_sentence(build_chain_decoder(), rules, 9, 2)]
        for rules in ([], [build_repeat_control([[C, B, A, B]], strength=5)])
    )
    assert actual == expected


def test_frequency_penalty_disables_early_stopping():
    best_tokens = [
        decode_sentence(build_chain_decoder(), processors, 9, 2)[0].tokens.tolist()
        for processors in ([], [build_repeat_control([[]], expectation="frequency")])
    ]
    assert best_tokens == [[A, B, EOS], [A, B, C, EOS]]


def compute_forced_penalties(processor, tokens):
    """Return the penalty of each of `tokens`, where each is the only candidate of its step."""
    tokens, zeros, penalties = torch.tensor([[EOS, *tokens]]), torch.zeros(1, 1, dtype=torch.long), []
    for index in range(1, tokens.size(1)):
        candidates = Candidates(zeros.float(), zeros, tokens[:, index, None])
        penalties.append(
            -float(processor.rescore_candidates(tokens[:, :index], candidates, zeros - 1.0).scores)
        )
        processor.reorder_state(BeamReorder(zeros, None))
    return penalties


@pytest.mark.parametrize(
    ("source", "tokens", "expected"),
    [
        ([B] * 10, [A, A, A, A], 2.1 * (11 - 4) + 5),
        ([B] * 10, [A, A, A, B, B], 2.1 * (11 - 5) + 5 - 2),
        ([B] * 20, [A, A, A, A], 0),
        ([B] * 100, [A] * 50, 2.1 * (110 - 50) + 50),
        ([B] * 101, [A] * 50, 0),
    ],
    ids=["short", "covered", "summary", "long source", "longer source"],
)
def test_omission_correction_equals_reference_equation(monkeypatch, source, tokens, expected):
    totals = []
    for full_correction_penalty in (1e-3, math.inf):
        monkeypatch.setattr(translation, "_FULL_CORRECTION_PENALTY", full_correction_penalty)
        totals.append(sum(compute_forced_penalties(build_repeat_control([source]), tokens)))
    assert totals[0] - totals[1] == pytest.approx(expected, abs=1e-2)


def test_word_penalty_is_zero_for_punctuation_and_half_in_unspaced_script():
    word, comma, unspaced = (
        compute_forced_penalties(build_repeat_control([[X] * 20], scheme="mixed"), [token, token])[1]
        for token in (A, B, C)
    )
    assert word > 1
    assert (comma, unspaced) == (0, pytest.approx(word / 2))


@pytest.mark.parametrize(
    ("source", "tokens", "is_activated"),
    [
        ([A, B, C], [A, B, A], True),
        ([A, B, C], [A, B, EOS, A], False),
        ([A, C, B, A, C], [A, B, C, A, B], False),
        ([A, C, B, C, A], [A, B, C, A, B], True),
    ],
    ids=["unsupported", "after the end", "parallel source", "no parallel source"],
)
def test_translation_penalty_activates_only_on_unsupported_repeat(source, tokens, is_activated):
    assert any(compute_forced_penalties(build_repeat_control([source]), tokens)) == is_activated


def test_frequency_penalty_allows_more_repeats_of_frequent_word():
    rare_length, frequent_length = (
        measure_loop_length(1.3, build_repeat_control([[]], expectation="frequency", count=count))
        for count in (0, 10)
    )
    assert rare_length == 1 < frequent_length < 10


def test_constant_penalty_subtracts_strength_for_each_repeat():
    processor = build_repeat_control([[]], 0.5, "none")
    (hypothesis,) = decode_sentence(build_looping_decoder(9.0), [processor], max_length=3)
    assert hypothesis.token_scores.tolist() == pytest.approx([0, -0.5, -0.5, -9], abs=1e-3)


def test_compute_source_statistics_counts_case_variants_shared_suffixes_and_repeated_spans():
    lowercase_ids = torch.arange(VOCAB_SIZE).masked_fill(torch.arange(VOCAB_SIZE) == B, A)
    sources = [[(A, X, Y), (B, X, Y)], [(C,), (A,)] * 3, []]
    statistics = compute_source_statistics(sources, Lexicon(compute_copy_log_probs), lowercase_ids, EOS)
    second_supports = statistics.supports[statistics.table_rows[0, [A, X, C]], 1]
    assert second_supports.round(decimals=3).tolist() == [[1, 0], [1, 1], [0, 0]]
    assert statistics.sentence_values.tolist() == [[2, 0, 0], [6, 4, 4], [0, 0, 0]]
