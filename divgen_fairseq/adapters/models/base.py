"""The base classes of the plugin's models, and their configuration.

`DivgenModel` adds the RRM head, `--token-table-from` and `--compute-dtype` to a fairseq model.

The models register no dataclass, because Hydra would fill in its defaults before a named architecture could
set its own sizes. Their configuration is a flat namespace, as for fairseq's `transformer`, and has the same
meaning under `fairseq-train` and `fairseq-hydra-train`.
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, Optional

import torch
from fairseq.dataclass.utils import gen_parser_from_dataclass
from fairseq.models import FairseqEncoderDecoderModel, FairseqIncrementalDecoder, register_model_architecture
from omegaconf import DictConfig, OmegaConf
from torch import Tensor, nn

from divgen_fairseq.adapters.checkpoints.io import load_checkpoint
from divgen_fairseq.adapters.checkpoints.metadata import check_dictionaries, get_stored_fingerprints
from divgen_fairseq.adapters.logged_metrics import LoggedMetric
from divgen_fairseq.adapters.options import PrecisionConfig, check_compute_dtype, make_autocast_context
from divgen_fairseq.errors import InputError
from divgen_fairseq.layers.transformer import PackedTransformer
from divgen_fairseq.losses import RRMHead

type ArchitectureFunction = Callable[[Namespace], None]


@dataclass
class DivgenModelConfig(PrecisionConfig):
    token_table_from: Optional[str] = field(
        default=None,
        metadata={"help": "initialize the token embeddings, and no other weights, from this checkpoint"},
    )


def convert_to_namespace(config: Namespace | DictConfig) -> Namespace:
    """Convert a model configuration to a namespace.

    Args:
        config: The configuration from `fairseq-train` (a namespace) or from Hydra.

    Returns:
        `config` itself if it is a namespace, otherwise a copy with its interpolations resolved.
    """
    if isinstance(config, Namespace):
        return config
    values: Any = OmegaConf.to_container(config, resolve=True)
    return Namespace(**values)


def set_defaults(args: Namespace, **defaults: object) -> None:
    """Set the attributes that are missing from a namespace.

    Args:
        args: The namespace, modified in place.
        **defaults: The default value of each attribute.
    """
    for name, value in defaults.items():
        vars(args).setdefault(name, value)


def get_config_defaults(config_class: type) -> dict[str, object]:
    """Return the default value of each field of a configuration.

    Args:
        config_class: A subclass of `FairseqDataclass`.
    """
    return {option.name: option.default for option in fields(config_class) if option.name != "_name"}


def register_architecture(
    model_name: str, architecture_name: str
) -> Callable[[ArchitectureFunction], ArchitectureFunction]:
    """Register a named architecture for both `fairseq-train` and `fairseq-hydra-train`.

    Args:
        model_name: The name under which the model class is registered.
        architecture_name: The value of `--arch`.

    Returns:
        A decorator for a function that sets the missing attributes of a namespace.
    """

    def register_function(set_architecture_defaults: ArchitectureFunction) -> ArchitectureFunction:
        def apply_architecture(config: Namespace | DictConfig) -> None:
            args = convert_to_namespace(config)
            if isinstance(config, DictConfig):
                # Under fairseq-train the criterion's flags are already in the model's namespace.
                for name in ("rrm_alpha", "rrm_source"):
                    value = OmegaConf.select(config._get_root(), f"criterion.{name}")
                    set_defaults(args, **{name: getattr(value, "value", value)})  # unwraps a ChoiceEnum
            set_architecture_defaults(args)
            if isinstance(config, DictConfig):
                config.merge_with(vars(args))

        register_model_architecture(model_name, architecture_name)(apply_architecture)
        return set_architecture_defaults

    return register_function


class DivgenDecoder(FairseqIncrementalDecoder):
    """A decoder whose subclass defines `extract_features`, `output_projection` and `max_target_positions`."""

    def forward(
        self,
        prev_output_tokens: Tensor,
        encoder_out: dict,
        incremental_state: dict | None = None,
        features_only: bool = False,
        **unused: Any,
    ) -> tuple[Tensor, dict]:
        features, extra = self.extract_features(prev_output_tokens, encoder_out, incremental_state)
        return features if features_only else self.output_layer(features), extra

    def output_layer(self, features: Tensor) -> Tensor:
        return self.output_projection(features)

    def max_positions(self) -> int:
        return self.max_target_positions


class RRMInput(NamedTuple):
    """The arguments of one `rrm_term` call. The RRM loss of a model is the sum over its inputs.

    Attributes:
        head: The projection from decoder features to source-vocabulary logits.
        source: [batch_size, source_length]. The tokens whose embeddings are summed. Padding may be anywhere.
        sentence_weights: [batch_size]. The weight of each sentence's distance, or None for 1.
    """

    head: nn.Linear
    source: Tensor
    sentence_weights: Tensor | None = None


class DivgenModel(FairseqEncoderDecoderModel):
    """The base class of the plugin's models.

    The last operation of `forward` must be `decoder.output_layer`, which applies `decoder.output_projection`.
    A subclass may define `build_inference_model()`, which returns an `InferenceModel` that decodes faster
    than its modules do.

    Attributes:
        config_class: The dataclass that declares the model's flags.
        returns_attention: Whether the decoder returns the attention weights that fairseq uses for alignments.
        supported_rrm_sources: The values of `--rrm-source` that the model implements.
        logged_metrics: How to aggregate the keys that `add_auxiliary_loss` adds to the logging output.
        rrm_head: The result of `build_rrm_head`, or None unless the criterion is `rrm_cross_entropy`.
        rrm_head_is_trained: Whether `rrm_head` was trained with a positive `--rrm-alpha`.
    """

    config_class: type = DivgenModelConfig
    returns_attention = False
    supported_rrm_sources: tuple[str, ...] = ("full",)
    logged_metrics: tuple[LoggedMetric, ...] = ()
    rrm_head: Any
    rrm_head_is_trained: bool

    @classmethod
    def add_args(cls, parser: ArgumentParser) -> None:
        gen_parser_from_dataclass(parser, cls.config_class(), delete_default=True)

    def finish_building(self, args: Namespace, task: Any, hidden_size: int) -> None:
        """Add the RRM head, and apply `--compute-dtype` and `--token-table-from`.

        Call it last in `build_model`, so that a seed initializes the other weights identically with and
        without the head.

        Args:
            args: The model's configuration.
            task: The fairseq task.
            hidden_size: The size of the decoder's features.
        """
        self.compute_dtype = check_compute_dtype(getattr(args, "compute_dtype", "fp32"))
        self.learns_alignments = bool(getattr(task.cfg, "load_alignments", False))
        self._check_attention_flag("--load-alignments", self.learns_alignments)
        rrm_alpha = getattr(args, "rrm_alpha", None)  # set only by rrm_cross_entropy
        self.rrm_source = str(getattr(args, "rrm_source", None) or "full")
        if self.rrm_source not in self.supported_rrm_sources:
            raise InputError(
                f"--rrm-source {self.rrm_source} requires --arch transfertransfo. Remove the flag."
            )
        self.rrm_head = None if rrm_alpha is None else self.build_rrm_head(hidden_size)
        self.rrm_head_is_trained = bool(rrm_alpha)
        task.has_rrm_head = rrm_alpha is not None  # fairseq passes a criterion the task, but not the model
        if path := getattr(args, "token_table_from", None):
            if getattr(args, "finetune_from_model", None):
                raise InputError(
                    "--finetune-from-model would overwrite --token-table-from. Remove one of the two flags."
                )
            _load_token_embeddings(self, path, task)

    @property
    def source_embedding_weight(self) -> Tensor:
        """The encoder's token embeddings, [source_vocab_size, embedding_size]."""
        return self.encoder.embed_tokens.weight

    def build_rrm_head(self, hidden_size: int) -> nn.Module:
        """Build the module to store as `rrm_head`.

        Args:
            hidden_size: The size of the decoder's features.
        """
        return RRMHead(hidden_size, len(self.source_embedding_weight))

    def build_packed_transformer(self) -> PackedTransformer | None:
        """Return a Transformer that computes the same features as `forward`, or None if there is none."""
        return None

    def get_rrm_inputs(self, net_input: dict[str, Tensor]) -> list[RRMInput]:
        """Return the head and source tokens of each distance in the RRM loss.

        Args:
            net_input: The keyword arguments of `forward` for one batch.
        """
        return [RRMInput(self.rrm_head, net_input["src_tokens"])]

    def get_output_weight_for_loss(self, output_weight: Tensor) -> Tensor:
        """Return the weight from which a criterion computes the logits.

        Args:
            output_weight: [vocab_size, hidden_size]. The weight of `decoder.output_projection`.

        Returns:
            `output_weight`, or a weight of the same shape that gives the same probabilities.
        """
        return output_weight

    def add_auxiliary_loss(self, loss: Tensor, logging_output: dict, extra: Any) -> tuple[Tensor, dict]:
        """Add the model's own loss terms to a criterion's result.

        Args:
            loss: The criterion's scalar loss, summed over tokens.
            logging_output: The criterion's logging output, including "sample_size".
            extra: The second element of the result of `forward`.

        Returns:
            The total loss and its logging output.
        """
        return loss, logging_output

    def make_autocast_context(self) -> AbstractContextManager:
        """Return the context manager that applies `--compute-dtype` in training."""
        return make_autocast_context(self.compute_dtype, next(self.parameters()))

    def prepare_for_inference_(self, cfg: Any) -> None:
        self._check_attention_flag("--print-alignment", getattr(cfg.generation, "print_alignment", None))
        self._check_attention_flag("--replace-unk", getattr(cfg.generation, "replace_unk", None))
        self.compute_dtype = "fp32"  # decoding uses its own --compute-dtype, not the checkpoint's
        super().prepare_for_inference_(cfg)

    def upgrade_state_dict_named(self, state_dict: dict[str, Tensor], name: str) -> None:
        """Add an untrained RRM head to `state_dict`, or remove its head, to match this model."""
        super().upgrade_state_dict_named(state_dict, name)
        prefix = f"{name}.rrm_head." if name else "rrm_head."
        head_keys = [key for key in state_dict if key.startswith(prefix)]
        if self.rrm_head is None:
            for key in head_keys:
                del state_dict[key]
        elif not head_keys:
            state_dict.update(self.rrm_head.state_dict(prefix=prefix))
            self.rrm_head_is_trained = False

    def _check_attention_flag(self, flag: str, value: object) -> None:
        if value and not self.returns_attention:
            raise InputError(
                f"{flag} needs attention weights, which this --arch does not return. "
                "Remove the flag, or use --arch rrm_transformer."
            )


