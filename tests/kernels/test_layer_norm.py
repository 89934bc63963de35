import torch

from divgen_fairseq.kernels.layer_norm import layer_norm
from tests.support.equations import assert_same_gradients


def test_layer_norm_accumulates_parameter_gradients_accurately_in_bf16():
    torch.manual_seed(0)
    module, inputs = torch.nn.LayerNorm(32), torch.randn(4000, 32).bfloat16().requires_grad_()
    grad_output = (torch.randn(4000, 32) + inputs.detach() + 0.3).bfloat16().float()
    actual = (layer_norm(inputs, module) * grad_output).sum()
    expected = (module(inputs.float()) * grad_output).sum()
    assert_same_gradients(actual, expected, [inputs, module.weight, module.bias], tolerance=1e-2)
