import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from divgen_fairseq.losses import cross_entropy
from divgen_fairseq.losses.logit_loss import apply_logit_losses
from divgen_fairseq.losses.unlikelihood import UnlikelihoodLoss
from tests.support.equations import (
    PAD,
    assert_same_gradients,
    compute_token_losses,
    compute_unlikelihood,
    sample_tokens,
)
from tests.support.losses import SENTENCE_LENGTHS, patch_chunk_size, sample_parameter


def compute_combined_loss(states, weight, target, alpha, pad=PAD, **options):
    """Return the result of cross-entropy plus `alpha` times unlikelihood."""
    return cross_entropy(states, weight, None, target, pad=pad, unlikelihood_alpha=alpha, **options)


def test_unlikelihood_matches_hand_computed_values():
    logits = torch.tensor([4.0, 1, 2, 1]).log().expand(1, 4, 4)  # probabilities 1/2, 1/8, 1/4, 1/8
    result = compute_combined_loss(logits, None, torch.tensor([[0, 0, 2, 3]]), alpha=2)
    unlikelihood = result.extra_metrics["unlikelihood_loss"]
    # The target is never a candidate, and token 0 counts once, so the candidates are {}, {}, {0}, {0, 2}.
    assert unlikelihood.item() == pytest.approx(-math.log(1 / 2 * 1 / 2 * 3 / 4))
    assert result.loss.item() == pytest.approx((result.nll + 2 * unlikelihood).item())


@given(SENTENCE_LENGTHS, st.integers(4, 41), st.integers(1, 150), st.sampled_from([0, 0.1]), st.booleans())
def test_unlikelihood_matches_reference_with_cross_entropy(
    lengths, vocab_size, chunk_size, smoothing, left_pad
):
    torch.manual_seed(vocab_size)
    target, class_weights = sample_tokens(lengths, vocab_size, left_pad), torch.rand(vocab_size) + 0.1
    states, weight = sample_parameter(*target.shape, 5), sample_parameter(vocab_size, 5, scale=0.4)
    with patch_chunk_size(chunk_size, vocab_size):
        actual = compute_combined_loss(
            states, weight, target, alpha=0.7, label_smoothing=smoothing, class_weights=class_weights
        )
    logits = (states @ weight.T).double()
    expected = compute_token_losses(logits, target, smoothing)[0] + 0.7 * compute_unlikelihood(logits, target)
    assert_same_gradients(actual.loss, (class_weights[target] * expected).sum(), [states, weight])


def test_unlikelihood_matches_reference_without_cross_entropy():
    torch.manual_seed(0)
    target, logits = sample_tokens([9, 4], 7), sample_parameter(2, 9, 7)
    actual = apply_logit_losses([UnlikelihoodLoss(target, PAD, 0.7)], logits, None, None, target, pad=PAD)
    assert_same_gradients(actual.loss, 0.7 * compute_unlikelihood(logits.double(), target).sum(), [logits])


def test_unlikelihood_is_finite_with_zero_gradient_when_repeat_probability_is_one():
    logits = torch.tensor([[[99.0, 0, 0]] * 2], requires_grad=True)
    result = compute_combined_loss(logits, None, torch.tensor([[0, 2]]), alpha=1)
    result.loss.backward()
    assert result.extra_metrics["unlikelihood_loss"].item() == pytest.approx(-math.log(1e-5))
    assert logits.grad[0, 1].tolist() == pytest.approx([1, 0, -1])  # the gradient of cross-entropy alone


@pytest.mark.parametrize("pad", [-100, -1, 4])
def test_unlikelihood_and_cross_entropy_ignore_padding_when_pad_is_outside_vocabulary(pad):
    logits = torch.tensor([4.0, 1, 2, 1]).log().repeat(2, 6, 1).requires_grad_()
    target = torch.tensor([[pad, 0, 0, 2, 3, pad], [pad, pad, 2, 3, pad, pad]])
    options = {"alpha": 1, "class_weights": torch.tensor([1.0, 2, 3, 4])}
    actual = compute_combined_loss(logits, None, target, pad=pad, **options)
    # The candidates are {}, {}, {0}, {0, 2} and {}, {2}, with probabilities 1/2 for 0 and 1/4 for 2.
    unlikelihood = actual.extra_metrics["unlikelihood_loss"]
    assert unlikelihood.item() == pytest.approx(-math.log(1 / 2 * 1 / 2 * 3 / 4 * 3 / 4))
    expected = compute_combined_loss(logits, None, target.masked_fill(target == pad, 1), pad=1, **options)
    assert_same_gradients(actual.loss, expected.loss, [logits])
