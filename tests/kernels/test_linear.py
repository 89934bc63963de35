import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from divgen_fairseq.kernels.linear import linear
from tests.support.equations import assert_same_gradients

SIZE = st.integers(1, 20)


@given(SIZE, SIZE, SIZE)
def test_linear_matches_torch_in_value_and_gradients(token_count, in_features, out_features):
    torch.manual_seed(0)
    shapes = (token_count, in_features), (out_features, in_features), (out_features,)
    tensors = [torch.randn(shape, requires_grad=True) for shape in shapes]
    assert_same_gradients(linear(*tensors).sin().sum(), F.linear(*tensors).sin().sum(), tensors)
