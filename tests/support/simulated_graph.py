"""Simulates CUDA graphs on a CPU, by recording operators and running them again on the same tensors.

As in a real graph, Python does not run in a replay, so a value that was computed on the host stays constant.
"""

from contextlib import contextmanager, nullcontext
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class SimulatedGraph(TorchDispatchMode):
    """Has the `replay` method of `torch.cuda.CUDAGraph`."""

    def __init__(self):
        super().__init__()
        self._calls, self._overwritten_values = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten.copy_.default:
            self._overwritten_values.append((args[0], args[0].clone()))
        result = operator(*args, **kwargs or {})
        if not operator.is_view:
            self._calls.append((operator, args, kwargs or {}, result))
        return result

    @contextmanager
    def capture_operators(self, _pool, _stream, capture_error_mode):
        """Replace `torch.cuda.graph`. A real capture runs nothing, so undo its copies and its sampling."""
        with torch.random.fork_rng(devices=[]), self:
            yield
        for tensor, value in reversed(self._overwritten_values):
            tensor.data.copy_(value)

    @torch.no_grad()
    def replay(self):
        for operator, args, kwargs, result in self._calls:
            new_result = operator(*args, **kwargs)
            for buffer, value in zip(tree_leaves(result), tree_leaves(new_result), strict=True):
                if torch.is_tensor(buffer) and buffer.data_ptr() != value.data_ptr():
                    buffer.data.copy_(value)


def simulate_cuda_graphs(monkeypatch):
    """Make CPU tensors take the GPU code paths, and replace the stream and graph API of `torch.cuda`."""
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    replacements = {
        "CUDAGraph": SimulatedGraph,
        "graph": SimulatedGraph.capture_operators,
        "graph_pool_handle": mock.Mock,
        "Stream": mock.Mock,
        "current_stream": mock.Mock,
        "stream": nullcontext,
        "get_rng_state": torch.get_rng_state,
        "set_rng_state": torch.set_rng_state,
    }
    cuda = mock.Mock(spec_set=list(replacements), **replacements)
    monkeypatch.setattr("divgen_fairseq.kernels.cuda_graph.torch", mock.Mock(wraps=torch, cuda=cuda))
