"""Applies decoding options that are passed from Python to the task of a loaded checkpoint."""

import copy
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from fairseq.tasks import FairseqTask
from fairseq.tasks.translation import TranslationConfig, TranslationTask
from omegaconf import OmegaConf

from divgen_fairseq.adapters.generation.config import (
    DIALOGUE_OPTION_NAMES,
    OPTION_NAMES,
    DecodingConfig,
    build_decoding_config,
    update_decoding_config,
)
from divgen_fairseq.adapters.tasks.base import DecodingTask
from divgen_fairseq.adapters.tasks.dialogue import (
    DivgenDialogueConfig,
    DivgenDialogueTask,
    validate_dialogue_config,
)
from divgen_fairseq.adapters.tasks.formats import check_task_support
from divgen_fairseq.adapters.tasks.translation import DivgenTranslationConfig, DivgenTranslationTask
from divgen_fairseq.errors import InputError

TASK_OPTIONS = OPTION_NAMES | DIALOGUE_OPTION_NAMES | {"history_turns", "persona"}


def convert_task(task: FairseqTask, name: str) -> FairseqTask:
    """Return a plugin task with the dictionaries and data configuration of another task.

    Args:
        task: The task of a checkpoint.
        name: `divgen_translation` or `divgen_dialogue`.
    """
    if isinstance(task, DivgenDialogueTask if name == "divgen_dialogue" else DivgenTranslationTask):
        return task
    if name != "divgen_translation" or type(task) is not TranslationTask:
        raise InputError(
            f"task={name!r} and its options cannot decode a checkpoint of {type(task).__name__}. Remove them."
        )
    cfg = OmegaConf.structured(DivgenTranslationConfig)
    for field in fields(TranslationConfig):
        cfg[field.name] = getattr(task.cfg, field.name)
    cfg._name = name
    converted = DivgenTranslationTask(cfg, task.source_dictionary, task.target_dictionary)
    converted.__dict__ = {**vars(task), **vars(converted)}  # keeps attributes set during loading
    return converted


def configure_task(task: FairseqTask, options: Mapping[str, Any]) -> FairseqTask:
    """Validate decoding options, and return a task that accepts them.

    Args:
        task: The task of a checkpoint.
        options: Values for keys of `TASK_OPTIONS`. As on the command line, all others take their defaults,
            not the values that training used for validation.

    Returns:
        For a plugin task, a shallow copy with `options` in its config. A stock task is returned unchanged,
        because it reads them from the arguments of `build_generator`.
    """
    is_dialogue = isinstance(task, DivgenDialogueTask)
    if not is_dialogue and (unsupported := options.keys() - OPTION_NAMES):
        raise InputError(f"{min(unsupported)} requires a divgen_dialogue checkpoint. Remove it.")
    if not isinstance(task, DecodingTask):
        if options:
            check_task_support(type(task), min(options))
            build_decoding_config(options)
        return task
    task = copy.copy(task)
    task.cfg = copy.copy(task.cfg)
    defaults, names = (DivgenDialogueConfig, TASK_OPTIONS) if is_dialogue else (DecodingConfig, OPTION_NAMES)
    update_decoding_config(task.cfg, {name: options.get(name, getattr(defaults, name)) for name in names})
    if is_dialogue:
        validate_dialogue_config(task.cfg)
    return task