@torch.no_grad()
def _load_token_embeddings(model: nn.Module, path: str, task: Any) -> None:
    """Copy only the token embeddings from the checkpoint at `path`: the RRM paper's warm start."""
    checkpoint = load_checkpoint(path)
    check_dictionaries(path, get_stored_fingerprints(checkpoint), task)
    loaded_weights: dict[nn.Parameter, Tensor] = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        if not name.endswith("embed_tokens.weight"):
            continue
        checkpoint_weight = checkpoint["model"].get(name)
        if checkpoint_weight is None or checkpoint_weight.shape != weight.shape:
            actual = "none" if checkpoint_weight is None else f"one of shape {list(checkpoint_weight.shape)}"
            raise InputError(
                f"--token-table-from needs {name} of shape {list(weight.shape)}, but {path} has {actual}. "
                "Use a checkpoint with the same dictionaries and embedding size."
            )
        if not torch.equal(loaded_weights.setdefault(weight, checkpoint_weight), checkpoint_weight):
            raise InputError(
                f"--token-table-from: {path} has separate source and target embeddings, but this model "
                "shares them. Use a checkpoint that was trained with --share-all-embeddings."
            )
        weight.copy_(checkpoint_weight)
    if not loaded_weights:
        raise InputError("--token-table-from needs a model with an embed_tokens.weight. Remove the flag.")
