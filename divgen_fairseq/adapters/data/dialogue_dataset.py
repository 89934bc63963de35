"""The fairseq dataset of a prepared dialogue split."""

from functools import cached_property
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from fairseq.data import FairseqDataset, data_utils

from divgen_fairseq.adapters.data.dialogue_needs import DialogueNeeds
from divgen_fairseq.datasets.dialogue.storage import (
    DISTRACTOR_END,
    DISTRACTOR_START,
    FIRST_TURN,
    PERSONA_START,
    RESPONSE,
    DialogueExamples,
)
from divgen_fairseq.datasets.layout import DialogueLayout
from divgen_fairseq.tokenization.dictionary import EOS_ID, PAD_ID


class DialogueDataset(FairseqDataset):
    """Context-response pairs, with the optional inputs that a model requests.

    An item is only its index. `collater` gathers the tokens of a batch at once, which is several times faster
    than reading each item.

    Args:
        layout: The prepared dataset.
        split: The split's name.
        input_spec: The optional inputs to add to each batch.
        training: Whether to shuffle examples, rotate the persona and limit the number of distractors.
    """

    def __init__(self, layout: DialogueLayout, split: str, input_spec: DialogueNeeds, training: bool) -> None:
        self._layout = layout
        self._split = split
        self._input_spec = input_spec
        self._training = training
        response_indices = self.examples.rows[:, RESPONSE]
        self.src_sizes = self.examples.get_lengths(response_indices - 1).astype(np.int32)
        self.tgt_sizes = self.examples.get_lengths(response_indices).astype(np.int32)
        self._turn_order_shard_count = 0  # 0 disables batching in turn order.
        self._epoch = torch.ones((), dtype=torch.long)
        if input_spec.persona and training:
            self._epoch.share_memory_()  # Data loader workers persist across epochs.

    @cached_property
    def examples(self) -> DialogueExamples:
        """The split's memory-mapped arrays."""
        return DialogueExamples.load(self._layout, self._split)

    def __getstate__(self) -> dict[str, Any]:
        """Omit the arrays, which a spawned worker memory-maps again."""
        return {name: value for name, value in vars(self).items() if name != "examples"}

    def __len__(self) -> int:
        return len(self.tgt_sizes)

    def __getitem__(self, index: int) -> int:
        return index

    def set_epoch(self, epoch: int) -> None:
        self._epoch.fill_(epoch)

    def size(self, index: int) -> tuple[int, int]:
        return int(self.src_sizes[index]), int(self.tgt_sizes[index])

    def num_tokens(self, index: int) -> int:
        return int(self.num_tokens_vec(np.array([index]))[0])

    def num_tokens_vec(self, indices: np.ndarray) -> np.ndarray:
        """Return the length of the longer side, or with `one_sequence` the total length of all inputs."""
        if not self._input_spec.one_sequence:
            return np.maximum(self.src_sizes[indices], self.tgt_sizes[indices])
        optional_inputs = self._index_optional_inputs(self.examples.rows[indices])
        if not self._training:  # Decoding uses no distractors.
            optional_inputs.pop("distractors", None)
        optional_lengths = (
            ((utterance_indices >= 0) * self.examples.get_lengths(utterance_indices.clip(0))).sum(1)
            for utterance_indices in optional_inputs.values()
        )
        return sum(optional_lengths, self.src_sizes[indices] + self.tgt_sizes[indices])

    def ordered_indices(self) -> np.ndarray:
        indices = np.random.permutation(len(self)) if self._training else np.arange(len(self))
        if self._input_spec.one_sequence:
            return indices[np.argsort(self.num_tokens_vec(indices), kind="stable")]
        return indices[np.lexsort((self.tgt_sizes[indices], self.src_sizes[indices]))]

    def filter_indices_by_size(self, indices: np.ndarray, max_sizes: Any) -> tuple[np.ndarray, list[int]]:
        return data_utils.filter_paired_dataset_indices_by_size(
            self.src_sizes, self.tgt_sizes, indices, max_sizes
        )

    def enable_turn_order_batching(self, shard_count: int) -> None:
        """Batch each response after its speaker's earlier ones, in the same shard. Training is unaffected.

        Args:
            shard_count: The number of shards over which fairseq distributes the batches.
        """
        self._turn_order_shard_count = 0 if self._training else shard_count

    def batch_by_size(self, indices: np.ndarray, **limits: Any) -> list:
        """Also apply `enable_turn_order_batching`, and allow an example that exceeds `max_tokens`."""
        shard_count = self._turn_order_shard_count
        if not (shard_count and len(indices)):
            return self._build_batches(indices, **limits)
        rows = self.examples.rows[indices]
        shard_ids = np.unique(rows[:, FIRST_TURN], return_inverse=True)[1] % shard_count
        turn_indices = _compute_speaker_turn_indices(rows)
        batches_by_shard: list[list] = [[] for _ in range(shard_count)]
        order = np.lexsort((shard_ids, turn_indices))
        group_starts = np.flatnonzero(np.diff(turn_indices[order]) | np.diff(shard_ids[order])) + 1
        for group in np.split(order, group_starts):
            batches_by_shard[shard_ids[group[0]]] += self._build_batches(indices[group], **limits)
        # fairseq assigns batches to shards round-robin.
        return [batch for batches in zip_longest(*batches_by_shard, fillvalue=[]) for batch in batches]

    def _build_batches(self, indices: np.ndarray, max_tokens: int | None = None, **limits: Any) -> list:
        # Clipping puts an example above --max-tokens in its own batch. fairseq would raise an error.
        sizes = self.num_tokens_vec(indices).astype(np.int64).clip(max=max_tokens or 2**62)
        return data_utils.batch_by_size(indices, self.num_tokens, sizes, max_tokens=max_tokens, **limits)

    def collater(self, samples: list[int]) -> dict[str, Any]:
        """Return a right-padded batch with the keys of `LanguagePairDataset`, and the optional inputs.

        The batch also has "speaker", an id that is unique to one speaker of one dialogue, and "turn", which
        increases by one with each turn of that speaker. Both have shape [batch].
        """
        if not len(samples):
            return {}
        ids = np.asarray(samples, dtype=np.int64)
        # fairseq's LSTM requires descending source lengths.
        ids = ids[np.argsort(-self.src_sizes[ids], kind="stable")]
        rows = self.examples.rows[ids].astype(np.int64)
        utterance_indices = {
            "src_tokens": rows[:, RESPONSE] - 1,
            "target": rows[:, RESPONSE],
            **self._index_optional_inputs(rows),
        }
        net_input = {
            name: torch.from_numpy(self.examples.gather_tokens(indices, PAD_ID))
            for name, indices in utterance_indices.items()
        }
        target = net_input.pop("target")
        prev_output_tokens = target.roll(1, 1)
        prev_output_tokens[:, 0] = EOS_ID
        return {
            "id": torch.from_numpy(ids),
            "nsentences": len(ids),
            "ntokens": int(self.tgt_sizes[ids].sum()),
            "net_input": {
                **net_input,
                "src_lengths": torch.from_numpy(self.src_sizes[ids]).long(),
                "prev_output_tokens": prev_output_tokens.masked_fill_(target == PAD_ID, PAD_ID),
            },
            "target": target,
            "speaker": torch.from_numpy(
                2 * rows[:, FIRST_TURN] + (rows[:, RESPONSE] - rows[:, FIRST_TURN]) % 2
            ),
            "turn": torch.from_numpy(_compute_speaker_turn_indices(rows)),
        }

    def _index_optional_inputs(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Return the utterance indices of each requested input as [batch, max_count], padded with -1."""
        input_spec, inputs = self._input_spec, {}
        if input_spec.history:
            context_indices = rows[:, RESPONSE] - 1
            counts = np.minimum(context_indices - rows[:, FIRST_TURN], min(input_spec.history, 2**31 - 1))
            offsets, mask = _make_offsets_and_mask(counts)
            inputs["history"] = np.where(mask, context_indices[:, None] - 1 - offsets, -1)[:, ::-1]
        if input_spec.persona:
            counts = rows[:, FIRST_TURN] - rows[:, PERSONA_START]
            offsets, mask = _make_offsets_and_mask(counts)
            if self._training:  # Persona sentences are unordered, so each epoch rotates them by one.
                offsets = (offsets - int(self._epoch) + 1) % counts.clip(1)[:, None]
            inputs["persona"] = np.where(mask, rows[:, PERSONA_START, None] + offsets, -1)
        if input_spec.distractors:
            counts = rows[:, DISTRACTOR_END] - rows[:, DISTRACTOR_START]
            counts = counts.clip(max=input_spec.distractors) if self._training else counts
            offsets, mask = _make_offsets_and_mask(counts)
            inputs["distractors"] = np.full(mask.shape, -1)
            positions = (rows[:, DISTRACTOR_END] - counts)[:, None] + offsets
            inputs["distractors"][mask] = self.examples.distractors[positions[mask]]
        return inputs


def _compute_speaker_turn_indices(rows: np.ndarray) -> np.ndarray:
    """Return [batch] indices that increase by one with each turn of the responding speaker."""
    return (rows[:, RESPONSE] - rows[:, FIRST_TURN] - 1) // 2


def _make_offsets_and_mask(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `arange(max_count)`, and the [batch, max_count] mask of offsets below each of `counts`."""
    offsets = np.arange(counts.max(initial=1))
    return offsets, offsets < counts[:, None]
