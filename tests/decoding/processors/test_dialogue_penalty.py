import re
from itertools import takewhile

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from scipy.stats import poisson

from divgen_fairseq.decoding.incremental.base import BeamReorder
from divgen_fairseq.decoding.processors.dialogue_penalty import (
    DialoguePenaltyConfig,
    DialogueRepetitionPenalty,
)
from divgen_fairseq.decoding.word_segmentation import WordSegmenter

SPECIAL_SYMBOLS = ["<s>", "<pad>", "</s>", "<unk>"]
SYMBOLS_BY_SCHEME = {
    "sentencepiece": ["▁the", "▁The", "▁t", "he", "the", "▁i", "'m", "▁m", "▁", ",", "▁dog", "s", "▁dogs"],
    "subword-nmt": ["the", "The", "t@@", "he", "i", "'", "m", ",", "dog", "dog@@", "s", "dogs", "d@@"],
}
COUNTS = [0, 0, 9, 0, *range(1, 14)]
TOKENS = st.lists(st.integers(4, 16), max_size=7)


def extract_words(symbols, tokens):
    pieces = [symbols[token] for token in tokens]
    text = "".join(pieces).replace("▁", " ") if "▁" in symbols else " ".join(pieces).replace("@@ ", "")
    return re.findall("[a-z]+", text.lower())


def compute_reference_penalty(symbols, earlier_responses, tokens, strength, ban_scope):
    """Compute the penalty of the last token from the detokenized text."""
    if not extract_words(symbols, tokens[-1:]):
        trailing_punctuation = list(
            takewhile(lambda token: not extract_words(symbols, [token]), reversed(tokens[:-1]))
        )
        run_length = trailing_punctuation.count(tokens[-1]) * (symbols[tokens[-1]] != "▁")
        return float("inf") if ban_scope and run_length >= 3 else strength * run_length
    words = extract_words(symbols, tokens)
    responses = [extract_words(symbols, response) for response in earlier_responses]
    earlier_words = [word for response in responses for word in response]
    if (ban_scope and words[-1] in words[:-1]) or (ban_scope == "dialogue" and words[-1] in earlier_words):
        return float("inf")
    counts = [(extract_words(symbols, [token]), COUNTS[token]) for token in range(4, 17)]
    unigram_prob = sum(n for word, n in counts if word == words[-1:]) / sum(n for word, n in counts if word)
    penalty = (
        poisson.cdf(earlier_words.count(words[-1]), unigram_prob * (len(earlier_words) + 12))
        if words[-1] in earlier_words
        else 0
    )
    for size in (2, 3):
        ngrams = [response[i : i + size] for response in responses for i in range(len(response) - size + 1)]
        penalty += words[-size:] in ngrams
    return strength * penalty


@pytest.mark.parametrize("scheme", SYMBOLS_BY_SCHEME)
@given(
    earlier_responses=st.lists(st.lists(TOKENS, max_size=3), min_size=2, max_size=2),
    tokens=TOKENS,
    strength=st.sampled_from([0, 1.5]),
    ban_scope=st.sampled_from([None, "reply", "dialogue"]),
)
@example(earlier_responses=[[], []], tokens=[4, 13, 11, 13, 11, 13, 11], strength=1.5, ban_scope="reply")
def test_dialogue_penalty_matches_reference_computed_from_text(
    scheme, earlier_responses, tokens, strength, ban_scope
):
    symbols = [*SPECIAL_SYMBOLS, *SYMBOLS_BY_SCHEME[scheme]]
    config = DialoguePenaltyConfig(strength, bool(ban_scope), ban_scope == "dialogue")
    segmenter = WordSegmenter(symbols, COUNTS, 4)
    processor = DialogueRepetitionPenalty(config, segmenter, earlier_responses, torch.device("cpu"))
    order = [0, 1]
    for length in range(len(tokens) + 1):
        scores = processor(torch.tensor([2, *tokens[:length]]).expand(2, -1), torch.zeros(2, len(symbols)))
        processor.reorder_state(BeamReorder(torch.tensor([[1], [0]]), torch.tensor([1, 0])))
        order.reverse()
    assert not scores[:, :4].any()
    for row, batch_index in zip(scores, reversed(order), strict=True):
        expected = [
            compute_reference_penalty(
                symbols, earlier_responses[batch_index], [*tokens, t], strength, ban_scope
            )
            for t in range(4, 17)
        ]
        assert (-row[4:]).clamp(max=5000).tolist() == pytest.approx(
            [min(c, 5000) for c in expected], abs=1e-4
        )


def test_word_segmenter_treats_each_token_as_word_in_unspaced_script():
    segmenter = WordSegmenter([*SPECIAL_SYMBOLS, "▁", "猫", "が", "。", "▁ok", "<0xF0>"], [1] * 10, 4)
    assert segmenter.split_words([4, 5, 6, 7, 9, 8, 5, 2]) == ("猫", "が", "ok", "猫")
