"""Samples the valid and test splits, and samples distractors within a split.

All sampling uses `Random.random`, the only method whose results are the same in every Python version.
"""

import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from divgen_fairseq.datasets.dialogue.loading import DiskBackedList
from divgen_fairseq.datasets.dialogue.readers.discovery import HELD_OUT
from divgen_fairseq.datasets.dialogue.schema import Dialogue
from divgen_fairseq.datasets.overlap import make_comparison_key
from divgen_fairseq.datasets.preparation import SPLITS
from divgen_fairseq.errors import InputError

_DEFAULT_SPLIT_FRACTION = 0.05
_MAX_DEFAULT_SPLIT_SIZE = 2000


@dataclass(frozen=True)
class DialogueSubset:
    """A subset of a list of dialogues, in their original order.

    Attributes:
        dialogues: The complete list.
        included_indices: The indices in the subset, or None for all but `excluded_indices`.
        excluded_indices: The indices that were sampled for other subsets.
    """

    dialogues: DiskBackedList
    included_indices: frozenset[int] | None = None
    excluded_indices: frozenset[int] = frozenset()

    def __len__(self) -> int:
        if self.included_indices is None:
            return len(self.dialogues) - len(self.excluded_indices)
        return len(self.included_indices)

    def __iter__(self) -> Iterator[Dialogue]:
        indexed_dialogues = enumerate(self.dialogues)
        if self.included_indices is None:
            return (dialogue for index, dialogue in indexed_dialogues if index not in self.excluded_indices)
        return (dialogue for index, dialogue in indexed_dialogues if index in self.included_indices)

    def split_randomly(self, sample_size: int, seed: int) -> tuple["DialogueSubset", "DialogueSubset"]:
        """Return a sample without replacement, and the remainder. `included_indices` must be None.

        Args:
            sample_size: The number of dialogues to sample.
            seed: The random seed.
        """
        rng, sampled_indices = random.Random(seed), set[int]()
        while len(sampled_indices) < sample_size:
            if (index := int(rng.random() * len(self.dialogues))) not in self.excluded_indices:
                sampled_indices.add(index)
        return (
            DialogueSubset(self.dialogues, included_indices=frozenset(sampled_indices)),
            replace(self, excluded_indices=self.excluded_indices | sampled_indices),
        )


def build_splits(
    dialogues_by_split: dict[str, DiskBackedList], sizes: dict[str, float | None], seed: int
) -> dict[str, DialogueSubset]:
    """Return the non-empty splits, sampling valid and test if the input does not provide them.

    They are sampled from `HELD_OUT` if it is present, and otherwise from train. An input with a valid split
    is assumed to have official splits, so its train split stays complete unless `sizes` requests a sample.

    Args:
        dialogues_by_split: The input's dialogues.
        sizes: For valid and test: a dialogue count, a fraction below 1, or None for the default.
        seed: The random seed.
    """
    subsets = {split: DialogueSubset(dialogues) for split, dialogues in dialogues_by_split.items()}
    for split, size in sizes.items():
        if split in subsets and (size is not None or HELD_OUT in subsets):
            flag = "--held-out" if HELD_OUT in subsets else f"--{split}-size"
            raise InputError(
                f"{flag} samples a {split} split, but the input already has one. Remove one of the two."
            )
    if HELD_OUT in subsets:
        if None not in sizes.values():
            raise InputError(
                "with --held-out, pass either --valid-size or --test-size. The other split is the remainder."
            )
        sampled_split, remainder_split = ("valid", "test") if sizes["test"] is None else ("test", "valid")
        pool = subsets.pop(HELD_OUT)
        subsets[sampled_split], subsets[remainder_split] = _sample_split(
            pool, len(pool), sampled_split, sizes[sampled_split], 0.5, seed
        )
    elif "train" in subsets:
        total_count, has_official_splits = len(subsets["train"]), "valid" in subsets
        default_size = min(max(round(_DEFAULT_SPLIT_FRACTION * total_count), 1), _MAX_DEFAULT_SPLIT_SIZE)
        for split, size in sizes.items():
            if split not in subsets and (size is not None or not has_official_splits):
                subsets[split], subsets["train"] = _sample_split(
                    subsets["train"], total_count, split, size, default_size, seed
                )
    return {split: subsets[split] for split in SPLITS if subsets.get(split)}


def _sample_split(
    pool: DialogueSubset, total_count: int, split: str, size: float | None, default_size: float, seed: int
) -> tuple[DialogueSubset, DialogueSubset]:
    """Return `split` and the remainder of `pool`. A size below 1 is a fraction of `total_count`."""
    size = default_size if size is None else size
    sample_size = max(round(size * total_count), 1) if 0 < size < 1 else int(size)
    if sample_size >= len(pool):
        raise InputError(
            f"sampling {sample_size:,} of the {total_count:,} dialogues for {split} leaves none. Add "
            f"dialogues, or reduce --{split}-size (0 omits the split)."
        )
    return pool.split_randomly(sample_size, seed)


def add_distractors(dialogues: Iterable[Dialogue], distractor_count: int, seed: int) -> Iterator[Dialogue]:
    """Yield the dialogues, with sampled distractors for each response that has none.

    Distractors are distinct responses of the split that are not turns of the same dialogue.

    Args:
        dialogues: One split. It is iterated twice.
        distractor_count: The maximum number of distractors to sample per response.
        seed: The random seed.
    """
    response_by_key = {
        make_comparison_key(response): response
        for dialogue in dialogues
        for _, response in dialogue.iter_pairs()
    }
    keys, rng = list(response_by_key), random.Random(seed)
    for dialogue in dialogues:
        excluded_keys = {key for key in map(make_comparison_key, dialogue.turns) if key in response_by_key}
        # If one dialogue is most of the split, sampling from all keys would reject nearly every sample.
        is_majority = 2 * len(excluded_keys) > max(len(keys), 1000)
        pool = [key for key in keys if key not in excluded_keys] if is_majority else keys
        sample_size = min(distractor_count, len(keys) - len(excluded_keys))
        distractors = list(dialogue.distractors or [()] * len(dialogue.response_indices))
        for index, existing_distractors in enumerate(distractors):
            if existing_distractors:
                continue
            samples: dict[str, str] = {}
            while len(samples) < sample_size:
                if (key := pool[int(rng.random() * len(pool))]) not in excluded_keys:
                    samples[key] = response_by_key[key]
            distractors[index] = list(samples.values())
        yield dialogue._replace(distractors=distractors)
