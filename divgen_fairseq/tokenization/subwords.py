"""Subword models that are trained on a corpus: sentencepiece, and the BPE of subword-nmt."""

import contextlib
import heapq
import io
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Protocol

from divgen_fairseq.errors import InputError
from divgen_fairseq.tokenization.schemes.sentencepiece import SentencePieceScheme
from divgen_fairseq.tokenization.schemes.subword_nmt import SubwordNmtScheme

MAX_PIECE_LENGTH = 16  # In characters; sentencepiece's default.

# sentencepiece trains on a sample of a larger corpus, which bounds its memory use.
_MAX_TRAINING_LINE_COUNT = 2_000_000
_MIN_MERGE_COUNT = 2


class SubwordModel(Protocol):
    """Converts between text and subword tokens. Its constructor takes the path of the model file.

    Attributes:
        name: The model type in a dataset's manifest.
        file_name: The name of the model file in a dataset's directory.
        post_process: The value of fairseq's `--post-process` that merges the tokens.
    """

    name: str
    file_name: str
    post_process: str

    def __init__(self, path: Path) -> None: ...

    def encode(self, lines: list[str]) -> list[list[str]]:
        """Return the tokens of each line.

        Args:
            lines: Lines of plain text.
        """

    def decode(self, pieces: list[str]) -> str:
        """Return one line of plain text.

        Args:
            pieces: The line's tokens.
        """

    def list_pieces(self) -> list[str]:
        """Return the tokens that a dictionary must contain even if the training text does not."""


class SentencePieceModel:
    """A unigram `SubwordModel` without normalization, so merged output is comparable with raw references.

    Args:
        path: A sentencepiece model file.
    """

    name = "sentencepiece"
    file_name = "sentencepiece.model"
    post_process = SentencePieceScheme.name

    def __init__(self, path: Path) -> None:
        import sentencepiece

        try:
            self._processor = sentencepiece.SentencePieceProcessor(model_proto=path.read_bytes())
            self._processor.encode("a")  # An empty file loads, and fails only when it is used.
        except RuntimeError:
            raise InputError(
                f"{path} is not a sentencepiece model, or is truncated. Copy it again."
            ) from None

    @staticmethod
    def train_model(lines: Iterable[str], vocab_size: int, path: Path, byte_fallback: bool = False) -> None:
        """Train a model and save it.

        Args:
            lines: The training text.
            vocab_size: The number of pieces. A small corpus may yield fewer.
            path: The model file to write.
            byte_fallback: Whether 256 of the pieces are bytes, which encode unseen characters.
        """
        from multiprocessing.pool import ThreadPool

        import sentencepiece

        sentencepiece.set_random_generator_seed(1)
        model_buffer = io.BytesIO()
        trainer_options = {
            "sentence_iterator": iter(lines),
            "model_writer": model_buffer,
            "vocab_size": vocab_size,
            "hard_vocab_limit": False,
            "character_coverage": 1.0,
            "byte_fallback": byte_fallback,
            "normalization_rule_name": "identity",
            "input_sentence_size": _MAX_TRAINING_LINE_COUNT,
            "max_sentence_length": 1 << 16,
            "minloglevel": 2,
        }
        try:
            # On the main thread, the trainer would delay Ctrl-C for minutes or report it as a training error.
            with ThreadPool(1) as pool:
                result = pool.apply_async(sentencepiece.SentencePieceTrainer.train, kwds=trainer_options)
                # Poll, because a signal that is delivered to another thread does not interrupt a wait.
                while not result.ready():
                    result.wait(0.1)
                result.get()
        except RuntimeError as error:
            if match := re.search(r"smaller than required_chars\. \d+ vs (\d+)", str(error)):
                raise InputError(
                    f"--vocab-size must be at least {match[1]} to cover every character, but is {vocab_size}."
                ) from None
            raise InputError(
                f"sentencepiece failed to train with --vocab-size {vocab_size}: {error}"
            ) from None
        path.write_bytes(model_buffer.getvalue())

    def encode(self, lines: list[str]) -> list[list[str]]:
        return self._processor.encode(lines, out_type=str)

    def decode(self, pieces: list[str]) -> str:
        return self._processor.decode_pieces(pieces) if pieces else ""

    def list_pieces(self) -> list[str]:
        """Return every piece that `encode` can produce for known characters, with byte pieces last."""
        processor = self._processor
        piece_ids = (
            piece_id
            for piece_id in range(len(processor))
            if not (processor.is_control(piece_id) or processor.is_unknown(piece_id))
        )
        return [processor.id_to_piece(piece_id) for piece_id in sorted(piece_ids, key=processor.is_byte)]


