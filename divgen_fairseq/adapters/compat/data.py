"""Patches for reading binarized data and grouping it into batches."""

import struct
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from fairseq.data import Dictionary, LanguagePairDataset, data_utils
from fairseq.data.indexed_dataset import MMapIndexedDataset
from fairseq.file_io import PathManager
from fairseq.tasks import FairseqTask
from fairseq.trainer import Trainer

from divgen_fairseq.adapters.compat import wrap_attribute
from divgen_fairseq.datasets.layout import REBUILD_DATA_HINT, check_dictionary
from divgen_fairseq.errors import InputError
from divgen_fairseq.tokenization.dictionary import read_entries

_INDEX_MAGIC = MMapIndexedDataset.Index._HDR_MAGIC
_INDEX_HEADER = struct.Struct("<9sQBQ")  # magic number, version, dtype code, sentence count
_INDEX_BYTES_PER_SENTENCE = 12


class SentenceTooLongError(InputError):
    """A sentence exceeds the maximum positions of the model or the task.

    Args:
        index: The index of the sentence in its dataset.
        description: The part of the message that follows the sentence's location.
    """

    def __init__(self, index: int, description: str) -> None:
        super().__init__(index, description)
        self.index, self.description = index, description

    def __str__(self) -> str:
        return f"sentence {self.index} {self.description}"


def _add_symbols_from_file(add_from_file: Any, dictionary: Dictionary, file: Any) -> None:
    """Read a dictionary with the plugin's parser. Upstream gives a traceback for a malformed file."""
    if not isinstance(file, str) or type(dictionary)._load_meta is not Dictionary._load_meta:
        add_from_file(dictionary, file)
        return
    for entry in read_entries(PathManager.get_local_path(file), dictionary.indices):
        dictionary.add_symbol(entry.symbol, n=entry.frequency, overwrite=entry.overwrite)


