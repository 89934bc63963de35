"""Adds the decoding flags to fairseq's own tasks.

The flags extend the generation options, not a task's config, so training never stores them in a checkpoint.
Only those that were given are set. If there is none, a task returns fairseq's generator unchanged.
"""

import argparse
from functools import partial
from typing import Any

from fairseq import options
from fairseq.dataclass import utils as dataclass_utils
from fairseq.tasks import TASK_REGISTRY

from divgen_fairseq.adapters.compat import wrap_attribute
from divgen_fairseq.adapters.generation.config import (
    DIALOGUE_OPTION_NAMES,
    OPTION_NAMES,
    DialogueDecodingConfig,
    build_decoding_config,
    select_options,
)
from divgen_fairseq.adapters.generation.generator import build_generator
from divgen_fairseq.adapters.options import format_flag
from divgen_fairseq.adapters.tasks.base import DecodingTask
from divgen_fairseq.adapters.tasks.dialogue import DivgenDialogueTask
from divgen_fairseq.adapters.tasks.formats import STOCK_TASKS, check_task_support, get_task_format
from divgen_fairseq.errors import InputError


def _add_decoding_flags(add_generation_args: Any, parser: argparse.ArgumentParser) -> Any:
    """Add the flags without defaults, which differ between tasks."""
    generation_group = add_generation_args(parser)
    group = parser.add_argument_group("Decoding rules (divgen_fairseq)", argument_default=argparse.SUPPRESS)
    dataclass_utils.gen_parser_from_dataclass(group, DialogueDecodingConfig(), delete_default=True)
    parser.set_defaults(has_decoding_flags=True)
    return generation_group


def _add_generation_overrides(override_module_args: Any, args: Any) -> tuple[list[str], list[str]]:
    """Copy the flags to `cfg.generation`, unless the task has them in its own config."""
    overrides, deletes = override_module_args(args)
    task_class = TASK_REGISTRY[args.task] if hasattr(args, "has_decoding_flags") else None
    if task_class is None or issubclass(task_class, DivgenDialogueTask):
        return overrides, deletes
    if dialogue_options := select_options(args, DIALOGUE_OPTION_NAMES):
        raise InputError(
            f"{format_flag(min(dialogue_options))} requires the dialogues of --task divgen_dialogue. "
            "Use --repeat-control instead."
        )
    values = select_options(args, OPTION_NAMES)
    if values and not issubclass(task_class, DecodingTask):
        check_task_support(task_class, format_flag(min(values)))
        build_decoding_config(values)  # reports an invalid value before the models are loaded
        overrides += [f"+generation.{name}={value}" for name, value in values.items()]
    return overrides, deletes


def _build_generator_with_rules(
    build_stock_generator: Any, task: Any, models: list, args: Any, *extra_args: Any, **kwargs: Any
) -> Any:
    build = partial(build_stock_generator, task, models, args, *extra_args, **kwargs)
    values = select_options(args, OPTION_NAMES)
    if not values or isinstance(task, DecodingTask):
        return build()
    return build_generator(build, args, build_decoding_config(values), get_task_format(task))


def install_patches() -> None:
    wrap_attribute(options, "add_generation_args", _add_decoding_flags)
    wrap_attribute(dataclass_utils, "override_module_args", _add_generation_overrides)
    for task_class in STOCK_TASKS.values():
        wrap_attribute(task_class, "build_generator", _build_generator_with_rules)
