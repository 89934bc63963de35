"""Converts the checkpoints of jarfo/joint, zhangying9128/RRM and earlier releases to the current layout.

Also removes the unused parameters in the checkpoints of fairseq 0.12.2.
"""

import itertools
import os
import re
from argparse import Namespace
from collections.abc import Mapping
from typing import Any

import torch
from fairseq.criterions import CRITERION_REGISTRY
from torch import Tensor

from divgen_fairseq.errors import InputError

# Each Transformer encoder layer of fairseq 0.12.2 saves these copies for BetterTransformer, and never trains
# them.
_LEGACY_PARAMETERS = tuple(
    f"{layer}_{kind}" for layer in ("in_proj", "out_proj", "fc1", "fc2") for kind in ("weight", "bias")
)
_BUFFER_SUFFIXES = (".version", "._float_tensor")

# A buffer of joint attention, present if a window size k is even. The source window then has k tokens,
# as upstream, or k - 1 in a model that was trained with symmetric windows.
WINDOW_VERSION_KEY = "decoder.window_version"
SYMMETRIC_WINDOWS, UPSTREAM_WINDOWS = 1, 2

_LANGUAGE_EMBEDDINGS = ("encoder.embed_language", "decoder.embed_language")
_RRM_HEAD = "decoder.generator_q"
_UNUSED_BUFFERS = ("encoder.version", "decoder.version", "encoder.embed_positions._float_tensor")
_UNSUPPORTED_ARGS = ("encoder_learned_pos", "decoder_learned_pos", "decoder_normalize_before")


def drop_legacy_parameters(checkpoint: dict[str, Any]) -> None:
    """Remove the unused parameters from the weights and the optimizer state, so that training can resume.

    Args:
        checkpoint: Any fairseq checkpoint. Modified in place.
    """
    weights = checkpoint["model"]
    layer_prefixes = [name.removesuffix("fc1_weight") for name in weights if name.endswith(".fc1_weight")]
    legacy_names = {
        layer + name
        for layer in layer_prefixes
        if f"{layer}fc1.weight" in weights
        for name in _LEGACY_PARAMETERS
    }
    if not legacy_names:
        return
    optimizer_state = checkpoint.get("last_optimizer_state")
    if optimizer_state and len(optimizer_state.get("param_groups", ())) == 1:
        # An optimizer indexes parameters in the order of the weights. The encoder comes first, so tied
        # weights, which are saved twice and indexed once, all follow the last legacy parameter.
        names = [name for name in weights if not name.endswith(_BUFFER_SUFFIXES)]
        indices = {index for index, name in enumerate(names) if name in legacy_names}
        if len(optimizer_state["param_groups"][0]["params"]) == 1:
            _drop_from_flat_state(optimizer_state, indices, [weights[name].numel() for name in names])
        else:
            _drop_from_state(optimizer_state, indices)
    for name in legacy_names:
        weights.pop(name, None)


def _drop_from_state(optimizer_state: dict[str, Any], indices: set[int]) -> None:
    (group,) = optimizer_state["param_groups"]
    group["params"] = [key for index, key in enumerate(group["params"]) if index not in indices]
    optimizer_state["state"] = {
        key: optimizer_state["state"][key] for key in group["params"] if key in optimizer_state["state"]
    }


def _drop_from_flat_state(optimizer_state: dict[str, Any], indices: set[int], sizes: list[int]) -> None:
    """Handle `--fp16`, whose optimizer concatenates all parameters into one tensor."""
    offsets = [0, *itertools.accumulate(sizes)]
    for state in optimizer_state["state"].values():
        for name, values in state.items():
            if isinstance(values, Tensor) and values.dim() == 1:
                keep_mask = torch.ones_like(values, dtype=torch.bool)
                for index in indices:
                    keep_mask[offsets[index] : offsets[index + 1]] = False
                state[name] = values[keep_mask]


def migrate_checkpoint(checkpoint: dict[str, Any], path: str | os.PathLike[str]) -> None:
    """Convert weights and config in place. Any other checkpoint is left unchanged. Idempotent.

    Args:
        checkpoint: A fairseq checkpoint, before fairseq derives `cfg` from its `args`.
        path: The file's name, for error messages.
    """
    weights, args = checkpoint["model"], checkpoint.get("args")
    is_upstream_joint = args is not None and all(name in weights for name in _LANGUAGE_EMBEDDINGS)
    if args is not None and (is_upstream_joint or _RRM_HEAD in weights):
        if is_upstream_joint:
            _check_joint_variant(weights, args, path)
            _rename_joint_weights(weights, args)
        else:
            args.arch = "rrm_transformer"  # `args` contains every size
        _convert_rrm_head(weights, args)
        # The optimizer state is indexed by upstream's parameter order. Under another name, fairseq
        # rejects resuming from it, and `--finetune-from-model` still works.
        for entry in checkpoint.get("optimizer_history", ()):
            entry["optimizer_name"] = "UpstreamOptimizer"
    if "decoder.embed_sides" in weights and _has_even_window(checkpoint):
        version = UPSTREAM_WINDOWS if is_upstream_joint else SYMMETRIC_WINDOWS
        weights.setdefault(WINDOW_VERSION_KEY, torch.tensor([float(version)]))


def _check_joint_variant(weights: dict[str, Tensor], args: Namespace, path: str | os.PathLike[str]) -> None:
    variants = [
        f"with --{name.replace('_', '-')}" for name in _UNSUPPORTED_ARGS if getattr(args, name, False)
    ]
    if not torch.equal(weights["encoder.embed_tokens.weight"], weights["decoder.embed_tokens.weight"]):
        variants.append("without --share-all-embeddings")
    if variants:
        raise InputError(
            f"{path} was trained {variants[0]}, which this joint-attention model does not implement. "
            "Decode it with the code that trained it."
        )


def _rename_joint_weights(weights: dict[str, Tensor], args: Namespace) -> None:
    weights["decoder.embed_sides"] = torch.stack([weights.pop(name) for name in _LANGUAGE_EMBEDDINGS])
    weights["decoder.output_projection.weight"] = weights["decoder.embed_tokens.weight"]
    for name in _UNUSED_BUFFERS:
        weights.pop(name, None)
    for name in [name for name in weights if ".self_attn." in name]:
        weights[name.replace(".self_attn.", ".").replace(".in_proj_", ".in_proj.")] = weights.pop(name)
    args.activation_dropout = getattr(args, "relu_dropout", 0.0)


def _convert_rrm_head(weights: dict[str, Tensor], args: Namespace) -> None:
    """Convert upstream's head, which has no bias and is stored untrained if `--RRM` was off."""
    head = weights.pop(_RRM_HEAD, None)
    is_trained, scale = vars(args).pop("RRM", False), vars(args).pop("RRM_scale", 0)
    if args.criterion not in CRITERION_REGISTRY:  # upstream's fork of fairseq defined its own
        args.criterion = "label_smoothed_cross_entropy"
    if head is not None and is_trained:
        weights["rrm_head.weight"], weights["rrm_head.bias"] = head, head.new_zeros(len(head))
        args.criterion, args.rrm_alpha = "rrm_cross_entropy", float(scale)


def _has_even_window(checkpoint: dict[str, Any]) -> bool:
    model_config = checkpoint.get("args") or checkpoint["cfg"]["model"]
    model_config = model_config if isinstance(model_config, Mapping) else vars(model_config)
    return any(int(size) % 2 == 0 for size in re.findall(r"\d+", str(model_config.get("kernel_size_list"))))
