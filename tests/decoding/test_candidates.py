import math
from collections import Counter
from itertools import combinations

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from divgen_fairseq.decoding.candidates import (
    Sampler,
    sample_top_k_without_replacement,
    select_top_candidates,
)


@given(
    st.integers(1, 4),
    st.integers(1, 700),
    st.integers(1, 25),
    st.sampled_from([torch.float32, torch.bfloat16]),
    st.sampled_from([1, 40]),  # at 40 the most probable token has a log-probability of exactly +0
    st.integers(0, 99),
)
def test_select_top_candidates_matches_topk(beam_size, vocab_size, count, dtype, logit_scale, seed):
    torch.manual_seed(seed)
    log_probs = (logit_scale * torch.randn(3, beam_size, vocab_size)).log_softmax(-1).to(dtype)
    log_probs[torch.rand(log_probs.shape) < 0.2] = -math.inf
    scores = -5 * torch.rand(3, beam_size)
    all_scores = log_probs + scores[:, :, None]

    top_scores, beam_indices, tokens = select_top_candidates(log_probs, scores, count)

    assert torch.equal(top_scores, all_scores.flatten(1).topk(min(count, beam_size * vocab_size)).values)
    is_finite = top_scores.isfinite()
    indexed_scores = all_scores[torch.arange(3)[:, None], beam_indices, tokens * is_finite]
    assert torch.equal(indexed_scores[is_finite], top_scores[is_finite])


@pytest.mark.parametrize(
    ("sampler", "expected"),
    [
        (Sampler(), [0.1, 0.5, 0, 0.3, 0.1]),
        (Sampler(top_k=2), [0, 5 / 8, 0, 3 / 8, 0]),
        (Sampler(top_k=99), [0.1, 0.5, 0, 0.3, 0.1]),
        (Sampler(top_p=0.45), [0, 1, 0, 0, 0]),
        (Sampler(top_p=0.55), [0, 5 / 8, 0, 3 / 8, 0]),
    ],
)
def test_sampler_follows_truncated_distribution(sampler, expected):
    torch.manual_seed(0)
    log_probs = torch.tensor([0.1, 0.5, 0, 0.3, 0.1]).log()
    candidates = sampler.sample_candidates(log_probs.repeat(4000, 1, 1), torch.full((4000, 1), -1.0), 5)

    frequencies = candidates.tokens.flatten().bincount(minlength=5) / 20_000
    assert frequencies.tolist() == pytest.approx(expected, abs=0.015)
    assert (frequencies == 0).tolist() == [prob == 0 for prob in expected]
    assert torch.allclose(candidates.scores, log_probs[candidates.tokens] - 1)


def test_sampler_returns_negative_infinity_only_for_fully_masked_hypothesis():
    log_probs = torch.tensor([[[0.0, -math.inf], [-math.inf, -math.inf]]])
    assert Sampler().sample_candidates(log_probs, torch.zeros(1, 2), 2).scores.tolist() == [[0, -math.inf]]


def test_sample_top_k_without_replacement_matches_pair_probabilities():
    torch.manual_seed(0)
    probs = torch.tensor([0.05, 0.4, 0.3, 0.1, 0.15])
    log_probs = sample_top_k_without_replacement(probs.log().repeat(2000, 2, 1), 2, top_k=3).flatten(0, 1)
    is_sampled = log_probs > -math.inf
    assert torch.equal(log_probs[is_sampled], probs.log().expand_as(log_probs)[is_sampled])
    pair_counts = Counter(tuple(row.nonzero()[:, 0].tolist()) for row in is_sampled)
    top_probs = {token: probs[token].item() / 0.85 for token in (1, 2, 4)}
    assert set(pair_counts) == set(combinations(top_probs, 2))
    for (first_token, second_token), count in pair_counts.items():
        p, q = top_probs[first_token], top_probs[second_token]
        assert count / 4000 == pytest.approx(p * q * (1 / (1 - p) + 1 / (1 - q)), abs=0.025)


def test_sample_top_k_without_replacement_keeps_banned_tokens_masked():
    log_probs = torch.tensor([[[-math.inf, -math.inf, -1.0]]])
    assert torch.equal(sample_top_k_without_replacement(log_probs.clone(), 4, top_k=20), log_probs)
