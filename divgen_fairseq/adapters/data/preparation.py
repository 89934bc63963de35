"""Prepares a translation dataset. The corpus is streamed, not loaded into memory.

The dictionaries and binary files equal those of `fairseq-preprocess`, which is slower because it assigns
each token to a tensor separately.
"""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import batched, chain
from pathlib import Path
from typing import TextIO

import numpy as np
import torch
from fairseq.data import indexed_dataset

from divgen_fairseq.datasets.layout import DatasetLayout, Manifest, read_manifest
from divgen_fairseq.datasets.preparation import (
    PreparationConfig,
    SplitInput,
    SplitStatistics,
    build_subwords_entry,
    copy_vocabulary,
    open_output_files,
    record_overlaps,
)
from divgen_fairseq.datasets.translation.parallel import Pair
from divgen_fairseq.errors import InputError
from divgen_fairseq.fileio.atomic import atomic_write
from divgen_fairseq.progress import log_stage
from divgen_fairseq.tokenization.dictionary import (
    UNK_ID,
    TokenEncoder,
    build_symbols,
    read_symbols,
    sort_by_frequency,
    write_dictionary,
)
from divgen_fairseq.tokenization.subwords import SUBWORD_MODELS, SubwordModel

_PAIR_BATCH_SIZE = 10_000


@dataclass(frozen=True, kw_only=True)
class ParallelPreparationConfig(PreparationConfig):
    """The options of the translation pipeline.

    Attributes:
        subwords: The key in `SUBWORD_MODELS` of the model to learn.
    """

    subwords: str


def prepare_parallel(
    inputs: Mapping[str, SplitInput[Pair]], output_layout: DatasetLayout, config: ParallelPreparationConfig
) -> Manifest:
    """Write a translation dataset atomically.

    Empty and overlong pairs are dropped from train. The other splits keep every line, so that scores cover
    the complete set and sentence ids match the input files.

    Args:
        inputs: The pairs of each split, with whitespace collapsed.
        output_layout: The languages, and a new or empty directory.
        config: The preparation options.

    Returns:
        The manifest, without its format version, languages and checksums.
    """
    with atomic_write(output_layout.root) as root:
        root.mkdir()
        layout = DatasetLayout(root, *output_layout.languages)
        subwords = None
        if config.vocabulary_from:
            subwords = copy_vocabulary(config.vocabulary_from, read_manifest(config.vocabulary_from), layout)
        writers = {
            split: _SplitWriter(layout, split, split_input.display_name, config)
            for split, split_input in inputs.items()
        }
        for split, writer in writers.items():
            writer.write_text(inputs[split].items)

        if subwords is None:
            pair_count = writers["train"].statistics.pair_count
            log_stage(f"learning {config.subwords} subwords from {pair_count:,} pairs")
            subwords = _train_subwords(layout, config)
        log_stage("splitting into subwords and binarizing")
        token_counts = {split: writer.write_subwords(subwords) for split, writer in writers.items()}
        if not config.vocabulary_from:
            _write_joint_dictionary(layout, dict.fromkeys(subwords.list_pieces(), 0) | token_counts["train"])

        encoders = {
            language: TokenEncoder(read_symbols(layout.get_dictionary_path(language)))
            for language in layout.languages
        }
        requested_size = None if config.vocabulary_from else config.vocab_size
        manifest: Manifest = {
            "corpus": config.corpus,
            "subwords": build_subwords_entry(subwords, {"requested_size": requested_size}),
            "max_length": config.max_length,
            "dictionary_sizes": {language: encoder.vocab_size for language, encoder in encoders.items()},
            "splits": {split: writer.write_binary_files(encoders) for split, writer in writers.items()},
        }
        record_overlaps(layout, manifest["splits"], "train", "leaked")
        record_overlaps(layout, manifest["splits"], "valid", "also_in_valid")
        layout.write_manifest(manifest)
    return manifest


