import copy

import pytest
import torch
from fairseq.optim.adam import FairseqAdam
from omegaconf import OmegaConf

from divgen_fairseq.adapters.fused_adam import FairseqFusedAdam

# A large eps reveals whether it is added before or after the bias correction.
CONFIG = {
    "lr": [0.1],
    "adam_betas": "(0.9, 0.98)",
    "adam_eps": 0.01,
    "weight_decay": 0.1,
    "fp16_adam_stats": False,
}


def run_optimizer(optimizer_class, dtype):
    torch.manual_seed(0)
    parameters = [torch.nn.Parameter(torch.randn(shape).to(dtype)) for shape in [(5, 37), (3,), (2, 2)]]
    optimizer = optimizer_class(OmegaConf.create(CONFIG), parameters)
    for step in range(8):
        optimizer.zero_grad()
        for parameter in parameters[: 2 if step % 3 else 3]:  # the last parameter often has no gradient
            parameter.grad = (0.05 * torch.randn(parameter.shape)).to(dtype)
        optimizer.set_lr(0.1 / (step + 1))
        optimizer.step()
        if step == 3:
            state = copy.deepcopy(optimizer.state_dict())
            optimizer = optimizer_class(OmegaConf.create(CONFIG), parameters)
            optimizer.load_state_dict(state)
    return parameters


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_fused_adam_matches_fairseq_adam_across_state_reload(dtype):
    torch.testing.assert_close(
        run_optimizer(FairseqFusedAdam, dtype), run_optimizer(FairseqAdam, dtype), rtol=0, atol=1e-6
    )
