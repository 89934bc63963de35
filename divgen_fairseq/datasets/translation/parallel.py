"""Reads and normalizes parallel text: two files with aligned lines."""

import unicodedata
from collections.abc import Iterable, Iterator
from itertools import chain, zip_longest
from pathlib import Path

from divgen_fairseq.errors import InputError
from divgen_fairseq.fileio.text import iter_lines

Pair = tuple[str, str]


def find_language_file(prefix: Path, language: str) -> Path | None:
    """Return `PREFIX.LANGUAGE` or `PREFIX.LANGUAGE.gz`, or None if neither exists.

    Args:
        prefix: The path without its language suffix.
        language: The language code.
    """
    paths = [path for suffix in ("", ".gz") if (path := Path(f"{prefix}.{language}{suffix}")).exists()]
    if len(paths) > 1:
        raise InputError(f"both {paths[0]} and {paths[1]} exist. Remove one of them.")
    return paths[0] if paths else None


def iter_pairs(source_path: Path, target_path: Path) -> Iterator[Pair]:
    """Yield the aligned lines of two files.

    Blank lines after the end of the shorter file are ignored. Any other extra line raises `InputError`.

    Args:
        source_path: The file of source sentences.
        target_path: The file of target sentences.
    """
    rows = zip_longest(iter_lines(source_path), iter_lines(target_path))
    for pair_count, (source, target) in enumerate(rows):
        if source is None or target is None:
            line_count, has_text = pair_count, False
            for extra_row in chain([(source, target)], rows):
                line_count += 1
                has_text = has_text or any(line and line.strip() for line in extra_row)
            if not has_text:
                return
            longer_path, shorter_path = (
                (target_path, source_path) if source is None else (source_path, target_path)
            )
            raise InputError(
                f"{longer_path} has {line_count:,} lines but {shorter_path} has {pair_count:,}. "
                "Line N of one file must correspond to line N of the other."
            )
        yield source, target


def normalize_pairs(pairs: Iterable[Pair]) -> Iterator[Pair]:
    """Yield normalized pairs. Targets are not converted to NFC, because they are the references for scoring.

    Args:
        pairs: Raw (source, target) pairs.
    """
    return ((normalize_source(source), collapse_whitespace(target)) for source, target in pairs)


def collapse_whitespace(text: str) -> str:
    """Strip a line, and replace each run of whitespace with one space.

    fairseq splits tokens at all Unicode whitespace, so no subword may contain any.

    Args:
        text: The line, which may contain any Unicode whitespace.
    """
    return " ".join(text.split())


def normalize_source(text: str) -> str:
    """Normalize a source sentence as `divgen prepare` does: convert to NFC and collapse whitespace.

    NFC gives composed and decomposed accents the same tokens.

    Args:
        text: The raw sentence.
    """
    return collapse_whitespace(unicodedata.normalize("NFC", text))
