"""Encodes one split's dialogues, and writes its arrays, plain text and dialogue ids."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import batched, chain

from divgen_fairseq.datasets.dialogue.schema import Dialogue
from divgen_fairseq.datasets.dialogue.storage import ExampleWriter, TextEncoder, open_example_writer
from divgen_fairseq.datasets.layout import DialogueLayout, get_dialogue_ids_path
from divgen_fairseq.datasets.preparation import SplitStatistics, open_output_files
from divgen_fairseq.tokenization.dictionary import UNK_ID

_DIALOGUE_BATCH_SIZE = 2000


@dataclass
class DialogueSplitStatistics(SplitStatistics):
    """The counts of one dialogue split.

    Attributes:
        overlap_count: Pairs that also occur in the train split, whether dropped or not.
        dialogue_count: Dialogues with at least one written pair.
        persona_dialogue_count: Those of them that have a persona.
        token_count: Tokens of all stored utterances, including EOS.
        unknown_count: Those of them that are not in the dictionary.
    """

    overlap_count: int = 0
    dialogue_count: int = 0
    persona_dialogue_count: int = 0
    token_count: int = 0
    unknown_count: int = 0

    def build_manifest_entry(self) -> dict[str, int]:
        """Return the counts under their manifest keys."""
        return {
            "empty": self.empty_count,
            "leaked": self.overlap_count,
            "leaks_removed": self.removed_overlap_count,
            "dialogues": self.dialogue_count,
            "with_persona": self.persona_dialogue_count,
            "pairs": self.pair_count,
            "too_long": self.too_long_count,
            "tokens": self.token_count,
            "unknown": self.unknown_count,
        }


def write_split(
    dialogues: Iterable[Dialogue],
    layout: DialogueLayout,
    split: str,
    encoder: TextEncoder,
    max_length: int,
    statistics: DialogueSplitStatistics,
) -> None:
    """Write all files of one split.

    Args:
        dialogues: The split's normalized dialogues.
        layout: The dataset that is being prepared.
        split: The split's name.
        encoder: Converts utterances to token ids.
        max_length: The maximum number of tokens in a context or response. Longer pairs are dropped.
        statistics: The split's counts, which are updated in place.
    """
    text_paths = [*layout.get_text_paths(split), get_dialogue_ids_path(layout.root, split)]
    with (
        open_output_files(text_paths) as text_files,
        open_example_writer(layout, split, encoder.vocab_size) as example_writer,
    ):
        split_writer = _SplitWriter(example_writer, encoder, max_length, statistics)
        for batch in batched(dialogues, _DIALOGUE_BATCH_SIZE):
            columns = zip(*split_writer.write_batch(batch), strict=True)
            for file, lines in zip(text_files, columns, strict=False):
                file.write("\n".join(lines) + "\n")


class _SplitWriter:
    """Encodes batches of dialogues, and appends them to a split's arrays."""

    def __init__(
        self,
        arrays: ExampleWriter,
        encoder: TextEncoder,
        max_length: int,
        statistics: DialogueSplitStatistics,
    ) -> None:
        self._arrays = arrays
        self._encoder = encoder
        self._max_length = max_length
        self._statistics = statistics
        # Many examples share a distractor, so each distinct text is stored once.
        self._index_by_distractor: dict[str, int] = {}

    def write_batch(self, dialogues: tuple[Dialogue, ...]) -> list[tuple[str, str, str]]:
        """Write `dialogues`, and return the context, response and dialogue id of each example."""
        self._write_new_distractors(dialogues)
        batch_offset = self._arrays.utterance_count
        lengths = self._write_utterances(
            [text for dialogue in dialogues for text in chain(dialogue.persona, dialogue.turns)]
        )
        statistics, distractor_offset = self._statistics, self._arrays.distractors.length
        rows: list[tuple[int, ...]] = []
        text_rows: list[tuple[str, str, str]] = []
        distractor_indices: list[int] = []
        persona_start = 0  # Like `first_turn` and `response`, this is an utterance index within the batch.
        for dialogue in dialogues:
            first_turn, previous_row_count = persona_start + len(dialogue.persona), len(rows)
            dialogue_id = str(statistics.dialogue_count)
            for pair_index, turn_index in enumerate(dialogue.response_indices):
                response = first_turn + turn_index
                if max(lengths[response - 1], lengths[response]) > self._max_length:
                    statistics.too_long_count += 1
                    continue
                distractor_start = distractor_offset + len(distractor_indices)
                if dialogue.distractors:
                    distractor_indices += map(
                        self._index_by_distractor.__getitem__, dialogue.distractors[pair_index]
                    )
                rows.append(
                    (
                        batch_offset + persona_start,
                        batch_offset + first_turn,
                        batch_offset + response,
                        distractor_start,
                        distractor_offset + len(distractor_indices),
                    )
                )
                text_rows.append((dialogue.turns[turn_index - 1], dialogue.turns[turn_index], dialogue_id))
            if len(rows) > previous_row_count:
                statistics.dialogue_count += 1
                statistics.persona_dialogue_count += bool(dialogue.persona)
            persona_start = first_turn + len(dialogue.turns)
        self._arrays.rows.extend(rows)
        self._arrays.distractors.extend(distractor_indices)
        statistics.pair_count += len(rows)
        return text_rows

    def _write_new_distractors(self, dialogues: Iterable[Dialogue]) -> None:
        distractors = (text for dialogue in dialogues for texts in dialogue.distractors for text in texts)
        new_distractors = [
            text for text in dict.fromkeys(distractors) if text not in self._index_by_distractor
        ]
        self._index_by_distractor.update(
            (text, index) for index, text in enumerate(new_distractors, self._arrays.utterance_count)
        )
        self._write_utterances(new_distractors)

    def _write_utterances(self, texts: list[str]) -> list[int]:
        """Write `texts`, and return their token counts before truncation.

        An overlong utterance is truncated rather than dropped, because it may be a later example's history.
        """
        utterances = self._encoder(texts) if texts else []
        lengths = list(map(len, utterances))
        for token_ids in utterances:
            del token_ids[self._max_length - 1 : -1]
        self._statistics.token_count += sum(map(len, utterances))
        self._statistics.unknown_count += sum(token_ids.count(UNK_ID) for token_ids in utterances)
        self._arrays.add_utterances(utterances)
        return lengths
