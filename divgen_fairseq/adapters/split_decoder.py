"""Repeated decoding of one split under different flags, with the model and the data loaded once."""

import glob
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import fairseq
import torch
from fairseq import checkpoint_utils, options, tasks, utils

import divgen_fairseq
import divgen_fairseq_compat
from divgen_fairseq.adapters.command_config import parse_fairseq_config
from divgen_fairseq.adapters.inference_setup import compute_max_positions, prepare_models
from divgen_fairseq.adapters.options import check_number, has_fast_bf16
from divgen_fairseq.errors import InputError
from divgen_fairseq.evaluation.score_cache import hash_files
from divgen_fairseq.tokenization.markers import merge_subwords

# fairseq-generate's default if neither --max-tokens nor --batch-size is given.
_DEFAULT_MAX_TOKENS = 12_000


class SplitDecoder:
    """Decodes evenly spaced lines of a split as fairseq-generate does.

    Args:
        checkpoint: The value of fairseq-generate's `--path`.
        data: The binarized data directory.
        split: The name of the split, which must have references.
        max_line_count: The largest number of lines to decode.
        flags: The flags of fairseq-generate that apply to every decode, including `--task`.

    Attributes:
        references: The selected lines' targets, in the order of decoding.
        skipped_line_count: The number of selected lines that exceed the model's maximum length.
        fingerprint: A JSON-serializable value that changes with the files, code, flags and device.
    """

    def __init__(
        self, checkpoint: str, data: str, split: str, max_line_count: int, flags: Sequence[str]
    ) -> None:
        self._arguments = [data, "--path", checkpoint, "--gen-subset", split, *flags]
        cfg = self._parse_config([])
        file_digests = hash_files(_list_input_files(cfg))
        task = _load_task(cfg)
        self._models, _ = checkpoint_utils.load_model_ensemble(utils.split_paths(checkpoint), task=task)
        self._device = prepare_models(self._models, cfg)
        self._batches, self.skipped_line_count = _build_batches(cfg, task, self._models, max_line_count)
        self.references = _list_references(cfg, task, self._batches)
        # A running fairseq-train may replace the checkpoint between hashing and loading.
        if hash_files(_list_input_files(cfg)) != file_digests:
            raise InputError(f"{checkpoint}, {data} or the plugin changed during loading. Run again.")
        self.fingerprint = {
            "files": file_digests,
            "split": split,
            "line_count": len(self.references) + self.skipped_line_count,
            "flags": list(flags),
            "versions": [torch.__version__, fairseq.__version__],
            # Floating-point results and `--compute-dtype auto` depend on the device.
            "device": torch.cuda.get_device_name() if self._device == "cuda" else "cpu",
            "has_fast_bf16": has_fast_bf16(torch.device(self._device)),
        }

    def decode_lines(self, flags: Sequence[str]) -> Sequence[str]:
        """Return the best hypothesis for each of `references`, with subwords merged.

        Args:
            flags: Further flags of fairseq-generate, for this decode only.
        """
        cfg = self._parse_config(flags)
        utils.set_torch_seed(cfg.common.seed)
        task = tasks.setup_task(cfg.task)
        generator = task.build_generator(self._models, cfg.generation)
        hypotheses = [
            task.target_dictionary.string(nbest[0]["tokens"], cfg.common_eval.post_process)
            for batch in self._batches
            for nbest in task.inference_step(generator, self._models, utils.move_to_cuda(batch, self._device))
        ]
        return merge_subwords(hypotheses, self.references)

    def _parse_config(self, flags: Sequence[str]) -> Any:
        return parse_fairseq_config(options.get_generation_parser(), [*self._arguments, *flags], "tune")


def _list_input_files(cfg: Any) -> list[Path]:
    """Return the checkpoints, data files and source files on which the output under `cfg` depends."""
    paths = list(map(Path, utils.split_paths(cfg.common_eval.path)))
    for directory in utils.split_paths(cfg.task.data):
        for pattern in ("dict.*", "divgen.json", f"{glob.escape(cfg.dataset.gen_subset)}*.*-*.*"):
            paths += sorted(Path(directory).glob(pattern))
    for directory in (*divgen_fairseq.__path__, *divgen_fairseq_compat.__path__, cfg.common.user_dir):
        if directory:
            paths += sorted(Path(directory).rglob("*.py"))
    return paths


def _load_task(cfg: Any) -> Any:
    split, data = cfg.dataset.gen_subset, cfg.task.data
    try:
        task = tasks.setup_task(cfg.task)
        task.load_dataset(split)
    except InputError:
        raise
    except Exception as error:  # fairseq also raises the base class
        raise InputError(
            f"cannot read the {split} split of {data}: {error}. Check DATA, --split, -s and -t."
        ) from error
    if task.dataset(split).tgt is None:
        raise InputError(f"the {split} split of {data} has no references. Choose another --split.")
    return task


def _build_batches(cfg: Any, task: Any, models: list, max_line_count: int) -> tuple[list[dict], int]:
    """Return the batches of evenly spaced lines, and the number of those lines that are too long."""
    dataset = task.dataset(cfg.dataset.gen_subset)
    line_count = min(max_line_count, len(dataset))
    selected_indices = {number * len(dataset) // line_count for number in range(line_count)}
    max_positions = compute_max_positions(task, models)
    valid_indices, _ = dataset.filter_indices_by_size(dataset.ordered_indices(), max_positions)
    indices = [index for index in valid_indices if index in selected_indices]
    if not indices:
        raise InputError(
            f"the {cfg.dataset.gen_subset} split of {cfg.task.data} has no line within the maximum source "
            f"and target lengths {max_positions}. Choose another --split."
        )
    batch_size, size_multiple = cfg.dataset.batch_size, cfg.dataset.required_batch_size_multiple
    check_number("--required-batch-size-multiple", size_multiple, at_least=1)  # at 0, fairseq gets SIGFPE
    max_tokens = cfg.dataset.max_tokens or (None if batch_size else _DEFAULT_MAX_TOKENS)
    if max_tokens and (longest := max(map(dataset.num_tokens, indices))) > max_tokens:
        raise InputError(f"a line has {longest} tokens, but --max-tokens is {max_tokens}. Increase it.")
    batches = dataset.batch_by_size(indices, max_tokens, batch_size, size_multiple)
    samples = [dataset.collater([dataset[index] for index in batch]) for batch in batches]
    return samples, line_count - len(indices)


def _list_references(cfg: Any, task: Any, batches: list[dict]) -> list[str]:
    """Return the targets of `batches` as text, without padding."""
    dictionary, post_process = task.target_dictionary, cfg.common_eval.post_process
    targets = [utils.strip_pad(target, dictionary.pad()) for batch in batches for target in batch["target"]]
    try:
        references = [dictionary.string(target, post_process, escape_unk=True) for target in targets]
    except NotImplementedError:
        raise InputError(f"--post-process {post_process} is unknown to fairseq. Remove it.") from None
    if not any(references):
        raise InputError(
            f"the references of the {cfg.dataset.gen_subset} split of {cfg.task.data} are empty. "
            "Choose another --split."
        )
    return references
