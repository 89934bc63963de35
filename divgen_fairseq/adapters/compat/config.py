"""Patches for how fairseq reads its configuration."""

import argparse
import ast
import difflib
import logging
import sys
from pathlib import Path
from typing import Any

from fairseq import models, utils
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from divgen_fairseq.adapters.compat import wrap_attribute
from divgen_fairseq.errors import InputError

logger = logging.getLogger(__name__)

_ALLOWED_AST_NODES = (
    *(ast.Expression, ast.Constant, ast.List, ast.Tuple, ast.Dict, ast.Load),
    *(ast.UnaryOp, ast.UAdd, ast.USub, ast.BinOp, ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv),
)
# Valid keys that `add_args` does not define. On the command line, the task defines the last two.
_IMPLICIT_MODEL_KEYS = ("_name", "max_source_positions", "max_target_positions")
_PLUGIN_DIRECTORY = Path(__file__).resolve().parents[2]


def evaluate_config_value(text: str) -> Any:
    """Evaluate literals and arithmetic on them. Replaces `eval` inside fairseq's modules.

    Upstream passes some config values, such as `adaptive_softmax_cutoff`, to `eval`. A checkpoint contains
    its config, so it could execute code even if it is unpickled safely.

    Args:
        text: An expression such as `[(512, 3)] * 20`.

    Raises:
        InputError: `text` contains any other syntax.
        TypeError: `text` is not a string. fairseq relies on this behavior of `eval`.
    """
    try:
        tree = ast.parse(str.strip(text), mode="eval")
    except SyntaxError:
        tree = None
    if tree is None or not all(isinstance(node, _ALLOWED_AST_NODES) for node in ast.walk(tree)):
        raise InputError(
            f"a flag or a checkpoint's config value is {text[:80]!r}, which was not evaluated. "
            "It may contain only numbers, strings, True, False, None, lists, tuples and arithmetic."
        )
    return eval(compile(tree, "<config>", "eval"), {"__builtins__": {}})


def _build_validated_model(build_model: Any, cfg: Any, task: Any, from_checkpoint: bool = False) -> Any:
    """Reject unknown Hydra keys for the plugin's models.

    Upstream validates a model's keys only if the model has a dataclass, and the plugin's models have none. A
    misspelled size would silently train the default model.
    """
    if HydraConfig.initialized() and isinstance(cfg, DictConfig) and not from_checkpoint:
        model_class = models.ARCH_MODEL_REGISTRY.get(cfg.get("_name"))
        if model_class is not None and model_class.__module__.startswith("divgen_fairseq."):
            _check_model_keys(cfg, model_class)
    return build_model(cfg, task, from_checkpoint)


def _check_model_keys(cfg: DictConfig, model_class: Any) -> None:
    parser = argparse.ArgumentParser(add_help=False)
    model_class.add_args(parser)
    valid_keys = [*(action.dest for action in parser._actions), *_IMPLICIT_MODEL_KEYS]
    for key in map(str, cfg):
        if key not in valid_keys:
            (closest_key,) = difflib.get_close_matches(key, valid_keys, n=1, cutoff=0)
            raise InputError(f"{cfg._name} has no option model.{key}. The closest is model.{closest_key}.")


def _skip_duplicate_user_dir(import_user_module: Any, args: Any) -> None:
    """Accept a second path to this plugin.

    Upstream rejects a `--user-dir` whose package is already imported from another path, even by a symlink.
    """
    directory = Path(getattr(args, "user_dir", None) or "")
    if directory.name != _PLUGIN_DIRECTORY.name or not directory.is_dir():
        import_user_module(args)
    elif directory.resolve() != _PLUGIN_DIRECTORY:
        logger.warning(
            f"--user-dir {directory} is not used: the plugin is already loaded from {_PLUGIN_DIRECTORY}"
        )


def install_patches() -> None:
    for name, module in list(sys.modules.items()):
        if name.startswith("fairseq."):
            vars(module)["eval"] = evaluate_config_value
    wrap_attribute(models, "build_model", _build_validated_model)
    wrap_attribute(utils, "import_user_module", _skip_duplicate_user_dir)
