"""`--training-step`: a forward and backward pass with static shapes and no host synchronization.

The step computes the gradient itself, outside any distributed wrapper, and returns a loss whose backward pass
only scales that gradient. fairseq's trainer therefore accumulates, discards and all-reduces it as usual, and
parameters and optimizer state have the same format as with the packed step.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial

import torch
import torch.nn.functional as F
from fairseq.distributed import FullyShardedDataParallel
from torch import Tensor, nn

from divgen_fairseq.adapters.criterions.model_output import DenseLosses, ModelOutput, unwrap_model
from divgen_fairseq.adapters.models.base import DivgenModel
from divgen_fairseq.errors import InputError
from divgen_fairseq.kernels.cuda_graph import GraphedFunction, ReplayMismatchError
from divgen_fairseq.kernels.flat_gradient import attach_flat_gradient, compute_flat_gradient
from divgen_fairseq.layers.packing import DensePacking
from divgen_fairseq.layers.transformer import apply_layer
from divgen_fairseq.losses.dense import compute_dense_cross_entropy, compute_dense_rrm_term

TRAINING_STEPS = ("packed", "static", "compiled", "static_graph", "compiled_graph")
# Fused attention copies a mask whose rows are not aligned. Rounding also reduces the number of shapes.
_LENGTH_MULTIPLE = 8


class StaticStep:
    """Computes a criterion's loss and gradient on padded batches.

    Args:
        mode: A value of `TRAINING_STEPS` other than "packed".
        model: A fairseq model or a distributed wrapper of one, on its final device.
        compute_batch_loss: The criterion's method of that name.

    Raises:
        InputError: The model, its device or its precision is not supported.
    """

    def __init__(
        self, mode: str, model: nn.Module, compute_batch_loss: Callable[[dict, ModelOutput], tuple]
    ) -> None:
        if reason := _find_unsupported_reason(mode, model):
            raise InputError(f"--training-step {mode} {reason}, or remove --training-step.")
        self._mode, self._wrapped_model, self._model = mode, model, unwrap_model(model)
        self._compute_batch_loss = compute_batch_loss
        self._parameters = _get_trainable_parameters(self._model)
        self._is_compiled = mode.startswith("compiled")
        functions: list[Callable] = [apply_layer, compute_dense_cross_entropy, compute_dense_rrm_term]
        if self._is_compiled:
            functions = [_compile_function(function) for function in functions]
        self._apply_layer, *losses = functions
        self._losses = DenseLosses(*losses)
        self._captured_buffers: set[Tensor] = set()
        self._run_batch: Callable[..., dict] = (
            GraphedFunction(self._compute_capturable_outputs)
            if mode.endswith("_graph")
            else partial(self._compute_outputs, self._parameters)
        )

    def __call__(self, sample: dict) -> tuple[Tensor, dict]:
        """Return the differentiable loss and the logging output of the batch `sample`."""
        net_input, padding_idx = sample["net_input"], self._model.decoder.dictionary.pad()
        padded_tokens = [
            F.pad(tokens, (0, -tokens.size(1) % _LENGTH_MULTIPLE), value=padding_idx)
            for tokens in (net_input["src_tokens"], net_input["prev_output_tokens"], sample["target"])
        ]
        try:
            outputs = self._run_batch(*padded_tokens)
        except ReplayMismatchError as error:
            raise InputError(f"{error}. Use --training-step {self._mode.removesuffix('_graph')}.") from error
        loss = self._attach_gradient(outputs.pop("loss"), outputs.pop("gradient"))
        return loss, {**outputs, "ntokens": sample["ntokens"], "nsentences": len(sample["target"])}

    def _compute_capturable_outputs(self, *padded_tokens: Tensor) -> dict:
        with _alias_parameters(self._model):
            outputs = self._compute_outputs(_get_trainable_parameters(self._model), *padded_tokens)
        # A long batch replaces the sinusoidal position table, but earlier graphs still read the old one.
        self._captured_buffers.update(self._model.buffers())
        return outputs

    def _compute_outputs(
        self, parameters: Sequence[Tensor], source: Tensor, prev_output_tokens: Tensor, target: Tensor
    ) -> dict:
        """Return "loss", the flat "gradient" and the logging output, all as detached tensors."""
        with _configure_compiler() if self._is_compiled else nullcontext():
            loss, logging_output = self._compute_loss(source, prev_output_tokens, target)
            gradient = compute_flat_gradient(loss, parameters)
        return {
            key: value.detach() if isinstance(value, Tensor) else target.new_full((), value)
            for key, value in {**logging_output, "loss": loss, "gradient": gradient}.items()
        }

    def _compute_loss(
        self, source: Tensor, prev_output_tokens: Tensor, target: Tensor
    ) -> tuple[Tensor, dict]:
        model = self._model
        transformer = replace(
            model.build_packed_transformer(), packing_class=DensePacking, layer_function=self._apply_layer
        )
        with model.make_autocast_context():
            states = transformer.decode_target(prev_output_tokens, transformer.encode_source(source))
        projection = model.decoder.output_projection
        output = ModelOutput(
            model, states, projection.weight, projection.bias, target, states, None, self._losses
        )
        sample = {"net_input": {"src_tokens": source}, "ntokens": (target != transformer.padding_idx).sum()}
        return self._compute_batch_loss(sample, output)

    def _attach_gradient(self, loss: Tensor, gradient: Tensor) -> Tensor:
        """Connect `loss` to the parameters inside a model call, which distributed wrappers must intercept."""
        self._model.forward = lambda loss: attach_flat_gradient(loss, gradient, self._parameters)
        try:
            return self._wrapped_model(loss)
        finally:
            del self._model.forward


def _get_trainable_parameters(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


@contextmanager
def _alias_parameters(model: nn.Module) -> Iterator[None]:
    """Temporarily replace each parameter with a new leaf tensor that shares its memory.

    A graph can capture neither of two things that are attached to the originals: DDP's gradient accumulators,
    which belong to the default stream, and autocast's cached casts, which a replay would not update.
    """
    aliases = {
        parameter: nn.Parameter(parameter.detach(), parameter.requires_grad)
        for parameter in model.parameters()
    }
    attributes = [
        (module, *item) for module in model.modules() for item in module.named_parameters(recurse=False)
    ]
    try:
        for module, name, parameter in attributes:
            setattr(module, name, aliases[parameter])
        yield
    finally:
        for module, name, parameter in attributes:
            setattr(module, name, parameter)


def _find_unsupported_reason(mode: str, wrapped_model: nn.Module) -> str | None:
    """Return what the step requires and the remedy, or None if it supports the model."""
    if any(isinstance(module, FullyShardedDataParallel) for module in wrapped_model.modules()):
        return "needs unsharded parameters. Use another --ddp-backend"
    model = unwrap_model(wrapped_model)
    if not isinstance(model, DivgenModel) or model.build_packed_transformer() is None:
        return (
            "needs the plugin's Transformer layers. Use a joint-attention --arch, or rrm_transformer without "
            "layer options such as LayerDrop, adaptive softmax and --checkpoint-activations"
        )
    if model.learns_alignments:
        return "computes no attention weights. Remove --load-alignments"
    weight = model.source_embedding_weight
    if weight.dtype != torch.float32 or torch.is_autocast_enabled(weight.device.type):
        return "has no loss scaling. Replace --fp16 or --amp with --compute-dtype auto"
    if mode.endswith("_graph") and weight.is_cpu:
        return f"needs a CUDA device. Use --training-step {mode.removesuffix('_graph')}"
    return None


@cache
def _compile_function(function: Callable) -> Callable:
    """Compile with symbolic shapes, so that all batches and all layers of one structure share the result."""
    return torch.compile(function, fullgraph=True, dynamic=True)


@contextmanager
def _configure_compiler() -> Iterator[None]:
    import torch._dynamo  # takes seconds, so only this mode imports it
    from torch.fx.experimental import _config as shape_config

    # Hyperparameters are constants, and dimensions that are equal in the first batch are still independent.
    with (
        torch._dynamo.config.patch(specialize_int=True, specialize_float=True, recompile_limit=32),
        shape_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
    ):
        yield
