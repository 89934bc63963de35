"""Joint source-target attention with locality constraints (Fonollosa et al. 2019), the RRM paper's model."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Optional

import torch
from fairseq.data import Dictionary
from fairseq.models import register_model
from fairseq.models.transformer import Embedding
from fairseq.modules import FairseqDropout, PositionalEmbedding
from torch import Tensor, nn

from divgen_fairseq.adapters.checkpoints.legacy import SYMMETRIC_WINDOWS, UPSTREAM_WINDOWS
from divgen_fairseq.adapters.models.base import (
    DivgenModel,
    DivgenModelConfig,
    convert_to_namespace,
    get_config_defaults,
    register_architecture,
    set_defaults,
)
from divgen_fairseq.adapters.models.embedding_file import load_text_embeddings
from divgen_fairseq.adapters.models.fairseq_transformer import (
    ProjectionFactory,
    compute_position_embeddings,
    get_dropout_rate,
)
from divgen_fairseq.adapters.models.inference_transformer import InferenceTransformer
from divgen_fairseq.adapters.models.shared_stack import JointLayer, SharedStackDecoder, SharedStackEncoder
from divgen_fairseq.adapters.models.upstream_flags import add_upstream_flags, translate_upstream_flags
from divgen_fairseq.adapters.options import check_number, format_flag
from divgen_fairseq.errors import InputError
from divgen_fairseq.kernels.linear import fuse_linear_layers
from divgen_fairseq.layers.transformer import PackedTransformer
from divgen_fairseq.layers.transformer_blocks import InputEmbedding, TransformerLayer, TransformerStack

_IWSLT_WINDOW_SIZES = (3, 5, 7, 9, 11, 13, 15, 17, 21, 25, 29, 33, 37, 41)
_WMT_WINDOW_SIZES = (7, 15, 31, 63)
_BASE_SIZES = {"decoder_embed_dim": 512, "decoder_ffn_embed_dim": 2048, "decoder_attention_heads": 8}
_BIG_SIZES = {"decoder_embed_dim": 1024, "decoder_ffn_embed_dim": 4096, "decoder_attention_heads": 16}


@dataclass
class JointAttentionConfig(DivgenModelConfig):
    decoder_embed_dim: int = field(default=256, metadata={"help": "embedding dimension (default: 256)"})
    decoder_ffn_embed_dim: int = field(
        default=1024, metadata={"help": "feed-forward dimension (default: 1024)"}
    )
    decoder_layers: int = field(default=14, metadata={"help": "number of layers (default: 14)"})
    decoder_attention_heads: int = field(
        default=4, metadata={"help": "number of attention heads (default: 4)"}
    )
    kernel_size_list: Optional[str] = field(
        default=None,
        metadata={
            "help": "attention window size of each layer, such as 3,5,7 "
            "(default: the paper's for a local_* architecture, otherwise unlimited)"
        },
    )
    dropout: float = field(
        default=0.3,
        metadata={"help": "dropout probability of embeddings and sublayer outputs (default: 0.3)"},
    )
    attention_dropout: float = field(
        default=0.1, metadata={"help": "dropout probability of attention weights (default: 0.1)"}
    )
    activation_dropout: float = field(
        default=0.0,
        metadata={
            "help": "dropout probability after the ReLU (default: 0)",
            "argparse_alias": "--relu-dropout",
        },
    )
    encoder_embed_path: Optional[str] = field(
        default=None, metadata={"help": "initialize the token embeddings from this word2vec text file"}
    )


class JointDecoder(SharedStackDecoder):
    """All parameters of a joint-attention model.

    Args:
        args: The fields of `JointAttentionConfig`, and the maximum source and target positions.
        dictionary: The joined dictionary.
        window_sizes: The attention window size of each layer, or None for no limit.
    """

    def __init__(self, args: Namespace, dictionary: Dictionary, window_sizes: list[int | None]) -> None:
        super().__init__(dictionary)
        embed_dim, padding_idx = args.decoder_embed_dim, dictionary.pad()
        self.max_source_positions = args.max_source_positions
        self.max_target_positions = args.max_target_positions
        self.embed_tokens = Embedding(len(dictionary), embed_dim, padding_idx)
        # The segment embeddings of source and target. The attribute name is a checkpoint key.
        self.embed_sides = nn.Parameter(torch.randn(2, embed_dim) * embed_dim**-0.5)
        self.embed_positions = PositionalEmbedding(
            1024, embed_dim, padding_idx
        )  # sinusoidal, grows on demand
        self.dropout = FairseqDropout(args.dropout, "JointDecoder")
        self.layers: Any = nn.ModuleList(JointLayer(args, window_size) for window_size in window_sizes)
        self.output_projection = nn.Linear(embed_dim, len(dictionary), bias=False)
        self.output_projection.weight = self.embed_tokens.weight
        # A Python copy of `window_version`, since reading a GPU tensor would synchronize every step.
        self.has_symmetric_windows = False
        if any(window_size and window_size % 2 == 0 for window_size in window_sizes):
            # Records the source window of an even size k: k tokens as upstream, or k - 1 if symmetric.
            self.register_buffer("window_version", torch.tensor([float(UPSTREAM_WINDOWS)]))

    def upgrade_state_dict_named(self, state_dict: dict[str, Tensor], name: str) -> None:
        """Use the even-window convention that the weights in `state_dict` were trained with."""
        key = f"{name}.window_version"
        if hasattr(self, "window_version"):
            window_version = int(state_dict.setdefault(key, self.window_version))
            self.has_symmetric_windows = window_version == SYMMETRIC_WINDOWS
        else:
            state_dict.pop(key, None)

    def build_packed_transformer(
        self, make_projection: ProjectionFactory = fuse_linear_layers
    ) -> PackedTransformer:
        target_layers = [layer.build_packed_layer(make_projection) for layer in self.layers]
        source_layers = [self._get_source_layer(layer) for layer in target_layers]
        make_embedding = partial(
            InputEmbedding,
            self.embed_tokens,
            self.embed_tokens.embedding_dim**0.5,
            partial(compute_position_embeddings, self.embed_positions, self.embed_tokens.weight),
            get_dropout_rate(self.dropout),
        )
        source_segment, target_segment = self.embed_sides
        return PackedTransformer(
            TransformerStack(make_embedding(source_segment), source_layers),
            TransformerStack(make_embedding(target_segment), target_layers),
            self.embed_tokens.padding_idx,
        )

    def _get_source_layer(self, layer: TransformerLayer) -> TransformerLayer:
        if self.has_symmetric_windows and layer.window_size and layer.window_size % 2 == 0:
            return replace(layer, window_size=layer.window_size - 1)
        return layer


@register_model("joint_attention")
class JointAttentionModel(DivgenModel):
    """One stack of layers in which each target token attends to the source and to the preceding target."""

    config_class = JointAttentionConfig

    @classmethod
    def add_args(cls, parser: ArgumentParser) -> None:
        super().add_args(parser)
        add_upstream_flags(parser)

    @classmethod
    def build_model(cls, args: Any, task: Any) -> "JointAttentionModel":
        args = convert_to_namespace(args)
        joint_attention_iwslt_de_en(args)
        _validate_args(args, task)
        decoder = JointDecoder(args, task.target_dictionary, _parse_window_sizes(args))
        if args.encoder_embed_path:
            load_text_embeddings(args.encoder_embed_path, task.target_dictionary, decoder.embed_tokens.weight)
        model = cls(SharedStackEncoder(decoder), decoder)
        model.finish_building(args, task, args.decoder_embed_dim)
        return model

    def build_inference_model(self) -> InferenceTransformer:
        """Prepack the weights for decoding."""
        return InferenceTransformer(
            self, self.decoder.build_packed_transformer, self.decoder.output_projection
        )

    def build_packed_transformer(self) -> PackedTransformer:
        return self.decoder.build_packed_transformer()

    def forward(
        self, src_tokens: Tensor, src_lengths: Tensor, prev_output_tokens: Tensor, features_only: bool = False
    ) -> tuple[Tensor, dict]:
        with self.make_autocast_context():
            return self.decoder(prev_output_tokens, self.encoder(src_tokens), features_only=features_only)


def _validate_args(args: Namespace, task: Any) -> None:
    if task.source_dictionary != task.target_dictionary:
        raise InputError(
            "a joint-attention --arch requires one dictionary for both languages. "
            "Run fairseq-preprocess with --joined-dictionary, or use --arch rrm_transformer_iwslt_de_en."
        )
    for name in ("token_table_from", "finetune_from_model"):
        if args.encoder_embed_path and getattr(args, name, None):
            raise InputError(
                f"{format_flag(name)} would overwrite --encoder-embed-path. Remove one of the two flags."
            )
    for name in ("dropout", "attention_dropout", "activation_dropout"):
        check_number(format_flag(name), getattr(args, name), below=1)
    for name in ("decoder_ffn_embed_dim", "decoder_layers", "decoder_attention_heads"):
        check_number(format_flag(name), getattr(args, name), at_least=1)
    embed_dim, num_heads = args.decoder_embed_dim, args.decoder_attention_heads
    check_number("--decoder-embed-dim", embed_dim, at_least=4)
    if embed_dim % num_heads:
        raise InputError(
            f"--decoder-attention-heads ({num_heads}) must divide --decoder-embed-dim ({embed_dim})"
        )


def _parse_window_sizes(args: Namespace) -> list[int | None]:
    if args.kernel_size_list is None:
        return [None] * args.decoder_layers
    sizes = str(args.kernel_size_list).strip("[]() ").replace(",", " ").split()
    if len(sizes) != args.decoder_layers or not all(size.isdecimal() and int(size) > 0 for size in sizes):
        raise InputError(
            f"--kernel-size-list needs a positive integer for each of the {args.decoder_layers} "
            f"--decoder-layers, such as 3,5,7 for three layers, but is {args.kernel_size_list}"
        )
    return [int(size) for size in sizes]


def _set_architecture_defaults(
    args: Namespace, window_sizes: Sequence[int] = (), **overrides: object
) -> None:
    """Set the missing attributes of `args` from `overrides`, then from the IWSLT14 model.

    Layers beyond `window_sizes` use its last element.
    """
    translate_upstream_flags(args)
    defaults = get_config_defaults(JointAttentionConfig) | overrides
    set_defaults(args, **defaults, max_source_positions=1024, max_target_positions=1024)
    if window_sizes and args.kernel_size_list is None:
        sizes = (window_sizes[min(index, len(window_sizes) - 1)] for index in range(args.decoder_layers))
        args.kernel_size_list = ",".join(map(str, sizes))


@register_architecture("joint_attention", "joint_attention_iwslt_de_en")
def joint_attention_iwslt_de_en(args: Namespace) -> None:
    _set_architecture_defaults(args)


@register_architecture("joint_attention", "local_joint_attention_iwslt_de_en")
def local_joint_attention_iwslt_de_en(args: Namespace) -> None:
    _set_architecture_defaults(args, _IWSLT_WINDOW_SIZES)


@register_architecture("joint_attention", "joint_attention")
@register_architecture("joint_attention", "joint_attention_wmt_en_de")
def joint_attention_wmt_en_de(args: Namespace) -> None:
    _set_architecture_defaults(args, (), **_BASE_SIZES, dropout=0.1, attention_dropout=0.0)


@register_architecture("joint_attention", "joint_attention_wmt_en_de_big")
def joint_attention_wmt_en_de_big(args: Namespace) -> None:
    _set_architecture_defaults(args, (), **_BIG_SIZES)


@register_architecture("joint_attention", "local_joint_attention_wmt_en_de_big")
def local_joint_attention_wmt_en_de_big(args: Namespace) -> None:
    _set_architecture_defaults(args, _WMT_WINDOW_SIZES, **_BIG_SIZES)


@register_architecture("joint_attention", "joint_attention_wmt_en_fr_big")
def joint_attention_wmt_en_fr_big(args: Namespace) -> None:
    _set_architecture_defaults(args, (), **_BIG_SIZES, dropout=0.1)


@register_architecture("joint_attention", "local_joint_attention_wmt_en_fr_big")
def local_joint_attention_wmt_en_fr_big(args: Namespace) -> None:
    _set_architecture_defaults(args, _WMT_WINDOW_SIZES, **_BIG_SIZES, dropout=0.1)
