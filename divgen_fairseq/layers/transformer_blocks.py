"""The embedding, sublayers and layers of a Transformer, on packed states [tokens, hidden_size].

The classes refer to the parameters of existing modules, so one implementation serves fairseq's models and the
plugin's. The caller passes each layer its attention function, which is the only difference between training
and incremental decoding. Dropout rates are the effective ones: 0 outside training.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from divgen_fairseq.kernels.dropout import dropout
from divgen_fairseq.kernels.layer_norm import layer_norm
from divgen_fairseq.kernels.linear import Projection, get_compute_dtype

# Maps the output of an `AttentionBlock.in_proj` to the input [tokens, hidden_size] of its `out_proj`.
AttentionFunction = Callable[[Tensor], Tensor]
# Has the signature of `InputEmbedding.__call__`.
EmbeddingFunction = Callable[[Tensor, Tensor, int], Tensor]


@dataclass(frozen=True)
class InputEmbedding:
    """Sums scaled token embeddings and position embeddings.

    Attributes:
        get_position_embeddings: Maps n to the embeddings [at least n, hidden_size] of the first positions.
        segment_embedding: [hidden_size], added to every token embedding before scaling.
    """

    embed_tokens: nn.Embedding
    scale: float
    get_position_embeddings: Callable[[int], Tensor] | None
    dropout_rate: float
    segment_embedding: Tensor | None = None
    norm: nn.LayerNorm | None = None

    def __call__(self, tokens: Tensor, positions: Tensor, max_length: int) -> Tensor:
        """Embed packed tokens.

        Args:
            tokens: [tokens].
            positions: [tokens], or [1] if all tokens have the same position.
            max_length: Exclusive upper bound of `positions`.

        Returns:
            [tokens, hidden_size], in the compute dtype.
        """
        states = self.embed_tokens(tokens)
        states = self.scale * (states if self.segment_embedding is None else states + self.segment_embedding)
        if self.get_position_embeddings is not None:
            states = states + self.get_position_embeddings(max_length).index_select(0, positions)
        if self.norm is not None:
            states = layer_norm(states, self.norm)
        return dropout(states.to(get_compute_dtype(states)), self.dropout_rate)


@dataclass(frozen=True)
class ResidualConnection:
    """The layer normalization, dropout and residual addition around a sublayer."""

    norm: nn.LayerNorm
    norm_first: bool
    dropout_rate: float

    def apply_pre_norm(self, states: Tensor) -> Tensor:
        """Compute the sublayer's input.

        Args:
            states: [tokens, hidden_size], normalized if `norm_first`.
        """
        return layer_norm(states, self.norm) if self.norm_first else states

    def add_residual(self, states: Tensor, sublayer_output: Tensor) -> Tensor:
        """Compute `states + dropout(sublayer_output)`, and normalize the sum unless `norm_first`.

        Args:
            states: [tokens, hidden_size], the argument of `apply_pre_norm`.
            sublayer_output: The same shape.
        """
        states = dropout(sublayer_output, self.dropout_rate, residual=states)
        return states if self.norm_first else layer_norm(states, self.norm)


@dataclass(frozen=True)
class AttentionBlock:
    """An attention sublayer with its residual connection.

    Attributes:
        in_proj: Computes the concatenated queries, keys and values; in cross-attention, only the queries.
        encoder_kv_proj: Computes the concatenated keys and values of cross-attention.
    """

    in_proj: Projection
    out_proj: Projection
    num_heads: int
    dropout_rate: float
    residual: ResidualConnection
    encoder_kv_proj: Projection | None = None

    def project_input(self, states: Tensor) -> Tensor:
        """Apply the pre-norm, if any, and `in_proj`.

        Args:
            states: [tokens, hidden_size].
        """
        return self.in_proj(self.residual.apply_pre_norm(states))

    def __call__(self, states: Tensor, attention_function: AttentionFunction) -> Tensor:
        attention_output = attention_function(self.project_input(states))
        return self.residual.add_residual(states, self.out_proj(attention_output))


@dataclass(frozen=True)
class FeedForwardBlock:
    """A feed-forward sublayer with its residual connection."""

    fc1: Projection
    activation: Callable[[Tensor], Tensor]
    dropout_rate: float
    fc2: Projection
    residual: ResidualConnection

    def __call__(self, states: Tensor) -> Tensor:
        activations = self.activation(self.fc1(self.residual.apply_pre_norm(states)))
        return self.residual.add_residual(states, self.fc2(dropout(activations, self.dropout_rate)))


@dataclass(frozen=True)
class TransformerLayer:
    """An encoder or decoder layer.

    Attributes:
        window_size: Number of tokens of its own sequence (source or target) that a token attends to,
            including itself. None means no limit.
    """

    self_attention: AttentionBlock
    feed_forward: FeedForwardBlock
    cross_attention: AttentionBlock | None = None
    window_size: int | None = None

    def __call__(
        self,
        states: Tensor,
        compute_self_attention: AttentionFunction,
        compute_cross_attention: AttentionFunction | None = None,
    ) -> Tensor:
        """Apply the layer.

        Args:
            states: [tokens, hidden_size].
            compute_self_attention: The attention function of `self_attention`.
            compute_cross_attention: The attention function of `cross_attention`, if the layer has one.

        Returns:
            [tokens, hidden_size].
        """
        states = self.self_attention(states, compute_self_attention)
        if self.cross_attention is not None and compute_cross_attention is not None:
            states = self.cross_attention(states, compute_cross_attention)
        return self.feed_forward(states)


@dataclass(frozen=True)
class TransformerStack:
    """The embedding and layers of an encoder or a decoder."""

    embedding: EmbeddingFunction
    layers: Sequence[TransformerLayer]
    final_norm: nn.LayerNorm | None = None

    def apply_final_norm(self, states: Tensor) -> Tensor:
        """Apply `final_norm`, if there is one.

        Args:
            states: [tokens, hidden_size], the last layer's output.
        """
        return states if self.final_norm is None else layer_norm(states, self.final_norm)
