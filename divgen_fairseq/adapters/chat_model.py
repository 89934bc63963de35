"""Turn-by-turn decoding of a dialogue checkpoint, for `divgen chat`."""

import argparse
import os
from collections.abc import Sequence
from typing import Any

from fairseq import checkpoint_utils, options, tasks, utils

from divgen_fairseq.adapters.checkpoints.io import load_checkpoint
from divgen_fairseq.adapters.command_config import parse_fairseq_config
from divgen_fairseq.adapters.inference_setup import compute_max_positions, prepare_models
from divgen_fairseq.errors import InputError

_TASK_NAME = "divgen_dialogue"


class ChatModel:
    """Responds to one line at a time, through the task methods that `fairseq-interactive` calls.

    The task's `ChatSession` stores the history and the persona.

    Args:
        checkpoint: The value of fairseq-interactive's `--path`.
        data: The prepared dialogue directory, or None to use the checkpoint's vocabulary.
        flags: Further flags of fairseq-interactive.
    """

    def __init__(self, checkpoint: str, data: str | None, flags: Sequence[str]) -> None:
        # The task reads the checkpoint's vocabulary if its data path contains no manifest.
        arguments = [data or os.devnull, "--path", checkpoint, "--task", _TASK_NAME, *flags]
        cfg = parse_fairseq_config(options.get_interactive_generation_parser(), arguments, "chat")
        utils.set_torch_seed(cfg.common.seed)
        self._task = tasks.setup_task(cfg.task)
        self._models = _load_models(utils.split_paths(checkpoint), self._task, has_data=data is not None)
        self._device = prepare_models(self._models, cfg)
        self._generator = self._task.build_generator(self._models, cfg.generation)
        self._max_positions = compute_max_positions(self._task, self._models)

    def generate_response(self, line: str) -> str | None:
        """Add a line to the dialogue, and return the model's response as plain text.

        Args:
            line: A context. A persona line, or an empty line that starts a new dialogue, returns None.
        """
        session, _ = self._task.get_interactive_tokens_and_lengths([line], str)
        batch_iterator = self._task.get_batch_iterator(
            session, max_tokens=None, max_sentences=1, max_positions=self._max_positions
        )
        batch = next(batch_iterator.next_epoch_itr(), None)
        if batch is None:
            return None
        sample = utils.move_to_cuda({"net_input": batch["net_input"]}, self._device)
        (hypotheses,) = self._task.inference_step(self._generator, self._models, sample)
        return self._task.target_dictionary.string(hypotheses[0]["tokens"])


def _load_models(paths: list[str], task: Any, has_data: bool) -> list:
    try:
        models, stored_cfg = checkpoint_utils.load_model_ensemble(paths, task=task)
    except Exception as error:
        # Another task's checkpoint can fail in many ways. Checking beforehand would read every file twice.
        for path in paths:
            checkpoint = load_checkpoint(path)
            stored_args = checkpoint.get("args")
            _check_task_name(
                path, stored_args.task if stored_args else _get_task_name(checkpoint["cfg"]["task"])
            )
        if not has_data and os.devnull in str(error):
            raise InputError(
                f"{paths[0]} contains no vocabulary. Pass its prepared dialogue directory as DATA."
            ) from error
        raise
    _check_task_name(paths[-1], _get_task_name(stored_cfg.task))
    return models


def _get_task_name(task_config: Any) -> str | None:
    """Return the name in `task_config`, which is a mapping, or a namespace for a task without a dataclass."""
    if isinstance(task_config, argparse.Namespace):
        task_config = vars(task_config)
    return task_config.get("_name") or task_config.get("task")


def _check_task_name(path: str, task_name: str | None) -> None:
    if task_name != _TASK_NAME:
        raise InputError(
            f"{path} is not a dialogue checkpoint: it was trained with --task {task_name}, not {_TASK_NAME}. "
            "Use fairseq-interactive."
        )
