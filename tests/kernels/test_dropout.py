import math

import pytest
import torch

from divgen_fairseq.kernels.dropout import dropout, sample_keep_mask
from tests.support.equations import assert_same_gradients


@pytest.mark.parametrize("rate", [0.001, 0.1, 0.3, 0.5, 0.998])
def test_sample_keep_mask_has_exact_rate_between_multiples_of_1_256(rate):
    torch.manual_seed(0)
    count = 2**24  # five standard errors are then less than the error of rounding 0.1 or 0.3 to a byte
    actual_rate = 1 - sample_keep_mask(torch.Size([count]), rate).count_nonzero() / count
    assert abs(actual_rate - rate) < 5 * math.sqrt(rate * (1 - rate) / count)


def test_sample_keep_mask_is_seeded_and_uncorrelated_across_calls_and_elements():
    torch.manual_seed(1)
    first_mask, second_mask = (sample_keep_mask(torch.Size([10**5]), 0.3).float() for _ in range(2))
    torch.manual_seed(1)
    assert torch.equal(sample_keep_mask(first_mask.shape, 0.3), first_mask)
    masks = torch.stack([first_mask, second_mask, first_mask.roll(1), first_mask.roll(256)])
    assert torch.corrcoef(masks)[0, 1:].abs().max() < 0.015


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dropout_preserves_expectation(dtype):
    torch.manual_seed(0)
    inputs = (torch.rand(2**23) + 1).to(dtype)
    output = dropout(inputs, 0.3, residual=torch.zeros_like(inputs))
    keep_mask = output != 0
    scale = output[keep_mask].double().sum() / inputs[keep_mask].double().sum()
    assert scale.item() == pytest.approx(1 / 0.7, rel=2e-4)
    assert output.double().mean().item() == pytest.approx(1.5, rel=1e-3)


def test_dropout_uses_forward_mask_in_backward_pass():
    torch.manual_seed(0)
    inputs, residual = (torch.randn(9, 7, requires_grad=True) for _ in range(2))
    torch.manual_seed(2)
    actual = dropout(inputs, 0.3, residual)
    torch.manual_seed(2)
    expected = residual + inputs * sample_keep_mask(inputs.shape, 0.3) / 0.7
    assert_same_gradients(actual.sin().sum(), expected.sin().sum(), [inputs, residual])
