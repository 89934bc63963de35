"""`rrm_transformer`: fairseq's Transformer, with the same weights and flags, trained on packed tokens."""

from argparse import ArgumentParser, Namespace
from typing import Any

from fairseq.models import register_model
from fairseq.models.transformer import TransformerModel, base_architecture, transformer_iwslt_de_en
from torch import Tensor

from divgen_fairseq.adapters.models.base import DivgenModel, convert_to_namespace, register_architecture
from divgen_fairseq.adapters.models.fairseq_transformer import supports_fast_path, wrap_fairseq_transformer
from divgen_fairseq.adapters.options import check_number, format_flag
from divgen_fairseq.errors import InputError
from divgen_fairseq.layers.transformer import PackedTransformer


@register_model("rrm_transformer")
class RRMTransformerModel(DivgenModel, TransformerModel):
    """A `TransformerModel` whose `forward` uses `PackedTransformer` where its configuration allows."""

    returns_attention = True

    @classmethod
    def add_args(cls, parser: ArgumentParser) -> None:
        TransformerModel.add_args(parser)
        super().add_args(parser)

    @classmethod
    def hub_models(cls) -> dict:
        return {}

    @classmethod
    def build_model(cls, args: Any, task: Any) -> "RRMTransformerModel":
        args = convert_to_namespace(args)
        base_architecture(args)
        _validate_args(args, task)
        model = super().build_model(args, task)
        model.finish_building(args, task, model.decoder.output_embed_dim)
        return model

    def build_packed_transformer(self) -> PackedTransformer | None:
        return wrap_fairseq_transformer(self) if supports_fast_path(self) else None

    def forward(
        self,
        src_tokens: Tensor,
        src_lengths: Tensor,
        prev_output_tokens: Tensor,
        features_only: bool = False,
        **kwargs: Any,
    ) -> tuple[Tensor, dict]:
        with self.make_autocast_context():
            # Only fairseq's layers return attention weights.
            may_need_attention = kwargs or self._is_generation_fast or self.learns_alignments
            transformer = None if may_need_attention else self.build_packed_transformer()
            if transformer is None:
                return super().forward(
                    src_tokens, src_lengths, prev_output_tokens, features_only=features_only, **kwargs
                )
            features = transformer.decode_target(prev_output_tokens, transformer.encode_source(src_tokens))
            return features if features_only else self.decoder.output_layer(features), {"attn": None}


def _validate_args(args: Namespace, task: Any) -> None:
    for name in ("dropout", "attention_dropout", "activation_dropout"):
        check_number(format_flag(name), getattr(args, name), below=1)
    for stack in ("encoder", "decoder"):
        embed_dim, num_heads = getattr(args, f"{stack}_embed_dim"), getattr(args, f"{stack}_attention_heads")
        if num_heads < 1 or embed_dim % num_heads:
            raise InputError(
                f"--{stack}-attention-heads ({num_heads}) must divide --{stack}-embed-dim ({embed_dim})"
            )
    if args.share_all_embeddings and task.source_dictionary != task.target_dictionary:
        raise InputError(
            "--share-all-embeddings requires one dictionary for both languages. "
            "Remove the flag, or run fairseq-preprocess with --joined-dictionary."
        )
    for name in ("adaptive_input", "quant_noise_scalar"):
        if getattr(args, name) and getattr(args, "rrm_alpha", None) is not None:
            raise InputError(f"RRM requires an nn.Embedding for the source. Remove {format_flag(name)}.")


register_architecture("rrm_transformer", "rrm_transformer")(base_architecture)
register_architecture("rrm_transformer", "rrm_transformer_iwslt_de_en")(transformer_iwslt_de_en)
