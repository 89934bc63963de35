"""Prepares a dataset for the `divgen_dialogue` task. The corpus is streamed, not loaded into memory."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from divgen_fairseq.datasets.dialogue.loading import DialogueLoader
from divgen_fairseq.datasets.dialogue.readers.discovery import HELD_OUT
from divgen_fairseq.datasets.dialogue.schema import Dialogue
from divgen_fairseq.datasets.dialogue.splits import DialogueSubset, add_distractors, build_splits
from divgen_fairseq.datasets.dialogue.storage import DialogueExamples, TextEncoder
from divgen_fairseq.datasets.dialogue.writing import DialogueSplitStatistics, write_split
from divgen_fairseq.datasets.layout import DIALOGUE_KIND, DialogueLayout, Manifest, load_subwords
from divgen_fairseq.datasets.overlap import OverlapIndex
from divgen_fairseq.datasets.preparation import (
    PreparationConfig,
    SplitInput,
    build_subwords_entry,
    copy_vocabulary,
    record_overlaps,
)
from divgen_fairseq.errors import InputError
from divgen_fairseq.fileio.atomic import atomic_write
from divgen_fairseq.progress import log_stage
from divgen_fairseq.tokenization.dictionary import build_symbols, write_dictionary
from divgen_fairseq.tokenization.pretrained import PretrainedTokenizer, save_tokenizer_json
from divgen_fairseq.tokenization.subwords import SentencePieceModel


@dataclass(frozen=True, kw_only=True)
class DialoguePreparationConfig(PreparationConfig):
    """The options of the dialogue pipeline.

    Attributes:
        pretrained: The hub id or directory of a model whose tokenizer replaces a learned one.
        lowercase: Whether to convert all text to lowercase.
        valid_size: The number of dialogues to sample for valid, or a fraction below 1.
        test_size: The same for test.
        seed: The seed for sampling splits and distractors.
        keep_leaks: Whether to keep valid and test pairs that also occur in train.
        distractor_count: The number of distractors to sample for a response that has none.
        keep_complete_dialogues: Whether to keep pairs with an empty context, and drop pairs that occur in
            train only if their entire dialogue does. Published PERSONA-CHAT scores use complete dialogues.
    """

    pretrained: str | None = None
    lowercase: bool = False
    valid_size: float | None = None
    test_size: float | None = None
    seed: int = 1
    keep_leaks: bool = False
    distractor_count: int = 0
    keep_complete_dialogues: bool = False


def prepare_dialogues(
    inputs: Mapping[str, SplitInput[Dialogue]], output_directory: Path, config: DialoguePreparationConfig
) -> Manifest:
    """Write a dialogue dataset atomically.

    Args:
        inputs: The dialogues of train, valid, test or `HELD_OUT`.
        output_directory: A new or empty directory.
        config: The preparation options.

    Returns:
        The manifest, without its format version, languages and checksums.
    """
    with (
        atomic_write(output_directory) as root,
        tempfile.TemporaryDirectory(dir=root.parent) as temporary_directory,
    ):
        root.mkdir()
        layout = DialogueLayout(root)
        vocabulary_entries = _import_vocabulary(layout, config)
        loader = DialogueLoader(
            Path(temporary_directory),
            lowercase=config.lowercase or bool(vocabulary_entries.get("lowercase")),
            max_characters=config.max_characters,
            allow_empty_context=config.keep_complete_dialogues,
        )
        splits = _load_splits(inputs, loader, config)

        if not (config.pretrained or config.vocabulary_from):
            _train_subwords(splits["train"], config.vocab_size, root)
        subwords = load_subwords(root)
        if config.vocabulary_from:
            symbols = layout.read_symbols()
        else:
            # A pretrained embedding has a fixed number of rows.
            is_pretrained = isinstance(subwords, PretrainedTokenizer)
            symbols = build_symbols(subwords.list_pieces(), add_fillers=not is_pretrained)

        log_stage("splitting into subwords")
        manifest: Manifest = {
            "kind": DIALOGUE_KIND,
            "corpus": config.corpus,
            "subwords": build_subwords_entry(subwords, vocabulary_entries["subwords"]),
            "lowercase": config.lowercase or vocabulary_entries.get("lowercase", not loader.has_uppercase),
            "max_length": config.max_length,
            "dictionary_size": len(symbols),
            "seed": config.seed,
            "splits": _write_splits(splits, loader, layout, TextEncoder(subwords, symbols), config),
            "candidates": {split: _describe_candidates(subset, config) for split, subset in splits.items()},
        }
        if not config.vocabulary_from:
            token_counts = DialogueExamples.load(layout, "train").count_tokens(len(symbols))
            write_dictionary(layout.get_dictionary_path(), symbols, token_counts)
        layout.write_manifest(manifest)
    return manifest


def _import_vocabulary(layout: DialogueLayout, config: DialoguePreparationConfig) -> Manifest:
    """Copy or download the vocabulary unless it is to be learned, and return its manifest entries."""
    if config.vocabulary_from:
        source_manifest = DialogueLayout(config.vocabulary_from).read_manifest()
        copy_vocabulary(config.vocabulary_from, source_manifest, layout)
        return source_manifest
    if config.pretrained:
        save_tokenizer_json(config.pretrained, layout.root / PretrainedTokenizer.file_name)
        path = Path(config.pretrained)
        return {"subwords": {"pretrained": str(path.resolve()) if path.is_dir() else config.pretrained}}
    return {"subwords": {"requested_size": config.vocab_size}}


def _load_splits(
    inputs: Mapping[str, SplitInput[Dialogue]], loader: DialogueLoader, config: DialoguePreparationConfig
) -> dict[str, DialogueSubset]:
    for split, (display_name, dialogues) in inputs.items():
        log_stage(f"reading {display_name} as {split}")
        loader.add_dialogues(split, display_name, dialogues)
    needs_training = HELD_OUT in loader.dialogues_by_split or not config.vocabulary_from
    if needs_training and "train" not in loader.dialogues_by_split:
        raise InputError("there is no training split. Pass one, or copy a vocabulary with --vocabulary-from.")
    sizes = {"valid": config.valid_size, "test": config.test_size}
    return build_splits(loader.dialogues_by_split, sizes, config.seed)


def _train_subwords(dialogues: DialogueSubset, vocab_size: int, directory: Path) -> None:
    log_stage(f"learning subwords from {len(dialogues):,} dialogues")
    lines = (text for dialogue in dialogues for text in chain(dialogue.persona, dialogue.turns) if text)
    model_path = directory / SentencePieceModel.file_name
    SentencePieceModel.train_model(lines, vocab_size, model_path, byte_fallback=True)


def _write_splits(
    splits: dict[str, DialogueSubset],
    loader: DialogueLoader,
    layout: DialogueLayout,
    encoder: TextEncoder,
    config: DialoguePreparationConfig,
) -> dict[str, dict[str, Any]]:
    """Write every split, and return the manifest's "splits" entry."""
    held_out_dialogues = chain.from_iterable(subset for split, subset in splits.items() if split != "train")
    train_overlaps = OverlapIndex(
        chain.from_iterable(map(Dialogue.iter_pairs, splits.get("train", ()))),
        chain.from_iterable(map(Dialogue.iter_pairs, held_out_dialogues)),
    )
    split_entries: dict[str, dict[str, Any]] = {}
    for split, subset in splits.items():
        statistics = DialogueSplitStatistics(empty_count=loader.empty_pair_counts[split])
        dialogues: Iterable[Dialogue] = subset
        if config.distractor_count:
            dialogues = add_distractors(subset, config.distractor_count, config.seed)
        if split != "train":
            # The empty pairs of --held-out are counted once, in the first split that is sampled from it.
            statistics.empty_count += loader.empty_pair_counts.pop(HELD_OUT, 0)
            dialogues = _filter_overlaps(dialogues, train_overlaps, config, statistics)
        write_split(dialogues, layout, split, encoder, config.max_length, statistics)
        statistics.check_not_empty(f"the {split} split", config.max_length)
        is_sampled = subset.included_indices is not None or split not in loader.dialogues_by_split
        split_entries[split] = {**statistics.build_manifest_entry(), "drawn": is_sampled}
    record_overlaps(layout, split_entries, "valid", "also_in_valid")
    return split_entries


