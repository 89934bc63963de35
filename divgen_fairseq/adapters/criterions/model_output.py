"""Runs a fairseq encoder-decoder without its output projection, so that a loss can apply that in chunks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from fairseq.models import BaseFairseqModel, FairseqEncoderDecoderModel
from fairseq.models.lstm import LSTMModel
from fairseq.models.transformer import TransformerModel, TransformerModelBase
from torch import Tensor, nn

from divgen_fairseq.adapters.models.base import DivgenModel
from divgen_fairseq.adapters.models.output_projection import (
    OutputProjection,
    get_output_projection,
    inherits_method,
)
from divgen_fairseq.losses import CrossEntropy

# The `forward` of these classes returns the decoder's output unchanged.
_PASSTHROUGH_MODELS = (FairseqEncoderDecoderModel, TransformerModelBase, TransformerModel, LSTMModel)


class DenseLosses(NamedTuple):
    """The functions of `losses.dense`, or compiled versions of them."""

    cross_entropy: Callable[..., CrossEntropy]
    rrm_term: Callable[..., Tensor]


class ModelOutput(NamedTuple):
    """The result of a forward pass. The logits are `states @ weight.T + bias`.

    Attributes:
        model: The model, without any distributed wrapper.
        states: [batch_size, target_length, hidden_size], or the log-probabilities if `weight` is None.
        weight: [vocab_size, hidden_size], or None if the model has no separable output projection.
        bias: [vocab_size], or None.
        target: [batch_size, target_length]. The target token ids.
        features: The first element of the model's output. For a `DivgenModel`, the input of the output
            projection or adaptive softmax, [batch_size, target_length, hidden_size].
        extra: The second element of the model's output, or None.
        dense_losses: In a static training step, the functions that replace the chunked losses.
    """

    model: BaseFairseqModel
    states: Tensor
    weight: Tensor | None
    bias: Tensor | None
    target: Tensor
    features: Tensor
    extra: Any
    dense_losses: DenseLosses | None = None


def unwrap_model(model: nn.Module) -> BaseFairseqModel:
    """Return the fairseq model inside any distributed wrappers.

    Args:
        model: A fairseq model or a wrapper of one.
    """
    return next(module for module in model.modules() if isinstance(module, BaseFairseqModel))


def run_model[Result](
    model: nn.Module, sample: dict, compute_loss: Callable[[ModelOutput], Result]
) -> Result:
    """Call a model once, and compute the loss in a forward hook.

    Distributed wrappers must intercept the call. With `--find-unused-parameters` or sharding, every parameter
    that the loss uses must also be used inside that call.

    Args:
        model: A fairseq model or a wrapper of one.
        sample: The batch.
        compute_loss: The function to apply to the model's output.

    Returns:
        The result of `compute_loss`.
    """
    base_model = unwrap_model(model)
    has_projection = _get_separable_projection(base_model) is not None

    def run_loss_hook(_module: nn.Module, _inputs: Any, output: Any) -> Result:
        states = output[0] if has_projection else _compute_log_probs(base_model, output)
        target = base_model.get_targets(sample, output)
        # Look the parameters up again, because a sharding wrapper gathers them only during the call.
        weight, bias = _get_separable_projection(base_model) or (None, None)
        if weight is not None and isinstance(base_model, DivgenModel):
            weight = base_model.get_output_weight_for_loss(weight)
        extra = output[1] if len(output) > 1 else None
        return compute_loss(ModelOutput(base_model, states, weight, bias, target, output[0], extra))

    with base_model.register_forward_hook(run_loss_hook):
        if not has_projection:
            return model(**sample["net_input"])
        base_model.decoder.output_layer = lambda features: features  # fairseq's LSTM has no features_only
        try:
            return model(**sample["net_input"])
        finally:
            del base_model.decoder.output_layer


def _get_separable_projection(model: BaseFairseqModel) -> OutputProjection | None:
    """Return the output projection if it is known to be the last operation of `model.forward`."""
    if isinstance(model, DivgenModel) or inherits_method(model, "forward", *_PASSTHROUGH_MODELS):
        return get_output_projection(model)
    return None


def _compute_log_probs(model: BaseFairseqModel, output: Any) -> Tensor:
    """Return log-probabilities, which are valid logits even for an adaptive or mixture softmax."""
    if getattr(getattr(model, "decoder", None), "adaptive_softmax", None) is None:
        return model.get_normalized_probs(output, log_probs=True)
    # The adaptive softmax overwrites tensors that its backward pass needs.
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: tensor.detach().clone(), lambda tensor: tensor
    ):
        return model.get_normalized_probs(output, log_probs=True)
