"""Token frequencies on one side of a split. A dictionary's counts may include other data, and omit EOS."""

from typing import Any

import numpy as np
import torch
from fairseq import utils
from fairseq.data import ConcatDataset, LanguagePairDataset, SampledMultiDataset
from fairseq.data.indexed_dataset import MMapIndexedDataset

from divgen_fairseq.adapters.data.dialogue_dataset import DialogueDataset
from divgen_fairseq.errors import InputError

_BINCOUNT_CHUNK_SIZE = 2**20  # bincount converts its input to 8 bytes per token


def count_split_tokens(task: Any, split: str, side: str = "target") -> torch.Tensor:
    """Count the tokens of a split over all of a task's data directories, with one EOS per sentence.

    Args:
        task: The fairseq task.
        split: The name of the split, such as "train".
        side: "source" or "target".

    Returns:
        [vocab_size]. The count of each token of that side's dictionary, with 0 for padding.
    """
    dictionary = getattr(task, f"{side}_dictionary")
    config = task.cfg or task.args  # legacy tasks have only `args`
    shard_count = len(utils.split_paths(config.data)) if task.has_sharded_data(split) else 1
    counts = np.zeros(len(dictionary), dtype=np.int64)
    # Load a second copy: the data loader is reading concurrently, and some dataset formats have a single
    # file offset or cache.
    active_dataset = task.datasets.pop(split, None)
    try:
        for epoch in range(1, shard_count + 1):
            task.load_dataset(split, epoch=epoch, combine=True)
            counts += _count_example_tokens(task.datasets.pop(split), len(dictionary), side)
    finally:
        if active_dataset is not None:
            task.datasets[split] = active_dataset
    counts[dictionary.pad()] = 0
    return torch.from_numpy(counts)


def _count_example_tokens(dataset: Any, vocab_size: int, side: str) -> np.ndarray:
    if isinstance(dataset, DialogueDataset):
        return dataset.examples.count_tokens(vocab_size, in_contexts=side == "source")
    if type(dataset) is LanguagePairDataset and dataset.tgt is not None:
        return _count_sentence_tokens(dataset.tgt if side == "target" else dataset.src, vocab_size)
    counts = np.zeros(vocab_size, dtype=np.int64)
    if isinstance(dataset, SampledMultiDataset):  # each language pair once, regardless of its sampling ratio
        return sum((_count_example_tokens(subset, vocab_size, side) for subset in dataset.datasets), counts)
    if dataset.supports_prefetch:
        dataset.prefetch(range(len(dataset)))
    for index in range(len(dataset)):
        example = dataset[index]
        tokens = example.get(side) if isinstance(example, dict) else getattr(example, side, None)
        if tokens is None:
            raise InputError(
                f"--itf-lambda and --rrm-center count tokens, but this task's examples have no '{side}'. "
                "Use --task translation or translation_multi_simple_epoch."
            )
        _add_counts(counts, tokens.numpy().ravel())
    return counts


def _count_sentence_tokens(sentences: Any, vocab_size: int) -> np.ndarray:
    counts = np.zeros(vocab_size, dtype=np.int64)
    if isinstance(sentences, ConcatDataset):
        for subset in sentences.datasets:
            counts += _count_sentence_tokens(subset, vocab_size)
    elif isinstance(sentences, MMapIndexedDataset):
        token_ids = np.frombuffer(sentences._bin_buffer, dtype=sentences._index.dtype)
        for start in range(0, len(token_ids), _BINCOUNT_CHUNK_SIZE):
            _add_counts(counts, token_ids[start : start + _BINCOUNT_CHUNK_SIZE])
    else:
        if getattr(sentences, "supports_prefetch", False):
            sentences.prefetch(range(len(sentences)))
        for index in range(len(sentences)):
            _add_counts(counts, sentences[index].numpy())
    return counts


def _add_counts(counts: np.ndarray, token_ids: np.ndarray) -> None:
    new_counts = np.bincount(token_ids)
    if len(new_counts) > len(counts):
        raise InputError(
            f"the training data contains token id {token_ids.max()}, but its dictionary has {len(counts)} "
            "entries. Use the dictionary that the data was binarized with."
        )
    counts[: len(new_counts)] += new_counts