class _SplitWriter:
    """Writes one split in three passes: plain text, subwords and binary files."""

    def __init__(
        self, layout: DatasetLayout, split: str, display_name: str, config: PreparationConfig
    ) -> None:
        self._layout = layout
        self._split = split
        self._display_name = display_name
        self._config = config
        self.statistics = SplitStatistics()

    def write_text(self, pairs: Iterable[Pair]) -> None:
        """Write `pairs` as plain text."""
        statistics, max_characters = self.statistics, self._config.max_characters
        with open_output_files(self._layout.get_text_paths(self._split)) as files:
            for line_number, (source, target) in enumerate(pairs, 1):
                if not (source and target):
                    statistics.empty_count += 1
                    if self._split == "train":
                        continue
                if max(len(source), len(target)) > max_characters:
                    self._handle_overlong_pair(line_number)
                    continue
                _write_pair(files, (source, target))
                statistics.pair_count += 1
        statistics.check_not_empty(self._display_name, self._config.max_length)

    def write_subwords(self, subwords: SubwordModel) -> Counter[str]:
        """Split the plain text with `subwords`, and return the count of each token in both languages.

        The plain text is rewritten without the pairs that have too many tokens.
        """
        layout, statistics, max_length = self._layout, self.statistics, self._config.max_length
        text_paths = layout.get_text_paths(self._split)
        temporary_paths = [path.with_name(f"{path.name}~") for path in text_paths]
        subword_paths = [layout.get_subwords_path(self._split, language) for language in layout.languages]
        token_counts: Counter[str] = Counter()
        statistics.pair_count = 0
        with (
            open_output_files(temporary_paths) as text_files,
            open_output_files(subword_paths) as subword_files,
        ):
            for batch in batched(zip(*map(_iter_exact_lines, text_paths), strict=True), _PAIR_BATCH_SIZE):
                tokens_by_side = [subwords.encode(list(sentences)) for sentences in zip(*batch, strict=True)]
                for pair, *pair_tokens in zip(batch, *tokens_by_side, strict=True):
                    if max(map(len, pair_tokens)) >= max_length:  # EOS takes one position.
                        self._handle_overlong_pair(statistics.pair_count + 1)
                        continue
                    _write_pair(text_files, pair)
                    _write_pair(subword_files, map(" ".join, pair_tokens))
                    token_counts.update(chain(*pair_tokens))
                    statistics.pair_count += 1
        for temporary_path, text_path in zip(temporary_paths, text_paths, strict=True):
            os.replace(temporary_path, text_path)
        statistics.check_not_empty(self._display_name, max_length)
        return token_counts

    def write_binary_files(self, encoders: Mapping[str, TokenEncoder]) -> dict[str, object]:
        """Binarize the subwords with each language's encoder, and return the split's manifest entry."""
        token_counts, unknown_counts = {}, {}
        for language, encoder in encoders.items():
            token_counts[language], unknown_counts[language] = _binarize_file(
                self._layout.get_subwords_path(self._split, language),
                encoder,
                self._layout.get_binary_prefix(self._split, language),
            )
        return {
            "pairs": self.statistics.pair_count,
            "empty": self.statistics.empty_count,
            "too_long": self.statistics.too_long_count,
            "tokens": token_counts,
            "unknown": unknown_counts,
        }

    def _handle_overlong_pair(self, line_number: int) -> None:
        """Count the pair as dropped in train, and raise `InputError` in any other split."""
        if self._split != "train":
            raise InputError(
                f"{self._display_name}, line {line_number}: longer than --max-length "
                f"{self._config.max_length} subwords. Split the line, or raise --max-length and fairseq's "
                "--max-source-positions and --max-target-positions."
            )
        self.statistics.too_long_count += 1


def _write_pair(files: Sequence[TextIO], pair: Iterable[str]) -> None:
    for file, line in zip(files, pair, strict=True):
        file.write(f"{line}\n")


def _iter_exact_lines(path: Path) -> Iterator[str]:
    """Yield the lines of an earlier pass's output, without the decoding heuristics of `iter_lines`."""
    with path.open(encoding="utf-8", newline="\n") as file:
        yield from (line[:-1] for line in file)


def _train_subwords(layout: DatasetLayout, config: ParallelPreparationConfig) -> SubwordModel:
    model_class = SUBWORD_MODELS[config.subwords]
    model_path = layout.root / model_class.file_name
    lines = chain.from_iterable(map(_iter_exact_lines, layout.get_text_paths("train")))
    model_class.train_model(lines, config.vocab_size, model_path)
    return model_class(model_path)


def _write_joint_dictionary(layout: DatasetLayout, token_counts: Mapping[str, int]) -> None:
    symbols = build_symbols(sort_by_frequency(token_counts))
    counts = [token_counts.get(symbol, 0) for symbol in symbols]
    for language in layout.languages:
        write_dictionary(layout.get_dictionary_path(language), symbols, counts)


def _binarize_file(subwords_path: Path, encoder: TokenEncoder, prefix: Path) -> tuple[int, int]:
    """Write `PREFIX.bin` and `PREFIX.idx`. Return the counts of non-EOS tokens and of unknown tokens."""
    builder = indexed_dataset.make_builder(f"{prefix}.bin", "mmap", vocab_size=encoder.vocab_size)
    token_count = unknown_count = 0
    for tokens in map(str.split, _iter_exact_lines(subwords_path)):
        token_ids = encoder.encode(tokens)
        token_count += len(tokens)
        unknown_count += token_ids.count(UNK_ID)
        builder.add_item(torch.from_numpy(np.array(token_ids)))
    builder.finalize(f"{prefix}.idx")
    return token_count, unknown_count
