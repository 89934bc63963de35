"""Flags in the command lines of jarfo/joint and zhangying9128/RRM, translated into current options."""

from argparse import SUPPRESS, ArgumentParser, Namespace
from dataclasses import fields

from fairseq.optim.lr_scheduler import LR_SCHEDULER_DATACLASS_REGISTRY

from divgen_fairseq.errors import InputError

_RRM_CRITERION = "rrm_cross_entropy"
_HYDRA_REPLACEMENTS = {
    "min_lr": "optimization.stop_min_lr",
    "max_lr": "optimization.lr",
    "RRM": "criterion._name",
    "RRM_scale": "criterion.rrm_alpha",
}


def add_upstream_flags(parser: ArgumentParser) -> None:
    """Add the upstream flags. An omitted flag sets no attribute.

    Args:
        parser: The model's argument group, modified in place.
    """
    for name in ("--share-all-embeddings", "--share-decoder-input-output-embed", "--language-embeddings"):
        parser.add_argument(name, action="store_true", default=SUPPRESS, help="always enabled")
    parser.add_argument(
        "--RRM", action="store_true", default=SUPPRESS, help=f"same as --criterion {_RRM_CRITERION}"
    )
    for name, value_type, description in (
        ("--RRM-scale", float, "with --RRM, same as --rrm-alpha"),
        ("--encoder-embed-dim", int, "same as --decoder-embed-dim"),
        ("--decoder-embed-path", str, "same as --encoder-embed-path"),
        ("--min-lr", float, "same as --stop-min-lr, unless the --lr-scheduler defines this flag"),
        ("--max-lr", float, "peak learning rate of --lr-scheduler cosine; --lr is then the minimum"),
    ):
        parser.add_argument(name, type=value_type, default=SUPPRESS, help=description)


def translate_upstream_flags(args: Namespace) -> None:
    """Replace the upstream flags by the current options. Idempotent.

    Args:
        args: The model's configuration, modified in place.
    """
    _merge_alias(args, "encoder_embed_dim", "decoder_embed_dim")
    _merge_alias(args, "decoder_embed_path", "encoder_embed_path")
    if hasattr(args, "lr_scheduler"):
        _translate_learning_rates(args)
        _translate_rrm(args)
        return
    # Under Hydra, `args` contains only the model's section.
    for name, replacement in _HYDRA_REPLACEMENTS.items():
        if hasattr(args, name):
            raise InputError(f"model.{name} has no effect under Hydra: set {replacement} instead")


def _merge_alias(args: Namespace, alias: str, name: str) -> None:
    value = getattr(args, alias, None)
    if value is None:
        return
    if getattr(args, name, None) not in (None, value):
        raise InputError(
            f"--{alias.replace('_', '-')} ({value}) must equal --{name.replace('_', '-')} "
            f"({getattr(args, name)}), since source and target share one embedding. Pass only one of them"
        )
    setattr(args, name, value)


def _translate_learning_rates(args: Namespace) -> None:
    """Before fairseq 1.0, `--min-lr` stopped training, and cosine decayed from `--max-lr` to `--lr`."""
    options = vars(args)
    config_class = LR_SCHEDULER_DATACLASS_REGISTRY.get(args.lr_scheduler)
    scheduler_options = {option.name for option in fields(config_class)} if config_class else set()
    max_lr = None if "max_lr" in scheduler_options else options.pop("max_lr", None)
    if max_lr is not None and args.lr_scheduler != "cosine":
        raise InputError(f"--lr-scheduler {args.lr_scheduler} has no --max-lr: use --lr")
    if "min_lr" in options and (max_lr is not None or "min_lr" not in scheduler_options):
        args.stop_min_lr = options.pop("min_lr")
    if max_lr is not None:
        if max_lr <= args.lr[0]:
            raise InputError(f"--max-lr ({max_lr}) must be greater than --lr ({args.lr[0]}), the minimum")
        args.min_lr, args.lr = args.lr[0], [max_lr]


def _translate_rrm(args: Namespace) -> None:
    is_enabled, scale = vars(args).pop("RRM", False), vars(args).pop("RRM_scale", None)
    if is_enabled != (scale is not None):
        raise InputError("--RRM and --RRM-scale must be passed together, as in --RRM --RRM-scale 0.3")
    if not is_enabled:
        return
    if args.criterion != "label_smoothed_cross_entropy":
        raise InputError(
            f"--RRM needs --criterion label_smoothed_cross_entropy, not {args.criterion}. "
            f"Alternatively, replace it by --criterion {_RRM_CRITERION} --rrm-alpha {scale}"
        )
    args.criterion, args.rrm_alpha = _RRM_CRITERION, scale
