"""The configuration and steps that the translation and dialogue preparation pipelines share."""

import contextlib
import shutil
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from divgen_fairseq.datasets.layout import DatasetLayout, Manifest, check_dictionary, load_subwords
from divgen_fairseq.datasets.overlap import count_overlaps
from divgen_fairseq.errors import InputError
from divgen_fairseq.tokenization.dictionary import read_symbols
from divgen_fairseq.tokenization.subwords import MAX_PIECE_LENGTH, SubwordModel

SPLITS = ("train", "valid", "test")
DEFAULT_VOCAB_SIZE = 8000
DEFAULT_MAX_LENGTH = 1024  # The default maximum number of positions of fairseq's Transformers.


@dataclass(frozen=True, kw_only=True)
class PreparationConfig:
    """The options of every pipeline.

    Attributes:
        corpus: The name of the `divgen prepare` subcommand, which the manifest records.
        vocab_size: The maximum number of sentencepiece pieces or BPE merges to learn.
        max_length: The maximum number of tokens in a sentence or turn, including EOS.
        vocabulary_from: A prepared dataset whose subword model and dictionaries are copied, not learned.
    """

    corpus: str
    vocab_size: int = DEFAULT_VOCAB_SIZE
    max_length: int = DEFAULT_MAX_LENGTH
    vocabulary_from: Path | None = None

    @property
    def max_characters(self) -> int:
        """The length of the longest text that can fit in `max_length` tokens.

        It is enforced before subword training, which can spend minutes on one very long line.
        """
        return MAX_PIECE_LENGTH * self.max_length


class SplitInput[T](NamedTuple):
    """The input of one split.

    Attributes:
        display_name: The input's name in messages.
        items: Its sentence pairs or dialogues, which are iterated once.
    """

    display_name: str
    items: Iterable[T]


@dataclass
class SplitStatistics:
    """Pair counts of one split.

    Attributes:
        pair_count: Pairs that were written.
        empty_count: Pairs with an empty side.
        too_long_count: Pairs that were dropped for exceeding the maximum length.
        removed_overlap_count: Pairs that were dropped because they also occur in the train split.
    """

    pair_count: int = 0
    empty_count: int = 0
    too_long_count: int = 0
    removed_overlap_count: int = 0

    def check_not_empty(self, display_name: str, max_length: int) -> None:
        """Raise `InputError` if no pair was written.

        Args:
            display_name: The name of the split or its input in the error message.
            max_length: The value of `--max-length`.
        """
        if self.pair_count:
            return
        causes = [
            f"{self.empty_count:,} with an empty side",
            f"{self.too_long_count:,} longer than --max-length {max_length}",
        ]
        if self.removed_overlap_count:
            causes.append(f"{self.removed_overlap_count:,} also in training, which --keep-leaks keeps")
        raise InputError(f"{display_name}: no usable pair ({', '.join(causes)}).")


def copy_vocabulary(source_directory: Path, source_manifest: Manifest, layout: DatasetLayout) -> SubwordModel:
    """Verify and copy the subword model and dictionaries of a dataset, and return the subword model.

    Args:
        source_directory: The existing dataset.
        source_manifest: Its manifest.
        layout: The dataset that is being prepared.
    """
    subwords = load_subwords(source_directory, source_manifest)
    dictionary_names = [layout.get_dictionary_path(language).name for language in layout.languages]
    for name in dict.fromkeys([subwords.file_name, *dictionary_names]):
        shutil.copyfile(source_directory / name, layout.root / name)
    for path in (source_directory / name for name in dictionary_names):
        check_dictionary(path, read_symbols(path), source_manifest)
    return subwords


def build_subwords_entry(subwords: SubwordModel, provenance: Mapping[str, Any]) -> dict[str, Any]:
    """Return the manifest's "subwords" entry.

    Args:
        subwords: The dataset's subword model.
        provenance: Additional keys that record where the model came from, such as "requested_size".
    """
    return {
        "kind": subwords.name,
        "file": subwords.file_name,
        "post_process": subwords.post_process,
        **provenance,
    }


@contextlib.contextmanager
def open_output_files(paths: Iterable[Path]) -> Iterator[list[TextIO]]:
    """Open UTF-8 files with LF line endings for writing.

    Args:
        paths: The files. A missing parent directory is created.
    """
    with contextlib.ExitStack() as stack:
        files: list[TextIO] = []
        for path in paths:
            path.parent.mkdir(exist_ok=True)
            files.append(stack.enter_context(path.open("w", encoding="utf-8", newline="\n")))
        yield files


def record_overlaps(
    layout: DatasetLayout, split_entries: dict[str, dict[str, Any]], reference_split: str, key: str
) -> None:
    """Record how many pairs of each later split also occur in a reference split, if the dataset has it.

    Args:
        layout: A dataset whose plain text files are written.
        split_entries: The manifest's "splits" entry, which is updated in place.
        reference_split: train or valid.
        key: The manifest key for the count.
    """
    later_splits = [split for split in SPLITS[SPLITS.index(reference_split) + 1 :] if split in split_entries]
    if reference_split in split_entries:
        for split, overlap_count in count_overlaps(layout, reference_split, later_splits).items():
            split_entries[split][key] = overlap_count


def describe_overlaps(split_entry: Mapping[str, Any]) -> list[str]:
    """Return the summary's notes on pairs that also occur in an earlier split.

    Args:
        split_entry: One split's entry in the manifest.
    """
    removed_count = split_entry.get("leaks_removed", 0)
    return _format_nonzero_counts(
        (removed_count, "removed because they also occur in training"),
        (split_entry.get("leaked", 0) - removed_count, "kept that also occur in training"),
        (split_entry.get("also_in_valid", 0), "kept that also occur in validation"),
    )


def describe_filtering(split_entry: Mapping[str, Any], max_length: int, keeps_empty: bool) -> list[str]:
    """Return the summary's notes on empty and overlong pairs.

    Args:
        split_entry: One split's entry in the manifest.
        max_length: The value of `--max-length`.
        keeps_empty: Whether the split retains pairs with an empty side.
    """
    action = "kept to preserve line numbers" if keeps_empty else "left out"
    return _format_nonzero_counts(
        (split_entry["empty"], f"with an empty side {action}"),
        (split_entry["too_long"], f"longer than {max_length} subwords left out"),
    )


def _format_nonzero_counts(*counts: tuple[int, str]) -> list[str]:
    return [f"{count:,} {description}" for count, description in counts if count]