def _load_validated_dataset(load: Any, path: str, dictionary: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Validate the `.idx` and `.bin` files of a split and their dictionary, then load them.

    Upstream, a truncated file gives a traceback, possibly hours into a run, and a replaced dictionary gives
    no error.
    """
    index_path, data_path = Path(f"{path}.idx"), Path(f"{path}.bin")
    if index_path.exists() != data_path.exists():
        missing_path = data_path if index_path.exists() else index_path
        raise InputError(f"{missing_path} is missing. {REBUILD_DATA_HINT}")
    if index_path.exists():
        max_token_id = _read_max_token_id(index_path, data_path)
        if isinstance(dictionary, Dictionary):
            check_dictionary(data_path.with_name(f"dict{Path(path).suffix}.txt"), dictionary.symbols)
            if max_token_id >= len(dictionary):
                raise InputError(
                    f"{data_path} contains token id {max_token_id:,}, but its dictionary has only "
                    f"{len(dictionary):,} symbols. Restore the original dictionary, or binarize it again."
                )
    return load(path, dictionary, *args, **kwargs)


def _read_max_token_id(index_path: Path, data_path: Path) -> int:
    """Check the sizes of both files and return the largest token id, or -1 if the format is not `mmap`."""
    with index_path.open("rb") as file:
        header = file.read(_INDEX_HEADER.size)
    if not _INDEX_MAGIC.startswith(header[: len(_INDEX_MAGIC)]):
        return -1
    sentence_count = _INDEX_HEADER.unpack(header)[-1] if len(header) == _INDEX_HEADER.size else 0
    if index_path.stat().st_size < _INDEX_HEADER.size + _INDEX_BYTES_PER_SENTENCE * sentence_count:
        raise InputError(f"{index_path} is truncated. {REBUILD_DATA_HINT}")
    index = MMapIndexedDataset.Index(str(index_path))
    expected_bytes = int(index.sizes.sum(dtype=np.int64)) * np.dtype(index.dtype).itemsize
    actual_bytes = data_path.stat().st_size
    if actual_bytes != expected_bytes or not actual_bytes:
        mismatch = f"has {actual_bytes:,} bytes, but {index_path.name} describes {expected_bytes:,}"
        raise InputError(f"{data_path} {mismatch if expected_bytes else 'is empty'}. {REBUILD_DATA_HINT}")
    return int(np.memmap(data_path, index.dtype, mode="r").max())


def _build_missing_target_error(split: str) -> InputError:
    return InputError(f"{split} has no target side. Binarize it with both languages, or use another split.")


def check_splits_have_targets(trainer: Trainer) -> None:
    """Reject a split without targets before training. Upstream gives a traceback when it reaches the split.

    Args:
        trainer: A trainer whose task has loaded its datasets.
    """
    dataset_config = trainer.cfg.dataset
    for split, dataset in trainer.task.datasets.items():
        is_used = split == dataset_config.train_subset or not dataset_config.disable_validation
        if is_used and isinstance(dataset, LanguagePairDataset) and dataset.tgt is None:
            raise _build_missing_target_error(f"the {split} split")


def _run_valid_step(valid_step: Any, task: FairseqTask, sample: Any, *args: Any, **kwargs: Any) -> Any:
    """Reject a batch without targets in `fairseq-validate`, which has no trainer."""
    is_parallel = all(isinstance(dataset, LanguagePairDataset) for dataset in task.datasets.values())
    if is_parallel and task.datasets and sample["target"] is None:
        raise _build_missing_target_error("--valid-subset")
    return valid_step(task, sample, *args, **kwargs)


def _report_long_sentence(
    filter_indices: Any, task: FairseqTask, indices: np.ndarray, dataset: Any, *args: Any, **kwargs: Any
) -> np.ndarray:
    """Raise `SentenceTooLongError`. Upstream gives a traceback with two unlabeled tuples of sizes."""
    try:
        return filter_indices(task, indices, dataset, *args, **kwargs)
    except Exception as error:
        max_positions = args[0] if args else kwargs.get("max_positions")
        if not (str(error).startswith("Size of sample #") and isinstance(max_positions, tuple)):
            raise
        index = int(min(dataset.filter_indices_by_size(indices, max_positions)[1]))
        for side, size, limit in zip(("source", "target"), dataset.size(index), max_positions, strict=False):
            if limit is not None and size > limit:
                raise SentenceTooLongError(
                    index,
                    f"has {size:,} {side} tokens, but the model and flags allow {limit:,}. "
                    "Split it, or skip such sentences with --skip-invalid-size-inputs-valid-test.",
                ) from None
        raise


def _keep_last_batch(
    batch_by_size: Any, indices: Iterable[int], *args: Any, **kwargs: Any
) -> list[np.ndarray]:
    """Return batches that cover all `indices`.

    Upstream silently drops the last batch unless its size is a multiple of `--required-batch-size-multiple`,
    so training, validation and generation lose sentences.
    """
    index_array = indices if isinstance(indices, np.ndarray) else np.fromiter(indices, dtype=np.int64)
    if len(index_array) == 0:  # upstream fails if there is no last batch
        return []
    batches = batch_by_size(index_array, *args, **kwargs)
    # Batches are consecutive slices of the indices, so the remainder is the dropped batch.
    last_batch = index_array[sum(map(len, batches)) :]
    return [*batches, last_batch] if len(last_batch) else batches


def _build_batches_with_first_epoch_seed(
    get_batch_iterator: Any, task: FairseqTask, dataset: Any, *args: Any, **kwargs: Any
) -> Any:
    """Build batches that will be cached as at epoch 1.

    Upstream groups sentences into batches once, seeded by the epoch at which the process started. A resumed
    run therefore diverges from an uninterrupted one and, if it stopped mid-epoch, repeats some sentences and
    skips others.
    """
    epoch = kwargs.get("epoch", 1)
    rebuilds_batches = kwargs.get("disable_iterator_cache") or kwargs.get("update_epoch_batch_itr")
    if (
        epoch <= 1
        or rebuilds_batches
        or not task.can_reuse_epoch_itr(dataset)
        or dataset in task.dataset_to_epoch_iter
    ):
        return get_batch_iterator(task, dataset, *args, **kwargs)
    iterator = get_batch_iterator(task, dataset, *args, **{**kwargs, "epoch": 1})
    iterator.epoch = epoch
    dataset.set_epoch(epoch)
    return iterator


def install_patches() -> None:
    wrap_attribute(Dictionary, "add_from_file", _add_symbols_from_file)
    wrap_attribute(data_utils, "load_indexed_dataset", _load_validated_dataset)
    wrap_attribute(FairseqTask, "valid_step", _run_valid_step)
    wrap_attribute(FairseqTask, "filter_indices_by_size", _report_long_sentence)
    wrap_attribute(data_utils, "batch_by_size", _keep_last_batch)
    wrap_attribute(FairseqTask, "get_batch_iterator", _build_batches_with_first_epoch_seed)
