"""Detects whether a fairseq model's distribution is the softmax of a linear layer's output."""

from typing import Any, NamedTuple

from fairseq.models import BaseFairseqModel, FairseqDecoder
from fairseq.models.lstm import LSTMDecoder
from fairseq.models.speech_to_text import ConvTransformerModel, S2TTransformerModel, XMTransformerModel
from fairseq.models.transformer import TransformerDecoderBase, TransformerModelBase
from torch import Tensor, nn

from divgen_fairseq.adapters.models.base import DivgenModel

_TEXT_MODELS = (BaseFairseqModel, TransformerModelBase)
_SPEECH_MODELS = (S2TTransformerModel, ConvTransformerModel, XMTransformerModel)


class OutputProjection(NamedTuple):
    """The parameters of `logits = features @ weight.T + bias`.

    Attributes:
        weight: [vocab_size, hidden_size].
        bias: [vocab_size], or None.
    """

    weight: Tensor
    bias: Tensor | None


def inherits_method(instance: object, method_name: str, *base_classes: type) -> bool:
    """Return whether an object uses a known implementation of a method.

    Args:
        instance: The object to inspect.
        method_name: The name of the method.
        *base_classes: The classes whose implementations are accepted.
    """
    method = getattr(type(instance), method_name, None)
    return any(method is getattr(base_class, method_name) for base_class in base_classes)


def outputs_logits(model: Any) -> bool:
    """Return whether the distribution is the softmax of the decoder's output, with no adaptive softmax.

    Args:
        model: Any fairseq model.
    """
    decoder = getattr(model, "decoder", None)
    return (
        inherits_method(model, "get_normalized_probs", *_TEXT_MODELS, *_SPEECH_MODELS)
        and inherits_method(decoder, "get_normalized_probs", FairseqDecoder)
        and getattr(decoder, "adaptive_softmax", None) is None
    )


def get_output_projection(model: Any) -> OutputProjection | None:
    """Return the linear layer that computes a model's logits in `decoder.output_layer`.

    Args:
        model: Any fairseq model.

    Returns:
        The layer's parameters, or None unless the distribution is known to be the softmax of that layer.
    """
    if not outputs_logits(model) or not (isinstance(model, DivgenModel) or _uses_fairseq_output_layer(model)):
        return None
    if not inherits_method(model, "get_normalized_probs", *_TEXT_MODELS):  # these have no `features_only`
        return None
    decoder = model.decoder
    if not isinstance(decoder, LSTMDecoder):
        layer = getattr(decoder, "output_projection", None)
    elif decoder.share_input_output_embed:
        return OutputProjection(decoder.embed_tokens.weight, None)
    else:
        layer = decoder.fc_out
    return OutputProjection(layer.weight, layer.bias) if type(layer) is nn.Linear else None


def _uses_fairseq_output_layer(model: Any) -> bool:
    return inherits_method(model, "get_normalized_probs_scriptable", BaseFairseqModel) and all(
        inherits_method(model.decoder, method_name, FairseqDecoder, TransformerDecoderBase, LSTMDecoder)
        for method_name in ("forward", "output_layer", "get_normalized_probs_scriptable")
    )
