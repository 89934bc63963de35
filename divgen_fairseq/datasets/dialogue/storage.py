"""The array format of a dialogue split, which stores each utterance once and each example as indices."""

import contextlib
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from divgen_fairseq.datasets.layout import REBUILD_DATA_HINT, DialogueLayout
from divgen_fairseq.errors import InputError
from divgen_fairseq.tokenization.dictionary import TokenEncoder
from divgen_fairseq.tokenization.subwords import SubwordModel

# The columns of `DialogueExamples.rows`. The first three are utterance indices: a dialogue's persona
# directly precedes its turns, and a context directly precedes its response. The last two are a half-open
# range in `DialogueExamples.distractors`.
_COLUMN_COUNT = 5
PERSONA_START, FIRST_TURN, RESPONSE, DISTRACTOR_START, DISTRACTOR_END = range(_COLUMN_COUNT)
_ARRAY_NAMES = ("tokens", "offsets", "examples", "distractors")
_EXAMPLE_CHUNK_SIZE = 2**16


class DialogueExamples(NamedTuple):
    """The memory-mapped arrays of one split.

    Attributes:
        tokens: [token_count] The concatenated utterances, each ending in EOS.
        offsets: [utterance_count + 1] Utterance `i` is `tokens[offsets[i] : offsets[i + 1]]`.
        rows: [example_count, 5] The examples, ordered by dialogue and turn.
        distractors: [distractor_count] Utterance indices.
    """

    tokens: np.ndarray
    offsets: np.ndarray
    rows: np.ndarray
    distractors: np.ndarray

    @classmethod
    def load(cls, layout: DialogueLayout, split: str) -> "DialogueExamples":
        """Memory-map a split's arrays, and check that they are consistent.

        Args:
            layout: The prepared dataset.
            split: The split's name.
        """
        if not layout.get_array_path(split, "examples").exists():
            layout.read_pair_count(split)  # If the split is unknown, this error lists the available splits.
        examples = cls(*(_map_array(layout.get_array_path(split, name)) for name in _ARRAY_NAMES))
        if not examples._is_consistent():
            raise InputError(
                f"the files {layout.get_array_path(split, '*')} are corrupt, or from different runs. "
                f"{REBUILD_DATA_HINT}"
            )
        return examples

    def _is_consistent(self) -> bool:
        tokens, offsets, rows, distractors = self
        if [array.shape[1:] for array in self] != [(), (), (_COLUMN_COUNT,), ()] or not all(
            array.ndim and array.dtype.kind in "iu" for array in self
        ):
            return False
        return (
            max(rows[:, RESPONSE].max(initial=0), distractors.max(initial=0)) < len(offsets) - 1
            and offsets[-1] == len(tokens)
            and rows[:, DISTRACTOR_END].max(initial=0) == len(distractors)
        )

    def get_lengths(self, utterance_indices: np.ndarray) -> np.ndarray:
        """Return the token count of each utterance, including EOS.

        Args:
            utterance_indices: Non-negative indices of any shape, which is also the shape of the result.
        """
        return self.offsets[utterance_indices + 1] - self.offsets[utterance_indices]

    def gather_tokens(self, utterance_indices: np.ndarray, pad_id: int) -> np.ndarray:
        """Return the right-padded tokens of utterances.

        Args:
            utterance_indices: [...] An index of -1 gives an utterance that is all padding.
            pad_id: The padding token.

        Returns:
            [..., max_length] Token ids as int64.
        """
        is_present = utterance_indices >= 0
        utterance_indices = utterance_indices * is_present
        lengths = self.get_lengths(utterance_indices) * is_present
        positions = np.arange(lengths.max(initial=1))
        token_mask = positions < lengths[..., None]
        token_ids = np.full(token_mask.shape, pad_id, dtype=np.int64)
        token_ids[token_mask] = self.tokens[
            (self.offsets[utterance_indices][..., None] + positions)[token_mask]
        ]
        return token_ids

    def count_tokens(self, vocab_size: int, in_contexts: bool = False) -> np.ndarray:
        """Count each token in the examples' responses.

        Args:
            vocab_size: The size of the dictionary.
            in_contexts: Whether to count in the contexts instead.

        Returns:
            [vocab_size] The counts.
        """
        counts = np.zeros(vocab_size, dtype=np.int64)
        for start in range(0, len(self.rows), _EXAMPLE_CHUNK_SIZE):
            utterance_indices = self.rows[start : start + _EXAMPLE_CHUNK_SIZE, RESPONSE] - in_contexts
            lengths = self.get_lengths(utterance_indices)
            # For each token, its index in `tokens` minus its index in the chunk's concatenated utterances.
            shifts = np.repeat(self.offsets[utterance_indices] - (lengths.cumsum() - lengths), lengths)
            counts += np.bincount(self.tokens[shifts + np.arange(len(shifts))], minlength=vocab_size)
        return counts