class BpeModel:
    """subword-nmt's BPE as a `SubwordModel`, for tokenized text.

    Args:
        path: A subword-nmt codes file.
    """

    name = "bpe"
    file_name = "bpe.codes"
    post_process = SubwordNmtScheme.name

    def __init__(self, path: Path) -> None:
        from subword_nmt.apply_bpe import BPE

        try:
            with path.open(encoding="utf-8-sig") as codes, contextlib.redirect_stderr(io.StringIO()):
                self._bpe = BPE(codes)
        except (SystemExit, ValueError):  # subword-nmt exits on an invalid line.
            raise InputError(f"{path} is not a subword-nmt codes file, with two symbols per line.") from None

    @staticmethod
    def train_model(lines: Iterable[str], vocab_size: int, path: Path) -> None:
        """Learn BPE merges and save them.

        Args:
            lines: The tokenized training text.
            vocab_size: The number of merges. A small corpus may yield fewer.
            path: The codes file to write.
        """
        word_counts = Counter(word for line in lines for word in line.split())
        merges = [f"{first} {second}\n" for first, second in islice(learn_merges(word_counts), vocab_size)]
        if not merges:
            raise InputError(
                "the training text has no pair of letters to merge. Use --subwords sentencepiece."
            )
        path.write_text("".join(["#version: 0.2\n", *merges]), encoding="utf-8")

    def encode(self, lines: list[str]) -> list[list[str]]:
        return [self._bpe.segment_tokens(line.split()) for line in lines]

    def decode(self, pieces: list[str]) -> str:
        return "".join(map(SubwordNmtScheme().decode_token, pieces)).rstrip()

    def list_pieces(self) -> list[str]:
        """Return nothing: as in the published recipes, the dictionary has only the training text's tokens."""
        return []


SUBWORD_MODELS: dict[str, type[SentencePieceModel | BpeModel]] = {
    model_class.name: model_class for model_class in (SentencePieceModel, BpeModel)
}


class _MergeCandidate(tuple):
    """A (count, pair) max-heap entry. Ties go to the lexicographically last pair, as in subword-nmt."""

    __lt__ = tuple.__gt__


def learn_merges(word_counts: Mapping[str, int]) -> Iterator[tuple[str, str]]:
    """Yield the merges of subword-nmt's `learn_bpe` in order, while some pair of symbols occurs twice.

    `learn_bpe` scans the pairs for each merge, which takes minutes for 31,000 merges. This uses a heap.

    Args:
        word_counts: The count of each word in the training text.
    """
    from subword_nmt.learn_bpe import get_pair_statistics, replace_pair, update_pair_statistics

    words = [((*word[:-1], f"{word[-1]}</w>"), count) for word, count in word_counts.items()]
    pair_counts, word_indices = get_pair_statistics(words)
    heap = [_MergeCandidate((count, pair)) for pair, count in pair_counts.items()]
    heapq.heapify(heap)
    while heap and heap[0][0] >= _MIN_MERGE_COUNT:
        heap_count, best_pair = heapq.heappop(heap)
        if pair_counts[best_pair] != heap_count:  # Decreased counts are updated lazily, when they are popped.
            heapq.heappush(heap, _MergeCandidate((pair_counts[best_pair], best_pair)))
            continue
        yield best_pair
        count_changes: dict[tuple[str, str], int] = defaultdict(int)
        changed_words = replace_pair(best_pair, words, word_indices)
        update_pair_statistics(best_pair, changed_words, count_changes, word_indices)
        for pair, change in count_changes.items():
            pair_counts[pair] += change
            if change > 0 and pair_counts[pair] >= _MIN_MERGE_COUNT:
                heapq.heappush(heap, _MergeCandidate((pair_counts[pair], pair)))
        pair_counts[best_pair] = 0
