"""Normalizes and filters dialogues as they are read, and buffers each split on disk."""

import pickle
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from divgen_fairseq.datasets.dialogue.schema import Dialogue, normalize_text
from divgen_fairseq.errors import InputError

_CHUNK_SIZE = 1000


class DiskBackedList:
    """An append-only list of dialogues that keeps only its last chunk in memory.

    Args:
        path: A new temporary file, which stores the full chunks.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._stored_chunk_count = 0
        self._buffer: list[Dialogue] = []

    def append(self, dialogue: Dialogue) -> None:
        """Add `dialogue` to the end of the list.

        Args:
            dialogue: A normalized dialogue.
        """
        self._buffer.append(dialogue)
        if len(self._buffer) == _CHUNK_SIZE:
            with self._path.open("ab") as file:
                pickle.dump(self._buffer, file)
            self._stored_chunk_count += 1
            self._buffer = []

    def __len__(self) -> int:
        return self._stored_chunk_count * _CHUNK_SIZE + len(self._buffer)

    def __iter__(self) -> Iterator[Dialogue]:
        if self._stored_chunk_count:
            with self._path.open("rb") as file:
                for _ in range(self._stored_chunk_count):
                    yield from pickle.load(file)
        yield from self._buffer


class DialogueLoader:
    """Collects, by split, the normalized dialogues that have at least one non-empty pair.

    Args:
        temporary_directory: An existing directory for the buffered dialogues.
        lowercase: Whether to convert all text to lowercase.
        max_characters: The length to which each utterance is truncated.
        allow_empty_context: Whether to keep a pair whose context is empty.

    Attributes:
        dialogues_by_split: The dialogues of each split that has any.
        empty_pair_counts: For each split, the number of pairs dropped for an empty context or response.
        has_uppercase: Whether any turn of the train split contains an uppercase letter.
    """

    def __init__(
        self, temporary_directory: Path, lowercase: bool, max_characters: int, allow_empty_context: bool
    ) -> None:
        self._temporary_directory = temporary_directory
        self._lowercase = lowercase
        self._max_characters = max_characters
        self._allow_empty_context = allow_empty_context
        self.dialogues_by_split: dict[str, DiskBackedList] = {}
        self.empty_pair_counts: Counter[str] = Counter()
        self.has_uppercase = False

    def add_dialogues(self, input_split: str, display_name: str, dialogues: Iterable[Dialogue]) -> None:
        """Read one input, which must contain at least one non-empty pair.

        Args:
            input_split: The split for which the input was passed. If it is train, a dialogue's own `split`
                takes precedence. Otherwise, dialogues whose own `split` is train are skipped.
            display_name: The input's name in error messages.
            dialogues: The input's dialogues.
        """
        has_pairs = False
        for raw_dialogue in dialogues:
            if input_split != "train" and raw_dialogue.split == "train":
                continue
            split = (raw_dialogue.split or input_split) if input_split == "train" else input_split
            dialogue = raw_dialogue._replace(
                turns=self._normalize_texts(raw_dialogue.turns),
                persona=list(filter(None, self._normalize_texts(raw_dialogue.persona))),
                distractors=[
                    list(filter(None, self._normalize_texts(texts))) for texts in raw_dialogue.distractors
                ],
            )
            keep_mask = [
                bool(response and (context or self._allow_empty_context))
                for context, response in dialogue.iter_pairs()
            ]
            self.empty_pair_counts[split] += keep_mask.count(False)
            if any(keep_mask):
                if split not in self.dialogues_by_split:
                    self.dialogues_by_split[split] = DiskBackedList(self._temporary_directory / split)
                self.dialogues_by_split[split].append(dialogue.filter_responses(keep_mask))
                has_pairs = True
                if split == "train" and not self.has_uppercase:
                    self.has_uppercase = any(turn != turn.lower() for turn in dialogue.turns)
        if not has_pairs:
            raise InputError(f"{display_name}: no dialogue has a context and a response.")

    def _normalize_texts(self, texts: Iterable[str]) -> list[str]:
        return [normalize_text(text, self._lowercase)[: self._max_characters] for text in texts]
