import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from divgen_fairseq.errors import InputError
from divgen_fairseq.losses import cross_entropy, itf_weights
from tests.support.equations import PAD, assert_same_gradients, compute_token_losses, sample_tokens
from tests.support.losses import SENTENCE_LENGTHS, patch_chunk_size, sample_parameter


def test_itf_loss_matches_hand_computed_values():
    # At lambda 0.5, counts 16, 1 and 0 (treated as 1) have weights 1/4, 1 and 1. The 17 tokens' sum is 5.
    weights = itf_weights(torch.tensor([16, 0, 1, 0]), 0.5)
    assert weights.tolist() == pytest.approx([17 / 20, 17 / 5, 17 / 5, 17 / 5])
    logits = torch.tensor([[4.0, 1, 2, 1]] * 3).log()  # probabilities 1/2, 1/8, 1/4, 1/8
    result = cross_entropy(logits, None, None, torch.tensor([0, 2, PAD]), pad=PAD, class_weights=weights)
    assert result.loss / result.weight == pytest.approx((math.log(2) / 4 + math.log(4)) / (1 / 4 + 1))
    assert result.nll == pytest.approx(math.log(8))


def test_cross_entropy_counts_only_argmax_as_correct_when_logits_tie():
    logits, target = torch.tensor([[0.0, 0, 5, 5]] * 3), torch.tensor([2, 3, 3])
    assert cross_entropy(logits, None, None, target, pad=PAD, count_correct=True).correct == 1


@given(
    SENTENCE_LENGTHS,
    st.integers(3, 41),
    st.integers(1, 150),
    st.sampled_from([0, 0.1]),
    st.sampled_from(["weight", "weight and bias", "logits"]),
    st.booleans(),
)
def test_cross_entropy_matches_reference(lengths, vocab_size, chunk_size, smoothing, input_form, left_pad):
    torch.manual_seed(vocab_size)
    target, class_weights = sample_tokens(lengths, vocab_size, left_pad), torch.rand(vocab_size) + 0.1
    states = sample_parameter(*target.shape, 5)
    weight, bias = sample_parameter(vocab_size, 5), sample_parameter(vocab_size)
    logits = F.linear(states, weight, None if input_form == "weight" else bias)
    arguments = {
        "weight": (states, weight, None),
        "weight and bias": (states, weight, bias),
        "logits": (logits, None, None),
    }[input_form]
    with patch_chunk_size(chunk_size, vocab_size):
        actual = cross_entropy(
            *arguments,
            target,
            pad=PAD,
            label_smoothing=smoothing,
            class_weights=class_weights,
            count_correct=True,
        )
    smoothed_losses, nll = compute_token_losses(logits.double(), target, smoothing)
    inputs = [states, weight] if input_form == "weight" else [states, weight, bias]
    assert_same_gradients(actual.loss, (class_weights[target] * smoothed_losses).sum(), inputs)
    assert actual.nll.item() == pytest.approx(nll.sum().item(), rel=1e-5, abs=1e-5)
    assert actual.weight.item() == pytest.approx(class_weights[target[target != PAD]].sum().item())
    assert actual.correct == ((logits.argmax(-1) == target) & (target != PAD)).sum()


def test_cross_entropy_is_exact_when_target_probability_underflows():
    result = cross_entropy(torch.tensor([[500.0, 0, -500]]), None, None, torch.tensor([2]), pad=PAD)
    assert result.loss == 1000


def test_cross_entropy_is_finite_when_a_logit_is_negative_infinity():
    logits = torch.tensor([[-math.inf, 0, 0]], requires_grad=True)
    loss = cross_entropy(logits, None, None, torch.tensor([2]), pad=PAD).loss
    loss.backward()
    assert (loss.item(), logits.grad.tolist()) == (pytest.approx(math.log(2)), [[0, 0.5, -0.5]])


def test_cross_entropy_error_names_pad_when_token_id_is_outside_vocabulary():
    with pytest.raises(
        InputError, match="target contains -100, which is neither pad=1 nor an id from 0 to 3"
    ):
        cross_entropy(torch.zeros(1, 2, 4), None, None, torch.tensor([[2, -100]]), pad=1)