def _map_array(path: Path) -> np.ndarray:
    try:
        return np.asarray(np.lib.format.open_memmap(path, mode="r"))
    except Exception:  # numpy parses the header as Python source, which can raise many exception types.
        raise InputError(f"{path} is missing, corrupt or truncated. {REBUILD_DATA_HINT}") from None


class TextEncoder:
    """Converts normalized text to token ids.

    Args:
        subwords: The subword model.
        symbols: The dictionary's symbols by token id, including the special symbols.
    """

    def __init__(self, subwords: SubwordModel, symbols: Sequence[str]) -> None:
        self._subwords = subwords
        self._token_encoder = TokenEncoder(symbols)
        self.vocab_size = len(symbols)

    def __call__(self, texts: list[str]) -> list[list[int]]:
        """Return the token ids of each of `texts`, ending in EOS."""
        return list(map(self._token_encoder.encode, self._subwords.encode(texts)))


class _NpyWriter:
    """Appends to a .npy file. numpy pads the header, so it can be rewritten with a larger first dimension."""

    def __init__(self, file: BinaryIO, dtype: str, *row_shape: int) -> None:
        self._file, self._dtype, self._row_shape = file, dtype, row_shape
        self.length = 0
        self.write_header()

    def extend(self, values: Any) -> None:
        self._file.write(np.asarray(values, dtype=self._dtype).tobytes())
        self.length += len(values)

    def write_header(self) -> None:
        self._file.seek(0)
        header = {"descr": self._dtype, "fortran_order": False, "shape": (self.length, *self._row_shape)}
        np.lib.format.write_array_header_1_0(self._file, header)


class ExampleWriter:
    """Writes the arrays of `DialogueExamples` incrementally.

    Args:
        files: One open file for each array, in the order of the fields.
        vocab_size: The size of the dictionary, which determines the dtype of the tokens.
    """

    def __init__(self, files: Sequence[BinaryIO], vocab_size: int) -> None:
        self._tokens = _NpyWriter(files[0], "<u2" if vocab_size <= 2**16 else "<i4")
        self._offsets = _NpyWriter(files[1], "<i8")
        self.rows = _NpyWriter(files[2], "<i4", _COLUMN_COUNT)
        self.distractors = _NpyWriter(files[3], "<i4")
        self._offsets.extend([0])

    @property
    def utterance_count(self) -> int:
        """The number of utterances written, which is the index of the next one."""
        return self._offsets.length - 1

    def add_utterances(self, utterances: Sequence[Sequence[int]]) -> None:
        """Append utterances to the token and offset arrays.

        Args:
            utterances: The token ids of each utterance, ending in EOS.
        """
        self._offsets.extend(self._tokens.length + np.cumsum(list(map(len, utterances))))
        self._tokens.extend(list(chain.from_iterable(utterances)))

    def write_headers(self) -> None:
        """Record the final shapes. Nothing may be appended afterwards."""
        for array in (self._tokens, self._offsets, self.rows, self.distractors):
            array.write_header()


@contextlib.contextmanager
def open_example_writer(layout: DialogueLayout, split: str, vocab_size: int) -> Iterator[ExampleWriter]:
    """Create a split's array files, and finalize them if the block succeeds.

    Args:
        layout: The dataset that is being prepared.
        split: The split's name.
        vocab_size: The size of the dictionary.
    """
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(layout.get_array_path(split, name).open("wb")) for name in _ARRAY_NAMES]
        writer = ExampleWriter(files, vocab_size)
        yield writer
        writer.write_headers()