def _filter_overlaps(
    dialogues: Iterable[Dialogue],
    train_overlaps: OverlapIndex,
    config: DialoguePreparationConfig,
    statistics: DialogueSplitStatistics,
) -> Iterator[Dialogue]:
    """Count the pairs that also occur in train, and drop those that `config` does not keep."""
    for dialogue in dialogues:
        overlap_mask = [pair in train_overlaps for pair in dialogue.iter_pairs()]
        statistics.overlap_count += sum(overlap_mask)
        if not config.keep_leaks and (all(overlap_mask) or not config.keep_complete_dialogues):
            statistics.removed_overlap_count += sum(overlap_mask)
            dialogue = dialogue.filter_responses([not is_overlap for is_overlap in overlap_mask])
        if dialogue.response_indices:
            yield dialogue


def _describe_candidates(dialogues: DialogueSubset, config: DialoguePreparationConfig) -> str:
    """Describe the source of a split's distractors, for the signature of Hits@1, which depends on it."""
    if not config.keep_complete_dialogues:
        return "none"
    sampling = f"drawn-{config.distractor_count}-seed-{config.seed}" if config.distractor_count else "none"
    labels = {
        "given" if distractors else sampling
        for dialogue in dialogues
        for distractors in dialogue.distractors or [()]
    }
    return "+".join(label for label in ("given", sampling) if label in labels)
