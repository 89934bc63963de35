"""fairseq dictionary files, which list one symbol and its count per line, in the order of the token ids."""

import hashlib
import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from divgen_fairseq.errors import InputError

# Every fairseq dictionary starts with these symbols, and its file omits them.
SPECIAL_SYMBOLS = ("<s>", "<pad>", "</s>", "<unk>")
PAD_ID, EOS_ID, UNK_ID = 1, 2, 3
FILLER_PREFIX = "madeupword"
ANY_DICTIONARY_VARIABLE = "DIVGEN_ANY_DICTIONARY"

_OVERWRITE_SUFFIX = " #fairseq:overwrite"
_SIZE_MULTIPLE = 8


class DictionaryEntry(NamedTuple):
    """One line of a dictionary file. With `overwrite`, it may repeat an earlier symbol."""

    symbol: str
    frequency: int
    overwrite: bool


def read_entries(path: str | os.PathLike[str], existing_symbols: Iterable[str] = ()) -> list[DictionaryEntry]:
    """Parse a dictionary file.

    Args:
        path: The dictionary file.
        existing_symbols: Symbols that precede those of the file, which it may repeat only as overwrites.
    """
    entries, known_symbols = [], set(existing_symbols)
    try:
        # `iter_lines` is unsuitable: a symbol may contain NUL or start with U+FEFF if its corpus did.
        with open(path, encoding="utf-8-sig") as file:
            lines = list(map(str.rstrip, file))
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text, or is truncated. Save or copy it again.") from None
    for line_number, line in enumerate(lines, 1):
        if not line:
            continue
        try:
            symbol, count = line.removesuffix(_OVERWRITE_SUFFIX).rsplit(" ", 1)
            entries.append(DictionaryEntry(symbol, int(count), line.endswith(_OVERWRITE_SUFFIX)))
        except ValueError:
            raise InputError(
                f"{path} is not a fairseq dictionary: line {line_number} is {line[:40]!r}. Write a symbol, "
                "a space and a count on each line."
            ) from None
        if symbol in known_symbols and not entries[-1].overwrite:
            raise InputError(
                f"{path}, line {line_number}: the dictionary already has {symbol[:40]!r}. Remove the line, "
                f"or end it with '{_OVERWRITE_SUFFIX}'."
            )
        known_symbols.add(symbol)
    return entries


def read_symbols(path: str | os.PathLike[str]) -> list[str]:
    """Return a dictionary's symbols, indexed by token id and including the special symbols.

    Args:
        path: The dictionary file.
    """
    return [*SPECIAL_SYMBOLS, *(entry.symbol for entry in read_entries(path, SPECIAL_SYMBOLS))]


def build_symbols(tokens: Iterable[str], add_fillers: bool = True) -> list[str]:
    """Return the symbols of a new dictionary, indexed by token id and including the special symbols.

    Args:
        tokens: The vocabulary, in order. Duplicates are skipped.
        add_fillers: Whether to pad the size to a multiple of 8, as fairseq does for faster matmuls.
    """
    symbols = dict.fromkeys([*SPECIAL_SYMBOLS, *tokens])
    filler_numbers = itertools.count()
    while add_fillers and len(symbols) % _SIZE_MULTIPLE:
        symbols.setdefault(f"{FILLER_PREFIX}{next(filler_numbers):04d}")
    return list(symbols)


def sort_by_frequency(token_counts: Mapping[str, int]) -> list[str]:
    """Return tokens in the order of `fairseq-preprocess`: most frequent first, and ties by code point.

    Args:
        token_counts: The count of each token.
    """
    return sorted(token_counts, key=lambda token: (-token_counts[token], token))


def write_dictionary(path: str | os.PathLike[str], symbols: Sequence[str], counts: Iterable[int]) -> None:
    """Write a dictionary file.

    Args:
        path: The file to write.
        symbols: The symbols by token id, including the special symbols.
        counts: The count of each of `symbols`.
    """
    lines = [f"{symbol} {count}\n" for symbol, count in zip(symbols, counts, strict=True)]
    with open(path, "w", encoding="utf-8", newline="\n") as file:
        file.writelines(lines[len(SPECIAL_SYMBOLS) :])


class TokenEncoder:
    """Maps subword tokens to token ids.

    Args:
        symbols: The dictionary's symbols by token id, including the special symbols.
    """

    def __init__(self, symbols: Sequence[str]) -> None:
        self.vocab_size = len(symbols)
        # A literal "<pad>" or "</s>" in the text must not act as padding or end its sentence.
        self._ids = {symbol: index for index, symbol in enumerate(symbols) if index >= len(SPECIAL_SYMBOLS)}

    def encode(self, tokens: Iterable[str]) -> list[int]:
        """Return the token ids of one sentence, followed by `EOS_ID`.

        Args:
            tokens: The sentence's tokens. Those that are not in the dictionary become `UNK_ID`.
        """
        return [*map(self._ids.get, tokens, itertools.repeat(UNK_ID)), EOS_ID]


def compute_fingerprint(symbols: Iterable[str]) -> str:
    """Return the SHA-256 hex digest that identifies a dictionary. Counts affect no id, so they are omitted.

    Args:
        symbols: The symbols by token id, including the special symbols.
    """
    return hashlib.sha256("".join(f"{symbol}\n" for symbol in symbols).encode()).hexdigest()


def matches_fingerprint(symbols: Iterable[str], fingerprint: str | None) -> bool:
    """Return whether a dictionary has a stored fingerprint, or `DIVGEN_ANY_DICTIONARY=1` skips the check.

    Args:
        symbols: The symbols by token id, including the special symbols.
        fingerprint: The stored result of `compute_fingerprint`.
    """
    return os.environ.get(ANY_DICTIONARY_VARIABLE) == "1" or compute_fingerprint(symbols) == fingerprint
