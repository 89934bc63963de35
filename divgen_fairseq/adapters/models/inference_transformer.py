"""The `InferenceModel` of all Transformer architectures."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from divgen_fairseq.adapters.models.fairseq_transformer import ProjectionFactory
from divgen_fairseq.decoding.incremental.base import IncrementalDecoder
from divgen_fairseq.decoding.incremental.prepacked_linear import PrepackedLinear
from divgen_fairseq.decoding.incremental.transformer import IncrementalTransformerDecoder
from divgen_fairseq.kernels.linear import get_compute_dtype
from divgen_fairseq.layers.transformer import PackedTransformer
from divgen_fairseq.layers.transformer_blocks import InputEmbedding, TransformerStack


class InferenceTransformer:
    """Decodes with prepacked copies of the linear layers, in the dtype of autocast at construction.

    Args:
        model: The fairseq model.
        build_transformer: Wraps the model's modules, given a wrapper for its linear layers.
        output_projection: Has the `weight` [vocab_size, hidden_size] and `bias` of the output layer.
    """

    def __init__(
        self,
        model: Any,
        build_transformer: Callable[[ProjectionFactory], PackedTransformer],
        output_projection: Any,
    ) -> None:
        self.model = model
        dtype = get_compute_dtype(output_projection.weight)
        transformer = build_transformer(partial(PrepackedLinear.from_linear_layers, dtype=dtype))
        target_stack = _cache_position_embeddings(transformer.target_stack)
        self._transformer = replace(transformer, target_stack=target_stack)
        self._output_projection = PrepackedLinear.from_output_projection(output_projection, dtype)

    def start_decoding(self, net_input: dict[str, Tensor], beam_size: int) -> IncrementalDecoder:
        """Implement `InferenceModel.start_decoding`."""
        encoder_cache = self._transformer.encode_source(self._get_source_tokens(net_input))
        return IncrementalTransformerDecoder(self._transformer, self._output_projection, encoder_cache)

    def compute_features(
        self, net_input: dict[str, Tensor], batch_indices: Tensor, prev_output_tokens: Tensor
    ) -> Tensor:
        """Implement `InferenceModel.compute_features`."""
        encoder_cache = self._transformer.encode_source(self._get_source_tokens(net_input))
        return self._transformer.decode_target(prev_output_tokens, encoder_cache.select_batch(batch_indices))

    def _get_source_tokens(self, net_input: dict[str, Tensor]) -> Tensor:
        return net_input["src_tokens"]


def _cache_position_embeddings(stack: TransformerStack) -> TransformerStack:
    """Cache the position embeddings, which fairseq would recompute at every decoding step."""
    embedding = stack.embedding
    if not isinstance(embedding, InputEmbedding) or embedding.get_position_embeddings is None:
        return stack
    compute_embeddings = embedding.get_position_embeddings
    cached_embeddings: Tensor | None = None

    def get_cached_embeddings(length: int) -> Tensor:
        nonlocal cached_embeddings
        if cached_embeddings is None or len(cached_embeddings) < length:
            cached_embeddings = compute_embeddings(length)
        return cached_embeddings

    return replace(stack, embedding=replace(embedding, get_position_embeddings=get_cached_embeddings))
