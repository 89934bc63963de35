import math

import pytest
import torch

from divgen_fairseq.decoding.search import SearchConfig, run_search
from tests.support.bigram_decoder import BigramDecoder

PAD, EOS, UNK, VOCAB_SIZE = 1, 2, 3, 12


def run_reference_search(bigram_logits, start, beam_size, top_k, temperature, max_length):
    """Run the RRM authors' procedure on one sentence, and return the best (score, tokens)."""
    active_hypotheses, finished_hypotheses = [(0.0, [start])], []
    for step in range(max_length + 1):
        candidates = []
        for index, (score, tokens) in enumerate(active_hypotheses):
            logits = bigram_logits[tokens[-1]]
            if index == 0:
                logits = logits.masked_fill(logits < logits.topk(top_k).values[-1], -math.inf) / temperature
            for token, log_prob in enumerate(logits.log_softmax(0).tolist()):
                if log_prob > -math.inf and (step > 0 or token != EOS):
                    candidates.append((score + log_prob, [*tokens, token]))
        top_candidates = sorted(candidates, reverse=True)[:beam_size]
        divisor = ((5 + step + 1) / 6) ** 0.95
        for score, tokens in top_candidates:
            if tokens[-1] == EOS or step == max_length:
                finished_hypotheses.append((score / divisor, [*tokens[1:-1], EOS]))
        if top_candidates[0][1][-1] == EOS:
            break
        active_hypotheses = [candidate for candidate in top_candidates if candidate[1][-1] != EOS]
    return max(finished_hypotheses)


def build_config(top_k):
    return SearchConfig(
        PAD,
        EOS,
        UNK,
        beam_size=4,
        length_penalty=0.95,
        length_offset=5,
        temperature=0.7,
        rrm_search_top_k=top_k,
    )


@pytest.mark.parametrize("seed", range(8))
def test_search_matches_reference_under_rrm_search_top_k(seed):
    bigram_logits = 2 * torch.randn(VOCAB_SIZE, VOCAB_SIZE, generator=torch.Generator().manual_seed(seed))
    bigram_logits[:, PAD] = -math.inf
    starts = range(4, VOCAB_SIZE)
    results = run_search(
        [BigramDecoder(bigram_logits)], torch.tensor(starts), [3] * len(starts), build_config(5)
    )
    for start, hypotheses in zip(starts, results, strict=True):
        expected_score, expected_tokens = run_reference_search(bigram_logits, start, 4, 5, 0.7, 3)
        assert hypotheses[0].tokens.tolist() == expected_tokens
        assert float(hypotheses[0].score) == pytest.approx(expected_score, abs=1e-4)


def test_search_keeps_prefix_outside_top_k():
    bigram_logits = torch.arange(float(VOCAB_SIZE)).repeat(VOCAB_SIZE, 1)
    results = run_search(
        [BigramDecoder(bigram_logits)],
        torch.tensor([EOS]),
        [2],
        build_config(2),
        prefix_tokens=torch.tensor([[4]]),
    )
    assert results[0][0].tokens.tolist() == [4, 11, EOS]
