"""Assigns input files to splits, detects their formats and calls the matching reader."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from divgen_fairseq.datasets.dialogue.readers.records import convert_records, iter_json_records
from divgen_fairseq.datasets.dialogue.readers.tables import CONTEXT_NAMES, RESPONSE_NAMES, Columns, iter_table
from divgen_fairseq.datasets.dialogue.readers.text import read_eou_lines, read_parallel_files
from divgen_fairseq.datasets.dialogue.schema import Dialogue
from divgen_fairseq.errors import InputError
from divgen_fairseq.fileio.records import DELIMITERS, get_suffix_format
from divgen_fairseq.fileio.text import iter_lines
from divgen_fairseq.progress import log_stage

_ALIASES_BY_SPLIT = {"train": "train training", "valid": "valid validation val dev", "test": "test testing"}
SPLIT_BY_ALIAS = {
    alias + suffix: split
    for split, aliases in _ALIASES_BY_SPLIT.items()
    for alias in aliases.split()
    for suffix in ("", "set")
}
HELD_OUT = "held-out"  # A pseudo-split whose dialogues are divided between valid and test.
FORMATS = ("eou", "parallel", "csv", "tsv", "json", "jsonl")
# These words in a file name identify DailyDialog's label files, and unprocessed copies of a corpus.
_ANNOTATION_WORDS = {"act", "emotion", "topic", "original"}
_FORMAT_PATTERNS = {
    "jsonl": r"""^\s*[\[{][\s\[{]*(\d+\s*,\s*)?"(?!.*\]\t\S)""",
    "Cornell movie dialogue": r" \+\+\+\$\+\+\+ ",
    "ParlAI": r"^text:.*\tlabels:|^\d+ (your|partner's) persona:",
    "tsv": r"\S\s*\t\s*\S",
    "eou": "(?i)__eou__",
}
_DETECTION_LINE_COUNT = 20


def group_files_by_split(
    input_paths: Sequence[Path], explicit_files: dict[str, list[Path]], needs_training: bool
) -> dict[str, list[Path]]:
    """Return the input files of each split.

    Args:
        input_paths: Files and directories. The name of a file or of its directory determines its split,
            which is train by default.
        explicit_files: The files that flags such as `--valid` assign to each split.
        needs_training: Whether a train split is required. If so, `input_paths` that all belong to one split
            become the train split, regardless of their names.
    """
    files_by_split: dict[str, list[Path]] = {}
    for path, default_split in zip(input_paths, _infer_splits_from_directories(input_paths), strict=True):
        if path.is_dir():
            for split, files in _group_directory_files(path, default_split, explicit_files).items():
                files_by_split.setdefault(split, []).extend(files)
        else:
            files_by_split.setdefault(_infer_split(path) or default_split, []).append(path)
    if len(files_by_split) == 1 and needs_training and "train" not in files_by_split:
        files_by_split = {"train": files_by_split.popitem()[1]}
    for split, files in explicit_files.items():
        files_by_split.setdefault(split, []).extend(files)
    file_keys = set()
    for split, files in files_by_split.items():
        for path in files:
            # A file that defines its own splits may be both an input and --held-out.
            if (key := (split == HELD_OUT, path.resolve())) in file_keys:
                raise InputError(f"{path} is passed twice. Pass each file once.")
            file_keys.add(key)
    return files_by_split


def _extract_name_words(path: Path) -> set[str]:
    return set(re.findall(r"[a-z]+|\d+", path.name.lower())) - {"gz"}


def _infer_split(path: Path) -> str | None:
    splits = {SPLIT_BY_ALIAS[word] for word in _extract_name_words(path) if word in SPLIT_BY_ALIAS}
    return splits.pop() if len(splits) == 1 else None


def _infer_splits_from_directories(input_paths: Sequence[Path]) -> list[str]:
    """Return the split that each path's directory names, as in train/chats.txt and test/chats.txt.

    A single directory named dev or test is probably a working directory, so its name is ignored.
    """
    directories = [path if path.is_dir() else path.parent for path in input_paths]
    splits = [SPLIT_BY_ALIAS.get(directory.name.lower(), "") for directory in directories]
    return splits if all(splits) and len(set(splits)) > 1 else ["train"] * len(input_paths)


def _group_directory_files(
    directory: Path, default_split: str, explicit_files: dict[str, list[Path]]
) -> dict[str, list[Path]]:
    """Assign the files in `directory` to splits. Reject an unassigned file that may contain dialogues."""
    entries = sorted(directory.glob("[!.]*"))
    files = [path for path in entries if path.is_file() and not re.match("(?i)readme|licen[cs]e", path.name)]
    words_by_path = {path: _extract_name_words(path) for path in files if _infer_split(path)}
    files_without_split = [path for path in files if path not in words_by_path]
    files_by_split: dict[str, list[Path]] = {}
    for path, words in words_by_path.items():
        is_annotation = any(
            other_words < words and words - other_words <= _ANNOTATION_WORDS
            for other_words in words_by_path.values()
        )
        if (split := _infer_split(path)) and split not in explicit_files and not is_annotation:
            files_by_split.setdefault(split, []).append(path)
    explicit_paths = {path.resolve() for path in chain.from_iterable(explicit_files.values())}
    corpus_suffixes = {".txt", *(path.suffix for path in words_by_path)}
    for path in files_without_split:
        may_be_corpus = (
            path.suffix in corpus_suffixes or get_suffix_format(path.name) or "train" not in files_by_split
        )
        if files_by_split and may_be_corpus and path.resolve() not in explicit_paths:
            raise InputError(f"{path} has no train, valid or test in its name. Pass the files individually.")
    files_by_split = dict(sorted(files_by_split.items())) or {default_split: files_without_split}
    for split, paths in files_by_split.items():
        if len(paths) != 1 and not (len(paths) == 2 and _match_parallel_files(paths)):
            for path in paths:
                if path.suffix == ".txt":
                    _detect_format(path)  # An unsupported format is the more useful error.
            names = ", ".join(path.name for path in paths) or "no file"
            raise InputError(f"{directory} has {names} for {split}. Pass the files individually.")
    if skipped_paths := set(entries).difference(*files_by_split.values(), *explicit_files.values()):
        log_stage(f"skipping {', '.join(sorted(map(str, skipped_paths)))}")
    return files_by_split


def _match_parallel_files(files: Sequence[Path]) -> list[tuple[Path, Path]]:
    """Match context files with response files by name. Return no pair unless all `files` are matched."""
    context_files, response_files = (
        {
            (path.parent, frozenset(_extract_name_words(path) - {name})): path
            for path in files
            for name in _extract_name_words(path)
            & (names | {suffix} if f".{suffix}" in path.suffixes else names)
        }
        for names, suffix in ((CONTEXT_NAMES, "from"), (RESPONSE_NAMES, "to"))
    )
    file_pairs = [(path, response_files[key]) for key, path in context_files.items() if key in response_files]
    return file_pairs if sorted(chain.from_iterable(file_pairs)) == sorted(files) else []


def _detect_format(path: Path) -> str | None:
    if path.is_fifo() or path.is_char_device():
        raise InputError(f"{path} can be read only once, so its format cannot be detected. Pass --format.")
    lines = list(islice(filter(str.strip, iter_lines(path)), _DETECTION_LINE_COUNT))
    match_counts = {
        name: sum(bool(re.search(pattern, line)) for line in lines)
        for name, pattern in _FORMAT_PATTERNS.items()
    }
    content_format = next(
        (name for name, count in match_counts.items() if 2 * count >= max(len(lines), 1)), None
    )
    if content_format and content_format not in FORMATS:
        raise InputError(
            f"{path}: the {content_format} format is not supported. Convert it to JSON Lines of turns."
        )
    suffix_format = get_suffix_format(path.name)
    if (suffix_format, content_format) in (("csv", "tsv"), ("tsv", "eou")):
        return content_format
    return suffix_format or content_format


def read_dialogues(
    files: Sequence[Path], explicit_format: str | None, columns: Columns
) -> Iterator[Dialogue]:
    """Yield the dialogues of one split.

    Args:
        files: The split's input files.
        explicit_format: The value of `--format`, or None to detect the format of each file.
        columns: The columns to read from tables and JSON records.
    """
    formats = [explicit_format or _detect_format(path) for path in files]
    is_structured = "jsonl" in formats or any(get_suffix_format(path.name) for path in files)
    may_be_parallel = explicit_format == "parallel" or not (explicit_format or is_structured)
    file_pairs = _match_parallel_files(files) if may_be_parallel else []
    if not file_pairs and (explicit_format == "parallel" or formats == [None, None]):
        first_words, last_words = _extract_name_words(files[0]), _extract_name_words(files[-1])
        is_reversed = (first_words - last_words) & RESPONSE_NAMES or (
            last_words - first_words
        ) & CONTEXT_NAMES
        if len(files) != 2 or (is_reversed and not explicit_format):
            raise InputError(
                f"{', '.join(map(str, files))}: pass two files, contexts first, with --format parallel."
            )
        file_pairs = [(files[0], files[1])]
    if file_pairs:
        for context_path, response_path in file_pairs:
            yield from read_parallel_files(context_path, response_path)
        return
    for path, file_format in zip(files, formats, strict=True):
        if file_format is None:
            raise InputError(
                f"{path} is empty or in an unsupported format. Expected __eou__ markers, a CSV or TSV table, "
                "JSON, or a file of contexts and one of responses. If it is one of these, pass --format."
            )
        if file_format == "eou":
            yield from read_eou_lines(path)
        elif file_format in DELIMITERS:
            records = iter_table(path, file_format, columns, allow_headerless=bool(explicit_format))
            yield from convert_records(records, path, columns)
        else:
            yield from convert_records(iter_json_records(path), path, columns)
