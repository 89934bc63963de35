"""Builds dialogues from plain text: lines with `__eou__` markers, and context-response pairs."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from divgen_fairseq.datasets.dialogue.schema import Dialogue, normalize_text
from divgen_fairseq.datasets.translation.parallel import iter_pairs
from divgen_fairseq.errors import InputError
from divgen_fairseq.fileio.text import iter_lines

_EOU_MARKER = re.compile("__eou__", re.IGNORECASE)
# The Ubuntu corpus ends a turn with __eot__, and each message within the turn with __eou__.
_EOT_MARKER = re.compile("__eot__", re.IGNORECASE)
# All pairs of a subtitle file would merge into one dialogue, which could not be divided among the splits.
_MAX_MERGED_TURNS = 200


class TextExample(NamedTuple):
    """A response and the turns that precede it."""

    context_turns: Sequence[str]
    response: str


def split_turns(text: str) -> list[str]:
    """Split text into turns. Empty turns are kept, so that their neighbors do not form a pair.

    Args:
        text: One turn, or turns that end in `__eou__` or `__eot__`.
    """
    if "__" not in text:
        return [text]
    has_eot = _EOT_MARKER.search(text)
    turns = _EOT_MARKER.split(_EOU_MARKER.sub(" ", text)) if has_eot else _EOU_MARKER.split(text)
    return turns if turns[-1].strip() else turns[:-1]


def read_eou_lines(path: Path) -> Iterator[Dialogue]:
    """Yield one dialogue for each non-blank line of a file.

    Args:
        path: A file with `__eou__` after each turn.
    """
    max_turn_count = 0
    for line_number, line in enumerate(iter_lines(path), 1):
        if _EOU_MARKER.search(line):
            turns = split_turns(line)
            max_turn_count = max(max_turn_count, len(turns))
            yield Dialogue.from_turns(turns)
        elif line.strip():
            raise InputError(f"{path}, line {line_number}: has no __eou__. Write one dialogue per line.")
    if max_turn_count == 1:
        raise InputError(
            f"{path} has one turn per line. If it is one of two aligned files, pass --format parallel."
        )


def read_parallel_files(context_path: Path, response_path: Path) -> Iterator[Dialogue]:
    """Yield the dialogues in two line-aligned files.

    Args:
        context_path: One context per line, optionally preceded by its history with turn markers.
        response_path: One response per line.
    """
    pairs = iter_pairs(context_path, response_path)
    return merge_examples(TextExample(split_turns(context), response) for context, response in pairs)


def merge_examples(examples: Iterable[TextExample]) -> Iterator[Dialogue]:
    """Merge consecutive examples into dialogues.

    Args:
        examples: In file order. An example continues the current dialogue if its `context_turns` repeat the
            dialogue's last turns, followed by at most one new turn.
    """
    turns: list[str] = []
    response_indices: list[int] = []
    for example in examples:
        context = list(map(normalize_text, example.context_turns))
        response = normalize_text(" ".join(split_turns(example.response)))
        if not (any(context) or response):
            continue
        overlap_lengths = (len(context), len(context) - 1) if len(context) > 2 else (len(context),)
        overlap = next((length for length in overlap_lengths if turns[-length:] == context[:length]), 0)
        if turns and not (overlap and any(context) and len(turns) < _MAX_MERGED_TURNS):
            yield Dialogue(turns, response_indices)
            turns, response_indices, overlap = [], [], 0
        turns += [*context[overlap:], response]
        response_indices.append(len(turns) - 1)
    if turns:
        yield Dialogue(turns, response_indices)
