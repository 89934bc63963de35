"""Replays a function's kernels from CUDA graphs, instead of launching each from Python."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

MAX_GRAPH_COUNT = 512  # each graph uses GPU memory for its kernel nodes
# The relative error allowed in a replay. Atomic additions make even two eager gradients differ.
_TOLERANCE = 0.01


class ReplayMismatchError(Exception):
    """The first replay of a graph differs from an eager call on the same inputs."""


@dataclass
class _CapturedCall:
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    is_verified: bool = False


class GraphedFunction:
    """Calls a function through one CUDA graph for each combination of input shapes.

    The first call with new shapes runs eagerly and captures a graph. The second replays it, and compares the
    result with an eager call. Its inputs differ from those of the capture, so the comparison also detects a
    value that the graph contains as a constant. Shapes beyond `MAX_GRAPH_COUNT` always run eagerly.

    Args:
        function: Maps tensors on the current CUDA device to named tensors, whose shapes are the same in every
            call. It must not synchronize. Other tensors that it reads must stay allocated, at one address.
    """

    def __init__(self, function: Callable[..., dict[str, Tensor]]) -> None:
        self._function = function
        self._calls: dict[tuple[torch.Size, ...], _CapturedCall] = {}
        self._stream, self._pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        # Inputs and outputs are outside the graphs' shared memory pool, so any replay order is safe.
        self._outputs: dict[str, Tensor] = {}

    def __call__(self, *inputs: Tensor) -> dict[str, Tensor]:
        """Return the function's outputs for `inputs`, as tensors that later calls do not overwrite.

        Raises:
            ReplayMismatchError: The first replay for these shapes is wrong.
        """
        shapes = tuple(tensor.shape for tensor in inputs)
        call = self._calls.get(shapes)
        if call is None:
            if len(self._calls) == MAX_GRAPH_COUNT:
                return self._function(*inputs)
            self._calls[shapes] = self._capture_call(inputs)
        elif call.is_verified:
            self._replay_call(call, inputs)
        else:
            self._verify_call(call, inputs)
        return {name: output.clone() for name, output in self._outputs.items()}

    def _capture_call(self, inputs: Sequence[Tensor]) -> _CapturedCall:
        """Run the function eagerly, which also compiles it and initializes libraries, and then capture it."""
        call = _CapturedCall(torch.cuda.CUDAGraph(), [tensor.clone() for tensor in inputs])
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            self._store_outputs(self._function(*call.inputs))
        torch.cuda.current_stream().wait_stream(self._stream)
        # The default mode would also reject the CUDA calls of the data loader's and NCCL's threads.
        with torch.cuda.graph(call.graph, self._pool, self._stream, capture_error_mode="thread_local"):
            self._store_outputs(self._function(*call.inputs))
        return call

    def _store_outputs(self, outputs: dict[str, Tensor]) -> None:
        if not self._outputs:
            self._outputs = {name: torch.empty_like(output) for name, output in outputs.items()}
        for name, buffer in self._outputs.items():
            buffer.copy_(outputs[name])

    def _replay_call(self, call: _CapturedCall, inputs: Sequence[Tensor]) -> None:
        for buffer, tensor in zip(call.inputs, inputs, strict=True):
            buffer.copy_(tensor)
        call.graph.replay()

    def _verify_call(self, call: _CapturedCall, inputs: Sequence[Tensor]) -> None:
        rng_state = torch.cuda.get_rng_state()  # so that both runs sample the same dropout masks
        expected_outputs = self._function(*inputs)
        torch.cuda.set_rng_state(rng_state)
        self._replay_call(call, inputs)
        for name, expected in expected_outputs.items():
            error, norm = (self._outputs[name] - expected).float().norm(), expected.float().norm()
            if norm.isfinite() and not error <= _TOLERANCE * norm:  # the caller handles an eager NaN
                raise ReplayMismatchError(
                    f"the CUDA graph for shapes {[list(tensor.shape) for tensor in inputs]} differs from "
                    f"the eager step: its {name} has a relative error of {float(error / norm):.2g}"
                )
        call.is_verified = True
