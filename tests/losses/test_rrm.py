import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from divgen_fairseq.errors import InputError
from divgen_fairseq.losses import RRMHead, rrm_term
from tests.support.equations import PAD, assert_same_gradients, compute_rrm_term, sample_tokens
from tests.support.losses import SENTENCE_LENGTHS, patch_chunk_size, sample_parameter

DISTANCES = ["cosine", "euclidean"]


@given(SENTENCE_LENGTHS, st.integers(3, 41), st.integers(1, 150), st.sampled_from(DISTANCES), st.booleans())
def test_rrm_term_matches_reference(lengths, vocab_size, chunk_size, distance, left_pad):
    torch.manual_seed(vocab_size)
    target = sample_tokens(lengths, vocab_size, left_pad)
    source = sample_tokens(lengths[::-1], vocab_size, not left_pad)
    states, embedding = sample_parameter(*target.shape, 5), sample_parameter(vocab_size, 7)
    head = torch.nn.Linear(5, vocab_size)
    with patch_chunk_size(chunk_size, vocab_size):
        actual = rrm_term(states, head, embedding, source, target, pad=PAD, distance=distance)
    expected = compute_rrm_term(head(states).double(), embedding.double(), source, target, distance)
    assert_same_gradients(actual, expected, [states, embedding, head.weight, head.bias])


@pytest.mark.parametrize("distance", DISTANCES)
@pytest.mark.parametrize("disable_gradients", [torch.no_grad, torch.inference_mode])
def test_rrm_term_returns_weighted_sentence_distances_when_reduction_is_none(distance, disable_gradients):
    torch.manual_seed(0)
    source, target, weights = sample_tokens([3, 8, 2], 9), sample_tokens([7, 1, 6], 9), torch.rand(3)
    states, embedding, head = sample_parameter(3, 7, 5), sample_parameter(9, 4), RRMHead(5, 9)
    options = {"distance": distance, "sentence_weights": weights, "reduction": "none"}
    with disable_gradients(), patch_chunk_size(6, 9):
        actual = rrm_term(states, head, embedding, source, target, pad=PAD, **options)
    expected = [
        weights[index]
        * compute_rrm_term(head(states[[index]]), embedding, source[[index]], target[[index]], distance)
        for index in range(3)
    ]
    torch.testing.assert_close(actual, torch.stack(expected))


@pytest.mark.parametrize(("reduction", "message"), [("none", "torch.no_grad"), ("mean", "but is 'mean'")])
def test_rrm_term_rejects_unsupported_reduction_when_gradients_are_required(reduction, message):
    states, tokens = torch.zeros(1, 2, 4), torch.tensor([[2, 3]])
    with pytest.raises(InputError, match=message):
        rrm_term(states, RRMHead(4, 4), torch.ones(4, 4), tokens, tokens, pad=PAD, reduction=reduction)


def test_rrm_term_does_not_overflow_fp16_with_short_target_and_untrained_head():
    torch.manual_seed(0)
    vocab_size = 60_000  # the head's distribution is so uniform that the predicted sum is almost zero
    target, source = sample_tokens([1, 2, 9], vocab_size), sample_tokens([2, 3, 8], vocab_size)
    states, embedding = sample_parameter(3, 9, 8), sample_parameter(vocab_size, 8, scale=8**-0.5)
    head = RRMHead(8, vocab_size)
    with torch.autocast("cpu", torch.float16):
        actual = rrm_term(states, head, embedding, source, target, pad=PAD)
    expected = compute_rrm_term(head(states), embedding, source, target, "cosine")
    assert_same_gradients(actual, expected, [states, embedding, head.weight, head.bias], 1e-2)


def test_rrm_term_error_names_pad_when_token_id_is_outside_vocabulary():
    states, tokens = torch.zeros(1, 2, 4), torch.tensor([[2, -100]])
    with pytest.raises(InputError, match="source contains -100"):
        rrm_term(states, RRMHead(4, 4), torch.ones(4, 4), tokens, tokens.clamp(min=1), pad=1)
    with pytest.raises(InputError, match="target contains a negative id"):
        rrm_term(states, RRMHead(4, 4), torch.ones(4, 4), tokens.clamp(min=1), tokens, pad=1)


def test_rrm_head_uses_paper_initialization():
    torch.manual_seed(0)
    head = RRMHead(64, 2000)
    assert head.weight.std().item() == pytest.approx(64**-0.5, rel=0.02)
    assert not head.bias.any()
