"""Selects between the custom CPU kernels and torch's operators."""

import torch
from torch import Tensor


def should_use_cpu_kernels(tensor: Tensor) -> bool:
    """Return whether to use the custom CPU kernels, which `torch.compile` cannot trace.

    Args:
        tensor: An operand.
    """
    return tensor.is_cpu and not torch.compiler.is_compiling()
