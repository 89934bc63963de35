import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from divgen_fairseq.kernels.attention import compute_attention, make_attention_bias
from divgen_fairseq.kernels.dropout import sample_keep_mask
from tests.support.equations import assert_same_gradients

LENGTH = st.integers(1, 20)


@given(LENGTH, LENGTH, st.sampled_from([0, 0.4]))
def test_compute_attention_matches_reference_with_mask_and_dropout(query_length, key_length, rate):
    torch.manual_seed(0)
    inputs = [torch.randn(2, 3, n, 4, requires_grad=True) for n in (query_length, key_length, key_length)]
    query, key, value = inputs
    attention_mask = (torch.rand(2, 1, query_length, key_length) < 0.6).index_fill(3, torch.tensor(0), True)
    torch.manual_seed(3)
    actual = compute_attention(*inputs, make_attention_bias(attention_mask, torch.float32), rate)
    weights = (query @ key.mT / 2).masked_fill(~attention_mask, -math.inf).softmax(-1)
    torch.manual_seed(3)
    expected = (weights * sample_keep_mask(weights.shape, rate) / (1 - rate)) @ value
    assert_same_gradients(actual.sin().sum(), expected.sin().sum(), inputs)
